"""A transfer attack from one surrogate model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.attacks.mifgsm import MIFGSM
from rpd_plugin.models.auxiliary import AuxiliaryModel
from rpd_plugin.registry import register


@register("transfer")
@dataclass(frozen=True)
class TransferAttack(MIFGSM):
    """MI-FGSM on a surrogate model, with no access to the victim.

    On a surrogate with no logits, it minimizes the similarity to the clean image's features.

    Attributes:
        surrogate: The name of a backbone or an auxiliary model. "auto" is RN50:openai, or
            ViT-B-32:openai if the backbone under attack is RN50.
    """

    version = 2

    surrogate: str = "auto"

    def get_surrogate_name(self, backbone_name: str) -> str:
        if self.surrogate != "auto":
            return self.surrogate
        return "ViT-B-32:openai" if backbone_name.startswith("RN50") else "RN50:openai"


def make_similarity_logits(
    encoder: AuxiliaryModel, clean_images: Tensor, labels: Tensor, class_count: int
) -> Callable[[Tensor], Tensor]:
    """Return a function from perturbed `clean_images` to logits of shape (N, `class_count`).

    The label's logit is the cosine similarity to the clean features, and the others are zero.
    """
    with torch.no_grad():
        clean_features = encoder.encode(clean_images).features
    is_label = F.one_hot(labels, class_count)

    def compute_logits(images: Tensor) -> Tensor:
        return (
            is_label * F.cosine_similarity(encoder.encode(images).features, clean_features)[:, None]
        )

    return compute_logits

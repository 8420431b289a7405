"""The default victim: a backbone used as a zero-shot classifier."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpd_plugin.models.base import Backbone
from rpd_plugin.models.loading import BackboneSource, load_backbone
from rpd_plugin.models.prompts import DEFAULT_TEMPLATE, Classes, make_class_prompts
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.gradients import call_with_isolated_backward
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.image_tensors import validate_images

_MIN_DUPLICATE_SIMILARITY = 1 - 1e-9  # equal tokens give embeddings that differ only by rounding

logger = logging.getLogger(__name__)


class ZeroShotClassifier(nn.Module):
    """Classifies an image by its scaled cosine similarity to the embedding of each class.

    A class's embedding is the normalized mean of the normalized embeddings of its prompts.

    Args:
        backbone: The image and text encoders.
        classes: The class names, or a mapping from each name to its prompts.

    Attributes:
        prompts: The prompts of each class.
        notes: One sentence for each group of classes that the tokenizer cannot distinguish.
    """

    class_embeddings: Tensor  # shape (K, D), multiplied by the logit scale
    notes: tuple[str, ...] = ()

    @enforce_float32()
    def __init__(self, backbone: Backbone, classes: Classes) -> None:
        super().__init__()
        self.prompts = make_class_prompts(classes)
        with torch.inference_mode(False):
            embeddings = backbone.encode_text(list(chain(*self.prompts.values())))
            if len(embeddings) > len(self.prompts):
                groups = embeddings.split([len(each) for each in self.prompts.values()])
                embeddings = F.normalize(torch.stack([each.mean(dim=0) for each in groups]), dim=1)
            self._set_classes(backbone, list(self.prompts), embeddings)
        self.notes = tuple(
            f"The prompts of the classes {', '.join(map(repr, names))} tokenize alike, so "
            f"{backbone.name} cannot distinguish them. Give them shorter names, in English."
            for names in _group_duplicate_classes(self.classes, embeddings)
        )
        for note in self.notes:
            logger.warning(note)

    @property
    def has_default_prompts(self) -> bool:
        """Whether the only prompt of each class is `DEFAULT_TEMPLATE` with its name."""
        return all(texts == [DEFAULT_TEMPLATE.format(name)] for name, texts in self.prompts.items())

    @property
    def fingerprint(self) -> str:
        """The digest of the backbone, the classes and their prompts."""
        prompts = DEFAULT_TEMPLATE if self.has_default_prompts else list(self.prompts.values())
        return hash_values(self.backbone.fingerprint, prompts, list(self.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape (N, K) for `images` of shape (N, 3, H, W), in [0, 1]."""
        return call_with_isolated_backward(
            lambda batch: self.classify_embedding(self.backbone.encode(batch).embedding),
            validate_images(images),
        )

    @enforce_float32()
    def classify_embedding(self, raw_embedding: Tensor) -> Tensor:
        """Return logits of shape (N, K) for unnormalized embeddings of shape (N, D)."""
        logits = F.normalize(raw_embedding, dim=1) @ self.class_embeddings.T
        return logits if (bias := self.backbone.logit_bias) is None else logits + bias

    def _set_classes(self, backbone: Backbone, names: Sequence[str], embeddings: Tensor) -> None:
        """Store the K class `names` with their unit `embeddings`, of shape (K, D)."""
        self.backbone = backbone
        self.classes = tuple(names)
        self.register_buffer("class_embeddings", backbone.logit_scale * embeddings)
        self.eval()


def _group_duplicate_classes(classes: Sequence[str], embeddings: Tensor) -> list[list[str]]:
    """Return the groups of two or more `classes` whose rows of `embeddings` (K, D) are equal."""
    unit_embeddings = F.normalize(embeddings.double(), dim=1)
    first_duplicates = [
        (rows @ unit_embeddings.T > _MIN_DUPLICATE_SIMILARITY).byte().argmax(dim=1)
        for rows in unit_embeddings.split(256)
    ]
    groups = defaultdict(list)
    for name, first_index in zip(classes, torch.cat(first_duplicates).tolist(), strict=True):
        groups[first_index].append(name)
    return [names for names in groups.values() if len(names) > 1]


def load_classifier(
    backbone: BackboneSource,
    classes: Classes,
    *,
    templates: Sequence[str] | None = None,
    device: str | torch.device | None = None,
) -> ZeroShotClassifier:
    """Load a frozen zero-shot classifier, which always computes in float32.

    Args:
        backbone: `ARCH:PRETRAINED`, `ARCH:FILE`, `ARCH:random` or `hf-hub:ORG/REPO`.
        classes: K class names in the order of the logits, or a mapping from each to its prompts.
        templates: Prompts in which `{}` stands for the class name. Several form an ensemble.
        device: The target device. The default is CUDA if it is available.

    Returns:
        A module from images of shape (N, 3, H, W), in [0, 1] and of any size, to logits of
        shape (N, K).

    Raises:
        UsageError: If an argument is invalid or the weights cannot be loaded.
    """
    prompts = make_class_prompts(classes, templates)
    return ZeroShotClassifier(load_backbone(backbone, device), prompts)

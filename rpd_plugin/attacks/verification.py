"""The one verifier of every attack: projection, then range, budget and success in float32."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.losses import compute_margin
from rpd_plugin.attacks.projection import (
    ROUNDING_TOLERANCE,
    compute_distortion,
    project_to_threat_model,
)
from rpd_plugin.utils.threat_model import ThreatModel


@dataclass(frozen=True)
class VerificationResult:
    """The verified images. Each other field has shape (N,).

    Attributes:
        images: The candidates after projection and quantization, of shape (N, 3, H, W).
        success: Whether a valid image changed a correct prediction, to the target class if there
            is one. For a benign transform, whether it kept the prediction.
        is_valid: Whether the image is in [0, 1] and within the budget.
        distortion: The distance from the clean image, in the attack's norm.
        margin: The label's logit minus the largest other logit.
    """

    images: Tensor
    success: Tensor
    is_valid: Tensor
    distortion: Tensor
    margin: Tensor


@torch.no_grad()
def verify_attack(
    attack: Attack,
    candidates: Tensor,
    clean_images: Tensor,
    labels: Tensor,
    *,
    clean_predictions: Tensor,
    classify: Callable[[Tensor], Tensor],
    threat_model: ThreatModel,
    target_labels: Tensor | None = None,
    project: bool = True,
) -> VerificationResult:
    """Project an attack's output onto the threat model, classify it and decide its success.

    Args:
        attack: Declares the norm and the budget.
        candidates: The attack's output, of shape (N, 3, H, W).
        clean_images: The sources of `candidates`, of the same shape.
        labels: True classes, of shape (N,).
        clean_predictions: The victim's classes for `clean_images`, of shape (N,).
        classify: Returns the victim's float32 logits. It is called once, on the projected images.
        threat_model: Determines whether the images are rounded to 8 bits.
        target_labels: The classes that a targeted attack must reach, of shape (N,).
        project: If false, `candidates` are verified as they are.
    """
    images = candidates.detach()
    if project and attack.is_projected:
        images = project_to_threat_model(attack, images, clean_images, threat_model)
    logits = classify(images)
    distortion = compute_distortion(images, clean_images, attack.norm)
    is_valid = ((images >= 0) & (images <= 1)).flatten(1).all(dim=1)
    if attack.budget is not None:
        is_valid &= distortion <= attack.budget + ROUNDING_TOLERANCE
    predictions = logits.argmax(dim=1)
    if attack.is_benign:
        success = predictions == clean_predictions
    elif target_labels is None:
        success = (clean_predictions == labels) & (predictions != labels)
    else:
        success = (clean_predictions == labels) & (predictions == target_labels)
    margin = compute_margin(logits, labels)
    return VerificationResult(images, is_valid & success, is_valid, distortion, margin)

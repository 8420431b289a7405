"""Projection of an attack's output onto the threat model."""

import torch
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import broadcast_per_image, get_linf_bounds
from rpd_plugin.utils.image_tensors import levels_to_unit_range, round_to_levels
from rpd_plugin.utils.threat_model import ThreatModel

ROUNDING_TOLERANCE = 1e-5  # for float32 rounding error; 1/400 of an 8-bit level
_BISECTION_STEPS = 12


def compute_distortion(images: Tensor, clean_images: Tensor, norm: str) -> Tensor:
    """Return each image's distance from its clean image, of shape (N,).

    `norm` is "linf", "l2", or "l0" for the fraction of pixels that differ at 8 bits.
    """
    perturbation = images - clean_images
    if norm == "l0":
        is_changed = perturbation.abs().amax(dim=1) > 0.5 / 255 + ROUNDING_TOLERANCE
        return is_changed.float().mean(dim=(1, 2))
    order = {"linf": torch.inf, "l2": 2}[norm]
    return torch.linalg.vector_norm(perturbation.flatten(1), order, dim=1)


def project_to_threat_model(
    attack: Attack, images: Tensor, clean_images: Tensor, threat_model: ThreatModel
) -> Tensor:
    """Return `images` projected onto [0, 1] and the attack's L∞ or L2 budget.

    Args:
        attack: Declares the norm and the budget.
        images: The attack's output, of shape (N, 3, H, W). NaN is replaced by the clean value.
        clean_images: The sources of `images`, of the same shape.
        threat_model: Determines whether the result is also rounded to 8 bits, within the budget.
    """
    images = torch.where(images.isnan(), clean_images, images.detach()).clamp(0, 1)
    budget = attack.budget
    if budget is not None and attack.norm == "linf":
        lower, upper = get_linf_bounds(clean_images, budget)
        if threat_model.is_quantized:
            lower = levels_to_unit_range((lower * 255 - 1e-3).ceil())
            upper = levels_to_unit_range((upper * 255 + 1e-3).floor())
        images = images.clamp(lower, upper)
    if budget is not None and attack.norm == "l2":
        images = clean_images + (images - clean_images).renorm(2, 0, budget)
        if threat_model.is_quantized:
            return _quantize_within_l2_budget(images, clean_images, budget)
    return round_to_levels(images) if threat_model.is_quantized else images


def _quantize_within_l2_budget(images: Tensor, clean_images: Tensor, budget: float) -> Tensor:
    """Round to 8 bits, scaling each perturbation down by bisection until it is within `budget`."""

    def quantize_at_scale(scale: Tensor) -> Tensor:
        return round_to_levels(torch.lerp(clean_images, images, broadcast_per_image(scale, images)))

    scale = torch.zeros_like(clean_images[:, 0, 0, 0])
    for step in range(_BISECTION_STEPS):
        trial_scale = (scale + 0.5**step).clamp_max(1)
        distortion = compute_distortion(quantize_at_scale(trial_scale), clean_images, "l2")
        scale = torch.where(distortion <= budget, trial_scale, scale)
    return quantize_at_scale(scale)

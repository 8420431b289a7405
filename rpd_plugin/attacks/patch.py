"""An adversarial patch attack."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import run_sign_gradient_ascent
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register
from rpd_plugin.utils.seeding import PerImageGenerator


@register("patch")
@dataclass(frozen=True)
class PatchAttack(Attack):
    """An unbounded perturbation of one square at a random position (after Karmon et al. 2018).

    Attributes:
        area: The maximum fraction of the image that the square covers.
    """

    version = 2
    norm = "l0"
    family = "patch"
    quick_run_limits: ClassVar[dict[str, Any]] = {"steps": 10}

    eps: None = None
    area: float = 0.0625
    steps: int = 20

    @property
    def budget(self) -> float:
        return self.area

    def perturb(self, target: Target) -> Tensor:
        images = target.images
        height, width = images.shape[2:]
        side = min(int(math.sqrt(self.area * height * width)), height, width)
        mask = create_square_mask(target.noise, height, width, side)
        bounds = torch.where(mask, 0.0, images), torch.where(mask, 1.0, images)
        step_sizes = [0.25 * (1 - step / self.steps) for step in range(self.steps)]
        gradient = target.compute_clean_gradient(target.loss)
        return run_sign_gradient_ascent(
            target.loss, images, bounds, step_sizes, momentum=0.5, initial_gradient=gradient
        )


def create_square_mask(noise: PerImageGenerator, height: int, width: int, side: int) -> Tensor:
    """Return a mask of shape (N, 1, height, width) that is true in a randomly placed square."""

    def sample_interval_mask(length: int) -> Tensor:
        start = ((noise.uniform(1) + 1) / 2 * (length - side + 1)).floor()
        offset = torch.arange(length, device=noise.device) - start
        return (offset >= 0) & (offset < side)

    return (
        sample_interval_mask(height)[:, None, :, None]
        & sample_interval_mask(width)[:, None, None, :]
    )

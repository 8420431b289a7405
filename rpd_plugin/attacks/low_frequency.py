"""An attack restricted to low spatial frequencies."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import run_sign_gradient_ascent
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register
from rpd_plugin.utils.gradients import clamp_to_unit_range


@register("low_frequency")
@dataclass(frozen=True)
class LowFrequencyAttack(Attack):
    """L∞ PGD on a coarse grid that is upsampled, so the perturbation has no high frequencies.

    Attributes:
        cell: The distance between grid points, in pixels.
    """

    version = 2
    family = "low_frequency"
    quick_run_limits: ClassVar[dict[str, Any]] = {"steps": 10}

    eps: float = 8 / 255
    steps: int = 20
    cell: int = 4

    def perturb(self, target: Target) -> Tensor:
        image_size = target.images.shape[2:]

        def apply_grid(grid: Tensor) -> Tensor:
            perturbation = F.interpolate(grid, image_size, mode="bilinear")
            return clamp_to_unit_range(target.images + perturbation)

        def compute_loss(grid: Tensor) -> Tensor:
            return target.loss(apply_grid(grid))

        grid_height, grid_width = (max(1, side // self.cell) for side in image_size)
        initial_grid = self.eps * target.noise.uniform(3, grid_height, grid_width)
        bounds = (-self.eps, self.eps)
        step_sizes = [self.eps / 4] * self.steps
        return apply_grid(run_sign_gradient_ascent(compute_loss, initial_grid, bounds, step_sizes))

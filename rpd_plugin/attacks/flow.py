"""A spatial attack that warps the image."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import run_sign_gradient_ascent
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register


@register("flow")
@dataclass(frozen=True)
class SpatialFlowAttack(Attack):
    """Moves pixels along a smooth displacement field (after Xiao et al. 2018).

    Attributes:
        eps: The maximum displacement, in units where the image spans [−1, 1]. Pixel values have
            no budget.
        step_share: The step size, as a fraction of `eps`.
        smoothness: The weight of the field's total variation in the loss.
    """

    version = 2
    norm = "l2"
    family = "spatial"
    quick_run_limits: ClassVar[dict[str, Any]] = {"steps": 10}

    eps: float = 8 / 255
    steps: int = 20
    step_share: float = 0.25
    smoothness: float = 0.05

    @property
    def budget(self) -> None:
        return None

    def perturb(self, target: Target) -> Tensor:
        images = target.images
        height, width = images.shape[2:]
        x_coordinates = torch.linspace(-1, 1, width, device=images.device)
        y_coordinates = torch.linspace(-1, 1, height, device=images.device)
        identity_grid = torch.stack(
            torch.meshgrid(x_coordinates, y_coordinates, indexing="xy"), dim=-1
        )

        def warp_images(field: Tensor) -> Tensor:
            grid = identity_grid + field
            return F.grid_sample(images, grid, padding_mode="border", align_corners=True)

        def compute_loss(field: Tensor) -> Tensor:
            variation = sum(field.diff(dim=axis).abs().mean(dim=(1, 2, 3)) for axis in (1, 2))
            return target.loss(warp_images(field)) - self.smoothness * variation

        initial_field = self.eps * target.noise.uniform(height, width, 2)
        step_sizes = [self.step_share * self.eps] * self.steps
        bounds = (-self.eps, self.eps)
        return warp_images(
            run_sign_gradient_ascent(compute_loss, initial_field, bounds, step_sizes)
        )

"""The L2 projected gradient descent attack."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import normalize_per_image
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register
from rpd_plugin.utils.gradients import compute_gradient


@register("pgd_l2")
@dataclass(frozen=True)
class PGDL2(Attack):
    """Projected gradient descent in L2, with steps of fixed length.

    Attributes:
        step_share: The step size, as a fraction of `eps`.
    """

    version = 1
    norm = "l2"
    family = "l2"
    quick_run_limits: ClassVar[dict[str, Any]] = {"steps": 10}

    eps: float = 0.5
    steps: int = 20
    step_share: float = 0.25

    def perturb(self, target: Target) -> Tensor:
        def compute_loss(images: Tensor) -> Tensor:
            # Evaluated after quantization, which alone can undo a perturbation this small.
            return target.loss(target.quantize_if_required(images))

        step_size = self.step_share * self.eps
        images = target.images
        for step in range(self.steps):
            if step == 0:
                gradient = target.compute_clean_gradient(compute_loss)
            else:
                gradient = compute_gradient(compute_loss, images)
            perturbation = images - target.images + step_size * normalize_per_image(gradient)
            images = (target.images + perturbation.renorm(2, 0, self.eps)).clamp(0, 1)
        return images

"""The L∞ projected gradient descent attack."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import get_linf_bounds, run_sign_gradient_ascent
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register


@register("pgd")
@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent in L∞ from a random start (Madry et al. 2018).

    Attributes:
        step_share: The step size, as a fraction of `eps`.
        momentum: The decay of the accumulated gradients. 0 disables it.
    """

    version = 2
    quick_run_limits: ClassVar[dict[str, Any]] = {"steps": 10}

    eps: float = 8 / 255
    steps: int = 20
    step_share: float = 0.25
    momentum: float = 0.0

    def perturb(self, target: Target) -> Tensor:
        start = target.images + self.eps * target.noise.uniform(*target.images.shape[1:])
        step_sizes = [self.step_share * self.eps] * self.steps
        bounds = get_linf_bounds(target.images, self.eps)
        return run_sign_gradient_ascent(target.loss, start, bounds, step_sizes, self.momentum)

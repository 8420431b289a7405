"""The fast gradient sign method."""

from dataclasses import dataclass

from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import get_linf_bounds, run_sign_gradient_ascent
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register


@register("fgsm")
@dataclass(frozen=True)
class FGSM(Attack):
    """One signed-gradient step of the full L∞ budget (Goodfellow et al. 2015)."""

    version = 1

    eps: float = 8 / 255

    def perturb(self, target: Target) -> Tensor:
        bounds = get_linf_bounds(target.images, self.eps)
        gradient = target.compute_clean_gradient(target.loss)
        return run_sign_gradient_ascent(
            target.loss, target.images, bounds, [self.eps], initial_gradient=gradient
        )

"""The momentum iterative fast gradient sign method."""

from dataclasses import dataclass

from rpd_plugin.attacks.pgd import PGD
from rpd_plugin.registry import register


@register("mifgsm")
@dataclass(frozen=True)
class MIFGSM(PGD):
    """PGD with momentum on L1-normalized gradients (Dong et al. 2018)."""

    version = 2

    momentum: float = 1.0

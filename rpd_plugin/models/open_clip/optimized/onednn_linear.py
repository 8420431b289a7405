"""A linear layer that uses the fastest library for frozen float32 weights.

torch dispatches matrix products to MKL, which runs at half speed on AMD CPUs with AVX-512.
oneDNN, which torch also ships, uses the full vector width on every vendor's CPUs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_AVX512_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, dim: int = -1) -> Tensor:
    """Return `F.linear(x, weight, bias)` applied along dimension `dim` of `x`."""
    # An exported program must run on any device and CPU.
    uses_onednn = _HAS_AVX512_ONEDNN and not torch.compiler.is_exporting()
    if uses_onednn and x.is_cpu and x.dtype == torch.float32 and not weight.requires_grad:
        return _OneDnnLinearFunction.apply(x, weight, bias, dim)
    return F.linear(x.movedim(dim, -1), weight, bias).movedim(-1, dim)


class _OneDnnLinearFunction(torch.autograd.Function):
    """oneDNN's linear kernel, differentiable with respect to its input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dim: int) -> Tensor:
        ctx.weight = weight
        ctx.dim = dim
        y = torch.ops.mkldnn._linear_pointwise(x.movedim(dim, -1), weight, bias, "none", [], "")
        return y.movedim(-1, dim).detach()  # autograd forbids in-place operations on a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return apply_linear(gradient, ctx.weight.T, dim=ctx.dim), None, None, None

"""The vision transformer with float8 (E4M3) products, forward and backward, for CUDA.

Weights are scaled per output channel, and activations and gradients per token. Attention and
the patch embedding are in bfloat16, and the residual stream is in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.models.open_clip.optimized.compilation import run_compiled_block
from rpd_plugin.models.open_clip.optimized.vit import LayerWeights, OptimizedViT, get_block_weights

_DTYPE = torch.float8_e4m3fn
_MAX_VALUE = torch.finfo(_DTYPE).max
_DIMENSION_MULTIPLE = 16  # CUDA's float8 product requires it of both dimensions of a weight


def supports_vit(visual: Any) -> bool:
    """Return whether the shapes of the linear layers of `visual` allow float8 products."""
    weight = get_block_weights(visual)[0].mlp_in[0]
    return all(length % _DIMENSION_MULTIPLE == 0 for length in weight.shape)


def build_vit(visual: Any) -> OptimizedViT:
    """Return open_clip's vision transformer `visual` with its linear layers in float8."""
    blocks = [block.convert_linear_layers(_quantize_layer) for block in get_block_weights(visual)]
    patch_weight = visual.conv1.weight.flatten(1).bfloat16()
    return OptimizedViT(visual, blocks, patch_weight, _apply_float8_linear, run_compiled_block)


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return `matrix` in row-major float8, and the scale of each row, of shape (rows, 1)."""
    matrix = matrix.float().contiguous()
    scale = (matrix.abs().amax(dim=1, keepdim=True) / _MAX_VALUE).clamp_min(1e-36)
    return (matrix / scale).to(_DTYPE), scale


def multiply_float8(rows: Tensor, row_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Return `rows @ weight.T` in bfloat16, given the results of `quantize_rows` for both."""
    recipe = F.ScalingType.RowWise
    return F.scaled_mm(rows, weight.T, row_scale, recipe, scale.view(1, -1), recipe)


def _quantize_layer(weight: Tensor, bias: Tensor) -> LayerWeights:
    """Quantize `weight` for both directions, and return the weights of `_apply_float8_linear`."""
    return *quantize_rows(weight), *quantize_rows(weight.T), bias.bfloat16()


def _quantize_and_multiply(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Return `x @ weight.T` with `x` quantized per token."""
    product = multiply_float8(*quantize_rows(x.flatten(0, -2)), weight, scale)
    return product.view(*x.shape[:-1], -1)


class _Float8LinearFunction(torch.autograd.Function):
    """A frozen linear map whose forward and backward products are both in float8."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        forward_weight: Tensor,
        forward_scale: Tensor,
        backward_weight: Tensor,
        backward_scale: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(backward_weight, backward_scale)
        ctx.input_dtype = x.dtype
        return _quantize_and_multiply(x, forward_weight, forward_scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input_gradient = _quantize_and_multiply(gradient, *ctx.saved_tensors)
        return input_gradient.to(ctx.input_dtype), None, None, None, None


def _apply_float8_linear(x: Tensor, weights: LayerWeights) -> Tensor:
    """Apply the layer that `_quantize_layer` returned as `weights` to the last axis of `x`."""
    *matrices_and_scales, bias = weights
    return _Float8LinearFunction.apply(x, *matrices_and_scales) + bias

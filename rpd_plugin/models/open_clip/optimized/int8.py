"""The vision transformer in 8-bit integers, forward and backward, for x86 CPUs.

Weights are scaled per output channel and activations per token. A few outlier channels would
take up the whole integer range, so two orthogonal transforms distribute them over all channels:
the residual stream is rotated, and the inputs of output projections are mixed in groups of four.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from rpd_plugin.models.open_clip.optimized.compilation import run_compiled_block
from rpd_plugin.models.open_clip.optimized.vit import (
    BlockWeights,
    LayerWeights,
    OptimizedViT,
    get_block_weights,
)

# Packed weights and their zero points. They cannot be inputs of a compiled graph, so they are
# looked up by the address of their scale tensor, which can.
_packed_weights: dict[int, tuple[Tensor, Tensor]] = {}


def is_supported() -> bool:
    """Return whether this CPU and this build of torch have oneDNN's int8 kernels."""
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.onednn, "qlinear_pointwise")
    )


def get_weight_bits() -> int:
    """Return 8 with VNNI, else 7: pairs of products are then summed in 16 bits and can overflow."""
    return 8 if torch.cpu.get_capabilities().get("avx512_vnni") else 7


def build_vit(visual: Any) -> OptimizedViT:
    """Return open_clip's vision transformer `visual` with its blocks quantized."""
    rotation = _create_mean_preserving_rotation(visual.conv1.out_channels).to(visual.proj.device)
    blocks = [
        BlockWeights(
            attention_norm=(),
            attention_in=_quantize_input_layer(block.attention_norm, block.attention_in, rotation),
            attention_out=_quantize_output_layer(block.attention_out, rotation),
            mlp_norm=(),
            mlp_in=_quantize_input_layer(block.mlp_norm, block.mlp_in, rotation),
            mlp_out=_quantize_output_layer(block.mlp_out, rotation),
        )
        for block in get_block_weights(visual)
    ]
    # The patch embedding stays in float32. Quantizing it lowers the cosine similarity between
    # this gradient and float32's from 0.98 to 0.87.
    patch_weight = visual.conv1.weight.flatten(1)
    return OptimizedViT(
        visual, blocks, patch_weight, _apply_int8_linear, run_compiled_block, rotation
    )


def _quantize_input_layer(
    norm: LayerWeights, layer: LayerWeights, rotation: Tensor
) -> LayerWeights:
    """Quantize a `layer` that reads the rotated stream, with `norm`'s affine map folded in."""
    norm_weight, norm_bias = norm
    weight, bias = layer
    folded_weight = (weight * norm_weight) @ rotation
    return _quantize_layer(folded_weight, bias + weight @ norm_bias, mix_inputs=False)


def _quantize_output_layer(layer: LayerWeights, rotation: Tensor) -> LayerWeights:
    """Quantize a `layer` whose output is added to the rotated residual stream."""
    weight, bias = layer
    mix_inputs = weight.shape[1] % 4 == 0
    return _quantize_layer(rotation.T @ weight, bias @ rotation, mix_inputs=mix_inputs)


def _quantize_layer(weight: Tensor, bias: Tensor, *, mix_inputs: bool) -> LayerWeights:
    """Pack `weight` for both directions, and return the weights of `_apply_int8_linear`."""
    forward_scale, forward_row_sums = pack_weight(_mix_quarters(weight) if mix_inputs else weight)
    backward_scale, backward_row_sums = pack_weight(weight.T)
    return forward_scale, forward_row_sums, backward_scale, backward_row_sums, bias, mix_inputs


def _create_mean_preserving_rotation(width: int) -> Tensor:
    """Return a fixed random rotation that preserves the all-ones vector.

    It has shape (width, width) and commutes with layer normalization.
    """
    generator = torch.Generator().manual_seed(0)
    columns = torch.randn(2, width, width, generator=generator, device="cpu", dtype=torch.float64)
    columns[:, :, 0] = 1
    first_basis, second_basis = torch.linalg.qr(columns).Q
    return (first_basis @ second_basis.T).float()


def _mix_quarters(x: Tensor) -> Tensor:
    """Apply an orthogonal 4×4 matrix to the four quarters of the last dimension of `x`."""
    quarters = x.unflatten(-1, (4, -1))
    first, second, third, fourth = quarters.unbind(-2)
    return (quarters - (first + second + third + fourth).unsqueeze(-2) / 2).flatten(-2)


def pack_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize and pack `weight`, of shape (outputs, inputs), for `multiply_int8`.

    Returns:
        The scale of each row, which is also the handle of the packed matrix, and the sum of each
        row after rounding. Both have shape (outputs,).
    """
    scale = weight.abs().amax(dim=1).clamp_min(1e-12) / (2 ** (get_weight_bits() - 1) - 1)
    rounded = (weight / scale[:, None]).round().contiguous()
    _packed_weights[scale.data_ptr()] = _pack_matrix(rounded.to(torch.int8))
    weakref.finalize(scale, _packed_weights.pop, scale.data_ptr())
    return scale, rounded.sum(dim=1) * scale


def _pack_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 `matrix` in oneDNN's layout, and the zero point of each row."""
    packed = torch.ops.onednn.qlinear_prepack(matrix, [1024, matrix.shape[1]])
    return packed, matrix.new_zeros(len(matrix), dtype=torch.int64)


@torch.library.custom_op("rpd_plugin::int8_product", mutates_args=())
def multiply_int8(quantized_rows: Tensor, scale: Tensor) -> Tensor:
    """Multiply uint8 `quantized_rows` (rows, inputs) by the packed matrix whose handle is `scale`.

    The result is float32, of shape (rows, outputs).
    """
    packed, zero_points = _packed_weights[scale.data_ptr()]
    return torch.ops.onednn.qlinear_pointwise(
        quantized_rows,
        1.0,
        0,
        packed,
        scale,
        zero_points,
        None,
        1.0,
        0,
        torch.float32,
        "none",
        [],
        "",
    )


@multiply_int8.register_fake
def _infer_product_shape(quantized_rows: Tensor, scale: Tensor) -> Tensor:
    """Return an empty tensor with the shape of `multiply_int8`'s result, for tracing."""
    return scale.new_empty(quantized_rows.shape[0], scale.shape[0])


def _quantize_and_multiply(x: Tensor, scale: Tensor, row_sums: Tensor) -> Tensor:
    """Return `x @ weight.T` with `x` quantized per token, given `pack_weight(weight)`."""
    rows = x.flatten(0, -2)
    minimum = rows.amin(1, keepdim=True).clamp_max(0)
    maximum = rows.amax(1, keepdim=True).clamp_min(0)
    step_size = ((maximum - minimum) / 254).clamp_min(1e-36)
    zero_point = (-minimum / step_size).ceil()  # an integer, so that zeros are exact
    quantized_rows = (rows * step_size.reciprocal() + (zero_point + 0.5)).to(torch.uint8)
    product = (multiply_int8(quantized_rows, scale) - zero_point * row_sums) * step_size
    return product.view(*x.shape[:-1], -1)


class _Int8LinearFunction(torch.autograd.Function):
    """A frozen linear map whose forward and backward products are both in int8."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        forward_scale: Tensor,
        forward_row_sums: Tensor,
        backward_scale: Tensor,
        backward_row_sums: Tensor,
        mix_inputs: bool,
    ) -> Tensor:
        ctx.save_for_backward(backward_scale, backward_row_sums)
        inputs = _mix_quarters(x) if mix_inputs else x
        return _quantize_and_multiply(inputs, forward_scale, forward_row_sums)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scale, row_sums = ctx.saved_tensors
        return _quantize_and_multiply(gradient, scale, row_sums), None, None, None, None, None


def _apply_int8_linear(x: Tensor, weights: LayerWeights) -> Tensor:
    """Apply the layer that `_quantize_layer` returned as `weights` to the last axis of `x`."""
    *scales_and_row_sums, bias, mix_inputs = weights
    return _Int8LinearFunction.apply(x, *scales_and_row_sums, mix_inputs) + bias

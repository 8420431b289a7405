"""open_clip's vision transformer, optimized for frozen weights.

All precisions use one forward pass. In float32 it reads the model's weights, and saves time by
embedding patches with one matrix product and by computing only the class token in the last
block. The low precisions supply converted weights and their own functions.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from open_clip import transformer
from torch import Tensor, nn
from torch.compiler import is_compiling

from rpd_plugin.models.encoder_output import EncoderOutput
from rpd_plugin.models.open_clip.optimized.onednn_linear import apply_linear

type LayerWeights = tuple[Any, ...]  # (weight, bias), or what a quantized layer needs
type LinearFunction = Callable[[Tensor, LayerWeights], Tensor]

_QUICK_GELU_SCALE = 1.702
_PLAIN_BLOCK_PARAMETERS = {"attn.in_proj_weight", "attn.in_proj_bias"} | {
    f"{layer}.{parameter}"
    for layer in ("ln_1", "ln_2", "attn.out_proj", "mlp.c_fc", "mlp.c_proj")
    for parameter in ("weight", "bias")
}


class BlockWeights(NamedTuple):
    """The weights of one residual block. A norm's are empty if folded into the next layer."""

    attention_norm: LayerWeights
    attention_in: LayerWeights
    attention_out: LayerWeights
    mlp_norm: LayerWeights
    mlp_in: LayerWeights
    mlp_out: LayerWeights

    def convert_linear_layers(self, convert: Callable[[Tensor, Tensor], LayerWeights]) -> Self:
        """Return these weights with each linear layer replaced by `convert(weight, bias)`."""
        names = ("attention_in", "attention_out", "mlp_in", "mlp_out")
        return self._replace(**{name: convert(*getattr(self, name)) for name in names})


class BlockConfig(NamedTuple):
    """The hyperparameters that all blocks of a transformer have in common."""

    head_count: int
    norm_eps: float
    uses_quick_gelu: bool


def is_plain_vit(visual: Any) -> bool:
    """Return whether `OptimizedViT` reproduces the vision tower `visual`."""
    if type(visual) is not transformer.VisionTransformer:
        return False
    sizes = zip(visual.image_size, visual.patch_size, strict=True)
    return (
        visual.attn_pool is None
        and visual.pool_type == "tok"
        and visual.proj is not None
        and visual.conv1.bias is None
        and all(image_side % patch_side == 0 for image_side, patch_side in sizes)
        and all(map(_is_plain_block, visual.transformer.resblocks))
    )


def _is_plain_block(block: Any) -> bool:
    """Return whether `run_block` reproduces open_clip's residual `block`."""
    return (
        type(block) is transformer.ResidualAttentionBlock
        and {name for name, _ in block.named_parameters()} == _PLAIN_BLOCK_PARAMETERS
        and isinstance(block.mlp.gelu, transformer.QuickGELU | nn.GELU)
        and getattr(block.mlp.gelu, "approximate", "none") == "none"
    )


def get_block_weights(visual: Any) -> list[BlockWeights]:
    """Return the float32 weights of each block of `visual`, without copying them."""
    return [
        BlockWeights(
            (block.ln_1.weight, block.ln_1.bias),
            (block.attn.in_proj_weight, block.attn.in_proj_bias),
            (block.attn.out_proj.weight, block.attn.out_proj.bias),
            (block.ln_2.weight, block.ln_2.bias),
            (block.mlp.c_fc.weight, block.mlp.c_fc.bias),
            (block.mlp.c_proj.weight, block.mlp.c_proj.bias),
        )
        for block in visual.transformer.resblocks
    ]


def _apply_float_linear(x: Tensor, weights: LayerWeights) -> Tensor:
    """Apply a (weight, bias) pair to the last dimension of `x`, in the weight's dtype."""
    weight, bias = weights
    return apply_linear(x.to(weight.dtype), weight, bias)


def _apply_layer_norm(x: Tensor, weights: LayerWeights, eps: float) -> Tensor:
    """Normalize the last dimension of `x`, with no affine map if `weights` is empty."""
    weight, bias = weights or (None, None)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def run_block(
    x: Tensor,
    weights: BlockWeights,
    config: BlockConfig,
    linear: LinearFunction,
    class_token_only: bool = False,
) -> Tensor:
    """Apply one residual block to `x`, of shape (N, tokens, width), using `linear` for its layers.

    The result has the shape of `x`, or (N, 1, width) with `class_token_only`.
    """
    image_count, token_count, _ = x.shape
    normalized = _apply_layer_norm(x, weights.attention_norm, config.norm_eps)
    projections = linear(normalized, weights.attention_in)
    projections = projections.view(image_count, token_count, 3, config.head_count, -1)
    query, key, value = (projection.transpose(1, 2) for projection in projections.unbind(2))
    if class_token_only:
        x = x[:, :1]
        query = query[:, :, :1]
    attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    x = x + linear(attended, weights.attention_out)
    normalized = _apply_layer_norm(x, weights.mlp_norm, config.norm_eps)
    if config.uses_quick_gelu and linear is _apply_float_linear and not is_compiling():
        return _add_quick_gelu_mlp(x, normalized, weights)
    hidden = linear(normalized, weights.mlp_in)
    hidden = (
        hidden * torch.sigmoid(_QUICK_GELU_SCALE * hidden)
        if config.uses_quick_gelu
        else F.gelu(hidden)
    )
    return x + linear(hidden, weights.mlp_out)


def _add_quick_gelu_mlp(x: Tensor, normalized: Tensor, weights: BlockWeights) -> Tensor:
    """Return `x` plus the MLP of `normalized`, as silu(s · h) / s = h · sigmoid(s · h).

    The scale s is applied to the MLP's input and output, so the hidden layer, which is four times
    as wide, takes one kernel in each direction.
    """
    (in_weight, in_bias), (out_weight, out_bias) = weights.mlp_in, weights.mlp_out
    scale = _QUICK_GELU_SCALE
    hidden = F.silu(_apply_float_linear(scale * normalized, (in_weight, scale * in_bias)))
    return x.add(_apply_float_linear(hidden, (out_weight, scale * out_bias)), alpha=1 / scale)


@dataclass(frozen=True)
class OptimizedViT:
    """A faster equivalent of a frozen vision transformer, in one precision.

    Attributes:
        visual: open_clip's tower, which supplies the embeddings, outer norms and projection.
        blocks: The weights of each block, in the format that `linear` takes.
        patch_weight: Shape (width, 3 · patch height · patch width).
        linear: Applies one linear layer of a block.
        block_function: `run_block`, or a compiled equivalent.
        rotation: The basis, of shape (width, width), in which `blocks` take the residual stream.
    """

    visual: Any
    blocks: Sequence[BlockWeights]
    patch_weight: Tensor
    linear: LinearFunction = _apply_float_linear
    block_function: Callable[..., Tensor] = run_block
    rotation: Tensor | None = None

    @classmethod
    def from_open_clip(cls, visual: Any) -> Self:
        """Return the float32 equivalent of `visual`, which uses its weights without a copy."""
        return cls(visual, get_block_weights(visual), visual.conv1.weight.flatten(1))

    def __call__(self, pixels: Tensor, layers: Collection[int] = ()) -> EncoderOutput:
        """Encode preprocessed `pixels`, with the patch tokens of the blocks in `layers`."""
        first_block = self.visual.transformer.resblocks[0]
        uses_quick_gelu = isinstance(first_block.mlp.gelu, transformer.QuickGELU)
        config = BlockConfig(first_block.attn.num_heads, first_block.ln_1.eps, uses_quick_gelu)
        x = self._embed_patches(pixels)
        layer_tokens = {}
        last_index = len(self.blocks) - 1
        for index, block in enumerate(self.blocks[:last_index]):
            x = self.block_function(x, block, config, self.linear)
            if index in layers:
                layer_tokens[index] = self._undo_rotation(x[:, 1:])
        if last_index in layers:
            tokens = self.block_function(x, self.blocks[last_index], config, self.linear)
            layer_tokens[last_index] = self._undo_rotation(tokens[:, 1:])
        x = run_block(x, self.blocks[last_index], config, self.linear, class_token_only=True)
        embedding = self.visual.ln_post(self._undo_rotation(x[:, 0])) @ self.visual.proj
        return EncoderOutput(embedding, layer_tokens)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        """Return the first block's input, of shape (N, 1 + patches, width)."""
        visual = self.visual
        patch_height, patch_width = visual.patch_size
        patches = pixels.to(self.patch_weight.dtype).unflatten(3, (-1, patch_width))
        patches = patches.unflatten(2, (-1, patch_height)).permute(0, 2, 4, 1, 3, 5)
        x = apply_linear(patches.flatten(3).flatten(1, 2), self.patch_weight)
        x = torch.cat([visual.class_embedding.expand(x.shape[0], 1, -1), x], dim=1)
        x = visual.ln_pre(x + visual.positional_embedding)
        return x if self.rotation is None else x @ self.rotation

    def _undo_rotation(self, x: Tensor) -> Tensor:
        """Return the residual stream `x` in the model's original basis."""
        return x if self.rotation is None else x @ self.rotation.T

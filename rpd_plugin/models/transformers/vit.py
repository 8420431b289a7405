"""The vision tower of a `CLIPModel` under open_clip's attribute names, for `OptimizedViT`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from open_clip.transformer import QuickGELU
from torch import Tensor, nn
lazy import transformers

from rpd_plugin.models.open_clip.optimized.onednn_linear import apply_linear
from rpd_plugin.models.open_clip.optimized.vit import LayerWeights, OptimizedViT

_ACTIVATIONS = {"gelu": nn.GELU(), "quick_gelu": QuickGELU()}
_PARAMETERS_PER_BLOCK = 16  # the weight and bias of two norms and six linear layers


def is_plain_vit(model: Any) -> bool:
    """Return whether `OptimizedViT` reproduces the image embeddings of `model`."""
    config = model.config.vision_config
    return (
        type(model) is transformers.CLIPModel
        and config.hidden_act in _ACTIVATIONS
        and config.image_size % config.patch_size == 0
        # An adapter, such as LoRA, replaces linear layers.
        and type(model.visual_projection) is nn.Linear
        and all(
            len(list(block.parameters())) == _PARAMETERS_PER_BLOCK
            for block in model.vision_model.encoder.layers
        )
    )


def create_float32_vit(model: Any) -> OptimizedViT:
    """Return the float32 equivalent of the vision tower of `model`, with no weight copied."""
    tower = OptimizedViT.from_open_clip(view_as_open_clip(model, join=list))
    return replace(tower, linear=_apply_split_linear)


def view_as_open_clip(model: Any, join: Callable[[list[Tensor]], Any] = torch.cat) -> Any:
    """Return the attributes of open_clip's `VisionTransformer` that `OptimizedViT` reads.

    Args:
        model: A `CLIPModel` for which `is_plain_vit` holds.
        join: Combines the query, key and value tensors, which open_clip stores as one.
    """
    tower = model.vision_model
    activation = _ACTIVATIONS[tower.config.hidden_act]
    blocks = [
        SimpleNamespace(
            ln_1=block.layer_norm1,
            attn=_AttentionView(block.self_attn, join),
            ln_2=block.layer_norm2,
            mlp=SimpleNamespace(c_fc=block.mlp.fc1, gelu=activation, c_proj=block.mlp.fc2),
        )
        for block in tower.encoder.layers
    ]
    return SimpleNamespace(
        conv1=tower.embeddings.patch_embedding,
        patch_size=tower.embeddings.patch_embedding.kernel_size,
        class_embedding=tower.embeddings.class_embedding,
        positional_embedding=tower.embeddings.position_embedding.weight,
        ln_pre=tower.pre_layrnorm,
        transformer=SimpleNamespace(resblocks=blocks),
        ln_post=tower.post_layernorm,
        proj=model.visual_projection.weight.T,
    )


@dataclass(frozen=True)
class _AttentionView:
    """A `CLIPAttention` whose input projections are joined on access, so that no copy is kept."""

    attention: Any
    join: Callable[[list[Tensor]], Any]

    @property
    def num_heads(self) -> int:
        return self.attention.num_heads

    @property
    def in_proj_weight(self) -> Any:
        return self.join([layer.weight for layer in self._list_input_layers()])

    @property
    def in_proj_bias(self) -> Any:
        return self.join([layer.bias for layer in self._list_input_layers()])

    @property
    def out_proj(self) -> nn.Linear:
        return self.attention.out_proj

    def _list_input_layers(self) -> list[nn.Linear]:
        return [self.attention.q_proj, self.attention.k_proj, self.attention.v_proj]


def _apply_split_linear(x: Tensor, weights: LayerWeights) -> Tensor:
    """Apply a (weight, bias) pair, or a pair of lists whose outputs are concatenated."""
    if isinstance(weights[0], Tensor):
        return apply_linear(x, *weights)
    return torch.cat([apply_linear(x, *layer) for layer in zip(*weights, strict=True)], dim=-1)

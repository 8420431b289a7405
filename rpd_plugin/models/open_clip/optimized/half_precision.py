"""The vision transformer with 16-bit products and a float32 residual stream, for CUDA."""

from typing import Any

import torch

from rpd_plugin.models.open_clip.optimized.compilation import run_compiled_block
from rpd_plugin.models.open_clip.optimized.vit import OptimizedViT, get_block_weights


def build_vit(visual: Any, dtype: torch.dtype) -> OptimizedViT:
    """Return open_clip's vision transformer `visual` with its linear layers in `dtype`."""
    blocks = [
        block.convert_linear_layers(lambda weight, bias: (weight.to(dtype), bias.to(dtype)))
        for block in get_block_weights(visual)
    ]
    patch_weight = visual.conv1.weight.flatten(1).to(dtype)
    return OptimizedViT(visual, blocks, patch_weight, block_function=run_compiled_block)

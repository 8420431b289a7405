"""open_clip's ResNet in float32, optimized for frozen weights.

Each batch norm is fused with the convolution before it, the memory format is channels-last, and
the attention pool computes only the token that it returns.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from open_clip.modified_resnet import ModifiedResNet
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from rpd_plugin.models.encoder_output import EncoderOutput
from rpd_plugin.models.open_clip.optimized.onednn_linear import apply_linear


def is_plain_resnet(visual: Any) -> bool:
    """Return whether `OptimizedResNet` reproduces the vision tower `visual`."""
    return type(visual) is ModifiedResNet


class _FusedConvBatchNorm:
    """A convolution without bias and the batch norm after it, as one convolution."""

    def __init__(self, conv: Any, norm: Any) -> None:
        weight, self.bias = fuse_conv_bn_weights(
            conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.stride = conv.stride
        self.padding = conv.padding

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight.shape[2:] == (1, 1):  # conv2d would dispatch a small batch to MKL
            return apply_linear(x, self.weight.flatten(1), self.bias, dim=1)
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


def _fuse_convolutions(module: Any) -> list[_FusedConvBatchNorm]:
    """Return the three convolutions of a stem or bottleneck, each fused with its batch norm."""
    return [
        _FusedConvBatchNorm(module.conv1, module.bn1),
        _FusedConvBatchNorm(module.conv2, module.bn2),
        _FusedConvBatchNorm(module.conv3, module.bn3),
    ]


class _Bottleneck(NamedTuple):
    """A residual block that downsamples by average pooling."""

    convolutions: list[_FusedConvBatchNorm]
    shortcut: _FusedConvBatchNorm | None
    stride: int

    @classmethod
    def from_open_clip(cls, block: Any) -> Self:
        """Return the fused equivalent of open_clip's bottleneck `block`."""
        shortcut = _FusedConvBatchNorm(*block.downsample[1:]) if block.downsample else None
        return cls(_fuse_convolutions(block), shortcut, block.stride)

    def __call__(self, x: Tensor) -> Tensor:
        reduce_conv, spatial_conv, expand_conv = self.convolutions
        residual = spatial_conv(reduce_conv(x).relu_()).relu_()
        if self.stride > 1:
            x = F.avg_pool2d(x, self.stride)
            residual = F.avg_pool2d(residual, self.stride)
        return expand_conv(residual).add_(self.shortcut(x) if self.shortcut else x).relu_()


class OptimizedResNet:
    """A faster equivalent of the frozen `ModifiedResNet` `visual`."""

    def __init__(self, visual: Any) -> None:
        self._stem = _fuse_convolutions(visual)
        stages = visual.layer1, visual.layer2, visual.layer3, visual.layer4
        self._stages = [[_Bottleneck.from_open_clip(block) for block in stage] for stage in stages]
        self._pool = visual.attnpool

    def __call__(self, pixels: Tensor, layers: Collection[int] = ()) -> EncoderOutput:
        """Encode preprocessed `pixels`, with the tokens of `layers`. Layer 0 is the stem."""
        x = pixels.contiguous(memory_format=torch.channels_last)
        for convolution in self._stem:
            x = convolution(x).relu_()
        x = F.avg_pool2d(x, 2)
        layer_tokens = {}
        for index, stage in enumerate([[], *self._stages]):
            for block in stage:
                x = block(x)
            if index in layers:
                layer_tokens[index] = _flatten_to_tokens(x)
        return EncoderOutput(self._apply_attention_pool(_flatten_to_tokens(x)), layer_tokens)

    def _apply_attention_pool(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` of shape (N, tokens, channels) to embeddings of shape (N, D).

        There is one query, so the key projection is applied to it and the value projection to
        the pooled token, instead of both to every token. The softmax cancels the key bias.
        """
        pool = self._pool
        tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], 1) + pool.positional_embedding
        head_shape = (pool.num_heads, -1)
        key_weight = pool.k_proj.weight.unflatten(0, head_shape)
        value_weight = pool.v_proj.weight.unflatten(0, head_shape)
        query = pool.q_proj(tokens[:, 0]).unflatten(1, head_shape)
        projected_query = torch.einsum("nhd,hdc->nhc", query, key_weight)
        pooled = (projected_query @ tokens.mT * query.shape[-1] ** -0.5).softmax(-1) @ tokens
        value = torch.einsum("nhc,hdc->nhd", pooled, value_weight)
        return pool.c_proj(value.flatten(1) + pool.v_proj.bias)


def _flatten_to_tokens(feature_maps: Tensor) -> Tensor:
    """Return a view of `feature_maps` (N, C, H, W) with shape (N, H·W, C)."""
    return feature_maps.flatten(2).mT

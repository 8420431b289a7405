"""The `Backbone` for open_clip models, which selects the fastest implementation of the tower."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, override

import torch
from torch import Tensor

from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.models.base import hash_weights
from rpd_plugin.models.encoder_output import Encoder, EncoderOutput
from rpd_plugin.models.open_clip.config import canonicalize_model_config, describe_tokenizer
from rpd_plugin.models.open_clip.optimized.resnet import OptimizedResNet, is_plain_resnet
from rpd_plugin.models.open_clip.optimized.vit import OptimizedViT, is_plain_vit
from rpd_plugin.models.open_clip.text_encoder import embed_tokens
from rpd_plugin.models.optimized_backbone import OptimizedBackbone
from rpd_plugin.models.preprocessing import Preprocessor


class OpenClipBackbone(OptimizedBackbone):
    """An open_clip model, frozen and in evaluation mode.

    Args:
        name: The name that it was loaded by.
        clip: The open_clip model.
        tokenizer: Maps P prompts to token ids of shape (P, context length).
        model_config: The open_clip config that `clip` was built from, with overrides applied.
    """

    def __init__(
        self,
        name: str,
        clip: Any,
        tokenizer: Callable[[list[str]], Tensor],
        model_config: Mapping[str, Any],
    ) -> None:
        super().__init__(name, _create_preprocessor(clip.visual.preprocess_cfg))
        self.clip = clip.requires_grad_(False)
        self.tokenizer = tokenizer
        self._model_config = model_config
        self._is_plain_vit = is_plain_vit(clip.visual)
        self._optimized_resnets: dict[torch.device, OptimizedResNet] = {}
        self.eval()

    @property
    @override
    def device(self) -> torch.device:
        return self.clip.logit_scale.device

    @cached_property
    @override
    def depth(self) -> int:
        if self._is_plain_vit:
            return len(self.clip.visual.transformer.resblocks)
        pixels = torch.zeros(1, 3, *self.preprocess.size, device=self.device)
        return len(self._compute_intermediates(pixels)["image_intermediates"])

    @property
    @override
    def logit_scale(self) -> Tensor:
        return self.clip.logit_scale.exp()

    @property
    @override
    def logit_bias(self) -> Tensor | None:
        return getattr(self.clip, "logit_bias", None)

    @cached_property
    @override
    def weights_digest(self) -> str:
        return hash_weights(self.clip)

    @override
    def get_config(self) -> dict[str, Any]:
        return {
            "architecture": canonicalize_model_config(self._model_config),
            "tokenizer": describe_tokenizer(self.tokenizer),
        }

    @override
    def _get_plain_vit(self) -> Any:
        return self.clip.visual if self._is_plain_vit else None

    @override
    def _get_float32_tower(self) -> Encoder:
        if self._is_plain_vit:
            return OptimizedViT.from_open_clip(self.clip.visual)
        if is_plain_resnet(self.clip.visual):
            return self._get_optimized_resnet()
        return self._encode_with_open_clip

    @override
    def _encode_prompts(self, prompts: list[str]) -> Tensor:
        with torch.device("cpu"):
            token_ids = self.tokenizer(prompts)
        return embed_tokens(self.clip, token_ids.to(self.device))

    @torch.inference_mode(False)
    def _get_optimized_resnet(self) -> OptimizedResNet:
        """Return this device's cached ResNet with fused batch norms."""
        if self.device not in self._optimized_resnets:
            self._optimized_resnets[self.device] = OptimizedResNet(self.clip.visual)
        return self._optimized_resnets[self.device]

    def _encode_with_open_clip(self, pixels: Tensor, layers: Collection[int]) -> EncoderOutput:
        """Encode preprocessed `pixels` with open_clip's unmodified vision tower."""
        if not layers:
            return EncoderOutput(self.clip.encode_image(pixels, normalize=False), {})
        output = self._compute_intermediates(pixels)
        feature_maps = output["image_intermediates"]
        layer_tokens = {index: feature_maps[index].flatten(2).transpose(1, 2) for index in layers}
        return EncoderOutput(output["image_features"], layer_tokens)

    def _compute_intermediates(self, pixels: Tensor) -> dict[str, Any]:
        """Return the tower's `forward_intermediates`, or raise `UsageError` if unsupported."""
        try:
            return self.clip.visual.forward_intermediates(pixels)
        except (AttributeError, AssertionError) as error:
            raise UsageError(
                f"backbone {self.name} does not expose intermediate layers "
                f"({format_exception(error)})."
            ) from error


def _create_preprocessor(config: Mapping[str, Any]) -> Preprocessor:
    """Return the `Preprocessor` equivalent to open_clip's `preprocess_cfg`."""
    size = config["size"]
    return Preprocessor(
        size=(size, size) if isinstance(size, int) else (size[0], size[1]),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation="bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        resize_mode=config.get("resize_mode", "shortest"),
        fill=config.get("fill_color", 0) / 255,
    )

"""The `Backbone` for CLIP and SigLIP models in the transformers format."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, Self, override

import torch
import torch.nn.functional as F
from torch import Tensor
lazy import transformers

from rpd_plugin.errors import UsageError
from rpd_plugin.models.base import hash_weights
from rpd_plugin.models.encoder_output import Encoder, EncoderOutput
from rpd_plugin.models.open_clip.config import PROBE_PROMPTS
from rpd_plugin.models.optimized_backbone import OptimizedBackbone
from rpd_plugin.models.transformers import loading, vit
from rpd_plugin.models.transformers.frozen_view import IN_MEMORY_PREFIX, create_frozen_view
from rpd_plugin.models.transformers.preprocessing import create_preprocessor
from rpd_plugin.utils.hashing import hash_values


class TransformersBackbone(OptimizedBackbone):
    """A frozen `CLIPModel` or `SiglipModel` in float32, with its image processor and tokenizer."""

    def __init__(self, name: str, model: Any, image_processor: Any, tokenizer: Any) -> None:
        super().__init__(name, create_preprocessor(image_processor))
        image_size = model.config.vision_config.image_size
        if self.preprocess.size != (image_size, image_size):
            raise UsageError(
                f"the processor of {name} must return images of {image_size}×{image_size} px; got "
                f"{self.preprocess.size[0]}×{self.preprocess.size[1]}."
            )
        # Without its files, transformers creates a tokenizer that has only special tokens.
        vocabulary_size = model.config.text_config.vocab_size
        if not len(tokenizer.all_special_tokens) < len(tokenizer) <= vocabulary_size:
            raise UsageError(
                f"{name} must have its own tokenizer, of up to {vocabulary_size} tokens; got one "
                f"of {len(tokenizer)}. Save the processor with the model."
            )
        self.model = model
        self.tokenizer = tokenizer
        self._is_siglip = model.config.model_type == "siglip"
        self._is_plain_vit = vit.is_plain_vit(model)
        self.eval()

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Load `transformers:ORG/REPO` or `transformers:DIRECTORY` on the CPU.

        Raises:
            UsageError: If the model is neither CLIP nor SigLIP, or cannot be loaded.
        """
        if (class_name := loading.read_class_name(name)) not in loading.IMAGE_TEXT_CLASS_NAMES:
            raise UsageError(
                f"backbone {name} must be a CLIPModel or a SiglipModel; got a {class_name}."
            )
        image_processor = loading.load_component(transformers.AutoImageProcessor, name)
        # SigLIP's own tokenizer class needs two libraries that its `tokenizer.json` does not.
        has_libraries = (
            transformers.utils.is_sentencepiece_available()
            and transformers.utils.is_protobuf_available()
        )
        reads_json = class_name == "SiglipModel" and not has_libraries
        tokenizer_class = (
            transformers.TokenizersBackend if reads_json else transformers.AutoTokenizer
        )
        tokenizer = loading.load_component(tokenizer_class, name)
        model = loading.load_model(name, getattr(transformers, class_name))
        return cls(name, model, image_processor, tokenizer)

    @classmethod
    def from_pair(cls, model: Any, processor: Any, device: torch.device) -> Self:
        """Wrap a caller's `model` and `processor`, under the name `python:CLASS@FINGERPRINT`.

        Raises:
            UsageError: If they are not a CLIP or SigLIP model and its processor.
        """
        has_parts = hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")
        if not is_image_text_model(model) or not has_parts:
            raise UsageError(
                "a backbone in memory must be (model, processor), a CLIPModel or a SiglipModel "
                f"and its processor; got ({type(model).__name__}, {type(processor).__name__})."
            )
        name = IN_MEMORY_PREFIX + type(model).__name__
        view = create_frozen_view(model, device)
        view.set_attn_implementation("sdpa")  # FlashAttention has no float32 kernel
        backbone = cls(name, view, processor.image_processor, processor.tokenizer)
        backbone.name += f"@{backbone.fingerprint[:12]}"
        return backbone

    @property
    @override
    def device(self) -> torch.device:
        return self.model.logit_scale.device

    @property
    @override
    def depth(self) -> int:
        return len(self.model.vision_model.encoder.layers)

    @property
    @override
    def logit_scale(self) -> Tensor:
        return self.model.logit_scale.exp().squeeze()

    @property
    @override
    def logit_bias(self) -> Tensor | None:
        return self.model.logit_bias.squeeze() if self._is_siglip else None

    @property
    @override
    def uses_quick_gelu(self) -> bool:
        return self.model.config.vision_config.hidden_act == "quick_gelu"

    @cached_property
    @override
    def weights_digest(self) -> str:
        return hash_weights(self.model)

    @override
    def get_config(self) -> dict[str, Any]:
        return {
            "architecture": loading.describe_config(self.model.config),
            "tokenizer": {
                "vocabulary": hash_values(self.tokenizer.get_vocab()),
                "token_ids": self._tokenize(list(PROBE_PROMPTS)).tolist(),
            },
        }

    @override
    def _get_plain_vit(self) -> Any:
        return vit.view_as_open_clip(self.model) if self._is_plain_vit else None

    @override
    def _get_float32_tower(self) -> Encoder:
        if self._is_plain_vit:
            return vit.create_float32_vit(self.model)
        return self._encode_with_transformers

    def _encode_with_transformers(self, pixels: Tensor, layers: Collection[int]) -> EncoderOutput:
        """Encode preprocessed `pixels` with transformers' unmodified vision tower."""
        output = self.model.get_image_features(
            pixels, output_hidden_states=bool(layers), return_dict=True
        )
        first_patch = 0 if self._is_siglip else 1  # SigLIP has no class token
        tokens = {index: output.hidden_states[index + 1][:, first_patch:] for index in layers}
        return EncoderOutput(output.pooler_output, tokens)

    @override
    def _encode_prompts(self, prompts: list[str]) -> Tensor:
        token_ids = self._tokenize(prompts).to(self.device)
        output = self.model.get_text_features(token_ids, return_dict=True)
        return F.normalize(output.pooler_output, dim=1)

    def _tokenize(self, prompts: list[str]) -> Tensor:
        """Return token ids of shape (P, length). Neither model needs an attention mask.

        CLIP is causal. SigLIP attends to the padding, which has a fixed length in its training.
        """
        return self.tokenizer(
            prompts,
            padding="max_length" if self._is_siglip else "longest",
            padding_side="right",
            truncation=True,
            max_length=self.model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )["input_ids"]


def is_image_text_model(model: Any) -> bool:
    """Return whether `model` is a `CLIPModel` or a `SiglipModel`."""
    return isinstance(model, transformers.CLIPModel | transformers.SiglipModel)

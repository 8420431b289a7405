"""Running any vision tower under autocast, and keeping float16 gradients in range."""

import logging
from collections.abc import Collection

import torch
from torch import Tensor

from rpd_plugin.errors import format_exception
from rpd_plugin.models.encoder_output import Encoder, EncoderOutput
from rpd_plugin.models.open_clip.optimized.compilation import call_compiled, compile_function
from rpd_plugin.utils.gradients import call_with_isolated_backward

logger = logging.getLogger(__name__)


class AutocastTower:
    """Runs the float32 `tower` under autocast to `dtype`, and returns float32 outputs.

    A pass that returns only the embedding is compiled. If `torch.compile` cannot trace the
    tower as one graph, it runs eagerly in the same precision.
    """

    def __init__(self, tower: Encoder, dtype: torch.dtype) -> None:
        self._tower = tower
        self._dtype = dtype
        self._compiled_embed = compile_function(lambda pixels: tower(pixels, ()).embedding)
        self.is_compiled = True

    def __call__(self, pixels: Tensor, layers: Collection[int] = ()) -> EncoderOutput:
        """Encode preprocessed `pixels`, with the tokens of `layers`."""
        # Cached casts would outlive this call inside a caller's autocast block.
        with torch.autocast(pixels.device.type, self._dtype, cache_enabled=False):
            if self.is_compiled and not layers:
                try:
                    return EncoderOutput(call_compiled(self._compiled_embed, pixels).float(), {})
                except torch._dynamo.exc.TorchDynamoException as error:
                    logger.warning(
                        "torch.compile failed, so the encoder runs eagerly (%s).",
                        format_exception(error),
                    )
                    self.is_compiled = False
            embedding, layer_tokens = self._tower(pixels, layers)
        return EncoderOutput(
            embedding.float(), {index: tokens.float() for index, tokens in layer_tokens.items()}
        )


def encode_with_gradient_scaling(
    encoder: Encoder, images: Tensor, layers: Collection[int]
) -> EncoderOutput:
    """Return `encoder(images, layers)`, with a backward pass that is rescaled for each image.

    Without it, the gradient of a saturated or a very large loss leaves the range of float16.
    """
    indices = sorted(layers)
    shapes: list[torch.Size] = []

    def encode_flattened(batch: Tensor) -> Tensor:
        embedding, layer_tokens = encoder(batch, layers)
        outputs = [embedding, *(layer_tokens[index] for index in indices)]
        shapes[:] = [output.shape[1:] for output in outputs]
        return torch.cat([output.flatten(1) for output in outputs], dim=1)

    flattened = call_with_isolated_backward(encode_flattened, images)
    parts = flattened.split([shape.numel() for shape in shapes], dim=1)
    embedding, *tokens = (
        part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)
    )
    return EncoderOutput(embedding, dict(zip(indices, tokens, strict=True)))

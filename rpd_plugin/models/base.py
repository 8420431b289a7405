"""The interface of a backbone: a frozen image-text model that embeds images and prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, Self

import torch
from torch import Tensor, nn

from rpd_plugin.errors import UsageError
from rpd_plugin.models.encoder_output import EncoderOutput
from rpd_plugin.models.preprocessing import Preprocessor
from rpd_plugin.utils.hashing import hash_arrays, hash_values
from rpd_plugin.utils.precision import Precision, PrecisionPolicy

_PROMPT_BATCH_SIZE = 64


def hash_weights(module: nn.Module) -> str:
    """Return the digest of the keys and bytes of `module.state_dict()`. Guards store it."""
    digests = []
    for key, tensor in sorted(module.state_dict().items()):
        tensor_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        digests.append((key, hash_arrays(tensor_bytes.numpy())))
    return hash_values(digests)


class Backbone(nn.Module, ABC):
    """A frozen image-text model with its preprocessing. Each model library has one subclass.

    Attributes:
        name: The name that it was loaded by, such as `ViT-B-32:openai`.
        preprocess: The differentiable resizing and normalization that `encode` applies.
        passes: The number of images encoded so far.
        on_encode: An optional callback that receives the image count of each `encode` call.
    """

    def __init__(self, name: str, preprocess: Preprocessor) -> None:
        super().__init__()
        self.name = name
        self.preprocess = preprocess
        self.passes = 0
        self.on_encode: Callable[[int], None] | None = None
        self._text_embeddings: dict[tuple[str, ...], Tensor] = {}

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device that holds the weights."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """The number of intermediate layers that `encode` can return."""

    @property
    @abstractmethod
    def logit_scale(self) -> Tensor:
        """The factor (not its logarithm) that converts a cosine similarity to a logit."""

    @property
    @abstractmethod
    def weights_digest(self) -> str:
        """`hash_weights` of the wrapped model. Guards store it."""

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Return, as JSON values, what determines an embedding besides weights and preprocessing.

        The result covers the architecture and the tokenizer. It must be canonical: independent
        of the model's name, of file paths, of Python names and of the library's version.
        """

    @abstractmethod
    def _encode_images(
        self, images: Tensor, layers: Collection[int], precision: Precision
    ) -> EncoderOutput:
        """Preprocess and encode `images`. The arguments are those of `encode`."""

    @abstractmethod
    def _encode_prompts(self, prompts: list[str]) -> Tensor:
        """Return the L2-normalized embeddings of P `prompts`, of shape (P, D)."""

    @property
    def logit_bias(self) -> Tensor | None:
        """The offset that the model adds to every logit (SigLIP), or None if it has none."""
        return None

    @property
    def batch_size(self) -> int:
        """The number of images to encode in one pass on this device."""
        return 128 if self.device.type == "cuda" else 8

    @property
    def low_precisions(self) -> tuple[Precision, ...]:
        """The precisions besides float32 that `encode` supports on this device."""
        return ()

    @property
    def low_precision(self) -> Precision:
        """The first of `low_precisions`, which `--precision low` selects, or else float32."""
        return next(iter(self.low_precisions), Precision.FLOAT32)

    @property
    def uses_quick_gelu(self) -> bool:
        """Whether any module is named `QuickGELU`. The digests of guard format 1 include this."""
        return any(type(module).__name__ == "QuickGELU" for module in self.modules())

    @cached_property
    def fingerprint(self) -> str:
        """The digest of the architecture, tokenizer, weights and preprocessing."""
        return hash_values(
            {
                "model": self.get_config(),
                "weights": self.weights_digest,
                "preprocessing": self.preprocess.get_config(),
            }
        )

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: batch statistics would make a score depend on its batch."""
        return super().train(False)

    def select_precision(
        self, policy: PrecisionPolicy, *, requires_float32: bool = False
    ) -> Precision:
        """Return the precision that `policy` selects. Only `AUTO` reads `requires_float32`.

        Raises:
            UsageError: If `policy` names a precision that `encode` does not support.
        """
        if not policy.allows_low_precision(requires_float32):
            return Precision.FLOAT32
        if policy in (PrecisionPolicy.AUTO, PrecisionPolicy.LOW):
            return self.low_precision
        self.validate_precision(precision := Precision(policy))
        return precision

    def validate_precision(self, precision: Precision) -> None:
        """Raise `UsageError` unless `encode` supports `precision` on this device."""
        if precision is not Precision.FLOAT32 and precision not in self.low_precisions:
            choices = ", ".join([Precision.FLOAT32, *self.low_precisions])
            raise UsageError(
                f"precision must be one that {self.name} supports on {self.device} ({choices}); "
                f"got {precision}."
            )

    def encode(
        self, images: Tensor, layers: Collection[int] = (), precision: Precision = Precision.FLOAT32
    ) -> EncoderOutput:
        """Preprocess and embed images. The result is differentiable with respect to `images`.

        Args:
            images: Shape (N, 3, H, W), in [0, 1], of any size.
            layers: Indices, in `range(depth)`, of the layers whose tokens are also returned.
            precision: Float32, or one of `low_precisions`.
        """
        if not torch.compiler.is_exporting():  # `len` would fix a dynamic batch size
            self.passes += len(images)
            if self.on_encode:
                self.on_encode(len(images))
        return self._encode_images(images, layers, precision)

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """Return the L2-normalized embeddings of P `prompts`, of shape (P, D). They are cached."""
        # Rounding depends on the batch, so caching single prompts would let earlier calls matter.
        cache = self._text_embeddings
        batches = list(batched(prompts, _PROMPT_BATCH_SIZE, strict=False))
        with torch.inference_mode(False), torch.no_grad():
            for batch in batches:
                if batch not in cache:
                    cache[batch] = self._encode_prompts(list(batch)).cpu()
            return torch.cat([cache[batch] for batch in batches]).to(self.device)

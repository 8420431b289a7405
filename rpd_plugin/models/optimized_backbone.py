"""The low-precision encoders of a backbone, whichever library holds its vision tower."""

from abc import abstractmethod
from collections.abc import Collection
from functools import partial
from typing import Any, override

import torch
from torch import Tensor

from rpd_plugin.models.base import Backbone
from rpd_plugin.models.cuda_graphs import CudaGraphFunction
from rpd_plugin.models.encoder_output import Encoder, EncoderOutput
from rpd_plugin.models.mixed_precision import AutocastTower, encode_with_gradient_scaling
from rpd_plugin.models.open_clip.optimized import float8, half_precision, int8
from rpd_plugin.models.open_clip.optimized.compilation import can_compile
from rpd_plugin.models.preprocessing import Preprocessor
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.precision import Precision

HALF_DTYPES = {Precision.BFLOAT16: torch.bfloat16, Precision.FLOAT16: torch.float16}
# The compute capability from which a GPU has native products, in order of preference.
_MIN_CUDA_CAPABILITIES = {
    Precision.BFLOAT16: (8, 0),
    Precision.FLOAT16: (7, 0),
    Precision.FLOAT8: (8, 9),
}
_MIN_COMPILED_WIDTH = 256  # a narrower transformer gains less than compiling it costs
_MAX_SHORT_SEQUENCE_LENGTH = 64  # tokens


class OptimizedBackbone(Backbone):
    """Runs a plain vision transformer as an `OptimizedViT`, and any other tower under autocast."""

    def __init__(self, name: str, preprocess: Preprocessor) -> None:
        super().__init__(name, preprocess)
        self._low_precision_encoders: dict[tuple[torch.device, Precision], Encoder] = {}

    @abstractmethod
    def _get_plain_vit(self) -> Any:
        """Return the vision tower in open_clip's layout, or None if it is not a plain ViT."""

    @abstractmethod
    def _get_float32_tower(self) -> Encoder:
        """Return the function that encodes preprocessed pixels with the float32 weights."""

    @property
    @override
    def batch_size(self) -> int:
        visual = self._get_plain_vit()
        if visual and len(visual.positional_embedding) <= _MAX_SHORT_SEQUENCE_LENGTH:
            # CPU throughput saturates at about 1,000 tokens per pass.
            return 256 if self.device.type == "cuda" else 25
        return super().batch_size

    @property
    @override
    def low_precisions(self) -> tuple[Precision, ...]:
        visual = self._get_plain_vit()
        if visual and visual.conv1.out_channels < _MIN_COMPILED_WIDTH:
            return ()
        precisions = _list_native_precisions(self.device, visual)
        return precisions if precisions and can_compile(self.device) else ()

    @override
    def _encode_images(
        self, images: Tensor, layers: Collection[int], precision: Precision
    ) -> EncoderOutput:
        if precision is Precision.FLOAT32:
            with enforce_float32(self.device):
                return self._get_float32_tower()(self.preprocess(images), layers)
        key = (self.device, precision)
        if key not in self._low_precision_encoders:
            self.validate_precision(precision)
            self._low_precision_encoders[key] = self._build_encoder(precision)
        return self._low_precision_encoders[key](images, layers)

    @torch.inference_mode(False)
    def _build_encoder(self, precision: Precision) -> Encoder:
        """Return the function that preprocesses and encodes images in a low `precision`."""
        preprocess, tower = self.preprocess, self._build_tower(precision)
        graph = None
        if self.device.type == "cuda" and self._get_plain_vit():
            graph = CudaGraphFunction(lambda x: tower(preprocess.normalize(x), ()).embedding)

        def encode(images: Tensor, layers: Collection[int]) -> EncoderOutput:
            if graph and not layers:
                return EncoderOutput(graph(preprocess.resize(images)), {})
            return tower(preprocess(images), layers)

        is_float16 = precision is Precision.FLOAT16
        return partial(encode_with_gradient_scaling, encode) if is_float16 else encode

    def _build_tower(self, precision: Precision) -> Encoder:
        """Return the vision tower converted to a low `precision`."""
        visual = self._get_plain_vit()
        if visual is None:
            return AutocastTower(self._get_float32_tower(), HALF_DTYPES[precision])
        if precision in HALF_DTYPES:
            return half_precision.build_vit(visual, HALF_DTYPES[precision])
        return float8.build_vit(visual) if precision is Precision.FLOAT8 else int8.build_vit(visual)


def _list_native_precisions(device: torch.device, visual: Any) -> tuple[Precision, ...]:
    """Return the low precisions of `device` for a tower. `visual` is None unless a plain ViT."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        has_float8 = visual is not None and float8.supports_vit(visual)
        return tuple(
            precision
            for precision, min_capability in _MIN_CUDA_CAPABILITIES.items()
            if capability >= min_capability and (has_float8 or precision in HALF_DTYPES)
        )
    if device.type == "cpu" and visual is not None and int8.is_supported():
        return (Precision.INT8 if int8.get_weight_bits() == 8 else Precision.INT8_7BIT,)
    return ()

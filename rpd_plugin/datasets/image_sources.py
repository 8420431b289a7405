"""Conversion of a caller's images, in any representation, to 8-bit RGB pixels."""

from collections.abc import Callable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from rpd_plugin.datasets.color_conversion import convert_to_rgb, validate_image_size
from rpd_plugin.datasets.image_io import open_image
from rpd_plugin.errors import UsageError

_RANGE_TOLERANCE = 1e-4


class ImageSequence:
    """A sequence that returns `decode(sources[index])`, as (H, W, 3) uint8, on every access."""

    def __init__(self, sources: Any, decode: Callable[[Any], np.ndarray] | None = None) -> None:
        self.sources = sources
        self.decode = decode or read_pixels

    @cached_property
    def are_files(self) -> bool:
        """Whether `sources` is a list of paths, for which `decode` must be thread-safe."""
        return isinstance(self.sources, list | tuple) and all(
            isinstance(source, str | PathLike) for source in self.sources
        )

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.decode(self.sources[index])


def parse_encoded_image(image: Any) -> Path | bytes | Image.Image | None:
    """Return `image` as a source for `open_image`, or None if it is of another type."""
    if isinstance(image, str | PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    return image if isinstance(image, Image.Image) else None


def read_pixels(image: Any) -> np.ndarray:
    """Return one image as (H, W, 3) uint8.

    Args:
        image: A path, the content of a file, a Pillow image, or an array or tensor. The last two
            are grayscale or RGB, with channels first or last, and uint8 or floats in [0, 1].

    Raises:
        UsageError: `image` is unreadable, or has another type, shape, dtype or range.
    """
    if (source := parse_encoded_image(image)) is not None:
        with open_image(source) as opened_image:
            return convert_to_rgb(opened_image)
    if isinstance(image, np.ndarray):
        return _convert_array(image, channel_axes=(2, 0))
    if isinstance(image, Tensor):
        tensor = image.float() if image.is_floating_point() else image
        return _convert_array(tensor.numpy(force=True), channel_axes=(0, 2))
    raise UsageError(
        "an image must be a path, bytes, a Pillow image, an array or a tensor; "
        f"got {type(image).__name__}."
    )


def _convert_array(array: np.ndarray, channel_axes: tuple[int, int]) -> np.ndarray:
    """Return `array` as (H, W, 3) uint8. The first of `channel_axes` that fits has the channels."""
    if array.ndim == 2:
        array, channel_axes = array[..., None], (2, 0)
    axes = [axis for axis in channel_axes if array.ndim == 3 and array.shape[axis] in (1, 3)]
    if not axes:
        raise UsageError(f"an image must have shape H×W×3, 3×H×W or H×W; got {array.shape}.")
    array = np.moveaxis(array, axes[0], 2)
    validate_image_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        array = _quantize_array(array)
    return np.ascontiguousarray(np.broadcast_to(array, (*array.shape[:2], 3)))


def _quantize_array(array: np.ndarray) -> np.ndarray:
    """Return floats in [0, 1] as uint8, or raise `UsageError` for any other values."""
    if array.dtype.kind != "f":
        raise UsageError(f"images must be uint8, or floats in [0, 1]; got dtype {array.dtype}.")
    minimum, maximum = array.min(), array.max()
    if not (minimum >= -_RANGE_TOLERANCE and maximum <= 1 + _RANGE_TOLERANCE):
        raise UsageError(
            f"images must be uint8, or floats in [0, 1]; got {array.dtype} in [{minimum:.4g}, "
            f"{maximum:.4g}]. Divide 8-bit values by 255, and do not normalize: the model "
            "normalizes its input."
        )
    return (array.astype(np.float32) * 255).round().astype(np.uint8)

"""Conversion of a caller's images to tensors, and their grouping into encoder passes."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rpd_plugin.datasets.image_sources import parse_encoded_image, read_pixels
from rpd_plugin.datasets.read_ahead import submit_image_files
from rpd_plugin.datasets.renderings import iterate_renderings
from rpd_plugin.utils.batching import MAX_PIXELS_PER_BATCH
from rpd_plugin.utils.image_tensors import array_to_images, validate_images


class Renderings:
    """A caller's images, with each file and Pillow image expanded to all of its renderings.

    Pass it to `iterate_images` once. Its methods then reduce outputs of shape (renderings,) to
    shape (images,).
    """

    def __init__(self, images: Any) -> None:
        self.images = images
        self._counts: list[int] = []  # the number of renderings of each image

    def __iter__(self) -> Iterator[Any]:
        for renderings in _decode_images(_unbatch_images(self.images)):
            self._counts.append(0)
            for rendering in renderings:
                self._counts[-1] += 1
                yield rendering

    def select_max(self, scores: Tensor) -> Tensor:
        """Return the highest of each image's `scores`, differentiably."""
        if max(self._counts, default=1) == 1:
            return scores
        return torch.stack([image_scores.max() for image_scores in scores.split(self._counts)])

    def select_first(self, outputs: Tensor) -> Tensor:
        """Return each image's output for the rendering that a viewer displays."""
        if max(self._counts, default=1) == 1:
            return outputs
        return torch.stack([image_outputs[0] for image_outputs in outputs.split(self._counts)])


def iterate_images(images: Any, device: torch.device) -> Iterator[Tensor]:
    """Yield validated 3×H×W tensors on `device` from one image, a batch or an iterable.

    An image is a path, the content of a file, a Pillow image, or an array or tensor of shape 3×H×W
    or H×W×3. Those are uint8, or floats in [0, 1], which keep their values and gradients.
    """
    if isinstance(images, Renderings) and _is_float_array(images.images):
        images = images.images
    if _is_float_array(images):  # validated once, since that waits for the device
        yield from _validate_floats(images[None] if images.ndim == 3 else images).to(device)
        return
    for image in _unbatch_images(images):
        if _is_float_array(image):
            yield _validate_floats(image[None])[0].to(device)
        else:
            yield array_to_images(read_pixels(image)[None], device)[0]


def group_images[Pixels: (Tensor, np.ndarray)](
    images: Iterable[Pixels], max_batch_size: int
) -> Iterator[list[list[Pixels]]]:
    """Yield the RGB images of each encoder pass, as groups of consecutive images of equal size.

    A pass has at most `max_batch_size` images, and at most `MAX_PIXELS_PER_BATCH` pixels unless
    it is a single image.
    """
    groups: list[list[Pixels]] = []
    image_count = pixel_count = 0
    for image in images:
        image_pixel_count = image.shape[0] * image.shape[1] * image.shape[2] // 3
        if groups and pixel_count + image_pixel_count > MAX_PIXELS_PER_BATCH:
            yield groups
            groups, image_count, pixel_count = [], 0, 0
        if not groups or groups[-1][0].shape != image.shape:
            groups.append([])
        groups[-1].append(image)
        image_count += 1
        pixel_count += image_pixel_count
        if image_count == max_batch_size or pixel_count >= MAX_PIXELS_PER_BATCH:
            yield groups
            groups, image_count, pixel_count = [], 0, 0
    if groups:
        yield groups


def start_decoding(source: Path | bytes) -> Iterator[np.ndarray]:
    """Return the renderings of a file. The first is decoded now, and the others on demand."""
    renderings = iterate_renderings(source)
    return itertools.chain(iter([next(renderings)]), renderings)


def _decode_images(images: Iterable[Any]) -> Iterator[Iterable[Any]]:
    """Yield the renderings of each image. Consecutive files are decoded ahead, in parallel."""
    sources: Iterator[Any] = (
        image if (source := parse_encoded_image(image)) is None else source for image in images
    )
    for are_files, group in itertools.groupby(sources, lambda each: isinstance(each, Path | bytes)):
        if are_files:
            yield from (future.result() for _, future in submit_image_files(start_decoding, group))
        else:
            for image in group:
                yield iterate_renderings(image) if isinstance(image, Image.Image) else [image]


def _validate_floats(images: Any) -> Tensor:
    """Return `validate_images(images)`, with channels that are last moved to dimension 1."""
    if images.ndim == 4 and images.shape[1] != 3 and images.shape[3] == 3:
        images = images.swapaxes(2, 3).swapaxes(1, 2)
    return validate_images(images)


def _unbatch_images(images: Any) -> Iterable[Any]:
    """Return one image, a batch or an iterable as an iterable of images."""
    if isinstance(images, Tensor | np.ndarray):
        return images if images.ndim == 4 else [images]
    is_iterable = isinstance(images, Iterable) and parse_encoded_image(images) is None
    return images if is_iterable else [images]


def _is_float_array(image: Any) -> bool:
    if isinstance(image, Tensor):
        return image.is_floating_point()
    return isinstance(image, np.ndarray) and image.dtype.kind == "f"

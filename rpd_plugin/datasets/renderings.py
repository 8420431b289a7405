"""The different pixels that different decoders produce from one image file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from rpd_plugin.datasets.color_conversion import convert_to_rgb, has_high_bit_depth
from rpd_plugin.datasets.image_io import open_image
from rpd_plugin.errors import UsageError

MAX_FRAMES = 1000


def iterate_renderings(source: Path | bytes | Image.Image) -> Iterator[np.ndarray]:
    """Yield the renderings of every frame as (H, W, 3) uint8. The first is `read_image`'s.

    Raises:
        UsageError: A frame is unreadable, or there are more than `MAX_FRAMES`.
    """
    with open_image(source) as image:
        yield from _render_frame(image)
        # The further frames of a JPEG file are a camera's previews, depth maps and gain maps.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if frame_count > MAX_FRAMES:
            raise UsageError(f"expected at most {MAX_FRAMES:,} frames; got {frame_count:,}.")
        if frame_count == 1:
            return
        initial_index = image.tell()
        try:
            for index in range(frame_count):
                if index != initial_index:
                    image.seek(index)
                    yield from _render_frame(image)
        finally:
            image.seek(initial_index)


def _render_frame(image: Image.Image) -> Iterator[np.ndarray]:
    """Yield the current frame as a viewer displays it, and then as other decoders produce it."""
    yield convert_to_rgb(image)
    if has_high_bit_depth(image):
        # `Image.convert` clips to [0, 255], which reveals values that scaling makes black.
        if 1 < np.median(np.asarray(image)) < 255:
            yield convert_to_rgb(image.convert("L"))
    elif image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        yield convert_to_rgb(image, background=None)  # as open_clip and torchvision do
        yield convert_to_rgb(image, background="black")

"""Conversion of a Pillow image in any mode to 8-bit RGB pixels."""

import numpy as np
from PIL import ExifTags, Image

from rpd_plugin.errors import UsageError

MAX_PIXELS = 64_000_000  # below the size at which Pillow warns of a decompression bomb
MAX_ASPECT_RATIO = 100
_MAX_OVERSHOOT = 0.25  # the fraction of the value range by which resampling may exceed it
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def convert_to_rgb(image: Image.Image, background: str | None = "white") -> np.ndarray:
    """Return `image` as (H, W, 3) uint8, with its EXIF orientation applied.

    Args:
        image: An image in any mode. 16-bit, 32-bit and float values are scaled to 8 bits.
        background: The color on which transparent pixels are composited. None discards alpha.

    Raises:
        UsageError: The size of `image` or the range of its values is invalid.
    """
    validate_image_size(*image.size)
    image.load()
    # `ImageOps.exif_transpose` serializes the other tags, and fails if one has the wrong type.
    transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if has_high_bit_depth(image):  # Pillow would clip these values, not scale them
        image = _scale_to_8_bits(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if background is not None:
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    if transpose is not None:
        image = image.transpose(transpose)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def validate_image_size(width: int, height: int) -> None:
    """Raise `UsageError` if the size is empty, or exceeds `MAX_PIXELS` or `MAX_ASPECT_RATIO`."""
    shorter_side, longer_side = sorted((width, height))
    if not 0 < width * height <= MAX_PIXELS or longer_side > MAX_ASPECT_RATIO * shorter_side:
        raise UsageError(
            f"an image must have 1 to {MAX_PIXELS // 10**6} million pixels and an aspect ratio "
            f"of at most {MAX_ASPECT_RATIO}:1; got {width}×{height}."
        )


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` is in a 16-bit, 32-bit or float mode."""
    return image.mode.startswith(("I", "F"))


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Return `image` in mode L. Modes I and F declare no range, so their values select it."""
    values = np.asarray(image, np.float32)
    white_levels = {"F": (1, 255), "I": (255, 65535)}.get(image.mode, (65535,))
    if (image.format, image.mode) == ("PPM", "I"):  # Pillow has scaled the file to 16 bits
        white_levels = (65535,)
    minimum, maximum = values.min(), values.max()
    for white in white_levels:
        if minimum >= -_MAX_OVERSHOOT * white and maximum <= (1 + _MAX_OVERSHOOT) * white:
            return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    ranges = " or ".join(f"[0, {white}]" for white in white_levels)
    raise UsageError(
        f"values in mode {image.mode} must lie in {ranges}; got [{minimum:.4g}, {maximum:.4g}]."
    )

"""Identification and decoding of image files."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError
lazy import pillow_heif

from rpd_plugin.datasets.color_conversion import convert_to_rgb
from rpd_plugin.errors import UsageError, format_exception

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP", "AVIF")
_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"}
_SUFFIXES |= {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
_HEIF_SIGNATURES = (b"ftyphe", b"ftypmif1", b"ftypmsf1")  # at offset 4
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COMPRESSED_METADATA = (b"iCCP", b"iTXt", b"zTXt")


def read_image(source: Path | bytes) -> np.ndarray:
    """Return a file, or its content, as (H, W, 3) uint8, converted by `convert_to_rgb`.

    Raises:
        UsageError: The file is unreadable, corrupt, too large or in an unsupported format.
    """
    with open_image(source) as image:
        return convert_to_rgb(image)


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix or the header of an image, or cannot be listed."""
    return path.suffix.lower() in _SUFFIXES or path.is_dir() or read_pixel_count(path) > 0


def read_pixel_count(path: Path | bytes) -> int:
    """Return the number of pixels that the header of `path` declares, or 0 if it has none."""
    try:
        with open_image(path) as image:
            return image.width * image.height
    except UsageError:
        return 0


@contextmanager
def open_image(source: Path | bytes | Image.Image) -> Iterator[Image.Image]:
    """Open a file or its content, whatever its suffix. A Pillow image is yielded unchanged.

    Raises:
        UsageError: Opening the image failed, or decoding it in the `with` block did.
    """
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with _open_file(source) as file, _parse_header(file) as image:
                yield image
    except Exception as error:  # decoders raise many exception types
        name = f" {source}" if isinstance(source, Path) else ""
        cause = error if isinstance(error, UsageError) else format_exception(error)
        raise UsageError(f"cannot read the image{name}: {cause}") from error


def _open_file(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.is_fifo():  # opening it would block
        raise UsageError("expected a regular file; got a pipe.")
    return source.open("rb")


def _parse_header(file: BinaryIO) -> Image.Image:
    """Return the image in `file` with its pixels not yet decoded."""
    prefix = file.read(12)
    if prefix.startswith(_PNG_SIGNATURE):
        file = _remove_oversized_png_metadata(file)
    Image.init()
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if prefix[4:].startswith(_HEIF_SIGNATURES):
            return _parse_heif_header(file)
        raise UsageError(
            f"expected one of the formats {', '.join(_FORMATS)} and HEIC; got a file that starts "
            f"with {prefix!r}."
        ) from None


def _parse_heif_header(file: BinaryIO) -> Image.Image:
    """Open a HEIC image without registering pillow-heif with the host program's Pillow."""
    file.seek(0)
    try:
        return pillow_heif.HeifImageFile(file)
    except ImportError:
        raise UsageError(
            "HEIC needs a decoder. Run `pip install pillow-heif`, or convert the file to PNG."
        ) from None
    except SyntaxError as error:
        raise UsageError(f"invalid HEIC ({error}). Convert the original file to PNG.") from error


def _remove_oversized_png_metadata(file: BinaryIO) -> BinaryIO:
    """Return `file` without the chunks that exceed Pillow's limit, which is a global setting."""
    retained_ranges = []
    start = file.seek(len(_PNG_SIGNATURE))
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length, chunk_type = struct.unpack(">I4s", header)
        position = file.tell()
        try:
            if chunk_type in _PNG_COMPRESSED_METADATA:
                PngImagePlugin.PngStream(file).call(chunk_type, position, length)
        except ValueError:
            retained_ranges.append(slice(start, position - 8))
            start = position + length + 4
        file.seek(position + length + 4)  # after the checksum
    if not retained_ranges:
        return file
    file.seek(0)
    content = memoryview(file.read())
    retained_chunks = [content[byte_range] for byte_range in retained_ranges]
    return io.BytesIO(b"".join([_PNG_SIGNATURE, *retained_chunks, content[start:]]))

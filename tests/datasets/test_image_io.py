"""Decoding of image files."""

import importlib.util
import struct
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from rpd_plugin import UsageError
from rpd_plugin.datasets import image_io
from rpd_plugin.datasets.color_conversion import convert_to_rgb
from rpd_plugin.datasets.image_io import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GRAY_PIXELS = PIXELS[..., :1].repeat(3, axis=2)


def save_and_read(image, path, **options):
    image.save(path, **options)
    return read_image(path)


@pytest.mark.parametrize(
    ("image", "file_name", "expected"),
    [
        (Image.fromarray(PIXELS[..., 0]), "gray.png", GRAY_PIXELS),
        (Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), "16-bit.png", GRAY_PIXELS),
        (Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), "16-bit.pgm", GRAY_PIXELS),
        (Image.fromarray(PIXELS[..., 0].astype(np.int32) * 257), "32-bit.tif", GRAY_PIXELS),
        (Image.fromarray(PIXELS[..., 0]).convert("I"), "integer.tif", GRAY_PIXELS),
        (Image.fromarray(PIXELS[..., 0]).convert("F"), "float.tif", GRAY_PIXELS),
        (Image.fromarray(PIXELS[..., 0] / np.float32(255)), "unit.tif", GRAY_PIXELS),
        (Image.fromarray(PIXELS).quantize(24), "palette.png", PIXELS),
        (Image.fromarray(PIXELS).convert("CMYK"), "cmyk.tif", PIXELS),
        (
            Image.fromarray(np.dstack([PIXELS, np.zeros((4, 6), np.uint8)])),
            "transparent.png",
            np.full_like(PIXELS, 255),
        ),
    ],
)
def test_color_mode_is_converted_to_rgb(tmp_path, image, file_name, expected):
    assert_array_equal(save_and_read(image, tmp_path / file_name), expected)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90° clockwise
    decoded = save_and_read(Image.fromarray(PIXELS), tmp_path / "image.png", exif=exif)
    assert_array_equal(decoded, np.rot90(PIXELS, -1))


def test_oversized_image_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="64 million pixels"):
        save_and_read(Image.new("1", (9000, 9000)), tmp_path / "image.png")


def test_corrupt_image_is_rejected(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    with pytest.raises(UsageError, match="cannot read the image"):
        read_image(tmp_path / "page.jpg")


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_decompression_bomb_is_rejected_under_any_warning_filter(tmp_path, action):
    with (
        warnings.catch_warnings(action=action, category=Image.DecompressionBombWarning),
        pytest.raises(UsageError, match=r"cannot read the image .* pixels"),
    ):
        save_and_read(Image.new("1", (10_000, 10_000)), tmp_path / "image.png")


def test_import_leaves_warning_filters_unchanged():
    expected_filters = list(warnings.filters)
    image_io.__spec__.loader.exec_module(importlib.util.module_from_spec(image_io.__spec__))
    assert warnings.filters == expected_filters


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_equals_pillows(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    decoded = save_and_read(Image.fromarray(PIXELS), tmp_path / "image.tif", exif=exif)
    with Image.open(tmp_path / "image.tif") as image:
        assert_array_equal(decoded, ImageOps.exif_transpose(image))
    assert_array_equal(
        save_and_read(Image.fromarray(PIXELS), tmp_path / "a.png", exif=exif), decoded
    )


def test_exif_tag_of_the_wrong_type_is_ignored(tmp_path):
    entries = [(0x112, 3, 1, b"\0\x03\0\0"), (0x11B, 2, 4, b"300\0")]  # YResolution as text
    directory = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + directory + bytes(4)
    decoded = save_and_read(Image.fromarray(PIXELS), tmp_path / "image.png", exif=exif)
    assert_array_equal(decoded, PIXELS[::-1, ::-1])


def test_large_png_metadata_is_ignored(tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("history", "x" * 2**21, zip=True)
    metadata.add_itxt("layers", "y" * 2**21, zip=True)
    options = {"pnginfo": metadata, "icc_profile": bytes(2**21)}
    assert_array_equal(
        save_and_read(Image.fromarray(PIXELS), tmp_path / "a.png", **options), PIXELS
    )
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_heic_is_read_without_registering_a_decoder(tmp_path, monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio registers it
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 90, 30))).save(tmp_path / "upload")
    expected = np.broadcast_to((200, 90, 30), (48, 64, 3))
    np.testing.assert_allclose(read_image(tmp_path / "upload"), expected, atol=4)
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize(
    ("image", "message"),
    [(Image.new("RGB", (0, 0)), "got 0×0"), (Image.new("F", (2, 2), -900), r"got \[-900, -900\]")],
)
def test_empty_or_out_of_range_image_is_rejected(image, message):
    with pytest.raises(UsageError, match=message):
        convert_to_rgb(image)

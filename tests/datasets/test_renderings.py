"""The renderings of an image, and the memory bound of parallel decoding."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from rpd_plugin import UsageError
from rpd_plugin.datasets import renderings
from rpd_plugin.datasets.read_ahead import submit_image_files
from rpd_plugin.datasets.renderings import iterate_renderings

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 4, 6, 3), np.uint8)


def save_frames(path):
    first, *others = map(Image.fromarray, FRAMES)
    first.save(path, save_all=True, append_images=others, lossless=True)
    return path


@pytest.mark.parametrize("suffix", ["gif", "png", "tif", "webp"])
def test_every_frame_is_rendered_and_the_position_restored(tmp_path, suffix):
    with Image.open(save_frames(tmp_path / f"a.{suffix}")) as image:
        assert_array_equal(list(iterate_renderings(image)), FRAMES)
        assert image.tell() == 0


def test_too_many_frames_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(renderings, "MAX_FRAMES", 2)
    with pytest.raises(UsageError, match="at most 2 frames; got 3"):
        list(iterate_renderings(save_frames(tmp_path / "a.gif")))


def test_opaque_image_and_camera_previews_add_no_rendering(tmp_path):
    assert len(list(iterate_renderings(Image.fromarray(FRAMES[0]).convert("RGBA")))) == 1
    assert len(list(iterate_renderings(save_frames(tmp_path / "a.mpo")))) == 1


def test_content_in_color_or_alpha_is_rendered():
    alpha = FRAMES[1][..., :1]
    in_color = Image.fromarray(np.dstack([FRAMES[0], 0 * alpha]))
    in_alpha = Image.fromarray(np.dstack([np.full_like(FRAMES[0], 255), alpha]))
    assert_array_equal(list(iterate_renderings(in_color))[1], in_color.convert("RGB"))
    assert_array_equal(list(iterate_renderings(in_alpha))[2], alpha.repeat(3, axis=2))


def test_content_in_the_low_byte_is_rendered():
    image = Image.fromarray(FRAMES[0][..., 0].astype(np.uint16))
    displayed, clipped = iterate_renderings(image)
    assert displayed.max() <= 1
    assert_array_equal(clipped, image.convert("RGB"))


@pytest.mark.parametrize(("size", "expected_count"), [((8000, 6000), 1), ((6000, 4000), 2)])
def test_read_ahead_is_bounded_in_pixels(tmp_path, size, expected_count):
    Image.new("1", size).save(tmp_path / "a.png")
    decoded_paths = []
    futures = submit_image_files(decoded_paths.append, [tmp_path / "a.png"] * 20)
    next(futures)
    futures.close()
    assert len(decoded_paths) == expected_count


def test_read_ahead_is_bounded_in_files(tmp_path):
    paths = iter([save_frames(tmp_path / "a.png")] * 100)
    next(submit_image_files(str, paths))
    assert len(list(paths)) >= 80

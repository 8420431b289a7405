"""Conversion, ids and sizes of a dataset's images."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from rpd_plugin import Dataset, LabelledImages, UsageError
from rpd_plugin.datasets.image_io import read_image
from rpd_plugin.datasets.image_sources import ImageSequence
from rpd_plugin.datasets.splits import SplitSizes, split_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 4, 6, 3), np.uint8)


def write_images(directory, suffix):
    paths = [directory / f"{index}.{suffix}" for index in range(len(IMAGES))]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    return paths


@pytest.mark.parametrize("suffix", ["png", "bmp"])
def test_file_id_equals_array_id(tmp_path, suffix):
    files = LabelledImages(write_images(tmp_path, suffix), [0] * 12)
    assert files.ids == LabelledImages(IMAGES, [0] * 12).ids


def test_equal_pixels_in_two_formats_count_as_one_image(tmp_path):
    paths = write_images(tmp_path, "png") + write_images(tmp_path, "bmp")
    dataset = Dataset(["a", "b"], LabelledImages(paths, [0] * 24))
    with pytest.raises(UsageError, match="has 12 distinct images"):
        split_dataset(
            dataset, "toy", SplitSizes(8, 8, 8, 0), min_calibration_size=0, allow_smaller=False
        )


def test_each_file_is_decoded_once_for_id_and_size(tmp_path):
    paths = write_images(tmp_path, "png")
    decode = Mock(wraps=read_image)
    files = LabelledImages(ImageSequence(paths, decode), [0] * 12)
    assert len(set(files.ids)) == 12
    assert files.get_sizes([0, 11]) == [(4, 6), (4, 6)]
    assert sorted(call.args[0] for call in decode.call_args_list) == sorted(paths)


def test_corrupt_file_is_named(tmp_path):
    paths = write_images(tmp_path, "png")
    paths[7].write_text("<html>Not found</html>")
    with pytest.raises(UsageError, match=r"cannot read the image .*7\.png"):
        _ = LabelledImages(paths, [0] * 12).ids


FLOATS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    "images",
    [
        FLOATS.clone().requires_grad_(),
        FLOATS.half(),
        list(FLOATS),
        IMAGES / 255,
        IMAGES.transpose(0, 3, 1, 2),
        torch.from_numpy(IMAGES),
        [Image.fromarray(image) for image in IMAGES],
    ],
    ids=["tensor", "half", "tensors", "float_array", "channels_first", "uint8_tensor", "pillow"],
)
def test_every_representation_has_the_same_pixels(images):
    part = LabelledImages(images, torch.zeros(12, dtype=torch.int32))
    np.testing.assert_array_equal([part.images[index] for index in range(12)], IMAGES)


def test_grayscale_is_repeated_in_three_channels():
    part = LabelledImages(IMAGES[..., 0], [0] * 12)
    np.testing.assert_array_equal(part.images, IMAGES[..., :1].repeat(3, axis=3))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (FLOATS * 255, "Divide 8-bit values by 255"),
        (list(FLOATS - 0.5), "do not normalize"),
        (FLOATS * torch.nan, "nan"),
        (IMAGES.astype(np.int64), "int64"),
        (IMAGES[:, :0, :0], "got 0×0"),
        (IMAGES[..., :2], r"got \(4, 6, 2\)"),
        ([None] * 12, "NoneType"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(UsageError, match=message):
        _ = LabelledImages(images, [0] * 12).ids

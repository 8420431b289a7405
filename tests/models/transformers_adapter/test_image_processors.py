"""`create_preprocessor`, compared with the image processors of transformers."""

import pytest
import torch
import transformers
from support import make_smooth_images
from tiny_transformers import process_images

from rpd_plugin import UsageError
from rpd_plugin.models.transformers.preprocessing import create_preprocessor


@pytest.mark.parametrize("size", [(64, 102), (299, 224), (500, 375)])
@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("CLIPImageProcessor", {}),
        ("CLIPImageProcessorPil", {}),
        ("SiglipImageProcessor", {}),
        ("ViTImageProcessor", {"do_normalize": False}),
        ("DeiTImageProcessor", {}),
        ("BitImageProcessor", {"size": {"shortest_edge": 256}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
    ],
)
def test_pixels_match_image_processor(class_name, options, size):
    image_processor = getattr(transformers, class_name)(**options)
    noise = torch.randint(-40, 40, (1, 3, *size), generator=torch.Generator().manual_seed(0))
    images = make_smooth_images(1, size) + noise / 255  # a shift of one pixel would be visible
    preprocess = create_preprocessor(image_processor)
    errors = preprocess(images) - process_images(image_processor, images)
    assert errors.abs().max() * min(preprocess.std) < 1.5 / 255  # it rounds after each axis


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("MobileViTImageProcessor", {}),  # reverses the channels
        ("Siglip2ImageProcessor", {}),  # has no fixed size
        ("CLIPImageProcessor", {"do_rescale": False}),
        ("CLIPImageProcessor", {"do_center_crop": False}),
        ("CLIPImageProcessor", {"resample": 0}),
    ],
)
def test_other_preprocessing_is_refused(class_name, options):
    with pytest.raises(UsageError, match=f"got a {class_name} whose output differs"):
        create_preprocessor(getattr(transformers, class_name)(**options))

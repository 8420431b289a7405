"""`Preprocessor`, compared with open_clip's Pillow transform."""

import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import to_uint8_arrays

from rpd_plugin.models.preprocessing import Preprocessor


@pytest.mark.parametrize("size", [(16, 16), (32, 32), (45, 77), (130, 61)])
@pytest.mark.parametrize("resize_mode", ["shortest", "longest", "squash"])
def test_resize_matches_open_clip_transform(size, resize_mode):
    images = F.interpolate(0.2 + 0.6 * torch.rand(1, 3, 9, 9, generator=torch.manual_seed(0)), size)
    array = to_uint8_arrays(images)[0]
    options = {"mean": (0, 0, 0), "std": (1, 1, 1), "resize_mode": resize_mode}
    expected = open_clip.image_transform(32, is_train=False, **options)(Image.fromarray(array))
    rounded_images = torch.tensor(array / 255).float().permute(2, 0, 1)[None]
    resized = Preprocessor((32, 32), **options).resize(rounded_images)
    assert (resized[0] - expected).abs().max() < 1.5 / 255  # Pillow rounds after each axis

"""`ZeroShotClassifier`: large class lists and input validation."""

import numpy as np
import pytest
import torch
from support import TINY_VIT, make_smooth_images

from rpd_plugin.models.loading import load_backbone
from rpd_plugin.models.zero_shot import ZeroShotClassifier


def test_logits_do_not_depend_on_prompt_batching(models):
    classes = [f"thing {index}" for index in range(1000)]
    classifier = ZeroShotClassifier(models.backbone, classes)
    images = make_smooth_images(2)
    expected = ZeroShotClassifier(load_backbone(TINY_VIT, "cpu"), classes[-2:])(images)
    torch.testing.assert_close(classifier(images)[:, -2:], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.full((1, 3, 8, 8), 255.0), "255"),
        (torch.full((1, 3, 8, 8), -1.5), "-1.5"),
        (np.zeros((1, 8, 8, 3)), "N×3×H×W"),
    ],
)
def test_invalid_image_range_or_layout_is_rejected(classifier, images, message):
    with pytest.raises(ValueError, match=message):
        classifier(images)

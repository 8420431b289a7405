"""Black and white pixels have a gradient, although that of `clamp` is zero at its bounds."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LinearClassifier

from rpd_plugin import run_attack, transforms
from rpd_plugin.models.preprocessing import Preprocessor
from rpd_plugin.utils.gradients import clamp_to_unit_range, compute_gradient


@given(st.lists(st.sampled_from([0.0, 1.0]) | st.floats(-2, 2, width=32), min_size=1))
def test_clamp_has_unit_gradient_on_the_closed_interval(values):
    point = torch.tensor(values, requires_grad=True)
    assert clamp_to_unit_range(point).tolist() == [min(1, max(0, value)) for value in values]
    gradient = compute_gradient(clamp_to_unit_range, point)
    assert gradient.tolist() == [0 <= value <= 1 for value in values]


@pytest.mark.parametrize("level", [0.0, 1.0])
@pytest.mark.parametrize(
    "transform",
    [  # doubling the size has weights that are exact in float32, so white stays at exactly 1
        Preprocessor((16, 16), (0, 0, 0), (1, 1, 1), "bilinear"),
        transforms.Resize(16, 16),
        transforms.Contrast(),
        transforms.Jitter(eps=0),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_linear_transform_has_the_same_gradient_as_on_gray(transform, level):
    expected = compute_gradient(transform, torch.full((1, 3, 8, 8), 0.5))
    assert expected.min() > 0
    gradient = compute_gradient(transform, torch.full((1, 3, 8, 8), level))
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "pgd_l2", "patch"])
def test_attack_changes_a_black_image_through_bicubic_resizing(name):
    class ResizingClassifier(LinearClassifier):
        def forward(self, images):
            return super().forward(Preprocessor((16, 16), (0, 0, 0), (1, 1, 1))(images))

    model = ResizingClassifier(-torch.ones(3, 16, 16), 1.0)
    assert run_attack(name, model, torch.zeros(1, 3, 8, 8), torch.tensor([0])).success.item()

"""What the AutoAttack adapter adds to the library's attacks."""

import pytest
import torch
from support import LinearClassifier, make_smooth_images
from torch import nn

from rpd_plugin import run_attack
from rpd_plugin.attacks.autoattack import AutoAttack

IMAGES = make_smooth_images(4)
WEIGHTS = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
LABELS = torch.zeros(4, dtype=torch.long)


class RobustClassifier(nn.Module):
    """Always predicts class 0, so that every attack of the suite runs."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))

    def forward(self, images):
        return self.scale * images.mean((1, 2, 3))[:, None] * torch.arange(4) + 9 * torch.eye(4)[0]


def skip_attack(self, target, target_rank=None):
    return target.images


def test_success_that_rounding_undoes_reaches_square(monkeypatch):
    """FAB stops at the boundary, 0.2 levels from the image, and rounding restores the image."""
    monkeypatch.setattr(AutoAttack, "_run_apgd", skip_attack)
    margin = 0.2 / 255 * WEIGHTS.abs().sum().item()
    model = LinearClassifier(WEIGHTS, margin - (IMAGES[0] * WEIGHTS).sum().item())
    arguments = ("autoattack", model, IMAGES[:1], LABELS[:1])
    unrounded = run_attack(*arguments, iterations=10, queries=200, threat_model="published")
    assert unrounded.success.item()
    assert unrounded.distortion.item() < 0.5 / 255
    assert not unrounded.warnings
    rounded = run_attack(*arguments, iterations=10, queries=200)
    assert rounded.success.item()
    assert ["Square succeeded" in warning for warning in rounded.warnings] == [True]


@pytest.mark.parametrize("size", [(48, 64), (64, 48), (32, 96), (14, 14), (3, 8)])
def test_l2_suite_runs_at_any_size_and_leaves_no_gradients(size):
    model, images = RobustClassifier(), torch.full((2, 3, *size), 128 / 255)
    result = run_attack("autoattack_l2", model, images, LABELS[:2], iterations=1, queries=5)
    assert torch.equal(result.images, images)
    assert model.scale.grad is None


def test_zero_gradient_warning_reaches_result():
    result = run_attack(
        "autoattack", RobustClassifier(0.0), IMAGES, LABELS, iterations=1, queries=1
    )
    (warning,) = [warning for warning in result.warnings if warning.startswith("AutoAttack")]
    assert "there are points with zero gradient" in warning
    assert "flags_doc" not in warning


@pytest.mark.parametrize(("name", "eps"), [("autoattack", 8 / 255), ("autoattack_l2", 1.0)])
@pytest.mark.parametrize("only_square", [False, True])
def test_output_depends_on_seed_and_not_on_batch(name, eps, only_square, monkeypatch):
    class DistanceClassifier(nn.Module):
        """Predicts class 1 far enough from gray, in any direction."""

        def forward(self, images):
            distance = ((images - 0.5) * WEIGHTS).sum((1, 2, 3)).abs()
            return torch.stack([torch.full_like(distance, 2.0), distance], dim=1)

    if only_square:
        monkeypatch.setattr(AutoAttack, "_run_apgd", skip_attack)
        monkeypatch.setattr(AutoAttack, "_run_fab", skip_attack)
    images = (128 + ((IMAGES - 0.5) * 20).round()) / 255

    def perturb(images, seed):
        settings = {"eps": eps, "iterations": 1, "queries": 300, "seed": seed}
        return run_attack(name, DistanceClassifier(), images, LABELS[: len(images)], **settings)

    expected = perturb(images, seed=0)
    assert expected.success.any()
    assert torch.equal(perturb(images[[3, 1]], seed=0).images, expected.images[[3, 1]])
    if only_square:  # one step of APGD reaches the same corner from any start
        assert not torch.equal(perturb(images, seed=1).images, expected.images)

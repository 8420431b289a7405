"""Bundled attacks, checked against their budgets and a linear model with a known optimum."""

import logging
import sys

import pytest
import torch
from support import LinearClassifier, make_smooth_images

from rpd_plugin import Attack, register, run_attack

WEIGHTS = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
IMAGE = make_smooth_images(1)
LABELS = torch.tensor([0])


def make_linear_model(margin, weights=WEIGHTS, image=IMAGE):
    """Return a two-class linear model on which class 0 has `margin` at `image`."""
    return LinearClassifier(weights, margin - (image * weights).sum().item())


@pytest.mark.parametrize("name", ["fgsm", "pgd", "mifgsm"])
@pytest.mark.parametrize("margin", [1, 50])  # at 50 the softmax saturates
def test_signed_gradient_attack_reaches_linf_optimum(name, margin):
    result = run_attack(name, make_linear_model(margin), IMAGE, LABELS, eps=4 / 255)
    torch.testing.assert_close(result.images, IMAGE - 4 / 255 * WEIGHTS.sign())
    expected_margin = margin - 4 / 255 * WEIGHTS.abs().sum().item()
    assert result.margin.item() == pytest.approx(expected_margin, abs=1e-3)
    assert result.success.item() == (margin == 1)


def test_pgd_l2_reaches_l2_optimum():
    model = make_linear_model(1)
    result = run_attack("pgd_l2", model, IMAGE, LABELS, eps=0.5, threat_model="published")
    torch.testing.assert_close(result.images, IMAGE - 0.5 * WEIGHTS / WEIGHTS.norm())


@pytest.mark.parametrize("confidence", [0, 10])
def test_cw_reaches_confidence_at_near_minimum_distortion(confidence):
    settings = {"confidence": confidence, "weight": 0.05, "patience": 0}
    model = make_linear_model(5)
    result = run_attack("cw", model, IMAGE, LABELS, threat_model="published", **settings)
    min_distortion = (5 + confidence) / WEIGHTS.norm()
    assert result.margin < -confidence
    assert min_distortion <= result.distortion <= 1.1 * min_distortion


def test_flow_reaches_maximum_displacement():
    ramp = torch.linspace(0.2, 0.8, 16).expand(1, 3, 16, 16)  # a gradient of 0.3 per grid unit
    model = make_linear_model(1, torch.ones(3, 16, 16), ramp)
    result = run_attack("flow", model, ramp, LABELS, eps=0.05, threat_model="published")
    torch.testing.assert_close(result.images[..., 1:], ramp[..., 1:] - 0.3 * 0.05)


def test_low_frequency_reaches_optimum():
    model = make_linear_model(1, torch.ones(3, 16, 16))
    result = run_attack("low_frequency", model, IMAGE, LABELS, eps=4 / 255)
    torch.testing.assert_close(result.images, IMAGE - 4 / 255)


def test_patch_reaches_optimum():
    model = make_linear_model(1, torch.ones(3, 16, 16))
    images = run_attack("patch", model, IMAGE, LABELS).images
    assert (images == 0).sum() == (images != IMAGE).sum() == 3 * 4 * 4


@pytest.mark.parametrize("margin_ratio", [0.9, 1.1])  # of the largest margin that eps can undo
def test_autoattack_succeeds_only_if_feasible_and_restores_global_state(margin_ratio):
    model = make_linear_model(margin_ratio * 4 / 255 * WEIGHTS.abs().sum().item())
    expected_rng_state = torch.get_rng_state()
    expected_trace_function = sys.gettrace()
    result = run_attack("autoattack", model, IMAGE, LABELS, eps=4 / 255, iterations=10, queries=20)
    assert result.success.item() == (margin_ratio < 1)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    assert sys.gettrace() is expected_trace_function


def test_autoattack_leaves_host_logger_unchanged(caplog):
    with caplog.at_level(logging.WARNING, logger="auto-attack"):
        run_attack("autoattack", make_linear_model(1), IMAGE, LABELS, iterations=5, queries=5)
        assert logging.getLogger("auto-attack").level == logging.WARNING
    assert not caplog.records


@pytest.mark.parametrize("class_count", [3, 5, 10])
def test_autoattack_completes_with_few_classes(class_count):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, class_count))
    model[1].bias.data[0] = 50  # so that every attack of the suite runs and fails
    result = run_attack("autoattack", model, IMAGE, LABELS.int(), iterations=5, queries=10)
    assert not result.success.item()
    assert torch.equal(result.images, IMAGE)


@pytest.mark.parametrize("name", ["pgd", "mifgsm", "fgsm", "low_frequency", "autoattack"])
def test_output_is_quantized_and_within_budget(name, classifier):
    images = (make_smooth_images(6) * 4 - 1.5).clamp(0, 1).mul(
        255
    ).round() / 255  # includes 0 and 1
    labels = classifier(images).argmax(dim=1)
    settings = {"iterations": 5, "queries": 5} if name == "autoattack" else {}
    result = run_attack(name, classifier, images, labels, eps=0.04, **settings)
    levels = result.images * 255
    assert (levels - levels.round()).abs().max() < 1e-4
    assert 0 <= levels.min() <= levels.max() <= 255
    assert (levels - images * 255).abs().max().round() == 10
    assert torch.equal(result.success, classifier(result.images).argmax(dim=1) != labels)


def test_out_of_budget_output_is_projected():
    @register("out_of_budget")
    class OutOfBudgetAttack(Attack):
        def perturb(self, target):
            return target.images.sub_(WEIGHTS.sign())

    result = run_attack("out_of_budget", make_linear_model(100), IMAGE, LABELS, eps=2 / 255)
    assert result.distortion.item() == pytest.approx(2 / 255, abs=1e-6)
    assert not result.success


def test_misclassified_clean_image_is_not_a_success():
    assert not run_attack("pgd", make_linear_model(-1), IMAGE, LABELS).success


def test_randomness_depends_on_seed_and_not_on_batch(classifier):
    def perturb_last_image(images, seed):
        labels = torch.zeros(len(images), dtype=torch.long)
        return run_attack("noise", classifier, images, labels, seed=seed).images[-1]

    images = make_smooth_images(4)
    expected = perturb_last_image(images, seed=0)
    assert torch.equal(perturb_last_image(images[3:], seed=0), expected)
    assert not torch.equal(perturb_last_image(images, seed=1), expected)


def test_attack_runs_under_inference_mode(classifier):
    with torch.inference_mode():
        images = make_smooth_images(2)
        result = run_attack("pgd", classifier, images, classifier(images).argmax(dim=1))
    assert result.distortion.min() > 0

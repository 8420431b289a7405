"""The compiled low-precision encoder on the CPU, compared with float32."""

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, CPU, WIDE_VIT, make_smooth_images

from rpd_plugin import load_classifier, run_attack, table
from rpd_plugin.models import optimized_backbone
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.precision import Precision


@pytest.fixture(scope="module")
def backbone():
    backbone = get_shared_backbone(WIDE_VIT, CPU)
    if backbone.low_precision == Precision.FLOAT32:
        pytest.skip("this machine supports no low precision")
    return backbone


def compute_feature_gradient(backbone, images, precision, feature_index=0):
    return compute_gradient(
        lambda x: backbone.encode(x, precision=precision).embedding[:, feature_index], images
    )


def test_gradients_and_attack_margins_match_float32(backbone):
    classifier = ZeroShotClassifier(backbone, CLASSES)
    images = make_smooth_images(8)
    gradient = compute_feature_gradient(backbone, images, backbone.low_precision)
    expected_gradient = compute_feature_gradient(backbone, images, Precision.FLOAT32)
    assert not torch.equal(gradient, expected_gradient)
    assert F.cosine_similarity(gradient.flatten(1), expected_gradient.flatten(1)).min() > 0.97
    labels = classifier(images).argmax(dim=1)
    result = run_attack("pgd", classifier, images, labels, precision="low")
    expected_result = run_attack("pgd", classifier, images, labels, precision="exact")
    assert result.precision == backbone.low_precision
    assert expected_result.precision == "exact"
    torch.testing.assert_close(result.margin, expected_result.margin, rtol=0.1, atol=0.1)


@pytest.mark.parametrize("image_count", [8, 1])  # a dynamic and a static batch dimension
def test_retained_graph_gives_two_gradients(backbone, image_count):
    images = make_smooth_images(image_count)
    precision = backbone.low_precision
    expected = [compute_feature_gradient(backbone, images, precision, index) for index in (0, 1)]
    embedding = backbone.encode(images.requires_grad_(), precision=precision).embedding
    for index in (0, 1):
        (gradient,) = torch.autograd.grad(embedding[:, index].sum(), images, retain_graph=True)
        torch.testing.assert_close(gradient, expected[index])


def test_attacks_use_float32_unless_low_precision_is_requested(backbone, run):
    attacks = [{"name": "pgd", "eps": "2/255"}, {"name": "pgd", "eps": "10/255"}, {"name": "flow"}]
    settings = {"backbones": WIDE_VIT, "attacks": attacks, "detectors": "msp"}
    low_precision = backbone.low_precision
    assert [row["path"] for row in run(**settings).rows] == ["exact"] * 3
    assert [row["path"] for row in run(precision="low", **settings).rows] == [low_precision] * 3
    comparison = run("equal_strength", **settings)
    assert [row["path"] for row in comparison.rows] == [low_precision, "exact"] * 3
    assert f"{low_precision} against float32" in table(comparison)


def test_attacks_use_float32_without_a_compiler(monkeypatch):
    monkeypatch.setattr(optimized_backbone, "can_compile", lambda device: False)
    classifier = load_classifier(WIDE_VIT, CLASSES, device="cpu")
    assert (
        run_attack(
            "pgd", classifier, make_smooth_images(2), [0, 1], steps=1, precision="low"
        ).precision
        == "exact"
    )

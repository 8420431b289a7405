"""The CUDA code paths, compared with the CPU and with float32. They need no pretrained weights."""

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, TINY_RESNET, TINY_VIT, WIDE_VIT, make_smooth_images
from torch import nn

import rpd_plugin
from rpd_plugin import load_classifier, load_guard, registry, run_attack
from rpd_plugin.attacks.factory import make_attack
from rpd_plugin.attacks.target import Target
from rpd_plugin.models.model_set import compute_logits
from rpd_plugin.rpd.features import GROUPS
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.image_tensors import compute_image_ids
from rpd_plugin.utils.precision import Precision
from rpd_plugin.utils.seeding import PerImageGenerator

pytestmark = pytest.mark.gpu

DETERMINISTIC_DETECTORS = [
    entry.name for entry in registry.list_entries("detector") if entry.name != "random"
]


@pytest.fixture(scope="module")
def bfloat16_classifier():
    classifier = load_classifier(WIDE_VIT, CLASSES)
    if classifier.backbone.low_precision != "bf16":
        pytest.skip("this GPU does not support bfloat16")
    return classifier


def assert_gradients_match_float32(compute_loss, images):
    """`compute_loss(images, precision)` returns one loss for each image."""
    gradient = compute_gradient(lambda x: compute_loss(x, Precision.BFLOAT16), images)
    expected = compute_gradient(lambda x: compute_loss(x, Precision.FLOAT32), images)
    assert F.cosine_similarity(gradient.flatten(1), expected.flatten(1)).min() > 0.99


@pytest.mark.parametrize(
    "name", [TINY_VIT, TINY_RESNET, "ViT-B-32:random"], ids=["vit", "resnet", "ViT-B-32"]
)
def test_float32_logits_match_cpu(name):
    images = make_smooth_images(4)
    logits = load_classifier(name, CLASSES)(images.cuda())
    expected = load_classifier(name, CLASSES, device="cpu")(images)
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=0)


def test_replayed_graph_gradients_match_float32_for_new_inputs(bfloat16_classifier):
    def compute_loss(images, precision):
        return compute_logits(bfloat16_classifier, images, precision)[:, 0]

    for seed, image_count in enumerate([13, 16, 13, 16, 11, 1, 1, 1, 1]):
        assert_gradients_match_float32(
            compute_loss, make_smooth_images(image_count, seed=seed).cuda()
        )


def test_replayed_graph_gives_two_gradients(bfloat16_classifier):
    for seed in range(4):
        images = make_smooth_images(8, seed=seed).cuda().requires_grad_()
        logits_by_precision = [
            compute_logits(bfloat16_classifier, images, precision)
            for precision in (Precision.BFLOAT16, Precision.FLOAT32)
        ]
        for label in (0, 1):
            gradient, expected = (
                torch.autograd.grad(logits[:, label].sum(), images, retain_graph=True)[0].flatten(1)
                for logits in logits_by_precision
            )
            assert F.cosine_similarity(gradient, expected).min() > 0.99


def test_two_forward_passes_before_one_backward_pass(bfloat16_classifier):
    def compute_loss(images, precision):
        logits = compute_logits(bfloat16_classifier, images, precision)
        inverted_logits = compute_logits(bfloat16_classifier, 1 - images, precision)
        return logits[:, 0] - inverted_logits[:, 1]

    images = make_smooth_images(8).cuda()
    for _ in range(4):
        assert_gradients_match_float32(compute_loss, images)


@pytest.mark.parametrize("name", ["pgd", "mifgsm", "cw"])
def test_bfloat16_attack_matches_float32_and_never_synchronizes(bfloat16_classifier, name):
    images = make_smooth_images(32).cuda()
    labels = bfloat16_classifier(images).argmax(dim=1)
    result = run_attack(name, bfloat16_classifier, images, labels, precision="low")
    expected = run_attack(name, bfloat16_classifier, images, labels, precision="exact")
    assert result.precision == "bf16"
    assert expected.precision == "exact"
    expected_margin = expected.margin.median().item()
    assert result.margin.median().item() == pytest.approx(expected_margin, rel=0.1, abs=0.1)
    target = Target(
        images,
        labels,
        lambda x: compute_logits(bfloat16_classifier, x, Precision.BFLOAT16),
        PerImageGenerator.from_ids(compute_image_ids(images), 0, "", images.device),
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        make_attack(name, {"steps": 3}).perturb(target)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("protocol", ["cross_attack", "worst_case", "adaptive_attack", "latency"])
def test_protocol_runs_on_gpu(run, protocol):
    attacks = {"attacks": ["pgd 10", "patch", "pgd_l2"]} if protocol == "worst_case" else {}
    results = run(protocol, device="cuda", **attacks)
    assert {row["status"] for row in results.rows} == {"ok"}
    assert results.provenance["device"] == torch.cuda.get_device_name()


def test_gpu_workers_match_single_process(run, tmp_path):
    settings = {"attacks": ["mifgsm", "flow", "cw"], "detectors": ["rpd", "msp"], "train": 60}
    expected = run(device="cuda", cache_dir=tmp_path / "single_process", **settings)
    assert run(devices="cuda:0,cuda:0", **settings).rows == expected.rows


@pytest.mark.parametrize("name", DETERMINISTIC_DETECTORS)
def test_guard_fitted_on_gpu_gives_same_scores_on_cpu(dataset, name):
    # "residual" uses the two highest-weighted categories, which tie at zero for random weights.
    groups = [group for group in GROUPS if group != "residual"]
    options = {"groups": groups} if name.startswith("rpd") else {}
    guard = rpd_plugin.fit(
        name, dataset, options=options, backbone=TINY_VIT, train_attacks=["pgd 10"]
    )
    guard.save("guard")
    images = make_smooth_images(8, seed=5)
    cpu_scores = load_guard("guard", device="cpu").score(images)
    torch.testing.assert_close(guard.score(images).cpu(), cpu_scores, atol=2e-3, rtol=1e-3)


def test_victim_convolutions_do_not_use_tf32():
    torch.manual_seed(0)
    victim = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.Flatten()).cuda()
    images = make_smooth_images(32, side=32).cuda()
    logits = compute_logits(victim, images).double()
    torch.testing.assert_close(logits, victim.double()(images.double()), atol=1e-5, rtol=0)

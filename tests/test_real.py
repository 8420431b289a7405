"""Tests that need pretrained weights and real images."""

import json

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from support import CPU, ROOT, make_smooth_images

import rpd_plugin
from rpd_plugin import load_guard, run_attack
from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.models.loading import get_shared_backbone, load_backbone
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.image_tensors import array_to_images

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def backbone():
    return get_shared_backbone("ViT-B-32:openai", CPU)


def test_sample_logits_match_open_clip(backbone, tmp_path):
    dataset = load_dataset("sample", tmp_path)
    arrays = dataset.train.images[::35]
    labels = dataset.train.labels[::35]
    reference, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    token_ids = open_clip.tokenize([f"a photo of a {name}." for name in dataset.classes])
    resized_arrays = np.stack([Image.fromarray(array).resize((224, 224)) for array in arrays])
    with torch.no_grad():
        pixels = torch.stack([transform(Image.fromarray(array)) for array in resized_arrays])
        expected = reference.eval().get_logits(pixels, token_ids)[0]
    classifier = ZeroShotClassifier(backbone, dataset.classes)
    logits = classifier(array_to_images(resized_arrays, CPU))
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    assert (classifier(array_to_images(arrays, CPU)).argmax(dim=1).numpy() == labels).mean() >= 0.9


def test_openai_weights_have_one_fingerprint_under_both_architecture_names(backbone):
    assert load_backbone("ViT-B-32-quickgelu:openai", "cpu").fingerprint == backbone.fingerprint


def test_cifar10_accuracy_is_high_and_pgd_succeeds(backbone, real_data):
    dataset = load_dataset("cifar10", real_data)
    images = array_to_images(dataset.test.images[:60], CPU)
    labels = torch.tensor(dataset.test.labels[:60])
    classifier = ZeroShotClassifier(backbone, dataset.classes)
    is_correct = classifier(images).argmax(dim=1) == labels
    assert is_correct.float().mean() > 0.75
    result = run_attack("pgd", classifier, images[is_correct][:6], labels[is_correct][:6], steps=8)
    assert result.success.all()
    assert result.precision == "exact"


def test_vision_tower_checkpoint_uses_openai_text_tower(backbone, tmp_path):
    checkpoint_path = tmp_path / "vision_tower.pt"
    state = backbone.clip.visual.state_dict()
    torch.save(state | {"proj": -state["proj"]}, checkpoint_path)
    negated_backbone = load_backbone(f"ViT-B-32:{checkpoint_path}", "cpu")
    checkpoint_path.unlink()
    images = make_smooth_images(1)
    expected = -backbone.encode(images).embedding
    torch.testing.assert_close(negated_backbone.encode(images).embedding, expected)
    torch.testing.assert_close(
        negated_backbone.encode_text(["a cat"]), backbone.encode_text(["a cat"]), atol=1e-5, rtol=0
    )


def test_timm_victim_runs_with_clip_backbone(backbone, real_data):
    (row,) = rpd_plugin.run(
        "cross_attack",
        datasets=real_data / "photos" / "labels.csv",
        victim="timm:resnet18.a1_in1k",
        detectors="geodetect_knn",
        attacks="mifgsm",
        train_attacks="fgsm",
        train=4,
        val=4,
        test=8,
        calibration=19,
    ).rows
    assert row["clean_accuracy"] >= 0.6
    assert row["attack_success"] == 1


def test_format_1_guard_gives_stored_scores(backbone):
    guard_directory = ROOT / "tests" / "stored" / "format-1" / "rpd-ViT-B-32"
    expected = json.loads((guard_directory / "scores.json").read_text())
    guard = load_guard(guard_directory, device="cpu")
    exponents = torch.tensor([1, 2, 3.0]).view(3, 1, 1, 1)
    ramps = torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32) ** exponents
    assert guard.predict(ramps).score.tolist() == pytest.approx(expected, rel=0.01, abs=0.01)
    assert guard.expectations.adaptive.image_count > 0

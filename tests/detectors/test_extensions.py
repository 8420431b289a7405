"""Detector classes passed to `run`, sweeps, auxiliary models and gradients inside `score`."""

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, CPU, list_cache_entries, make_smooth_images
from tiny_transformers import create_encoder_pair, create_image_text_pair, save_pair

from rpd_plugin import Batch, Detector, UsageError
from rpd_plugin.models.auxiliary import load_auxiliary_model

ATTACKS = {"attacks": ["fgsm"], "train_attacks": ["fgsm"]}


class Roughness(Detector):
    """The total variation, which any L∞ attack on a smooth image raises, times `sign`."""

    def __init__(self, sign=1):
        self.sign = sign

    def score(self, batch):
        return self.sign * batch.images.diff(n=2).abs().mean(dim=(1, 2, 3))


def test_class_runs_under_its_own_name_with_the_ids_of_its_images(run):
    results = run(detectors=[Roughness], **ATTACKS)
    assert (results.rows[0]["detector"], results.rows[0]["auc"]) == ("Roughness", 1)
    scores = results.to_score_dataframe()
    assert scores["image_id"].nunique() == 12 and scores["label"].notna().all()
    with pytest.raises(UsageError, match="workers need"):
        run(detectors=[Roughness], devices="cpu", **ATTACKS)
    with pytest.raises(UsageError, match="got an instance of Roughness"):
        run(detectors=[Roughness()], **ATTACKS)


def test_two_classes_of_one_name_are_refused(run):
    classes = [type("Twin", (Roughness,), {}) for _ in range(2)]
    with pytest.raises(UsageError, match="two detector classes are named Twin"):
        run(detectors=classes, **ATTACKS)


def test_backbone_in_memory_gives_the_rows_of_its_directory(run, tmp_path):
    pair = create_image_text_pair()
    settings = {"datasets": [make_smooth_images(80)], "classes": CLASSES, "detectors": ["msp"]}
    named = run(backbones=save_pair(tmp_path / "clip", *pair), **settings, **ATTACKS).rows[0]
    in_memory = run(backbones=pair, **settings, **ATTACKS).rows[0]
    assert in_memory["backbone"].startswith("python:CLIPModel@")
    assert in_memory.to_dict() | {"backbone": named["backbone"]} == named.to_dict()


def test_sweep_selects_on_validation_images_and_tests_only_the_winner(run):
    image_counts = dict.fromkeys([-1, 0, 2, 1], 0)

    class Counting(Roughness):
        def score(self, batch):
            image_counts[self.sign] += len(batch)
            return super().score(batch)

    (row,) = run(detectors=[{"name": Counting, "sweep": {"sign": [-1, 0, 2, 1]}}], **ATTACKS).rows
    assert [each["validation_auc"] for each in row["sweep"]] == [0, 0.5, 1, 1]
    assert (row["options"], row["auc"]) == ({"sign": 2}, 1)
    assert image_counts[-1] == image_counts[0] == image_counts[1] <= 2 * row["n_val"]
    tested_count = row["n_calibration"] + row["n_clean"] + row["n_adversarial"]
    assert image_counts[2] == image_counts[1] + tested_count


@pytest.fixture
def encoder_name(tmp_path):
    return save_pair(tmp_path / "dino", *create_encoder_pair())


@pytest.fixture
def second_model_detector(encoder_name):
    class SecondModel(Detector):
        version = 1

        def __init__(self):
            self.auxiliary_models = {"dino": encoder_name}

        def score(self, batch):
            return batch.get_features("dino")[:, 0]

    return SecondModel


def test_auxiliary_passes_are_counted_and_cached(run, second_model_detector, tmp_path):
    run(detectors=[Roughness], **ATTACKS)
    results = run(detectors=[second_model_detector], **ATTACKS)
    (row,) = results.rows
    image_count = row["n_calibration"] + row["n_clean"] + row["n_adversarial"]
    assert results.provenance["encoder_passes"] == image_count
    assert run(detectors=[second_model_detector], **ATTACKS).provenance["encoder_passes"] == 0
    assert all(file.stat().st_size < 1000 for file in list_cache_entries("cache", "fit"))
    latency = run("latency", detectors=[second_model_detector], train_attacks=["fgsm"])
    assert {row["passes"] for row in latency.rows} == {2}


def test_changed_auxiliary_weights_give_new_scores(run, second_model_detector, tmp_path):
    before = run(detectors=[second_model_detector], **ATTACKS).rows[0]
    model, processor = create_encoder_pair()
    with torch.no_grad():
        for parameter in model.layernorm.parameters():
            parameter.neg_()
    save_pair(tmp_path / "dino", model, processor)
    after = run(detectors=[second_model_detector], **ATTACKS).rows[0]
    assert after["auc"] == pytest.approx(1 - before["auc"]) != 0.5


def test_auxiliary_features_are_differentiable(models, encoder_name, tmp_path):
    images = make_smooth_images(2).requires_grad_()
    batch = Batch(images, models.with_auxiliary_models({"dino": encoder_name}, CLASSES, tmp_path))
    expected = load_auxiliary_model(encoder_name, None, CPU, tmp_path).encode(images).features
    gradients = [
        torch.autograd.grad(features[:, 0].sum(), images)[0]
        for features in (batch.get_features("dino"), expected)
    ]
    assert gradients[0].any() and torch.equal(*gradients)
    with pytest.raises(UsageError, match="has no logits"):
        batch.get_logits("dino")
    with pytest.raises(UsageError, match="dino"):
        batch.get_features("dinno")


def get_first_logit(batch):
    return batch.logits[:, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_gradient_inside_score_works_in_any_mode(models, classifier, mode):
    images = make_smooth_images(2).requires_grad_()
    (expected,) = torch.autograd.grad(classifier(images)[:, 0].sum(), images)
    with mode():
        gradient = Batch(images.detach() + 0, models).compute_gradient(get_first_logit)
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("interface", ["batch", "classifier"])
def test_second_order_gradient_matches_finite_differences(models, classifier, interface):
    def compute_gradient(images):
        if interface == "batch":
            return Batch(images, models).compute_gradient(get_first_logit)
        return torch.autograd.grad(classifier(images)[:, 0].sum(), images, create_graph=True)[0]

    images = make_smooth_images(2).requires_grad_()
    direction = make_smooth_images(2, seed=1) - 0.5
    (product,) = torch.autograd.grad((compute_gradient(images) * direction).sum(), images)
    expected = compute_gradient(images + direction / 100) - compute_gradient(
        images - direction / 100
    )
    assert F.mse_loss(product, 50 * expected) < 1e-3 * product.square().mean()


def test_adaptive_attack_differentiates_a_gradient_norm(run):
    class GradientNorm(Detector):
        def score(self, batch):
            return batch.compute_gradient(get_first_logit).flatten(1).norm(dim=1)

    results = run(
        "adaptive_attack",
        detectors=[GradientNorm],
        attacks=["ensemble"],
        train_attacks=["fgsm"],
        curve=[],
        eps="32/255",
        steps=4,
        queries=2,
        test=4,
    )
    (row,) = [row for row in results.rows if row["detector"] == "GradientNorm" and row["gradient"]]
    assert row["undetected_success"] == 1 and row["gradient"] == "gradient"

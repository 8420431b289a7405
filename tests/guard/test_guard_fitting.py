"""Fitting of a guard, from Python and from the command line."""

from pathlib import Path

import pytest
import torch
from support import (
    CLASSES,
    ENERGY_PLUGIN,
    TINY_VIT,
    WIDE_VIT,
    LinearClassifier,
    make_smooth_images,
    save_images,
    write_plugin,
)

import rpd_plugin
from rpd_plugin import UsageError, load_guard, run_attack

SMALL_FIT = {"train": 20, "val": 10, "test": 10, "train_attacks": ["pgd 10"], "device": "cpu"}


def test_training_images_do_not_depend_on_attack_source_code(dataset, tmp_path):
    def fit_threshold(revision):
        body = f"""from rpd_plugin import registry
@register("mine")
class Mine(registry.get_entry("attack", "pgd").cls):
    unused = {revision}"""
        settings = {"train_attacks": ["mine"], "plugins": write_plugin(tmp_path, body)}
        return rpd_plugin.fit("linear_probe", dataset, backbone=TINY_VIT, **settings).threshold

    assert len({fit_threshold(revision) for revision in range(4)}) == 1


def test_fit_command_accepts_unlabeled_images_and_never_overwrites_a_guard(rpd, tmp_path):
    save_images(tmp_path / "images", make_smooth_images(60))
    Path("options.yaml").write_text("width: 4")
    command = ["fit", "padding", "--dataset", "images", "--classes", ",".join(CLASSES)]
    command += ["--backbone", TINY_VIT, "--train-attack", "pgd 10"]
    command += ["--options", "options.yaml", "--out", "guard"]
    status, _, stderr = rpd(*command, "--false-alarm-rate", 0.01)
    assert status == 2
    assert "99 calibration" in stderr
    status, stdout, _ = rpd(*command, "--train", 15, "--val", 8, "--calibration", 21, "--test", 9)
    assert status == 0 and "adaptive attack, ε" in stdout
    guard = load_guard("guard")
    assert guard.detector.width == 4 and guard.calibration.image_count == 21
    assert guard.expectations.false_positive_rates["jpeg"].image_count <= 9
    assert "already holds a guard" in rpd(*command)[2]


def test_any_module_can_be_the_victim(tmp_path):
    weights = torch.randn(3, 16, 16, generator=torch.manual_seed(0))
    victim = LinearClassifier(weights, 0)
    save_images(tmp_path / "images", make_smooth_images(70))
    plugins = [write_plugin(tmp_path, ENERGY_PLUGIN)]
    guard = rpd_plugin.fit(
        "energy",
        "images",
        classes=["a", "b"],
        victim=victim,
        backbone=TINY_VIT,
        plugins=plugins,
        **SMALL_FIT,
    )
    guard.save("guard")
    images = make_smooth_images(4)
    prediction = load_guard("guard", victim=victim, device="cpu").predict(images)
    assert torch.equal(prediction.label, victim(images).argmax(dim=1))
    torch.testing.assert_close(prediction.score, -victim(images).logsumexp(dim=1))
    with pytest.raises(UsageError, match="victim is a LinearClassifier module"):
        load_guard("guard")
    with pytest.raises(UsageError, match="weight digest mismatch"):
        load_guard("guard", victim=LinearClassifier(-weights, 0), device="cpu")


def test_low_precision_guard_loads_in_its_fitted_precision():
    classifier = rpd_plugin.load_classifier(WIDE_VIT, CLASSES, device="cpu")
    if classifier.backbone.low_precision == "exact":
        pytest.skip("this CPU has no low-precision support")
    save_images(Path("images"), make_smooth_images(70))
    settings = SMALL_FIT | {"classes": CLASSES, "backbone": WIDE_VIT}
    float32_guard = rpd_plugin.fit("geodetect_knn", "images", **settings)
    low_precision_guard = rpd_plugin.fit("geodetect_knn", "images", low_precision=True, **settings)
    low_precision_guard.save("guard")
    clean = make_smooth_images(8, seed=4)
    attacked = run_attack("pgd", classifier, clean, classifier(clean).argmax(dim=1)).images
    images = torch.cat([clean, attacked])
    scores = load_guard("guard", device="cpu").predict(images).score
    assert torch.equal(scores, low_precision_guard.predict(images).score)
    assert not torch.equal(scores, float32_guard.score(images))
    torch.testing.assert_close(scores, float32_guard.score(images), rtol=0.1, atol=0.01)

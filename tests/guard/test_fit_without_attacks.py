"""Guards from clean images alone, and dry runs of `fit`."""

import re
from pathlib import Path

import pytest
import torch
from support import TINY_VIT, list_cache_entries, make_smooth_images

import rpd_plugin
from rpd_plugin import Batch, UsageError, load_guard, registry, run_attack
from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.metrics.detection import compute_auroc

ATTACK_FREE_OPTIONS = {
    "feature_squeezing": {},
    "geodetect_kde": {},
    "geodetect_knn": {},
    "geodetect_lid": {},
    "geodetect_mahalanobis": {},
    "padding": {},
    "view_and_texture": {"signals": ["label", "drift"]},
}
CONTROLS = {"pixel_statistic", "random", "undefended"}
BUNDLED_DETECTORS = [entry.name for entry in registry.list_entries("detector")]
SETTINGS = {"backbone": TINY_VIT, "device": "cpu", "train_attacks": []}


@pytest.mark.parametrize("name", [*ATTACK_FREE_OPTIONS, *sorted(CONTROLS)])
def test_guard_is_fitted_and_calibrated_without_a_backward_pass(name, dataset, monkeypatch):
    monkeypatch.delattr(torch.autograd, "grad")
    guard = rpd_plugin.fit(name, dataset, options=ATTACK_FREE_OPTIONS.get(name), **SETTINGS)
    guard.save("guard")
    guard = load_guard("guard", device="cpu")
    assert guard.training_record.attacks == guard.expectations.detection_rates == {}
    assert guard.expectations.adaptive is None
    assert list(guard.expectations.false_positive_rates) == ["clean"]
    assert guard.predict(make_smooth_images(300, seed=5)).flagged.float().mean() < 0.2


@pytest.mark.weights
def test_adversarial_images_get_the_higher_scores(real_data):
    dataset = load_dataset("cifar10", real_data)
    classifier = rpd_plugin.load_classifier("ViT-B-32:openai", dataset.classes, device="cpu")
    images = torch.tensor(dataset.test.images[-12:]).permute(0, 3, 1, 2) / 255
    labels = classifier(images).argmax(dim=1)
    attacked = run_attack("pgd", classifier, images, labels, steps=5).images
    sizes = {"train": 40, "val": 4, "test": 4, "calibration": 19}
    aurocs, batches = {}, None  # the detectors share the encoder passes
    for name, options in ATTACK_FREE_OPTIONS.items():
        guard = rpd_plugin.fit(name, dataset, options=options, train_attacks=[], **sizes)
        batches = batches or [Batch(each, guard.models) for each in (images, attacked)]
        aurocs[name] = compute_auroc(*(guard.score_batch(each).cpu().numpy() for each in batches))
    assert min(aurocs.values()) > 0.6, aurocs


@pytest.mark.parametrize(
    "name", sorted({*BUNDLED_DETECTORS} - CONTROLS - {*ATTACK_FREE_OPTIONS} | {"view_and_texture"})
)
def test_detector_that_needs_attacks_is_refused_before_any_data_is_read(name):
    with pytest.raises(UsageError, match=f"{name} needs attacks") as error_info:
        rpd_plugin.fit(name, "absent", **SETTINGS)
    advice = str(error_info.value).partition("Without attacks")[2]
    assert set(re.findall(r"\w+", advice)) & set(BUNDLED_DETECTORS) == set(ATTACK_FREE_OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train-attack", "pgd", "--out", "guard"], "excludes --train-attack"),
        (["--eps", "4/255", "--out", "guard"], "eps is the budget"),
        (["--options", "sweep.yaml", "--out", "guard"], "a sweep selects"),
        ([], "--out is required"),
    ],
)
def test_contradictory_options_are_refused(rpd, tiny_options, arguments, message):
    Path("sweep.yaml").write_text("sweep: {width: [2, 4]}")
    status, _, stderr = rpd("fit", "padding", "--no-attacks", *tiny_options, *arguments)
    assert status == 2 and message in stderr


def read_dry_run(stdout):
    """Return the tasks, cached tasks and passes of each stage."""
    rows = re.findall(r"\| ([a-z ]+?) +\| ([\d,]+) +\| ([\d,]+) +\| ([\d,]+) +\|", stdout)
    return {stage: [int(cell.replace(",", "")) for cell in cells] for stage, *cells in rows}


@pytest.mark.parametrize("arguments", [["--no-attacks"], ["--train-attack", "pgd 10"]])
def test_dry_run_does_no_work_and_finds_finished_work(rpd, tiny_options, arguments):
    command = ["fit", "padding", *tiny_options, "--test", 4, "--train", 8, "--val", 4, *arguments]
    before = read_dry_run(rpd(*command, "--dry-run", "--out", "guard")[1])
    assert not Path("guard").exists() and not list_cache_entries("cache", "*")
    assert ("adaptive attack" in before) == ("--train-attack" in arguments)
    assert before["attack and encode"][2] > 0 and not any(row[1] for row in before.values())
    status, stdout, _ = rpd(*command, "--out", "guard")
    assert status == 0 and ("No attack ran" in stdout) == ("--no-attacks" in arguments)
    after = read_dry_run(rpd(*command, "--dry-run")[1])
    assert after == {stage: [row[0], row[0], 0] for stage, row in before.items()}

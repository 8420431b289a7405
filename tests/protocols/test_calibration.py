"""Thresholds come from clean images that no detector was fitted on."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import CLASSES, TINY_VIT, list_cache_entries, make_smooth_images, to_uint8_arrays

import rpd_plugin
from rpd_plugin import Dataset, Detector, LabelledImages, UsageError, register


class MemorizingDetector(Detector):
    """The distance to the nearest training or validation image, which is zero for those."""

    def fit(self, train, val):
        batches = (batch for split in (train, val) for batch in split.clean())
        self.images = torch.cat([batch.images.flatten(1) for batch in batches])

    def score(self, batch):
        return torch.cdist(batch.images.flatten(1), self.images).amin(dim=1)


def make_unlabeled_dataset(image_count, seed=0):
    images = to_uint8_arrays(make_smooth_images(image_count, side=4, seed=seed))
    return Dataset(CLASSES, LabelledImages(images, [-1] * image_count))


def test_mean_fpr_is_five_percent_for_a_detector_that_memorizes(run):
    register("memorizing")(MemorizingDetector)
    results = run(
        datasets=[make_unlabeled_dataset(164, seed) for seed in range(100)],
        detectors="memorizing",
        attacks=[{"name": "fgsm", "limit": 4}],
        train_attacks=[],
        **dict.fromkeys(("train", "val", "test")),
    )
    assert {(r["n_train"], r["n_val"], r["n_calibration"], r["n_test"]) for r in results.rows} == {
        (75, 25, 39, 25)
    }
    rates = np.array([row["false_alarm_rate"] for row in results.rows])
    assert len(rates) == 100 and abs(rates.mean() - 0.05) <= 2 * rates.std() / 10


def test_benign_transforms_do_not_move_the_threshold(run):
    settings = {"detectors": "pixel_statistic", "attacks": "fgsm"}
    (plain,), (with_noise,) = run(**settings).rows, run(**settings, harmless="noise").rows
    assert with_noise["threshold"] == plain["threshold"]
    assert with_noise["false_alarms"]["noise"] == 1


def test_threshold_is_an_order_statistic_of_the_unused_images(run):
    """With 4 + 4 + 4 + 19 images, each is in one split, and the threshold is the highest of 19."""
    seen_scores = []

    class Brightness(Detector):
        def fit(self, train, val):
            seen_scores.extend(torch.cat([s.innocent(self.score) for s in (train, val)]).tolist())

        def score(self, batch):
            return batch.images.mean(dim=(1, 2, 3))

    register("brightness")(Brightness)
    dataset = make_unlabeled_dataset(31)
    results = run(datasets=dataset, detectors="brightness", attacks="fgsm", train=4, val=4, test=4)
    (row,) = results.rows
    seen_scores += results.scores[row["negatives"][0]].scores.tolist()
    all_scores = dataset.train.images.mean(axis=(1, 2, 3)) / 255
    unused = [s for s in all_scores if not np.isclose(s, seen_scores, rtol=0, atol=1e-6).any()]
    assert len(unused) == row["n_calibration"] == 19
    assert row["threshold"] == pytest.approx(max(unused))


def test_run_refuses_a_rate_that_its_images_cannot_support(run):
    with pytest.raises(UsageError, match=r"too few for .* 19 calibration"):
        run(datasets=make_unlabeled_dataset(30), train=4, val=4, test=4)
    with pytest.raises(UsageError, match="calibration must be at least 19"):
        run(calibration=18)


def test_guard_expectations_are_not_measured_on_its_calibration_images():
    class Recording(Detector):
        def score(self, batch):
            if batch.models.precision == "exact" and not batch.images.requires_grad:
                scored_sums.append(batch.images.sum(dim=(1, 2, 3)))
            return batch.images.std(dim=(1, 2, 3))

    scored_sums = []
    register("recording")(Recording)
    dataset = make_unlabeled_dataset(8 + 10 + 19)
    sizes = {"train": 4, "val": 4, "test": 10}
    guard = rpd_plugin.fit(
        "recording", dataset, backbone=TINY_VIT, train_attacks="fgsm 10", **sizes
    )
    assert guard.training_record.image_counts == sizes | {"calibration": 19}
    assert len(scored_sums[0]) == guard.calibration.image_count == 19
    assert max(rate.image_count for rate in guard.expectations.false_positive_rates.values()) == 10


@pytest.mark.parametrize("limit", [4, 26, 30])
def test_attack_limit_is_exact(run, limit):
    (row,) = run(
        attacks=[{"name": "fgsm", "limit": limit}],
        detectors="msp",
        test=60,
        threat_model="published",
    ).rows
    assert (row["n_adversarial"], row["n_clean"]) == (limit, 60)


def test_predicted_labels_give_a_note_and_no_accuracy(run):
    results = run(datasets=make_unlabeled_dataset(80), detectors="msp", attacks="fgsm")
    assert results.rows[0]["clean_accuracy"] is None
    assert "own predictions serve as labels" in rpd_plugin.table(results)


def test_accuracy_at_chance_is_reported_before_any_attack(run, classifier, tmp_path, caplog):
    images = make_smooth_images(80)
    labels = (classifier(images).argmax(dim=1) + 1) % len(CLASSES)
    dataset = Dataset(CLASSES, LabelledImages(to_uint8_arrays(images), labels))
    attack_counts = []
    caplog.handler.addFilter(
        lambda _: (
            attack_counts.append(len(list_cache_entries(tmp_path / "cache", "attack"))) or True
        )
    )
    results = run(datasets=dataset, detectors="msp", attacks="fgsm")
    assert "check the class names" in caplog.text and attack_counts == [0]
    assert "chance is 20%" in rpd_plugin.table(results)
    assert not run(detectors="msp", attacks="fgsm").provenance["notes"]


def test_run_that_cannot_fit_on_disk_is_refused_before_any_work(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match="GB free"):
        run()
    assert not list_cache_entries(tmp_path / "cache", "*")

"""Precomputed adversarial images: which of them count, and what is reported about the rest."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import LinearClassifier, make_smooth_images, save_images

from rpd_plugin import UsageError, run_attack

SIGNS = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)).sign()


def save_attack(clean, adversarial, labels):
    np.savez("theirs.npz", clean=clean, adversarial=adversarial, labels=labels)


@pytest.fixture
def run_linear(run):
    """Run on two directories of files, with a victim that predicts class 0 for all of them."""
    images = make_smooth_images(40)
    save_images(Path("files/a"), images[:36])
    save_images(Path("files/b"), images[36:])
    # Subtracting 0.03 * SIGNS lowers the margin by 23.
    victim = LinearClassifier(SIGNS, 12 - 0.5 * SIGNS.sum().item())

    def run_linear(**settings):
        attack = {"name": "brought", "file": "theirs.npz", **settings}
        sizes = {"train": 8, "val": 4, "test": 4, "calibration": 20}
        return run(
            datasets=["files"],
            victim=victim,
            attacks=[attack],
            train_attacks=["fgsm"],
            detectors=["pixel_statistic"],
            **sizes,
        )

    return run_linear


def test_budget_between_levels_is_rounded_like_the_images(run_linear):
    clean = make_smooth_images(10, seed=1)
    save_attack(clean, clean - 0.03 * SIGNS, [0] * 10)
    (row,) = run_linear(eps=0.03).rows
    assert (row["eps"], row["attack_success"]) == (8 / 255, 1)


def test_exclusions_are_explained(run_linear):
    clean = make_smooth_images(10, seed=1)[[*range(10), 0]]
    levels = torch.tensor([12] * 3 + [8] * 8).view(-1, 1, 1, 1)
    save_attack(clean, clean - levels / 255 * SIGNS, [0] * 11)
    result = run_linear(eps="8/255")
    assert result.rows[0]["attack_success"] == pytest.approx(0.7)
    notes = " ".join(result.rows[0]["attack_warnings"])
    assert "3 of 11 images exceed the budget eps=8/255" in notes
    assert "largest distortion is 12/255" in notes
    assert "1 of 11 rows repeat" in notes


def test_images_fitted_on_as_files_are_excluded(run_linear):
    clean = make_smooth_images(40)
    save_attack(clean, clean - 8 / 255 * SIGNS, [0] * 36 + [1] * 4)
    results = run_linear()
    assert results.rows[0]["n_clean"] == 40 - 8 - 4 - 20
    assert "32 images of theirs.npz were excluded" in " ".join(results.provenance["notes"])


def test_changed_images_and_labels_give_new_results(run, classifier):
    def run_file(adversarial, labels):
        save_attack(clean, adversarial, labels)
        (row,) = run(attacks=["theirs.npz"], train_attacks=["fgsm"], detectors=["msp"]).rows
        return row.positive_count

    clean = make_smooth_images(12, seed=1)
    labels = classifier(clean).argmax(dim=1)
    attacked = run_attack("pgd", classifier, clean, labels, eps=0.5)
    assert attacked.success.any()
    assert run_file(clean, labels) == 0
    assert run_file(attacked.images, labels) == attacked.success.sum()
    labels[attacked.success.nonzero()[0]] += 1  # that image is now misclassified when clean
    assert run_file(attacked.images, labels % 5) == attacked.success.sum() - 1


def test_published_threat_model_requires_size_of_encoder(run):
    clean = make_smooth_images(4, seed=1)
    save_attack(clean, clean, [0] * 4)
    with pytest.raises(UsageError, match="realistic"):
        run(attacks=["theirs.npz"], detectors=["msp"], threat_model="published")

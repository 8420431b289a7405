"""What a run does at a GPU's batch size, counted on a CPU."""

import pytest
from device_simulation import count_synchronizations, simulate_gpu
from support import make_smooth_images, save_prepared_dataset

from rpd_plugin.attacks.pgd import PGD

SETTINGS = {"attacks": ["pgd", "cw"], "detectors": ["msp", "padding"], "train": 30, "test": 40}


@pytest.fixture(scope="module")
def large_dataset(classifier, tmp_path_factory):
    """1,000 test images, of which the tiny classifier gets nine in ten right."""
    images = make_smooth_images(1200)
    labels = classifier(images).argmax(dim=1)
    labels[::10] = (labels[::10] + 1) % 5
    return save_prepared_dataset(tmp_path_factory.mktemp("data") / "large", images, labels, 1000)


def test_batches_are_filled_at_1000_test_images(run, large_dataset, classifier, monkeypatch):
    simulate_gpu(monkeypatch, classifier.backbone, 256)
    sizes, encode = {True: [], False: []}, classifier.backbone.encode

    def record_and_encode(images, *arguments, **options):
        sizes[images.requires_grad].append(len(images))
        return encode(images, *arguments, **options)

    monkeypatch.setattr(classifier.backbone, "encode", record_and_encode)
    attacks = [{"name": "pgd", "steps": 2, "eps": "32/255"}]
    sizes_by_split = {"train": 100, "val": 50, "test": 1000}
    run(
        datasets=[large_dataset],
        attacks=attacks,
        train_attacks=attacks,
        detectors=["msp", "padding"],
        **sizes_by_split,
    )
    occupancy = {key: sum(values) / (256 * len(values)) for key, values in sizes.items()}
    assert max(sizes[True] + sizes[False]) <= 256
    assert occupancy[True] > 0.8  # with a batch for each shard of 25, it would be 0.09
    assert occupancy[False] > 0.6


def test_batches_that_span_shards_give_the_same_rows(run, classifier, tmp_path, monkeypatch):
    expected_rows = run(**SETTINGS, cache_dir=tmp_path / "reference").rows
    simulate_gpu(monkeypatch, classifier.backbone, 32)
    batch_sizes, perturb = [], PGD.perturb

    def record_and_perturb(self, target):
        batch_sizes.append(len(target.images))
        return perturb(self, target)

    monkeypatch.setattr(PGD, "perturb", record_and_perturb)
    rows = run(**SETTINGS).rows
    assert len(batch_sizes) == 3  # for about 70 images in four shards
    for row, expected in zip(rows, expected_rows, strict=True):
        for name in ("attack_success", "median_distortion", "auc"):
            assert row[name] == pytest.approx(expected[name], rel=0.01)


def test_synchronizations_of_a_run_do_not_depend_on_the_step_count(
    run, classifier, tmp_path, monkeypatch
):
    def count_for_steps(step_count):
        attacks = [{"name": "pgd", "steps": step_count, "eps": "64/255"}]
        with count_synchronizations() as counts:
            run(attacks=attacks, detectors="padding", cache_dir=tmp_path / str(step_count))
        return counts

    simulate_gpu(monkeypatch, classifier.backbone, 256)
    count_for_steps(1)  # fills the in-memory caches of the backbone
    assert count_for_steps(4) == count_for_steps(8)

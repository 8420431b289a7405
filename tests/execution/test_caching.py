"""The cache avoids repeated work and never serves a stale entry."""

import pytest
from support import CLASSES, ENERGY_PLUGIN, TINY_RESNET, TINY_VIT, list_cache_entries, write_plugin

from rpd_plugin.cache.store import CacheMissError
from rpd_plugin.execution import attack_stage
from rpd_plugin.protocols.request import make_request
from rpd_plugin.results.io import Results


def test_added_detector_needs_no_encoder_pass(run, tmp_path):
    first = run(attacks="mifgsm")
    second = run(attacks="mifgsm", plugins=write_plugin(tmp_path, ENERGY_PLUGIN))
    assert first.provenance["encoder_passes"] > 0 == second.provenance["encoder_passes"]
    assert second.rows[:-1] == first.rows and second.rows[-1]["detector"] == "energy"


def test_no_image_is_encoded_twice(run, classifier, monkeypatch):
    encoded_images, encode = [], classifier.backbone.encode

    def record_and_encode(images, *arguments, **options):
        if not images.requires_grad:
            encoded_images.extend(image.numpy().tobytes() for image in images)
        return encode(images, *arguments, **options)

    monkeypatch.setattr(classifier.backbone, "encode", record_and_encode)
    detectors = ["rpd", "msp", "padding", "feature_squeezing", "layer_mahalanobis"]
    for protocol in ("standard", "cross_attack"):
        run(protocol, attacks=["pgd", "mifgsm"], detectors=detectors)
    assert len(encoded_images) == len(set(encoded_images)) > 300


def test_rows_are_determined_by_seed(run, tmp_path):
    settings = {"attacks": "mifgsm", "detectors": ["rpd", "random"]}
    first, repeated = (run(cache_dir=tmp_path / name, **settings) for name in "ab")
    assert first.rows == repeated.rows
    assert run(seeds=1, **settings).rows[0]["positives"] != first.rows[0]["positives"]


@pytest.mark.parametrize(
    "change",
    [
        {"eps": "12/255"},
        {"attacks": [{"name": "mifgsm", "steps": 3}]},
        {"train_attacks": ["fgsm"], "detectors": ["linear_probe"]},
        {"threat_model": "published"},
        {"classes": CLASSES[::-1]},
        {"backbones": [TINY_RESNET], "detectors": ["random"]},
        {"train": 20},
        {"val": 20},
        {"test": 20},
        {"seeds": [1]},
        {"detectors": [{"name": "padding", "width": 4}]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_setting_invalidates_cache(run, tmp_path, change):
    before = {
        "attacks": ["mifgsm"],
        "detectors": ["geodetect_knn", "linear_probe", "padding", "random"],
    }
    old = run(**before).rows
    new = run(**before | change).rows
    assert new == run(**before | change, cache_dir=tmp_path / "empty").rows
    assert all(row not in old for row in new)


def test_stage_load_raises_instead_of_computing(dataset):
    overrides = {"datasets": dataset, "backbones": TINY_VIT, "detectors": "msp", "attacks": "fgsm"}
    (protocol,) = make_request("cross_attack", overrides, device="cpu").create_protocols()
    pipeline, (case,), shard = protocol.pipeline, protocol.cases, protocol.context.shards["test"][0]
    passes_before = protocol.context.backbone.passes
    for load in (
        lambda: pipeline.features.load_classification(shard),
        lambda: pipeline.attacks.load(shard, case.attack),
        lambda: pipeline.fits.load(case.fit),
        lambda: pipeline.scores.load(case.fit, case.positive_set),
        lambda: list(protocol.load_rows(Results())),
    ):
        with pytest.raises(CacheMissError):
            load()
    assert protocol.context.backbone.passes == passes_before


def test_unstored_float_pixels_are_regenerated_once_for_a_detector_that_reads_them(
    run, tmp_path, monkeypatch
):
    settings = {"attacks": "mifgsm", "threat_model": "published", "detectors": "pixel_statistic"}
    expected_rows = run(**settings, cache_dir=tmp_path / "reference").rows
    monkeypatch.setattr(attack_stage, "MAX_FLOAT_SPLIT_BYTES", 0)
    run(**settings | {"detectors": "msp"})
    assert not list_cache_entries(tmp_path / "cache", "pixels")
    assert run(**settings).rows == expected_rows
    assert run(**settings | {"detectors": "random"}).provenance["encoder_passes"] == 0

"""The files of a guard in the current format, and the checks made when it is loaded."""

import json
import shutil

import pytest
import safetensors.numpy
import torch
from support import CLASSES, TINY_RESNET, TINY_VIT, make_smooth_images

from rpd_plugin import UsageError, load_classifier, load_guard
from rpd_plugin.guard import migrations
from rpd_plugin.guard.model_references import compute_victim_digest


def read_manifest(directory):
    return json.loads((directory / "guard.json").read_text())


def test_guard_files_hold_state_training_and_expectations(guard_directory):
    file_names = sorted(file.name for file in guard_directory.iterdir())
    assert file_names == ["guard.json", "state.safetensors"]
    manifest = read_manifest(guard_directory)
    assert manifest["format_version"] == 2
    assert manifest["detector"] == {"name": "rpd", "version": 2, "config": {}}
    assert "a photo of a dog." in json.dumps(manifest["state"])
    assert len(manifest["training"]["attacks"]) == 13
    assert "autoattack" not in manifest["training"]["attacks"]
    expectations = load_guard(guard_directory).expectations
    assert manifest["expectations"] == expectations.model_dump()
    assert expectations.adaptive.rate > 0.9
    arrays = safetensors.numpy.load_file(guard_directory / "state.safetensors")
    assert {"head.network.0.weight", "profile.graph.adjacency"} <= set(arrays)


def test_load_rejects_other_weights(guard_directory):
    with pytest.raises(UsageError, match="weight digest mismatch"):
        load_guard(guard_directory, backbone=TINY_RESNET)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "quick_gelu"}, "activation mismatch"),
        ({"preprocessing": {"mean": [0, 0, 0]}}, "preprocessing mean mismatch"),
    ],
)
def test_load_rejects_other_backbone_settings(guard_directory, tmp_path, change, message):
    directory = shutil.copytree(guard_directory, tmp_path / "guard")
    manifest = read_manifest(directory)
    preprocessing = manifest["backbone"]["preprocessing"] | change.get("preprocessing", {})
    manifest["backbone"] |= change | {"preprocessing": preprocessing}
    (directory / "guard.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match=message):
        load_guard(directory)


def test_load_rejects_damaged_arrays(guard_directory, tmp_path):
    file = shutil.copytree(guard_directory, tmp_path / "guard") / "state.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(UsageError, match="damaged"):
        load_guard(file.parent)


def test_earlier_detector_version_loads_only_through_an_upgrade(
    fitted_guard, guard_directory, monkeypatch
):
    monkeypatch.setattr(type(fitted_guard.detector), "version", 3)
    with pytest.raises(
        UsageError, match="version mismatch for the detector rpd: expected 2, got 3"
    ):
        load_guard(guard_directory)
    monkeypatch.setitem(
        migrations.DETECTOR_UPGRADES, ("rpd", 2), lambda config, state: ({"neighbours": 8}, state)
    )
    guard = load_guard(guard_directory, device="cpu")
    assert guard.spec.options == {"neighbours": 8}
    assert torch.equal(
        guard.score(make_smooth_images(2)), fitted_guard.score(make_smooth_images(2))
    )


@pytest.mark.parametrize("is_nested", [False, True])
def test_victim_digest_covers_classes_and_backbone_but_not_class_embeddings(is_nested):
    def compute_digest(backbone, classes, rounding_error=0.0):
        victim = load_classifier(backbone, classes, device="cpu")
        victim.class_embeddings = victim.class_embeddings + rounding_error
        return compute_victim_digest(torch.nn.Sequential(victim) if is_nested else victim)

    digest = compute_digest(TINY_VIT, CLASSES)
    assert compute_digest(TINY_VIT, CLASSES, rounding_error=1e-5) == digest
    assert compute_digest(TINY_VIT, CLASSES[::-1]) != digest
    assert compute_digest(TINY_RESNET, CLASSES) != digest

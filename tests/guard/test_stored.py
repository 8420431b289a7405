"""Guards saved by released versions open and reproduce their stored scores."""

import json
import shutil

import pytest
import torch
from golden_rows import CLASSES, SMALL_BACKBONE, STORED, make_dataset
from support import write_plugin

from rpd_plugin import UsageError, load_classifier, load_guard, registry
from rpd_plugin.guard import serialization
from rpd_plugin.utils.atomic_io import write_atomically

# The random control is not deterministic, and test_real.py covers the guard on pretrained CLIP.
GUARD_DIRECTORIES = [
    pytest.param(
        file.parent,
        id=f"{file.parent.parent.name}/{file.parent.name}",
        marks=[pytest.mark.weights] if "timm" in file.parent.name else [],
    )
    for file in sorted(STORED.glob("format-*/*/guard.json"))
    if file.parent.name not in ("random", "rpd-ViT-B-32")
]


def get_probe_images():
    return torch.tensor(make_dataset().test.images[:6]).permute(0, 3, 1, 2) / 255


def load_stored_guard(directory):
    has_module_victim = directory.name.endswith("module-victim")
    return load_guard(
        directory,
        backbone=SMALL_BACKBONE,
        victim=load_classifier(SMALL_BACKBONE, CLASSES, device="cpu")
        if has_module_victim
        else None,
        plugins=[STORED / "readout_plugin.py"],
        device="cpu",
    )


@pytest.mark.parametrize("directory", GUARD_DIRECTORIES)
def test_stored_guard_reproduces_its_scores_and_saves_in_place(directory, tmp_path):
    expected = pytest.approx(json.loads((directory / "scores.json").read_text()), 2e-3, 1e-4)
    guard = load_stored_guard(directory)
    assert guard.predict(get_probe_images()).score.tolist() == expected
    assert guard.threshold == json.loads((directory / "guard.json").read_text())["threshold"]
    copied_directory = shutil.copytree(directory, tmp_path / directory.name)
    guard.save(copied_directory)
    assert json.loads((copied_directory / "guard.json").read_text())["format_version"] == 2
    reloaded = load_stored_guard(copied_directory)
    if not directory.name.startswith("readout"):
        assert '"module"' not in (copied_directory / "guard.json").read_text()
    assert reloaded.predict(get_probe_images()).score.tolist() == expected


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_stored_random_guard_opens(format_name):
    scores = load_stored_guard(STORED / format_name / "random").predict(get_probe_images()).score
    assert len(scores.unique()) == 6


def test_format_1_module_victim_must_have_the_stored_classes():
    victim = load_classifier(SMALL_BACKBONE, CLASSES[::-1], device="cpu")
    directory = STORED / "format-1" / "msp-module-victim"
    with pytest.raises(UsageError, match="weight digest mismatch"):
        load_guard(directory, backbone=SMALL_BACKBONE, victim=victim, device="cpu")


def test_interrupted_migration_leaves_a_loadable_guard(tmp_path, monkeypatch):
    directory = shutil.copytree(STORED / "format-1" / "view_and_texture", tmp_path / "guard")
    guard = load_stored_guard(directory)

    def write_all_but_manifest(path, *chunks):
        if path.name == "guard.json":
            raise OSError("no space left on device")
        write_atomically(path, *chunks)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(serialization, "write_atomically", write_all_but_manifest)
        guard.save(directory)
    reloaded = load_stored_guard(directory)
    assert torch.equal(reloaded.score(get_probe_images()), guard.score(get_probe_images()))
    reloaded.save(directory)
    assert not list(directory.glob("*.previous"))


def test_format_1_subclass_of_bundled_detector_opens(tmp_path):
    body = """from rpd_plugin import registry
@register("my_rpd")
class MyRpd(registry.get_entry("detector", "rpd").cls):
    pass"""
    registry.load_plugin(write_plugin(tmp_path, body))
    directory = shutil.copytree(STORED / "format-1" / "rpd", tmp_path / "guard")
    manifest = json.loads((directory / "guard.json").read_text())
    (directory / "guard.json").write_text(json.dumps(manifest | {"detector": "my_rpd"}))
    expected = load_stored_guard(STORED / "format-1" / "rpd").score(get_probe_images())
    assert torch.equal(load_stored_guard(directory).score(get_probe_images()), expected)

"""Guards as `torch.export` programs."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import (
    CLASSES,
    TINY_RESNET,
    TINY_VIT,
    LinearClassifier,
    make_smooth_images,
    save_images,
)

import rpd_plugin
from rpd_plugin import Detector, UsageError, registry
from rpd_plugin.utils.precision import Precision

REFUSED_DETECTORS = {"random": "scores are random", "undefended": r"len\(batch\)"}
SETTINGS = {"backbone": TINY_VIT, "device": "cpu", "train_attacks": []}
BATCH_SIZES = (1, 2, 30)
CONSUMER = f"""
import sys

sys.modules["rpd_plugin"] = sys.modules["open_clip"] = None  # importing them now raises
import safetensors.torch
import torch

images = safetensors.torch.load_file("images.safetensors")["images"]
outputs = {{}}
for name in sys.argv[1:]:
    program = torch.export.load(f"{{name}}.pt2").module()
    for size in {BATCH_SIZES}:
        for index, output in enumerate(program(images[:size])):
            outputs[f"{{name}} {{size}} {{index}}"] = output.contiguous()
safetensors.torch.save_file(outputs, "outputs.safetensors")
"""


@pytest.fixture
def knn_guard(dataset):
    return rpd_plugin.fit("geodetect_knn", dataset, **SETTINGS)


def assert_same_prediction(outputs, guard, images):
    label, score, flagged = outputs
    expected = guard.predict(images)
    torch.testing.assert_close(score, expected.score, rtol=2e-3, atol=2e-3 * abs(guard.threshold))
    assert torch.equal(label, expected.label)
    assert torch.equal(flagged, score.double() > guard.threshold)


def test_every_bundled_detector_runs_without_this_package_or_is_refused(dataset, monkeypatch):
    monkeypatch.setattr("rpd_plugin.guard.fitter.GuardFitter._run_adaptive_attack", lambda *_: None)
    settings = SETTINGS | {"train_attacks": ["pgd 10"], "train": 30, "val": 10, "test": 4}
    guards = {}
    for entry in registry.list_entries("detector"):
        options = {"steps": 10} if entry.name == "view_and_texture" else None
        guard = rpd_plugin.fit(entry.name, dataset, options=options, **settings)
        if reason := REFUSED_DETECTORS.get(entry.name):
            with pytest.raises(UsageError, match=f"{entry.name} cannot be exported: .*{reason}"):
                guard.export_program(f"{entry.name}.pt2")
            assert not Path(f"{entry.name}.pt2").exists()
        else:
            guard.export_program(f"{entry.name}.pt2")
            guards[entry.name] = guard
    images = make_smooth_images(30, seed=3)
    images[::2] += 0.1 * torch.rand(15, 3, 16, 16, generator=torch.manual_seed(0))
    safetensors.torch.save_file({"images": images}, "images.safetensors")
    subprocess.run([sys.executable, "-c", CONSUMER, *guards], check=True)
    outputs = safetensors.torch.load_file("outputs.safetensors")
    for name, guard in guards.items():
        for size in BATCH_SIZES:
            fields = [outputs[f"{name} {size} {index}"] for index in range(3)]
            assert_same_prediction(fields, guard, images[:size])
    assert outputs["geodetect_knn 30 2"].unique().tolist() == [False, True]


class SecondModelDetector(Detector):
    auxiliary_models = {"resnet": TINY_RESNET}  # noqa: RUF012

    def score(self, batch):
        return batch.get_features("resnet").norm(dim=1) + batch.get_logits("resnet")[:, 0]


@pytest.mark.parametrize(
    ("detector", "settings"),
    [
        ("padding", {"backbone": TINY_RESNET}),
        ("feature_squeezing", {"task": "retrieval", "gallery": 8}),
        (SecondModelDetector, {}),
    ],
    ids=["resnet", "retrieval", "auxiliary"],
)
def test_program_takes_another_size_and_leaves_the_guard_usable(dataset, detector, settings):
    guard = rpd_plugin.fit(detector, dataset, **SETTINGS | settings)
    guard.export_program("guard.pt2", image_size=(21, 34))
    extra_files = {"metadata.json": ""}
    program = torch.export.load("guard.pt2", extra_files=extra_files).module()
    images = make_smooth_images(5, (21, 34))
    assert_same_prediction(program(images), guard, images)
    assert json.loads(extra_files["metadata.json"])["classes"] == guard.classes
    assert type(guard.models.count_passes()) is int


def test_program_holds_a_module_victim(tmp_path):
    victim = LinearClassifier(torch.randn(3, 16, 16, generator=torch.manual_seed(0)), 0).eval()
    save_images(tmp_path / "images", make_smooth_images(70))
    guard = rpd_plugin.fit(
        "feature_squeezing", "images", classes=CLASSES[:2], victim=victim, **SETTINGS
    )
    guard.export_program("guard.pt2")
    images = make_smooth_images(5, seed=2)
    assert_same_prediction(torch.export.load("guard.pt2").module()(images), guard, images)


def test_program_flags_nan_and_omits_the_text_encoder(knn_guard):
    knn_guard.export_program("guard.pt2")
    program = torch.export.load("guard.pt2")
    assert program.module()(torch.full((1, 3, 16, 16), torch.nan))[2].item()
    token_shape = knn_guard.models.backbone.clip.token_embedding.weight.shape
    tensors = [*program.state_dict.values(), *program.constants.values()]
    assert tensors and token_shape not in [tensor.shape for tensor in tensors]
    with zipfile.ZipFile("guard.pt2") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("constants_config.json"))
        assert not any(
            each["use_pickle"] for each in json.loads(archive.read(name))["config"].values()
        )


def test_plugin_that_branches_on_pixels_is_refused(dataset):
    class Branching(Detector):
        def score(self, batch):
            brightness = batch.images.mean(dim=(1, 2, 3))
            return brightness if brightness.max() > 0 else -brightness

    guard = rpd_plugin.fit(Branching, dataset, **SETTINGS)
    with pytest.raises(UsageError, match="Branching cannot be exported"):
        guard.export_program("guard.pt2")


@pytest.mark.parametrize("image_size", [0, 10**6, "16", (16,), (16, 16.0), True])
def test_invalid_image_size_is_refused(knn_guard, image_size):
    with pytest.raises(UsageError, match="image_size must be"):
        knn_guard.export_program("guard.pt2", image_size)


def test_existing_file_is_kept_and_mixed_sizes_need_a_choice(knn_guard):
    guard = knn_guard
    Path("mine.pt2").write_text("mine")
    with pytest.raises(UsageError, match="must be a new file"):
        guard.export_program("mine.pt2")
    assert Path("mine.pt2").read_text() == "mine"
    guard.calibrate([*make_smooth_images(10, 20), *make_smooth_images(10, 30)])
    with pytest.raises(UsageError, match=r"image_size is required.*20 to 30"):
        guard.export_program("guard.pt2")


def test_low_precision_guard_is_refused(knn_guard):
    knn_guard.models = knn_guard.models.with_precision(Precision.INT8)
    with pytest.raises(UsageError, match="only a float32 guard"):
        knn_guard.export_program("guard.pt2")

"""The probe scores of a guard, its randomness, and the files that `save` may replace."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from golden_rows import STORED
from support import CLASSES, CPU, TINY_VIT, make_smooth_images, save_images, write_plugin

from rpd_plugin import UsageError, load_guard, registry
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.guard.guard import Guard
from rpd_plugin.guard.scan import scan_files
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.models.victim_loading import load_victim

BRIGHTNESS = "batch.images.mean(dim=(1, 2, 3))"
ENERGY = "-batch.logits.logsumexp(dim=1)"
NOISE = "batch.noise.normal()"


def write_detector(expression):
    body = f"""
@register("mine")
class Mine(Detector):
    def __init__(self, unused=0):
        pass

    def score(self, batch):
        return {expression}
"""
    return write_plugin(Path.cwd(), body)


def create_guard(expression, options=None, backbone_name=TINY_VIT, classes=CLASSES):
    """Return a calibrated guard of a stateless plugin that scores with `expression`."""
    registry.load_plugin(write_detector(expression))
    backbone = get_shared_backbone(backbone_name, CPU)
    victim = load_victim(None, backbone, classes, Path("data"))
    spec = DetectorSpec.from_options("mine", options or {})
    guard = Guard(spec, spec.build(backbone), ModelSet(backbone, victim.module), victim, classes)
    guard.calibrate(make_smooth_images(20), 0.05)
    return guard


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


@pytest.mark.parametrize(
    ("original", "edited"),
    [
        (BRIGHTNESS, f"{BRIGHTNESS} + 0.01"),
        (f"1e-9 * {BRIGHTNESS}", f"1.1e-9 * {BRIGHTNESS}"),
        (ENERGY, "-batch.logits.mean(dim=1)"),
        (NOISE, f"{NOISE} + 0.1"),
        (NOISE, "batch.noise.uniform() + 5"),
    ],
)
def test_load_rejects_a_plugin_whose_scores_changed(original, edited):
    create_guard(original).save("guard")
    with pytest.raises(UsageError, match="probe score mismatch"):
        load_guard("guard", plugins=[write_detector(edited)], device="cpu")


@pytest.mark.parametrize(
    ("original", "edited"),
    [
        (ENERGY, f"{ENERGY}  # a comment"),
        (BRIGHTNESS, f"{BRIGHTNESS}.half()"),
        (BRIGHTNESS, f"{BRIGHTNESS} + (torch.arange(len(batch)) == 3)"),
        (NOISE, "torch.randn(len(batch), generator=batch.generator)"),
        ("torch.rand(len(batch)).round()", "(batch.noise.uniform() > 0).float()"),
    ],
    ids=["comment", "rounding", "discontinuity", "other_draws", "other_discrete_draws"],
)
def test_load_accepts_the_differences_between_devices(original, edited):
    guard = create_guard(original)
    guard.save("guard")
    loaded = load_guard("guard", plugins=[write_detector(edited)], device="cpu")
    assert loaded.threshold == guard.threshold


@pytest.mark.parametrize("change", [{"pool_type": "avg"}, {"head_width": 4}])
def test_load_rejects_an_edited_architecture(change):
    weights_file = STORED / "small-vit.safetensors"
    config = json.loads((STORED / "small-vit.json").read_text())
    Path("original.json").write_text(json.dumps(config))
    create_guard(ENERGY, backbone_name=f"original.json:{weights_file}").save("guard")
    config["vision_cfg"] |= change
    Path("edited.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="probe score mismatch"):
        load_guard("guard", backbone=f"edited.json:{weights_file}", device="cpu")


def test_probe_images_have_the_size_of_the_calibration_images():
    guard = create_guard(BRIGHTNESS)
    guard.calibrate(make_smooth_images(20, (12, 20)))
    guard.save("guard")
    plugin = write_detector("batch.images.view(len(batch), 3 * 12 * 20).mean(dim=1)")
    load_guard("guard", plugins=[plugin], device="cpu")


@pytest.mark.parametrize(
    "expression", [NOISE, "torch.rand(len(batch), generator=batch.generator, dtype=torch.double)"]
)
def test_randomized_detector_is_served_on_fresh_draws(expression):
    guard = create_guard(expression)
    image = make_smooth_images(1)
    scores = set()
    for _ in range(5):
        torch.manual_seed(0)
        scores |= {guard.score(image).item(), guard.predict(image).score.item()}
    assert len(scores) == 10


def test_serving_in_threads_leaves_the_global_generators_alone(guard_directory, tmp_path):
    guard = load_guard(guard_directory, device="cpu")
    images = make_smooth_images(20, seed=11)
    files = save_images(tmp_path, images)
    expected_scores = guard.predict(images).score

    def serve(_):
        guard.calibrate(images)
        list(scan_files(guard, files[:2]))
        return guard.predict(images).score, guard.score(images)

    torch.manual_seed(5)
    np.random.seed(5)
    torch_generator, numpy_generator = torch.Generator().manual_seed(5), np.random.RandomState(5)
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(serve, index) for index in range(8)]
        is_done = False
        while not is_done:
            is_done = all(future.done() for future in futures)
            assert torch.rand(()) == torch.rand((), generator=torch_generator)
            assert np.random.random() == numpy_generator.random()
    for future in futures:
        torch.testing.assert_close(future.result(), (expected_scores, expected_scores))


@pytest.mark.parametrize(
    "difference",
    [{"expression": ENERGY}, {"options": {"unused": 1}}, {"classes": CLASSES[::-1]}],
    ids=["plugin", "options", "classes"],
)
def test_save_does_not_replace_a_guard_with_another_fit(difference):
    create_guard(BRIGHTNESS).save("guard")
    expected = read_files("guard")
    other_guard = create_guard(**{"expression": BRIGHTNESS} | difference)
    with pytest.raises(UsageError, match="already holds a guard"):
        other_guard.save("guard")
    assert read_files("guard") == expected


def test_save_replaces_its_own_guard_and_keeps_other_files():
    guard = create_guard(NOISE)
    guard.save("guard")
    Path("guard/state.safetensors.previous").write_text("mine")
    guard.calibrate(make_smooth_images(20, 24), 0.2)
    guard.save("guard")
    assert load_guard("guard", device="cpu").calibration.false_positive_rate == 0.2
    assert read_files("guard")["state.safetensors.previous"] == b"mine"


@pytest.mark.parametrize("file_name", ["state.safetensors", "guard.json"])
def test_users_file_is_not_replaced(rpd, fitted_guard, guard_directory, tiny_options, file_name):
    Path("output").mkdir()
    Path("output", file_name).write_text("mine")
    assert rpd("fit", "padding", *tiny_options, "--out", "output")[0] == 2
    assert not Path("cache").exists()  # before any work
    with pytest.raises(UsageError, match=file_name):
        fitted_guard.save("output")
    assert read_files("output") == {file_name: b"mine"}
    shutil.copytree(guard_directory, "guard")
    Path("guard", file_name).write_text("mine")
    with pytest.raises(UsageError, match=file_name):
        fitted_guard.save("guard")

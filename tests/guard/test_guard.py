"""Inference and calibration of a guard."""

import shutil

import pytest
import torch
from PIL import Image
from support import make_smooth_images, save_images, to_uint8_arrays

from rpd_plugin import UsageError, load_guard
from rpd_plugin.utils.image_tensors import compute_image_ids


def is_fitted_on(guard, images):
    fitted_ids = guard.training_record.fitted_image_ids
    return torch.tensor([image_id in fitted_ids for image_id in compute_image_ids(images)])


def test_threshold_is_order_statistic_of_held_out_scores(fitted_guard):
    pool = make_smooth_images(160)[60:]  # without the test split
    held_out_scores = fitted_guard.score(pool[~is_fitted_on(fitted_guard, pool)]).sort().values
    expected = held_out_scores[57].item()  # ⌈61 × 0.95⌉ = 58
    assert fitted_guard.threshold == pytest.approx(expected, abs=1e-3)


def test_false_positive_rate_matches_target_over_calibration_sets(guard_directory):
    guard = load_guard(guard_directory)
    test_scores = guard.predict(make_smooth_images(3000, seed=7)).score
    rates = []
    for calibration_images in make_smooth_images(100 * 60, seed=8).split(60):
        guard.calibrate(calibration_images)
        rates.append((test_scores > guard.threshold).float().mean().item())
    low, high = guard.calibration.false_positive_interval
    assert sum(low <= rate <= high for rate in rates) >= 85
    assert sum(rates) / 100 == pytest.approx(3 / 61, abs=0.015)


def test_predict_shares_encoder_passes_and_accepts_mixed_sizes(fitted_guard, classifier):
    sizes = [16, (40, 23), (40, 23), 90]
    tensors = [make_smooth_images(1, size, seed) for seed, size in enumerate(sizes)]
    initial_pass_count = classifier.backbone.passes
    prediction = fitted_guard.predict(
        [Image.fromarray(to_uint8_arrays(image)[0]) for image in tensors]
    )
    assert classifier.backbone.passes - initial_pass_count == 4 * 4
    assert prediction.label.tolist() == [classifier(image).argmax().item() for image in tensors]
    expected_scores = torch.cat([fitted_guard.score(image) for image in tensors])
    torch.testing.assert_close(prediction.score, expected_scores, atol=2e-3, rtol=1e-3)
    assert torch.equal(prediction.flagged, prediction.score > fitted_guard.threshold)


def test_animation_gets_the_highest_score_of_its_frames(guard_directory, tmp_path):
    guard = load_guard(guard_directory, device="cpu")
    frames = make_smooth_images(38, seed=6)
    files = [tmp_path / f"{index}.png" for index in range(19)]
    for file, arrays in zip(files, to_uint8_arrays(frames).reshape(19, 2, 16, 16, 3), strict=True):
        first, second = map(Image.fromarray, arrays)
        first.save(file, save_all=True, append_images=[second])
    frame_labels, frame_scores, _ = guard.predict(frames)
    expected = frame_scores.view(19, 2).amax(dim=1)
    labels, scores, _ = guard.predict(files)
    assert torch.equal(labels, frame_labels[::2])
    torch.testing.assert_close((scores, guard.score(files)), (expected, expected))
    guard.calibrate(files, 0.5)
    assert guard.calibration.image_count == 19
    assert guard.threshold == pytest.approx(expected.median().item())


def test_score_is_differentiable(fitted_guard):
    images = make_smooth_images(2).requires_grad_()
    fitted_guard.score(images).sum().backward()
    assert images.grad.flatten(1).any(dim=1).all()


@pytest.mark.parametrize(
    "images",
    [torch.full((1, 3, 8, 8), 200.0), [], "a.png", ["a.png"]],
    ids=["out_of_range", "empty", "path", "paths"],
)
def test_predict_rejects_invalid_images(fitted_guard, images):
    with pytest.raises(UsageError):
        fitted_guard.predict(images)


def test_calibrate_command_sets_threshold_from_clean_images(
    rpd, fitted_guard, guard_directory, tmp_path
):
    directory = shutil.copytree(guard_directory, tmp_path / "guard")
    images = make_smooth_images(39, 48, 5)
    save_images(tmp_path / "clean", images)
    status, _, stderr = rpd("calibrate", directory, "clean", "--false-alarm-rate", "0.01")
    assert status == 2 and "needs 99" in stderr
    status, _, _ = rpd(
        "calibrate", directory, "clean", "--false-alarm-rate", "0.1", "--device", "cpu"
    )
    assert status == 0
    guard = load_guard(directory, device="cpu")
    expected = fitted_guard.score(images).sort().values[35].item()
    assert guard.threshold == pytest.approx(expected, abs=1e-4)
    assert guard.expectations is None and guard.calibration.shorter_side_range == (48, 48)


def test_calibrate_excludes_and_counts_fitted_images_and_duplicates(rpd, guard_directory, tmp_path):
    directory = shutil.copytree(guard_directory, tmp_path / "guard")
    guard = load_guard(directory, device="cpu")
    dataset_images = make_smooth_images(160)
    guard.calibrate(dataset_images)
    assert guard.calibration.fitted_image_count == 40
    assert guard.calibration.image_count == 120

    new_images = make_smooth_images(19, seed=9)
    fitted_images = dataset_images[is_fitted_on(guard, dataset_images)]
    save_images(tmp_path / "clean", torch.cat([fitted_images[:25], new_images[:18]]))
    save_images(tmp_path / "clean", new_images[:1].expand(40, -1, -1, -1), "bmp")
    exclusions = "Excluded 25 images that the detector was fitted on and 40 duplicates."
    status, _, stderr = rpd("calibrate", directory, "clean", "--device", "cpu")
    assert status == 2 and f"needs 19 held-out clean images; got 18. {exclusions}" in stderr
    save_images(tmp_path / "more", new_images[18:])
    status, stdout, _ = rpd("calibrate", directory, "clean", "more", "--device", "cpu")
    assert status == 0 and exclusions in stdout and "from 19 clean images" in stdout
    expected = guard.score(new_images).max().item()  # ⌈20 × 0.95⌉ = 19
    assert load_guard(directory).threshold == pytest.approx(expected, abs=1e-4)

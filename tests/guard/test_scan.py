"""Scoring of image files with a saved guard."""

import csv
import errno
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import make_smooth_images, save_images, to_uint8_arrays

from rpd_plugin.guard.input_batching import Renderings, group_images, iterate_images
from rpd_plugin.guard.scan import scan_files


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_new_process_reproduces_scores(fitted_guard, guard_directory, tmp_path):
    images = make_smooth_images(5, seed=3)
    save_images(tmp_path / "my images", images)
    command = [sys.executable, "-m", "rpd_plugin.protocols", "scan", guard_directory, "my images"]
    process = subprocess.run(
        [*command, "--device", "cpu"], capture_output=True, text=True, check=True
    )
    scores = [float(row["score"]) for row in parse_csv(process.stdout)]
    assert scores == pytest.approx(fitted_guard.score(images).tolist(), abs=1e-4)


def test_scan_reports_unreadable_files_and_scores_the_rest(
    rpd, fitted_guard, guard_directory, tmp_path
):
    files = save_images(tmp_path, make_smooth_images(60))
    for index in (0, 30, 59):
        files[index].write_bytes(files[index].read_bytes()[:60])
    files[1].rename("=1+1.png")
    status, stdout, stderr = rpd(
        "scan", guard_directory, files[0], "=1+1.png", *files[2:], "absent.png", "--device", "cpu"
    )
    rows = parse_csv(stdout)
    assert status == 1 and "4 unreadable" in stderr and rows[1]["path"] == "'=1+1.png"
    assert [index for index, row in enumerate(rows) if row["error"]] == [0, 30, 59, 60]
    assert all(row["score"] == row["flagged"] == "" for row in rows if row["error"])
    expected = fitted_guard.score(make_smooth_images(60))[[31, 58]].tolist()
    assert [float(rows[index]["score"]) for index in (31, 58)] == pytest.approx(expected, abs=2e-3)
    _, stdout, _ = rpd("scan", guard_directory, files[0], "--format", "json")
    assert len(json.loads(stdout)["rows"]) == 1


def test_scan_explains_flags_and_warns_about_out_of_range_sizes(rpd, guard_directory, tmp_path):
    noise_images = torch.rand(8, 3, 64, 64, generator=torch.manual_seed(0)).round()
    save_images(tmp_path / "images", torch.cat([make_smooth_images(8, 64), noise_images]))
    _, stdout, stderr = rpd("scan", guard_directory, "images", "--explain")
    explanations = [row["explanation"] for row in parse_csv(stdout) if row["flagged"] == "true"]
    assert explanations
    assert all("groups: " in text and "a photo of" in text for text in explanations)
    assert "16 images are far from the sizes" in stderr


def test_every_file_gets_a_row(rpd, guard_directory, tmp_path):
    (tmp_path / "uploads").mkdir()
    names = [".hidden", "7c1e", "f.jpg.1", "g.mpo"]
    for name in names:
        Image.new("RGB", (16, 16)).save(tmp_path / "uploads" / name, "JPEG")
    (tmp_path / "uploads" / "notes.txt").write_text("text")
    status, stdout, stderr = rpd("scan", guard_directory, "uploads")
    rows = parse_csv(stdout)
    assert [row["path"] for row in rows] == [f"uploads/{name}" for name in (*names, "notes.txt")]
    assert [bool(row["score"]) for row in rows] == [True] * 4 + [False]
    assert status == 1 and "of 5; 1 unreadable" in stderr


def test_score_is_the_highest_over_renderings(fitted_guard, tmp_path):
    frames = to_uint8_arrays(make_smooth_images(70, 16))  # more than one encoder pass
    frames[40] = np.random.default_rng(0).integers(0, 2, (16, 16, 3)) * 255
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / "animation.png", save_all=True, append_images=others)
    content = (tmp_path / "animation.png").read_bytes()
    (tmp_path / "truncated.png").write_bytes(content[: len(content) // 2])
    Image.fromarray(np.dstack([frames[40], np.zeros((16, 16), np.uint8)])).save(tmp_path / "a.png")
    first.save(tmp_path / "still.png")
    files = [tmp_path / f"{name}.png" for name in ("animation", "truncated", "a", "still")]
    animation, truncated, transparent, still = scan_files(fitted_guard, files)

    scores = fitted_guard.score(frames)
    backgrounds = fitted_guard.score(torch.stack([torch.ones(3, 16, 16), torch.zeros(3, 16, 16)]))
    expected = [scores.max().item(), max(scores[40], *backgrounds).item(), scores[0].item()]
    assert [row["score"] for row in (animation, transparent, still)] == pytest.approx(
        expected, rel=1e-3, abs=2e-3
    )
    assert animation["class"] == still["class"]
    assert truncated["error"] and truncated["score"] is None


def test_renderings_reduce_outputs_to_one_for_each_image():
    renderings = Renderings(
        [Image.new("RGBA", (4, 4), (51, 51, 51, 0)), torch.full((3, 4, 4), 0.5)]
    )
    means = torch.stack([image.mean() for image in iterate_images(renderings, "cpu")])
    assert means.tolist() == pytest.approx([1, 0.2, 0, 0.5])
    assert renderings.select_max(-means).tolist() == [0, -0.5]
    assert renderings.select_first(means).tolist() == [1, 0.5]


def test_iterate_images_reads_paths_bytes_and_uint8(tmp_path):
    images = make_smooth_images(1)
    (file,) = save_images(tmp_path, images)
    arrays = to_uint8_arrays(images)
    for source in (file, str(file), file.read_bytes(), arrays[0], arrays, [file]):
        assert torch.equal(torch.stack(list(iterate_images(source, "cpu"))), images)


def test_large_image_has_its_own_pass():
    small, large = np.empty((8, 8, 3), np.uint8), np.empty((6000, 8000, 3), np.uint8)
    passes = group_images([small, small, large, small], 64)
    assert [[len(group) for group in groups] for groups in passes] == [[2], [1], [1]]


def test_full_disk_is_reported(rpd, guard_directory, tmp_path, monkeypatch):
    class FullFile(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

        def fileno(self):
            return output_file.fileno()

    files = save_images(tmp_path, make_smooth_images(1))
    with (tmp_path / "rows.csv").open("w") as output_file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", FullFile())
        status, _, stderr = rpd("scan", guard_directory, *files)
    assert status == 2 and "cannot write the rows to stdout: No space left" in stderr

"""`rpd run`: its output streams, result files, usage errors and dry run."""

import csv
import io
import json
from pathlib import Path

import pytest
from support import ENERGY_PLUGIN, TINY_VIT, list_cache_entries, write_plugin

SMALL_RUN = ["--train", 8, "--val", 4, "--test", 8, "--attack", "mifgsm", "--detector", "msp"]


@pytest.fixture
def run_small_protocol(rpd, tiny_options):
    """Return a function that runs a small `cross_attack` with extra arguments."""
    return lambda *arguments: rpd("run", "cross_attack", *tiny_options, *SMALL_RUN, *arguments)


def test_run_prints_only_the_table_and_saves_the_result(rpd, run_small_protocol):
    status, stdout, stderr = run_small_protocol()
    (result_file,) = Path("results").iterdir()
    assert status == 0
    assert str(result_file) in stderr
    assert "quick size" in stdout.splitlines()[0]
    assert stdout == rpd("table", result_file)[1] == rpd("table", "results")[1]


def test_formats_agree_and_no_result_is_overwritten(run_small_protocol):
    outputs = {
        output_format: run_small_protocol("--format", output_format, "--out", "a.json")[1]
        for output_format in ("json", "csv", "LaTeX", "markdown")
    }
    document = json.loads(outputs["json"])
    assert list(document) == ["format_version", "provenance", "rows"]
    auroc = document["rows"][0]["auc"]
    assert float(next(csv.DictReader(io.StringIO(outputs["csv"])))["auc"]) == auroc
    assert f"{100 * auroc:.1f}" in outputs["LaTeX"]
    assert f"{100 * auroc:.1f} (" in outputs["markdown"]
    saved_provenance = json.loads(Path("a.old-1.json").read_bytes())["provenance"]
    assert saved_provenance == document["provenance"]


@pytest.mark.parametrize(
    ("file_name", "arguments", "expected_format"),
    [
        ("t.csv", ["--format", "csv"], "csv"),
        ("t.tex", [], "latex"),
        ("t.md", [], "markdown"),
        ("t.txt", ["--format", "csv"], "csv"),
    ],
)
def test_table_file_has_its_format_and_the_result_is_beside_it(
    rpd, run_small_protocol, file_name, arguments, expected_format
):
    table_file = Path(file_name)
    table_file.write_text("user data")
    assert run_small_protocol("--out", table_file, *arguments)[0] == 0
    assert table_file.read_text("utf-8") == rpd("table", "t.json", "--format", expected_format)[1]
    assert table_file.with_stem("t.old-1").read_text() == "user data"


def test_calibration_option_sets_the_split_size(run_small_protocol):
    stdout = run_small_protocol("--calibration", 21, "--format", "json")[1]
    assert json.loads(stdout)["rows"][0]["n_calibration"] == 21


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--detector", "rdp"], "Did you mean 'rpd'"),
        (["--attack", "mi-fgsm"], "Did you mean 'mifgsm'"),
        (["--dataset", "cifar-10"], "Did you mean 'cifar10'"),
        (["--backbone", "ViT-B-23:openai"], "Did you mean 'ViT-B-"),
        (["--backbone", "ViT-B-32:opneai"], "Did you mean 'openai'"),
        (["--detecter", "rpd"], "Did you mean '--detector'"),
        (["--format", "tex"], "Did you mean 'latex'"),
        (["--reference", "mps"], "Did you mean 'msp'"),
        (["--eps", "8"], "Did you mean 8/255"),
        (["--test", "5000"], "60 distinct images, too few"),
        (["--test", "many"], "Invalid value for '--test'"),
        (["--device", "cuda:99"], "device cuda:99 is not available"),
        (["--plugin", "absent.py"], "not a Python file"),
        (["--devices", "cpu,cpu"], "choose one of"),
        (["--out", f"{__file__}/a.json"], "cannot write"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_usage_error_prints_one_line_before_any_work(
    rpd, tiny_options, tmp_path, arguments, expected_message
):
    status, stdout, stderr = rpd("run", "cross_attack", *tiny_options, *arguments)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert expected_message in stderr
    assert not list_cache_entries(tmp_path / "cache", "*")


def test_failed_weight_download_is_a_usage_error(rpd, dataset, monkeypatch):
    def raise_network_error(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr("open_clip.factory.download_pretrained", raise_network_error)
    status, _, stderr = rpd(
        "run", "cross_attack", "--dataset", dataset, "--backbone", "RN101:openai"
    )
    assert status == 2
    assert "check the network" in stderr


def test_default_dataset_is_logged_first(rpd):
    _, stdout, stderr = rpd("run", "cross_attack", "--backbone", TINY_VIT, *SMALL_RUN)
    assert "uses sample" in stderr.splitlines()[0]
    assert "demonstration" in stdout


def test_failed_detector_keeps_the_table_and_exits_with_1(run_small_protocol, tmp_path):
    plugin_file = write_plugin(tmp_path, ENERGY_PLUGIN.replace("-batch", "1 / 0 * batch"))
    status, stdout, stderr = run_small_protocol("--plugin", plugin_file, "--detector", "energy")
    assert status == 1
    assert "energy failed: ZeroDivisionError" in stderr
    assert "| msp " in stdout


def test_dry_run_counts_cached_tasks_and_writes_nothing(run_small_protocol, tmp_path):
    def estimate_cost():
        return json.loads(run_small_protocol("--dry-run", "--format", "json")[1])

    estimate = estimate_cost()
    assert estimate["to_do"] == estimate["tasks"]
    assert estimate["seconds"] > 0
    assert estimate["disk"] > 0
    assert not list_cache_entries(tmp_path / "cache", "*")
    assert not Path("results").exists()
    provenance = json.loads(run_small_protocol("--format", "json")[1])["provenance"]
    assert estimate["passes"]["attack and encode"] == pytest.approx(
        provenance["encoder_passes"], rel=0.25
    )
    assert estimate_cost()["to_do"] == {}
    assert "Already cached" in run_small_protocol("--dry-run")[1]

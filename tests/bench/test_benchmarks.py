"""`rpd bench`: every benchmark runs, and its output has the documented keys."""

import json

import pytest
from support import TINY_VIT

import rpd_plugin
from rpd_plugin.bench import protocol_benchmarks
from rpd_plugin.bench.benchmarks import BENCHMARKS
from rpd_plugin.models.open_clip.backbone import OpenClipBackbone
from rpd_plugin.utils.precision import Precision

TINY_OPTIONS = ["--backbone", TINY_VIT, "--pixels", 16, "--repeats", 1, "--device", "cpu"]
CONFIGURATION_KEYS = {"work", "backbone", "pixels", "precision", "path"}
MEASUREMENT_KEYS = {"ratio", "ratio_low", "ratio_high", "baseline", "ours", "share_of_peak"}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_reports_a_consistent_speedup(rpd, monkeypatch, name):
    def run_one_detector(protocol, detectors, **settings):  # fitting all of them takes a minute
        return rpd_plugin.run(protocol, detectors=detectors or "msp", **settings)

    monkeypatch.setattr(protocol_benchmarks, "run", run_one_detector)
    document = json.loads(rpd("bench", f"--part={name}", *TINY_OPTIONS, "--format", "json")[1])
    assert list(document["provenance"]) == ["device", "torch", "repeats"]
    assert len(document["rows"]) == (2 if name == "protocol" else 1)
    for row in document["rows"]:
        assert set(row) == CONFIGURATION_KEYS | MEASUREMENT_KEYS
        assert row["ratio"] == pytest.approx(
            row["baseline"]["ms_per_image"] / row["ours"]["ms_per_image"]
        )


def test_default_and_low_precision_share_one_baseline(rpd, monkeypatch):
    low_precision_image_counts = []

    def encode_images(backbone, images, layers, precision):
        if precision is Precision.BFLOAT16:
            low_precision_image_counts.append(len(images))
        return backbone._get_float32_tower()(backbone.preprocess(images), layers)

    monkeypatch.setattr(OpenClipBackbone, "low_precisions", (Precision.BFLOAT16,))
    monkeypatch.setattr(OpenClipBackbone, "_encode_images", encode_images)
    output = rpd("bench", "--part=scoring", *TINY_OPTIONS, "--format", "json")[1]
    default, low = json.loads(output)["rows"]
    assert (default["precision"], default["path"]) == ("auto", "exact")
    assert (low["precision"], low["path"]) == ("low", "bf16")
    assert default["baseline"] == low["baseline"]
    assert sum(low_precision_image_counts) == 2 * 20 * 4  # two runs of 20 images with 4 views


def test_default_output_is_a_table(rpd):
    assert "Speedup" in rpd("bench", *TINY_OPTIONS)[1]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--part", "atack"], "Did you mean 'attack'"),
        (["--precision", "fp61"], "Did you mean 'fp16'"),
        ([*TINY_OPTIONS, "--precision", "fp8"], "supports on cpu (exact); got fp8"),
        (["--repeats", 0], "--repeats must be at least 1; got 0"),
        (["--pixels", 4], "--pixels must be from 8 to 2048; got 4"),
    ],
)
def test_invalid_option_is_a_usage_error(rpd, arguments, expected_message):
    status, _, stderr = rpd("bench", *arguments)
    assert status == 2
    assert expected_message in stderr

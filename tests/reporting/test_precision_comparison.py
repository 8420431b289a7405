"""The `equal_strength` comparison, its table, and the emulation of int8 on other devices."""

import emulated_int8
import numpy as np
import pytest
import torch
from support import TINY_VIT

from rpd_plugin import load_results, table
from rpd_plugin.models.open_clip.backbone import OpenClipBackbone
from rpd_plugin.models.open_clip.optimized import int8
from rpd_plugin.protocols.precision_comparison import estimate_rate_difference
from rpd_plugin.results.io import Results
from rpd_plugin.results.stored_model import Metric
from rpd_plugin.utils.precision import Precision


@pytest.fixture(scope="module")
def comparison(run, tmp_path_factory):
    """A run whose "low precision" is float32 under another name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenClipBackbone, "low_precisions", (Precision.BFLOAT16,))
        patch.setattr(OpenClipBackbone, "_build_encoder", lambda self, _: self.encode)
        return run(
            "equal_strength",
            backbones=[TINY_VIT],
            attacks=["pgd 10", "cw"],
            detectors=["msp"],
            test=30,
            cache_dir=tmp_path_factory.mktemp("cache"),
        )


def test_identical_attacks_have_no_difference_but_few_images_are_inconclusive(comparison):
    differences = comparison.rows[0].differences
    assert differences["median_margin"] == differences["auc"] == (0, 0, 0)
    assert differences["attack_success"].value == 0
    assert table(comparison).count("inconclusive: success rate") == 4


def test_null_differs_only_for_a_randomized_attack(comparison):
    _, pgd, _, cw = comparison.rows
    assert pgd.differences["median_margin"].low < pgd.differences["median_margin"].high
    assert cw.differences["median_margin"] == (0, 0, 0)


def test_differences_survive_saving(comparison):
    assert load_results(comparison.save("result.json")).rows == comparison.rows


@pytest.mark.parametrize(
    ("auroc_difference", "expected"),
    [
        (Metric(-0.01, -0.019, -0.001), "yes"),
        (Metric(-0.01, -0.021, 0.001), "inconclusive: AUROC"),
        (Metric(-0.015, -0.021, -0.009), "inconclusive: AUROC"),
        (Metric(-0.03, -0.039, -0.021), "no: AUROC"),
        (Metric(0.05, 0.04, 0.06), "no: AUROC"),
        (Metric(), "inconclusive: AUROC"),
    ],
)
def test_verdict_separates_bias_from_noise(comparison, auroc_difference, expected):
    row = comparison.rows[0]
    differences = dict.fromkeys(row.differences, Metric(0, 0, 0)) | {"auc": auroc_difference}
    rows = [row.model_copy(update={"differences": differences})]
    assert f"| {expected} " in table(Results(rows, comparison.provenance, comparison.scores))


def test_rate_difference_interval_has_nominal_coverage():
    generator = np.random.default_rng(0)
    # Of the pairs, 3% succeed only in the reference, 1% only in the candidate, and 96% in both.
    cells = generator.choice(3, size=(2000, 1000), p=[0.03, 0.01, 0.96])
    intervals = [estimate_rate_difference(draw != 0, draw != 1) for draw in cells]
    coverage = np.mean([low <= -0.02 <= high for _, low, high in intervals])
    assert coverage == pytest.approx(0.9, abs=0.025)


@pytest.mark.skipif(not int8.is_supported(), reason="this CPU has no int8 kernels")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("row_count", [1, 50])
def test_emulated_product_equals_onednn_product(monkeypatch, device, row_count):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 3072, generator=generator)
    rows = torch.randint(256, (row_count, 3072), generator=generator, dtype=torch.uint8)
    onednn_scale, _ = int8.pack_weight(weight)
    expected = int8.multiply_int8(rows, onednn_scale)
    monkeypatch.setattr(int8, "_pack_matrix", emulated_int8.pack_matrix)
    scale, _ = int8.pack_weight(weight.to(device))
    product = emulated_int8.multiply_int8(rows.to(device), scale)
    torch.testing.assert_close(product.cpu(), expected, rtol=1e-6, atol=0)

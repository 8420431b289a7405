"""The row and provenance models: stored names, and their use as mappings."""

import json
import pickle

import pandas as pd
import pytest
from pydantic import ValidationError
from support import ROOT

from rpd_plugin import load_results
from rpd_plugin.results.schema import SelfCheck, parse_row
from rpd_plugin.results.stored_model import Metric

FORMAT_1_FILE = ROOT / "tests/stored/format-1/result.json"
RESULT_FILES = [*sorted((ROOT / "leaderboards").glob("*.json")), FORMAT_1_FILE]
MIGRATED_FIELDS = {"table_layout", "detector_version", "detector_digest", "setup"}


@pytest.fixture
def row():
    return load_results(FORMAT_1_FILE).rows[0]


@pytest.mark.parametrize("file", RESULT_FILES, ids=lambda file: file.stem)
def test_every_field_survives_load_and_save(file):
    expected = json.loads(file.read_bytes())
    actual = json.loads(load_results(file).save("copy.json").read_bytes())
    for key in ("provenance", "scores", "example"):
        assert actual[key] == expected[key]
    for actual_row, expected_row in zip(actual["rows"], expected["rows"], strict=True):
        assert actual_row == expected_row | {key: actual_row[key] for key in MIGRATED_FIELDS}


def test_row_is_a_mapping_of_stored_names(row):
    assert row.auroc == Metric(row["auc"], row["auc_low"], row["auc_high"])
    assert "auc" in row and "auroc" not in row
    assert row.get("verdict") is None
    assert type(row["path"]) is str
    assert row == dict(row) == json.loads(json.dumps(row.to_dict()))
    assert row != row | {"seed": 9}
    assert pickle.loads(pickle.dumps(row)) == row
    assert pd.DataFrame([row, row]).to_dict("records") == [row, row]


def test_unset_omittable_field_is_not_stored(row):
    stored = {key: value for key, value in row.items() if key not in ("threshold", "n_clean")}
    parsed = parse_row(stored)
    assert "threshold" not in parsed and parsed.threshold is None
    assert parsed["n_clean"] is None


def test_unknown_row_field_is_rejected(row):
    with pytest.raises(ValidationError, match="typo"):
        parse_row(row | {"typo": 1})


def test_self_checks_are_stored_as_dicts():
    row = load_results(ROOT / "leaderboards/adaptive_attack-cifar10-ViT-B-32.json").rows[0]
    check = SelfCheck(name="converged", passed=True, observation="0 of 8")
    stored = {"name": "converged", "passed": True, "found": "0 of 8", "advice": None}
    assert json.dumps(parse_row(row | {"checks": [check]})["checks"]) == json.dumps([stored])
    assert parse_row(row | {"checks": [stored]}).self_checks[0].observation == "0 of 8"

"""Export as RobustBench's model-info JSON."""

import json

import pytest
from synthetic_results import remove_fields

from rpd_plugin import load_robustbench, table

STANDARD_FIELDS = {
    "attack": "autoattack",
    "attack_settings": {"eps": 8 / 255, "iterations": 100, "queries": 5000},
    "size": "leaderboard",
    "clean_accuracy": 0.9,
}


def test_model_info_loads_in_robustbench(make_results):
    results = make_results({"a": 1.0}, **STANDARD_FIELDS, attack_success=0.75)
    info = json.loads(table(results, format="robustbench"))
    assert info.pop("detection")[0]["auc"] == results.rows[0]["auc"]
    assert load_robustbench().utils.ModelInfo(**info).autoattack_acc == "22.50"


@pytest.mark.parametrize(
    ("fields", "expected_clean_accuracy"),
    [
        ({"attack_settings": {"iterations": 1, "queries": 5000}}, "90.00"),
        ({"attack_settings": {"iterations": 100, "queries": 10}}, "90.00"),
        ({"size": "quick"}, "90.00"),
        (dict.fromkeys(("clean_accuracy", "clean_accuracy_low", "clean_accuracy_high")), None),
    ],
)
def test_only_standard_suite_on_true_labels_is_exported(
    make_results, fields, expected_clean_accuracy
):
    results = make_results({"a": 1.0}, **STANDARD_FIELDS | fields)
    info = json.loads(table(results, format="robustbench"))
    assert info["clean_acc"] == expected_clean_accuracy
    assert info["autoattack_acc"] is info["reported"] is None


def test_perfect_accuracy_is_not_exported_from_format_1(make_results):
    results = make_results({"a": 1.0}, **STANDARD_FIELDS | {"clean_accuracy": 1.0})
    assert json.loads(table(results, format="robustbench"))["clean_acc"] == "100.00"
    info = json.loads(table(remove_fields(results, "n_calibration"), format="robustbench"))
    assert info["clean_acc"] is info["autoattack_acc"] is None


@pytest.mark.parametrize(
    "other",
    [
        {"threat_model": "published"},
        {"protocol": "wider", "eps": 0.5},
        {"protocol": "l2", "attack": "autoattack_l2"},
        {"protocol": "more", "n_test": 1000, "clean_accuracy": 0.5},
    ],
)
def test_model_info_accuracies_come_from_one_measurement(make_results, other):
    runs = make_results({"a": 1.0}, **STANDARD_FIELDS, attack_success=0.75)
    other_results = make_results({"a": 1.0}, **STANDARD_FIELDS | other, attack_success=1.0)
    info = json.loads(table(runs, other_results, format="robustbench"))
    assert (info["clean_acc"], info["autoattack_acc"]) == ("90.00", "22.50")
    assert len({(row["protocol"], row["threat_model"]) for row in info["detection"]}) == 2

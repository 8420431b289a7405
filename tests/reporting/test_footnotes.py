"""The notes under a table."""

import csv

import numpy as np
import pytest
from support import ROOT
from synthetic_results import parse_table_rows, remove_fields

from rpd_plugin import load_results, table
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.schema import parse_row


def test_published_results_list_setup_differences(make_results):
    with (ROOT / "leaderboards" / "published.csv").open() as file:
        (published_auroc,) = (
            row[-1]
            for row in csv.reader(file)
            if row[1:7] == ["cross_attack", "cifar10", "ViT-B/32", "rpd", "", "mifgsm"]
        )
    text = table(
        make_results({"rpd": 1.0, "other": 1.0}, dataset="cifar10", backbone="ViT-B-32:openai")
    )
    assert parse_table_rows(text)[3][1:3] == ["rpd, published", f"{float(published_auroc):.1f}"]
    assert (
        "weights ViT-B-32:laion2b_s34b_b79k; the whole dataset" in text
        and "other, published" not in text
    )
    assert "Not published" in table(
        make_results({"rpd": 1.0}, dataset="cifar10", backbone="RN50:openai")
    )


def test_threshold_notes_name_the_source_of_each_threshold(make_results):
    new = make_results({"new": 1.0}, table_layout="worst_case", n_calibration=199)
    old = remove_fields(make_results({"old": 1.0}, table_layout="worst_case"), "n_calibration")
    assert "199 clean calibration images" in table(new) and "0.1.0" not in table(new)
    assert "These thresholds come from release 0.1.0" in table(old)
    assert table(new, old).count("thresholds of old instead come from release 0.1.0") == 2
    assert "0.1.0" in table(ROOT / "leaderboards/adaptive_attack-cifar10-ViT-B-32.json")


def test_attack_warning_is_printed_once(make_results):
    results = make_results({"a": 1.0, "b": 2.0}, attack_warnings=["the gradient is zero."])
    assert table(results).count("- Warning from mifgsm: the gradient is zero.") == 1


def test_undefined_clean_accuracy_is_not_printed(make_results):
    fields = dict.fromkeys(("clean_accuracy", "clean_accuracy_low", "clean_accuracy_high"))
    assert "Clean accuracy" in table(make_results({"a": 1.0}))
    assert "Clean accuracy" not in table(make_results({"a": 1.0}, **fields))


def test_inverted_and_saturated_scores_are_reported(make_results):
    results = make_results({"backwards": -2.0, "flat": 0.0})
    constant_id = results.add_scores(ScoreSet(np.arange(200), np.ones(200)))
    chance = dict.fromkeys(("auc", "auc_low", "auc_high"), 0.5)
    results.rows[1] = parse_row(
        results.rows[1] | chance | {"negatives": [constant_id], "positives": constant_id}
    )
    text = table(results)
    assert "backwards scores adversarial images below" in text and "flat gives 400 of 400" in text


def test_sweep_note_counts_the_fits_that_selected_each_candidate(make_results):
    sweep = [{"options": {"k": k, "fixed": 1}, "validation_auc": 0.5} for k in (5, 10)]
    small, large = (
        make_results({"a": 1.0}, seeds, sweep=sweep, options={"k": k, "fixed": 1})
        for k, seeds in ((5, [0]), (10, [1, 2]))
    )
    assert "- Options of a, selected by validation AUROC: k=10.\n" in table(large)
    assert "AUROC: k=10 in 2 of 3 fits; k=5 in 1 of 3 fits." in table(small, large)
    assert "validation AUROC" not in table(make_results({"a": 1.0}))


def test_targeted_attack_is_marked(make_results):
    targeted, untargeted = (
        table(make_results({"a": 1.0}, attack_settings={"steps": 3, "targeted": is_targeted}))
        for is_targeted in (True, False)
    )
    assert "mifgsm (targeted, 3 steps). A targeted attack succeeds only if" in targeted
    assert "targeted" not in untargeted


@pytest.mark.parametrize("protocol", ["cross_attack", "adaptive_attack"])
def test_retrieval_tables_mention_no_classes_or_published_values(protocol):
    results = load_results(ROOT / f"leaderboards/{protocol}-cifar10-ViT-B-32.json")
    fields = dict.fromkeys(("clean_accuracy", "clean_accuracy_low", "clean_accuracy_high"))
    results.rows = [parse_row(row | fields | {"victim": "retrieval"}) for row in results.rows]
    text = table(results)
    assert "image retrieval" in text.splitlines()[0] and "changes the top result" in text
    assert "classif" not in text and "Published results" not in text and "accuracy" not in text

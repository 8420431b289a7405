"""The data frames of rows and of per-image scores."""

import pytest
from sklearn.metrics import roc_auc_score
from support import ROOT
from synthetic_results import parse_table_rows

from rpd_plugin import load_results, table
from rpd_plugin.results.io import Results


def load_leaderboard(protocol):
    return load_results(ROOT / f"leaderboards/{protocol}-cifar10-ViT-B-32.json")


def assert_scores_reproduce_rows(results):
    rows, scores = results.to_dataframe(), results.to_score_dataframe()
    assert not scores.duplicated(["group", "attack", "path", "benign_transform", "source"]).any()
    assert rows["auc"].notna().any()
    groups = dict(list(scores.groupby("group")))
    for row in rows.dropna(subset="auc").itertuples():
        group = groups[row.group]
        is_selected = (group["attack"] == row.attack_label) & (group["path"] == row.path)
        selected = group[~group["is_adversarial"] | is_selected]
        assert len(selected) == row.n_clean + row.n_adversarial
        assert roc_auc_score(selected["is_adversarial"], selected["score"]) == pytest.approx(
            row.auc
        )
        assert selected["detector_label"].iloc[0] == row.detector_label


@pytest.mark.parametrize("protocol", ["cross_attack", "worst_case", "adaptive_attack"])
def test_scores_reproduce_the_auroc_of_each_row(protocol):
    assert_scores_reproduce_rows(load_leaderboard(protocol))


def test_scores_of_a_new_run_reproduce_its_rows(template_results):
    assert_scores_reproduce_rows(template_results)


def test_benign_transforms_reproduce_their_false_positive_rates():
    results = load_leaderboard("worst_case")
    scores = results.to_score_dataframe()
    is_flagged = scores["score"] > scores["threshold"]
    rates = is_flagged.groupby([scores["group"], scores["benign_transform"]]).mean()
    for row in results.to_dataframe().itertuples():
        assert rates[row.group].to_dict() == pytest.approx(row.false_alarms)


def test_attacks_share_negatives_and_detectors_do_not(make_results):
    """Both detectors have equal scores, and so do both attacks."""
    results = make_results({"a": 1.0, "b": 1.0})
    results.rows += make_results({"a": 1.0, "b": 1.0}, attack_label="other").rows
    counts = results.to_score_dataframe().groupby("detector_label")["is_adversarial"]
    assert counts.size().to_dict() == {"a": 600, "b": 600}
    assert counts.sum().to_dict() == {"a": 400, "b": 400}


def test_scores_have_the_id_and_label_of_their_source(make_results):
    results = make_results({"a": 1.0}, seeds=(0, 1))
    positives = results.scores[results.rows[1].positive_score_id]
    positives.sources[:] = positives.sources[::-1]
    for row in load_results(results.save("a.json")).to_score_dataframe().itertuples():
        assert row.image_id == f"{row.seed}-{row.source}"
        expected = ["<NA> nan", "0 cat", "1 dog"][row.source % 3]
        assert f"{row.label} {row.class_name}" == expected


def test_format_1_scores_have_sources_and_no_ids():
    results = load_results(ROOT / "tests/stored/format-1/result.json")
    assert_scores_reproduce_rows(results)
    scores = results.to_score_dataframe()
    assert scores[["image_id", "label", "class_name"]].isna().all(axis=None)
    assert set(scores["source"]) == set(range(results.rows[0]["n_test"]))


def test_rows_have_the_printed_rank(make_results):
    results = make_results({"weak": 0.0, "strong": 3.0, "control": 1.0})
    results.rows[2] = results.rows[2].model_copy(update={"is_control": True})
    rows = results.to_dataframe().set_index("detector_label")
    printed = {label: rank for rank, label, *_ in parse_table_rows(table(results))[1:4]}
    assert rows["rank"].astype("string").fillna("").to_dict() == printed
    assert printed == {"strong": "1", "weak": "2", "control": ""}
    assert list(rows["auc_low"]) == [row.auroc.low for row in results.rows]


def test_result_without_scores_has_the_same_columns(template_results):
    for results in (load_leaderboard("latency"), Results()):
        scores = results.to_score_dataframe()
        assert scores.empty and list(scores) == list(template_results.to_score_dataframe())
        assert results.to_dataframe()[["rank", "group"]].isna().all(axis=None)

"""Ranks, ties and paired differences, as the tables display them."""

import csv
import io
import json
import re

import numpy as np
import pytest
import scipy
from support import ROOT
from synthetic_results import parse_table_rows

from rpd_plugin import load_results, table
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.estimators import estimate_rate
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import parse_row


def test_ranks_tie_only_without_significant_paired_difference(make_results):
    """The intervals for shifts 1.0 and 1.1 overlap, but the paired difference is significant."""
    rows = parse_table_rows(
        table(make_results({"weak": 0.0, "twin": 1.0, "same": 1.0, "best": 1.1}))
    )
    assert [row[:2] for row in rows[1:5]] == [
        ["1", "best"],
        ["2=", "twin"],
        ["2=", "same"],
        ["4", "weak"],
    ]


def test_ties_do_not_chain(make_results):
    """`first` and `second` differ significantly, but neither differs from the unpaired `x`."""
    results = make_results({"first": 1.2, "second": 1.1, "weak": 0.0})
    other = make_results({"x": 1.0}, seeds=(2,))
    results.rows.append(parse_row(other.rows[0] | {"seed": 0}))
    results.scores |= other.scores
    rows = {row[1]: row for row in parse_table_rows(table(results, reference="first"))}
    assert re.fullmatch(r"−\S+ \(−\S+ to −\S+\)", rows["second"][-1])
    assert re.fullmatch(r"−\S+ \(−\S+ to \+\S+\)", rows["x"][-1])
    assert [rows[name][0] for name in ("first", "second", "x", "weak")] == ["1=", "2", "1=", "4"]


def test_several_seeds_give_mean_std_and_paired_differences(make_results):
    results = make_results({"ours": 2.0, "base": 1.0}, seeds=(0, 1, 2))
    first, second = (100 * np.array([row["auc"] for row in results.rows[k::2]]) for k in (0, 1))
    row = parse_table_rows(table(results, reference="base"))[1]
    assert row[2] == row[3] == f"{first.mean():.1f} ± {first.std(ddof=1):.1f}"
    assert row[-1].startswith(f"+{(first - second).mean():.1f} (+")


def combine_seeds(make_results, shifts):
    """Return one run per seed, in which `ours` has the shift `shifts[seed]` and `base` has 1."""
    return [
        make_results({"ours": shift, "base": 1.0}, seeds=(seed,))
        for seed, shift in enumerate(shifts)
    ]


@pytest.mark.parametrize(
    ("shifts", "expected_ranks"),
    [((2.0, 2.1, 1.9), ["1", "2"]), ((3.0, 0.7, 1.5), ["1=", "1="])],
)
def test_ranks_include_variance_between_seeds(make_results, shifts, expected_ranks):
    rows = parse_table_rows(table(*combine_seeds(make_results, shifts)))
    assert [row[0] for row in rows[1:3]] == expected_ranks


def test_interval_of_several_seeds_matches_paired_t_test(make_results):
    runs = combine_seeds(make_results, (3.0, 0.2, 1.5, 0.6, 2.2))
    ours, base = ([100 * run.rows[index]["auc"] for run in runs] for index in (0, 1))
    expected = scipy.stats.ttest_rel(ours, base).confidence_interval()
    text = parse_table_rows(table(*runs, reference="base"))[1][-1].replace("−", "-")
    _, low, high = map(float, re.findall(r"[+-][\d.]+", text))
    assert (low, high) == pytest.approx(expected, abs=0.1 * (expected.high - expected.low))


def test_worst_auroc_has_the_interval_of_its_attack():
    results = load_results(ROOT / "leaderboards/worst_case-cifar10-ViT-B-32.json")
    stored_rows = {(row["detector_label"], row["attack_label"]): row for row in results.rows}
    rows = parse_table_rows(table(results))[1:14]
    for _, label, attack, text, *_ in rows:
        stored = stored_rows[label, attack]
        auroc, low, high = (100 * stored[key] for key in ("auc", "auc_low", "auc_high"))
        assert text == f"{auroc:.1f} ({low:.1f}–{high:.1f})"
    assert {row[1]: row[0] for row in rows}["rpd"] == "4"


@pytest.mark.parametrize(
    "name",
    [
        "worst_case-cifar10-RN50",
        "standard-cifar10-ViT-B-32",
        "adaptive_attack-cifar10-ViT-B-32",
    ],
)
def test_rank_field_is_the_printed_rank(name):
    results = load_results(ROOT / f"leaderboards/{name}.json")
    json_rows = json.loads(table(results, format="json"))["rows"]
    csv_rows = csv.DictReader(io.StringIO(table(results, format="csv")))
    printed_rows = parse_table_rows(table(results).split("\n\n")[1])
    expected = {row[1]: row[0].removesuffix("=") for row in printed_rows}
    for json_row, csv_row in zip(json_rows, csv_rows, strict=True):
        assert str(json_row["rank"] or "") == csv_row["rank"] == expected[csv_row["detector_label"]]


def test_unranked_layout_has_null_ranks(make_results):
    results = make_results({"a": 1.0}, table_layout="paper_table")
    assert json.loads(table(results, format="json"))["rows"][0]["rank"] is None


def test_adaptive_ranks_use_largest_budget_unless_both_are_broken():
    template = load_results(ROOT / "leaderboards/adaptive_attack-cifar10-ViT-B-32.json")
    row = next(row for row in template.rows if row.verdict and not row.is_control)
    evasion_counts = {  # of 50 images, at two budgets
        ("slow", "broken"): (5, 50),
        ("fast", "broken"): (45, 50),
        ("flat", "partly broken"): (25, 25),
        ("steep", "partly broken"): (0, 25),
    }
    results = Results(provenance=template.provenance, scores=dict(template.scores))
    for (label, verdict), counts in evasion_counts.items():
        for eps, count in zip((0.01, 0.04), counts, strict=True):
            evasions = ScoreSet(np.arange(50), 1.0 * (np.arange(50) < count))
            update = {
                "detector_label": label,
                "verdict": verdict,
                "eps": eps,
                "undetected_success_rate": estimate_rate(count, 50),
                "evaded_score_id": results.add_scores(evasions),
            }
            results.rows.append(row.model_copy(update=update))
    ranks = {row[1]: row[0] for row in parse_table_rows(table(results))[1:5]}
    assert ranks == {"steep": "1=", "flat": "1=", "slow": "3", "fast": "4"}


def test_detector_with_missing_attack_has_no_rank(make_results):
    hard = make_results({"a": 0.1}, attack_label="hard")
    assert [
        row[:2] for row in parse_table_rows(table(make_results({"a": 1.0, "b": 3.0}), hard))[1:3]
    ] == [
        ["1", "a"],
        ["", "b"],
    ]


def test_worst_attack_requires_30_successes(make_results):
    fields = {"table_layout": "worst_case", "size": "leaderboard"}
    attacks = {"easy": (3.0, 200), "hard": (1.0, 30), "rare": (0.0, 29)}
    results = [
        make_results({"a": shift}, attack_label=name, n_adversarial=n, **fields)
        for name, (shift, n) in attacks.items()
    ]
    text = table(*results)
    row = parse_table_rows(text)[1]
    assert "for too few successes: rare." in text
    assert row[2] == "hard" and row[3].startswith(f"{100 * results[1].rows[0]['auc']:.1f}")

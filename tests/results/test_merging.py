"""Merging of several runs into leaderboards."""

import re

import pytest
from synthetic_results import parse_table_rows, remove_fields

from rpd_plugin import UsageError, table
from rpd_plugin.results.io import Results


def test_precision_comparisons_are_not_merged_across_runs(make_results):
    def make_comparison(path, shift):
        low_precision, float32 = (
            make_results({"one": value}, table_layout="precision_comparison", path=name)
            for name, value in ((path, shift), ("exact", 1.0))
        )
        return Results(
            low_precision.rows + float32.rows,
            low_precision.provenance,
            low_precision.scores | float32.scores,
        )

    text = table(make_comparison("int8", 1.0), make_comparison("bf16", 0.0))
    assert [row[1] for row in parse_table_rows(text)] == ["Run", "int8", "Run", "bf16"]
    assert re.findall(r"### .*, (\w+) against float32", text) == ["int8", "bf16"]


@pytest.mark.parametrize(
    "difference",
    [
        {"size": "leaderboard"},
        {"setup": "other"},
        {"eps": 0.1},
        {"attack_settings": {}},
        {"train_digest": "x"},
        {"detector_label": "a"},
    ],
    ids=str,
)
def test_incomparable_runs_are_rejected(make_results, difference):
    assert [
        row[1]
        for row in parse_table_rows(table(make_results({"a": 1.0}), make_results({"b": 2.0})))[1:3]
    ] == ["b", "a"]
    with pytest.raises(UsageError, match="cannot be ranked together"):
        table(make_results({"a": 1.0}), make_results({"b": 2.0}, **difference))


def test_two_versions_of_a_detector_are_both_ranked(make_results):
    fields = {"dataset": "cifar10", "backbone": "ViT-B-32:openai"}
    old = make_results({"rpd": 1.0}, detector_version=1, **fields)
    new = make_results({"rpd": 2.0}, detector_version=2, detector_digest="new", **fields)
    rows = parse_table_rows(table(old, new, reference="rpd (version 1)"))
    assert [row[:2] for row in rows[1:5]] == [
        ["1", "rpd"],
        ["2", "rpd (version 1)"],
        ["", "rpd, published"],
        ["", "attack success rate"],
    ]
    assert rows[2][-1] == "reference"


def test_leaderboard_with_only_the_older_version_keeps_reference_and_published_row(make_results):
    fields = {"dataset": "cifar10", "backbone": "ViT-B-32:openai"}
    old = make_results({"rpd": 1.0}, detector_version=1, **fields)
    new = make_results({"rpd": 2.0}, detector_version=2)
    rows = parse_table_rows(table(old, new, reference="rpd"))
    assert (rows[1][1], rows[1][-1], rows[2][1]) == (
        "rpd (version 1)",
        "reference",
        "rpd, published",
    )


def test_mixed_attack_versions_are_ranked_with_a_note(make_results):
    old = remove_fields(make_results({"a": 1.0}), "attack_version", "n_calibration")
    new = make_results({"b": 2.0}, attack_version=3)
    text = table(old, new)
    assert [row[:2] for row in parse_table_rows(text)[1:3]] == [["1", "b"], ["2", "a"]]
    assert "mifgsm (release 0.1.0, version 3)" in text
    assert "different versions" not in table(new) + table(old)


def test_mixed_precisions_are_noted_and_latency_runs_are_not_merged(make_results, run):
    first = make_results({"a": 1.0}, path="int8")
    assert "mifgsm (int8, bf16)" in table(first, make_results({"b": 2.0}, path="bf16"))
    assert "different precisions" not in table(first, make_results({"b": 2.0}, path="int8"))
    timings = [run("latency", detectors=name) for name in ("msp", "padding")]
    assert table(*timings).count("### latency on") == 2


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"test": 8, "val": 4}, "with --val 8 --test 12."),
        ({"size": "leaderboard"}, "with --size quick."),
        ({"eps": "6/255"}, "with --eps 10/255."),
        ({"train_attacks": "mifgsm"}, 'with `train_attacks` set to ["fgsm"].'),
        ({"harmless": ["blur"]}, "with `harmless` unset."),
        ({"templates": ["a {}"]}, "with `templates` unset."),
        (
            {"attacks": [{"name": "pgd", "label": "pgd", "steps": 3}]},
            "with `steps` of the attack pgd set to 2.",
        ),
        (
            {"detectors": [{"name": "padding", "label": "padding", "width": 3}]},
            "with `width` of the detector padding set to 2.",
        ),
    ],
    ids=str,
)
def test_error_names_the_setting_and_the_value_of_the_larger_run(run, settings, advice):
    common = {
        "attacks": [{"name": "pgd", "label": "pgd", "steps": 2}],
        "train_attacks": "fgsm",
        "eps": "10/255",
    }
    board = run(**common, detectors=["msp", {"name": "padding", "label": "padding", "width": 2}])
    other = run(**common | {"detectors": "logit_energy"} | settings)
    with pytest.raises(UsageError, match=re.escape(f"Rerun the second {advice}")):
        table(*((board, other) if "detectors" in settings else (other, board)))


def test_error_names_the_digest_of_other_images(make_results):
    first, second = make_results({"a": 1.0}), make_results({"b": 2.0}, setup="other")
    ((name, digest),) = first.provenance["data"].items()
    second.provenance = second.provenance.model_copy(update={"dataset_digests": {name: "abc"}})
    with pytest.raises(UsageError, match=f"images and labels of .* digest {digest}; got abc"):
        table(first, second)

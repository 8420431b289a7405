"""Saving and loading of result files."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from rpd_plugin import UsageError, load_results, table


def test_results_round_trip(make_results):
    results = make_results({"a": 1.0})
    loaded = load_results(results.save("a.json"))
    assert loaded.rows == results.rows and table(loaded) == table(results)
    assert loaded.images == results.images and len(loaded.images) == 1


def load_label(file):
    return load_results(file).rows[0]["detector_label"]


def test_named_file_holds_the_new_result_and_older_ones_are_kept(make_results):
    for label in ("first", "second", "third", "third"):
        assert make_results({label: 1.0}).save("runs/a.json") == Path("runs/a.json")
    assert {file.name: load_label(file) for file in Path("runs").iterdir()} == {
        "a.json": "third",
        "a.old-1.json": "first",
        "a.old-2.json": "second",
    }


def test_table_of_a_directory_shows_the_newer_run(make_results):
    make_results({"a": 0.0}).save("runs/a.json")
    make_results({"a": 3.0}).save("runs/a.json")
    assert table("runs") == table("runs/a.json")


def test_concurrent_saves_keep_every_result(make_results):
    labels = list("abcdefgh")
    barrier = Barrier(len(labels))

    def save_result(results):
        barrier.wait()
        results.save("runs/a.json")

    with ThreadPoolExecutor(len(labels)) as executor:
        list(executor.map(save_result, [make_results({label: 1.0}) for label in labels]))
    assert sorted(map(load_label, Path("runs").iterdir())) == labels


def test_save_to_a_directory_adds_a_file(make_results):
    Path("runs").mkdir()
    files = {make_results({label: 1.0}).save("runs") for label in "ab"}
    assert len(files) == 2 and files == set(Path("runs").iterdir())


@pytest.mark.parametrize(
    ("section", "field", "value", "message"),
    [
        ("rows", "seed", "zero", r"rows\[0\]: seed: .*integer.*got 'zero'"),
        ("rows", "size", "huge", "size: .*'quick'.*got 'huge'"),
        ("rows", "table_layout", "mine", "'mine' is missing or unknown"),
        ("rows", "auc", 97.5, r"auc_high must all be in \[0, 1\] or null; got \[97.5"),
        ("rows", "auc_low", None, "auc_low"),
        ("rows", "threshold", float("nan"), "Out of range float"),
        ("rows", "eps", 1e308, "eps must be in"),
        ("rows", "positives", "absent", "positives names 'absent'"),
        ("rows", "positives", None, "positives is required"),
        ("rows", "negatives", [], "negatives has 0 scores; n_clean is 200"),
        ("rows", "n_sources", 5, "source 199; n_sources is 5"),
        ("rows", "n_sources", 10**12, "n_sources must be at most"),
        ("rows", "attack_settings", {"eps": "8/255"}, "attack_settings.eps must be a number"),
        ("scores", "values", [0.5], r"one length; got shapes \(200,\) and \(1,\)"),
        ("scores", "values", [None] * 200, "finite"),
        ("scores", "sources", [-1] * 200, "nonnegative integers"),
        ("scores", "sources", [0.5] * 200, "nonnegative integers"),
        ("rows", "sweep", [{"options": 3}], "sweep: options must be a mapping; got 3"),
        ("rows", "false_alarms", {"clean": 0, "jpeg": 0}, "negatives must have 2 ids.*got 1"),
        ("rows", "images", "absent", "images names 'absent'"),
        ("images", "labels", [0], "expected 200 labels, one per id; got 1"),
        ("images", "labels", [2] * 200, r"labels must be in \[-1, 2\); got 2"),
        ("images", "ids", [1] * 200, "ids.0: .*string"),
        ("provenance", "notes", 3, "provenance: notes: .*list"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_edited_field_is_named_in_the_error(make_results, section, field, value, message):
    file = make_results({"a": 1.0}).save("a.json")
    content = json.loads(file.read_bytes())
    targets = {name: next(iter(content[name].values())) for name in ("scores", "images")}
    targets["rows"] = content["rows"][0]
    targets.get(section, content[section])[field] = value
    file.write_text(json.dumps(content))
    with pytest.raises(UsageError, match=f"a.json is not a complete result .*{message}"):
        load_results(file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1", "not a result"),
        ("{}", "no format_version"),
        ('{"format_version": 9}', "later release"),
        ('{"format_version": 1, "rows": []}', "not a complete result"),
        (
            '{"format_version": 1, "rows": [{}], "scores": {}, "provenance": {}, "example": null}',
            "not a complete result",
        ),
    ],
)
def test_invalid_result_file_is_rejected(content, message):
    Path("a.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        table("a.json")


def test_result_has_no_example_by_default(template_results):
    assert template_results.example is None

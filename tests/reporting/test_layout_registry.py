"""Selection, titles and display order of leaderboards."""

import re

import pytest

from rpd_plugin import UsageError, table


def parse_titles(text):
    return re.findall(r"^### (\w+ on \w+)", text, re.MULTILINE)


def test_title_includes_nondefault_threat_model(make_results):
    text = table(make_results({"one": 1.0}), make_results({"one": 1.0}, threat_model="published"))
    titles = [line for line in text.splitlines() if line.startswith("### ")]
    assert ["published threat model" in title for title in titles] == [False, True]


def test_leaderboards_are_filtered_and_ordered_by_protocol(make_results, rpd):
    make_results({"a": 1.0}, protocol="mine", dataset="dogs").save("runs/1.json")
    make_results({"a": 1.0, "b": 2.0}, dataset="cats").save("runs/2.json")
    make_results({"a": 1.0}, dataset="dogs").save("runs/3.json")
    assert parse_titles(table("runs")) == [
        "cross_attack on cats",
        "cross_attack on dogs",
        "mine on dogs",
    ]
    assert parse_titles(table("runs", datasets="dogs", protocols=["mine"])) == ["mine on dogs"]
    assert parse_titles(rpd("table", "runs", "--dataset", "cats")[1]) == ["cross_attack on cats"]
    assert table("runs", reference="b").count("Paired difference") == 1
    for invalid_options in (
        {"datasets": "cat"},
        {"reference": "c"},
        {"protocols": "mine", "reference": "b"},
    ):
        with pytest.raises(UsageError, match="unknown"):
            table("runs", **invalid_options)


def test_backbone_with_most_leaderboards_is_first(make_results):
    setups = [("rare", "toy"), ("usual", "toy"), ("usual", "other")]
    text = table(*(make_results({"a": 1.0}, backbone=name, dataset=data) for name, data in setups))
    assert re.findall(r"### .*, (usual|rare)", text) == ["usual", "usual", "rare"]

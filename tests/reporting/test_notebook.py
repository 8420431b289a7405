"""The display of results, tables and checks in a notebook."""

import copy
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support import TINY_VIT
from synthetic_results import UNSAFE_LABEL

from rpd_plugin import UsageError, check, table
from rpd_plugin.detectors.conformance import CheckResult
from rpd_plugin.protocols.conformance import CheckReport


def parse_displays(value):
    """Return the element trees of the HTML and of the rendered Markdown of `value`."""
    markdown = MarkdownIt().enable("table").render(value._repr_markdown_())
    return [
        ElementTree.fromstring(f"<div>{html}</div>") for html in (value._repr_html_(), markdown)
    ]


def test_results_and_tables_display_labels_as_text(make_results):
    results = make_results({UNSAFE_LABEL: 1.0, "b": 2.0}, dataset=UNSAFE_LABEL)
    text = table(results)
    html_cells, markdown_cells = (
        [cell.text for cell in tree.iter("td")] for tree in parse_displays(text)
    )
    assert UNSAFE_LABEL in html_cells and html_cells == markdown_cells
    assert "<script" not in text._repr_html_() and results._repr_html_() == text._repr_html_()


def test_table_is_a_string_and_reprs_are_short(make_results):
    results = make_results({"a": 1.0, "b": 2.0})
    text = table(results)
    assert isinstance(text, str) and str(text).startswith("### cross_attack on")
    assert copy.deepcopy(text)._repr_html_() == text._repr_html_()
    assert repr(results) == "<Results protocol='cross_attack' rows=2>" and len(repr(text)) < 80


def test_failed_check_displays_its_problem_as_text():
    report = CheckReport([CheckResult("a", None), CheckResult("b", f"x\n```\n\n{UNSAFE_LABEL}")])
    assert not report and not report.passed
    assert repr(report) == "<CheckReport passed=1 failed=1>"
    for tree in parse_displays(report):
        assert "".join(tree.itertext()).strip() == f"ok    a\nFAIL  b: x\n```\n\n{UNSAFE_LABEL}"


def test_check_prints_like_the_command(dataset, rpd, tiny_options):
    report = check("pixel_statistic", dataset, backbone=TINY_VIT, device="cpu")
    assert report and report.passed and len(report.checks) > 1
    assert rpd("check", "pixel_statistic", *tiny_options)[:2] == (0, f"{report}\n")


def test_check_rejects_a_list_of_datasets():
    with pytest.raises(UsageError, match="one dataset; got the setting datasets"):
        check("msp", datasets=["a"])

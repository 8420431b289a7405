"""Number formatting, and escaping in Markdown and CSV."""

import csv
import io

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from synthetic_results import UNSAFE_LABEL

from rpd_plugin import table
from rpd_plugin.reporting.formatting import format_interval
from rpd_plugin.reporting.tables import Table


@given(
    st.text(st.sampled_from(list("ab _*|\\<>[]()`&#!~$;")), min_size=1).map(str.strip).filter(bool)
)
def test_markdown_escapes_any_text(text):
    tokens = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .parse(Table("t", ["x", "y"], [[text, "z"]]).to_markdown())
    )
    cell, after = [token.children for token in tokens if token.type == "inline"][-2:]
    assert {part.type for part in cell} == {"text"}
    assert ("".join(part.content for part in cell), after[0].content) == (text, "z")


def test_csv_escapes_formulas(make_results):
    (row,) = csv.DictReader(io.StringIO(table(make_results({UNSAFE_LABEL: 1.0}), format="csv")))
    assert row["detector_label"] == "'" + UNSAFE_LABEL and float(row["median_margin"]) < 0


def test_lower_bound_does_not_round_to_100():
    assert format_interval(0.9999, 0.9996, 1.0) == "100.0 (99.9–100.0)"

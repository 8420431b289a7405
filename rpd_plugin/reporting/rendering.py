"""Rendering of results as text in each output format, and as a data frame."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy import pandas as pd

from rpd_plugin.errors import make_unknown_name_error
from rpd_plugin.reporting.layout_registry import build_leaderboards, build_tables, get_layout
from rpd_plugin.reporting.model_info import build_model_info
from rpd_plugin.reporting.notebook import MarkdownTables
from rpd_plugin.reporting.selection import Names, select_results
from rpd_plugin.reporting.tables import render_tables, write_csv
from rpd_plugin.results.io import Results, make_json_document
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.score_table import assign_groups
from rpd_plugin.results.validation import ID_FIELDS

FORMATS = ("markdown", "csv", "json", "latex", "robustbench")


def table(
    *results: Results | str | Path,
    format: str = "markdown",
    reference: str | None = None,
    protocols: Names = (),
    datasets: Names = (),
    backbones: Names = (),
) -> str:
    """Render results as leaderboards.

    Args:
        results: `Results` objects, result files, or directories of result files.
        format: One of "markdown", "csv", "json", "latex" and "robustbench".
        reference: The label of a detector from which to show paired differences.
        protocols: The protocols to include. The default is all.
        datasets: The datasets to include. The default is all.
        backbones: The backbones to include. The default is all.

    Returns:
        The text. In the "markdown" format, a notebook displays it as tables.

    Raises:
        UsageError: If a name is unknown, a file is not a result, or runs are not comparable.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    runs = select_results(results, reference, protocols, datasets, backbones)
    if format == "markdown":
        return render_markdown(runs, reference)
    boards = build_leaderboards(runs)
    if format == "robustbench":
        return format_json(build_model_info(boards))
    if format == "latex":
        return render_tables(build_tables(boards, reference), format)
    rows = _list_ranked_rows(runs, boards)
    if format == "json":
        provenances = [run.provenance.to_dict() for run in runs]
        provenance = provenances[0] if len(runs) == 1 else {"runs": provenances}
        return format_json(make_json_document(rows, provenance))
    columns = dict.fromkeys(name for row in rows for name in row if name not in ID_FIELDS)
    output = io.StringIO()
    write_csv(output, list(columns), rows)
    return output.getvalue()


def render_markdown(runs: Sequence[Results], reference: str | None = None) -> MarkdownTables:
    """Return the leaderboards of `runs` as Markdown that a notebook displays."""
    return MarkdownTables.from_tables(build_tables(build_leaderboards(runs), reference))


def build_row_table(results: Results) -> pd.DataFrame:
    """Return the rows of `results` with their `rank` and `group`. See `Results.to_dataframe`."""
    rows = _list_ranked_rows([results], build_leaderboards([results]))
    return (
        pd.DataFrame(rows)
        .drop(columns=list(ID_FIELDS), errors="ignore")
        .assign(
            rank=pd.array([row["rank"] for row in rows], "Int64"),
            group=pd.array(assign_groups(results.rows), "Int64"),
        )
    )


def _list_ranked_rows(
    runs: Sequence[Results], boards: Sequence[Leaderboard[Any]]
) -> list[dict[str, Any]]:
    """Return the stored rows of `boards` with their `rank`. A single run keeps its row order."""
    positions = {}
    for board in boards:
        ranks = get_layout(board).compute_ranks(board)
        for row in board.rows:
            if rank := ranks.get(row.detector_label):
                positions[id(row)] = rank.position
    rows = runs[0].rows if len(runs) == 1 else [row for board in boards for row in board.rows]
    return [row | {"rank": positions.get(id(row))} for row in rows]


def format_json(content: object) -> str:
    """Return `content` as indented JSON with a final newline."""
    return json.dumps(content, indent=1, default=str) + "\n"

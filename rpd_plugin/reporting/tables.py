"""Text tables as Markdown, HTML, LaTeX and CSV, with the escaping that each format requires."""

import csv
import html
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO

from tabulate import tabulate

from rpd_plugin.reporting.formatting import escape_unprintable
from rpd_plugin.reporting.latex import render_latex

# An underscore between alphanumeric characters needs no escape.
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Table:
    """A titled table with footnotes. All strings are plain, unescaped text.

    Attributes:
        best_cells: The row and column index of each cell that LaTeX prints in bold.
        parent_title: The title of the main table that this one supplements, if any.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)
    best_cells: Collection[tuple[int, int]] = ()
    parent_title: str = ""

    def to_markdown(self) -> str:
        """Return a heading, a GitHub-flavored Markdown table and a list of notes."""
        header, *rows = (
            [_escape_markdown(cell) for cell in row] for row in (self.header, *self.rows)
        )
        grid = tabulate(rows, header, tablefmt="github", disable_numparse=True)
        notes = "\n".join(f"- {_escape_markdown(note)}" for note in self.notes)
        return "\n\n".join(filter(None, [f"### {_escape_markdown(self.title)}", grid, notes]))

    def to_html(self, has_sort_buttons: bool = False) -> str:
        """Return the table and the list of its notes, without the title."""
        start, end = ("<th><button>", "</button></th>") if has_sort_buttons else ("<th>", "</th>")
        lines = [
            '<div class="wide"><table>',
            f"<thead><tr>{_render_html_elements(start, self.header, end)}</tr></thead><tbody>",
            *(f"<tr>{_render_html_elements('<td>', row, '</td>')}</tr>" for row in self.rows),
            "</tbody></table></div>",
            f'<ul class="notes">{_render_html_elements("<li>", self.notes, "</li>")}</ul>',
        ]
        return "\n".join(lines)


def render_tables(tables: Iterable[Table], format: str) -> str:
    """Return `tables` as one text. `format` is "markdown" or "latex"."""
    texts = render_latex(tables) if format == "latex" else map(Table.to_markdown, tables)
    return "\n\n".join(texts) + "\n"


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Stream `rows` to `file` as CSV. A missing value is written as an empty field."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(_escape_csv_value(row.get(column)) for column in columns)


def _escape_csv_value(value: Any) -> Any:
    """Encode containers and booleans as JSON, and quote text that would parse as a formula."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str):
        value = escape_unprintable(value)
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return value


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", escape_unprintable(text))


def _render_html_elements(start_tag: str, texts: Iterable[str], end_tag: str) -> str:
    return "".join(start_tag + html.escape(escape_unprintable(text)) + end_tag for text in texts)

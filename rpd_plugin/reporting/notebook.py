"""Markdown text that a notebook displays as tables."""

from collections.abc import Sequence
from html import escape
from typing import Self

from rpd_plugin.reporting.formatting import escape_unprintable
from rpd_plugin.reporting.tables import Table, render_tables


class MarkdownTables(str):
    """The Markdown text of tables. A notebook displays the tables, and `print` shows the text."""

    _tables: Sequence[Table]

    @classmethod
    def from_tables(cls, tables: Sequence[Table]) -> Self:
        """Render `tables`, and retain them for display as HTML."""
        text = cls(render_tables(tables, "markdown"))
        text._tables = tables
        return text

    def __repr__(self) -> str:
        return f"<MarkdownTables tables={len(self._tables)}; print it for the text>"

    def _repr_markdown_(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        sections = "\n".join(
            f"<h4>{escape(escape_unprintable(table.title))}</h4>\n{table.to_html()}"
            for table in self._tables
        )
        # Without these classes, MathJax typesets any text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{sections}\n</div>'

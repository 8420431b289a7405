"""Tables as LaTeX, for the packages booktabs and adjustbox."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rpd_plugin.reporting.formatting import escape_unprintable, split_number
lazy from rpd_plugin.reporting.tables import Table

_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "−": "$-$", "–": "--", "ε": r"$\varepsilon$", "∞": r"$\infty$"}
    | {"×": r"$\times$", "σ": r"$\sigma$", "Δ": r"$\Delta$"}
)
_BOLD_NOTE = "The best values, excluding controls and published results, are in bold."


def render_latex(tables: Iterable[Table]) -> Iterator[str]:
    """Yield a `table` environment for each of `tables`, with a label that no other one has."""
    label_counts = Counter[str]()
    for table in tables:
        label = _make_label(table)
        label_counts[label] += 1
        suffix = f":{label_counts[label]}" if label_counts[label] > 1 else ""
        yield _render_table(table, label + suffix)


def _make_label(table: Table) -> str:
    """Return "tab:" and the words of the titles, without their parenthetical remarks."""
    title = re.sub(r"\(.*?\)", "", f"{table.parent_title} {table.title}")
    return "tab:" + "-".join(re.findall("[a-z0-9]+", title.lower()))


def _render_table(table: Table, label: str) -> str:
    alignments, columns = zip(
        *(_render_column(table, index) for index in range(len(table.header))), strict=True
    )
    header, *rows = (" & ".join(cells) + r" \\" for cells in zip(*columns, strict=True))
    caption = ". ".join(filter(None, [table.title, table.parent_title]))
    notes = [*table.notes, _BOLD_NOTE] if table.best_cells else table.notes
    lines = [
        r"\begin{table}\centering",
        rf"\caption{{{_escape(caption)}}}",
        rf"\label{{{label}}}",
        r"\smallskip\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{' '.join(alignments)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}\end{adjustbox}",
        rf"\par\smallskip\raggedright\footnotesize {_escape(' '.join(notes))}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _render_column(table: Table, index: int) -> tuple[str, list[str]]:
    """Return the column specification and the cells, with the heading first.

    Numbers are aligned on the decimal point. Their intervals take a second, left-aligned column.
    """
    texts = [table.header[index], *(row[index] for row in table.rows)]
    numbers = {
        row: parts for row, cells in enumerate(table.rows) if (parts := split_number(cells[index]))
    }
    if not numbers:
        return "l", list(map(_escape, texts))
    has_intervals = any(suffix.startswith(" ") for _, suffix in numbers.values())
    cells = [
        rf"\multicolumn{{2}}{{c}}{{{text}}}" if has_intervals else text
        for text in map(_escape, texts)
    ]
    fraction = max((re.sub(r"^[^.]*", "", number) for number, _ in numbers.values()), key=len)
    for row, (number, suffix) in numbers.items():
        cell = _escape(number)
        if (row, index) in table.best_cells:
            cell = rf"\textbf{{{cell}}}"
        if fraction and "." not in number:
            cell += rf"\phantom{{{re.sub(r'\d', '0', fraction)}}}"
        if has_intervals:
            cell += " & " + re.sub("^ ", "~", _escape(suffix))
        elif suffix:  # the mark of a shared rank
            cell += rf"\rlap{{{suffix}}}"
        cells[row + 1] = cell
    return "r@{}l" if has_intervals else "r", cells


def _escape(text: str) -> str:
    return escape_unprintable(text).translate(_ESCAPES)

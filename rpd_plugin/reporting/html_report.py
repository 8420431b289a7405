"""A self-contained HTML page of tables and figures, with the figures as separate files too."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from rpd_plugin.errors import UsageError
from rpd_plugin.reporting.example_figures import draw_example_figures
from rpd_plugin.reporting.figure_export import create_font_subset, render_figure
from rpd_plugin.reporting.layout_registry import build_leaderboards, build_tables, get_layout
from rpd_plugin.reporting.selection import Names, select_results
from rpd_plugin.reporting.style import RC_PARAMS, CaptionedFigure
from rpd_plugin.results.io import Results
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.validation import locate_errors
from rpd_plugin.utils.atomic_io import sanitize_file_name, write_with_backup

_MIN_BOARDS_PER_PROCESS = 4  # fewer do not repay the imports of a new process

type _Section = dict[str, Any]


def report(
    *results: Results | str | Path,
    out: str | Path,
    reference: str | None = None,
    protocols: Names = (),
    datasets: Names = (),
    backbones: Names = (),
    max_processes: int = 1,
) -> Path:
    """Write results as one HTML page, and its figures as PDF and SVG in `STEM-figures/`.

    Args:
        results: `Results` objects, result files, or directories of result files.
        out: The HTML file. An existing file with other content is kept as `STEM.old-N.html`.
        reference: The label of a detector from which to show paired differences.
        protocols: The protocols to include. The default is all.
        datasets: The datasets to include. The default is all.
        backbones: The backbones to include. The default is all.
        max_processes: How many processes may draw a long report. With more than one, a calling
            script needs the guard `if __name__ == "__main__"`.

    Returns:
        The path of the page.

    Raises:
        UsageError: If `out` has no HTML suffix, or for the reasons that `table` does.
    """
    output_file = Path(out)
    if not results:
        raise UsageError("results must be at least one Results object or path; got none.")
    if output_file.suffix.lower() not in (".html", ".htm"):
        raise UsageError(
            f"the report is an HTML page, so its file name must end in .html; got {output_file}."
        )
    runs = select_results(results, reference, protocols, datasets, backbones)
    boards = build_leaderboards(runs)
    figure_directory = get_figure_directory(output_file)
    sections = _build_all_sections(boards, reference, figure_directory, max_processes)
    if example := next((run.example for run in runs if run.example), None):
        with matplotlib.rc_context(RC_PARAMS), create_font_subset() as font_file:
            with locate_errors("the result's example is invalid"):
                example_figures = list(draw_example_figures(example))
            sections.append(
                {
                    "title": "The response-profile detector's features on one example",
                    "figures": _save_figures(example_figures, figure_directory, "", font_file),
                }
            )
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    page = template.render(sections=sections, runs=[run.provenance for run in runs])
    write_with_backup(output_file, page.encode())
    return output_file


def get_figure_directory(report_file: Path) -> Path:
    """Return the directory in which `report` saves the figures of `report_file`."""
    return report_file.with_name(f"{report_file.stem}-figures")


def _build_all_sections(
    boards: Sequence[Leaderboard[Any]], reference: str | None, directory: Path, max_processes: int
) -> list[_Section]:
    """Return a section for each of `boards`. They are divided among this process and workers."""
    build = partial(_build_sections, boards, reference, directory)
    process_count = max(1, min(max_processes, len(boards) // _MIN_BOARDS_PER_PROCESS))
    first, *others = (range(start, len(boards), process_count) for start in range(process_count))
    if not others:
        return list(build(first).values())
    # Workers get their own copies, since this process fills the boards' caches meanwhile.
    build_copy = partial(_build_sections, list(map(replace, boards)), reference, directory)
    with ProcessPoolExecutor(len(others)) as executor:
        results = executor.map(build_copy, others)
        sections = reduce(or_, results, build(first))
    return [sections[index] for index in range(len(boards))]


def _build_sections(
    boards: Sequence[Leaderboard[Any]], reference: str | None, directory: Path, indices: range
) -> dict[int, _Section]:
    """Return the title, tables and figures of the boards at `indices`, and write the figures."""
    sections = {}
    with matplotlib.rc_context(RC_PARAMS), create_font_subset() as font_file:
        for index in indices:
            board = boards[index]
            row, layout = board.first_row, get_layout(board)
            prefix = sanitize_file_name(f"{index + 1}-{row.protocol}-{Path(row.dataset).name}")
            figures = () if board.ok_frame.empty else layout.draw_figures(board, boards)
            sections[index] = {
                "title": layout.format_title(board),
                "tables": build_tables([board], reference),
                "figures": _save_figures(figures, directory, f"{prefix}-", font_file),
            }
    return sections


def _save_figures(
    figures: Iterable[CaptionedFigure], directory: Path, prefix: str, font_file: Path
) -> list[dict[str, str]]:
    """Write each figure as SVG and PDF, and return its caption and its base64-encoded SVG."""
    embedded_figures = []
    for figure in figures:
        contents = render_figure(figure.figure, font_file)
        for file_format, content in contents.items():
            write_with_backup(directory / f"{prefix}{figure.name}.{file_format}", content)
        svg = b64encode(contents["svg"]).decode()
        embedded_figures.append({"caption": figure.caption, "svg": svg})
    return embedded_figures

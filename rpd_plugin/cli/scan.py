"""`rpd scan`: score image files with a guard."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from rpd_plugin.cli import options
from rpd_plugin.cli.progress import track_progress
from rpd_plugin.errors import StorageError, UsageError
lazy from rpd_plugin.detectors.base import Detector
lazy from rpd_plugin.guard.guard import Guard
lazy from rpd_plugin.guard.loading import load_guard
lazy from rpd_plugin.guard.scan import SCAN_COLUMNS, Row, list_input_files, scan_files
lazy from rpd_plugin.reporting.rendering import format_json
lazy from rpd_plugin.reporting.tables import Table, render_tables, write_csv
lazy from rpd_plugin.results.io import make_json_document

logger = logging.getLogger(__name__)

_FORMATS = ("csv", "markdown", "json", "latex")

ScanFormat = Annotated[
    str,
    options.make_option("--format", "NAME", "csv, markdown, json or latex.", options.OUTPUT_PANEL),
]
ExpectedTask = Annotated[
    str | None,
    options.make_option(
        "--task",
        "NAME",
        "classification or retrieval. It must be the guard's task.",
        options.DATA_PANEL,
    ),
]
Explain = Annotated[
    bool,
    options.make_flag(
        "--explain", "Add the detector's explanation of each flagged image.", options.OUTPUT_PANEL
    ),
]


def scan_images(
    guard_directory: options.GuardArgument,
    image_paths: options.ImagesArgument,
    output_format: ScanFormat = "csv",
    explain: Explain = False,
    task: ExpectedTask = None,
    classes: options.Classes = None,
    templates: options.Templates = None,
    plugins: options.Plugins = None,
    backbones: options.SingleBackbone = None,
    data_directory: options.DataDirectory = None,
    device: options.Device = None,
) -> None:
    """Score image files with a guard, and flag those above its threshold.

    Every file gets a row. The exit status is 1 if one could not be read as an image.
    """
    output_format = options.parse_format(output_format, _FORMATS)
    files = list_input_files(image_paths, images_only=False)
    guard = load_guard(
        guard_directory,
        classes=classes,
        templates=templates,
        plugins=plugins or (),
        data_dir=data_directory,
        device=device,
        **options.get_single_values(backbone=backbones),
    )
    if task is not None and task.lower() != guard.task:
        raise UsageError(f"--task must be this guard's task, {guard.task}; got {task!r}.")
    if explain and type(guard.detector).explain is Detector.explain:
        raise UsageError(f"{guard.spec.name} does not implement explain(). Remove --explain.")
    columns = [*SCAN_COLUMNS, "explanation"] if explain else list(SCAN_COLUMNS)
    counts = Counter[str]()
    rows = track_progress(scan_files(guard, files, explain), len(files))
    try:
        _print_rows(_count_outcomes(rows, counts), columns, guard, output_format)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Discard the buffered rows, or Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise StorageError(f"cannot write the rows to stdout: {error.strerror}.") from error
    logger.info("Flagged %d of %d; %d unreadable.", counts["flagged"], len(files), counts["error"])
    if counts["error"]:
        raise typer.Exit(1)


def _count_outcomes(rows: Iterable[Row], counts: Counter[str]) -> Iterator[Row]:
    """Yield `rows`, and count in `counts` those whose "flagged" or "error" field is set."""
    for row in rows:
        counts.update(field for field in ("flagged", "error") if row[field])
        yield row


def _print_rows(rows: Iterable[Row], columns: list[str], guard: Guard, output_format: str) -> None:
    """Print `columns` of `rows`. CSV is streamed; the other formats wait for the last row."""
    if output_format == "csv":
        write_csv(sys.stdout, columns, rows)
    elif output_format == "json":
        provenance = {"detector": guard.spec.name, "threshold": guard.threshold}
        print(format_json(make_json_document(list(rows), provenance)), end="")
    else:
        text_rows = [
            ["" if row.get(column) is None else str(row[column]) for column in columns]
            for row in rows
        ]
        table = Table(f"Threshold {guard.threshold:.6g}", columns, text_rows)
        print(render_tables([table], output_format), end="")

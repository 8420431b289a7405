"""`rpd report`: write saved results as an HTML page."""

import logging
import os
from pathlib import Path
from typing import Annotated

from rpd_plugin.cli import options
from rpd_plugin.cli.garbage_collection import reduce_garbage_collection
lazy from rpd_plugin.reporting.html_report import get_figure_directory, report

logger = logging.getLogger(__name__)

ReportFile = Annotated[
    Path, options.make_option("--out", "FILE", "The HTML file to write.", options.OUTPUT_PANEL)
]


@reduce_garbage_collection()
def write_html_report(
    result_paths: options.ResultsArgument,
    report_file: ReportFile,
    reference: options.ReferenceDetector = None,
    protocols: options.ProtocolFilter = None,
    datasets: options.DatasetFilter = None,
    backbones: options.BackboneFilter = None,
) -> None:
    """Write a self-contained HTML report, and its figures as PDF and SVG."""
    report(
        *result_paths,
        out=report_file,
        reference=reference,
        protocols=protocols or (),
        datasets=datasets or (),
        backbones=backbones or (),
        max_processes=os.process_cpu_count() or 1,
    )
    figure_directory = get_figure_directory(report_file)
    logger.info("Wrote %s. Its figures are in %s, as PDF and SVG.", report_file, figure_directory)

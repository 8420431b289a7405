"""The table that `rpd bench` prints."""

from rpd_plugin.bench.records import BenchmarkResults, BenchmarkRow
from rpd_plugin.reporting.formatting import format_number, format_precision
from rpd_plugin.reporting.tables import Table

_HEADER = (
    "Workload",
    "Backbone",
    "Image size",
    "Precision",
    "Baseline, ms",
    "Ours, ms",
    "Speedup",
    "Peak GB, baseline / ours",
    "Matmul utilization",
)


def build_bench_table(results: BenchmarkResults) -> Table:
    """Return a table of `results`, with notes on how they were measured."""
    provenance = results.provenance
    notes = [
        f"Measured on {provenance.device} with torch {provenance.torch_version}. Times are per "
        f"image, and are the median of {provenance.repeat_count} interleaved runs. Parentheses "
        "give the range of the speedups.",
        "The baseline is unmodified open_clip (under autocast on a GPU), unless the row names "
        "another.",
        "Precision gives the value of --precision and the format that it selects, which for a "
        "protocol is that of pgd. The default is auto.",
        "Memory is the peak allocation on a GPU, and the process's peak resident size on a CPU.",
        "Matmul utilization is the baseline's operation count divided by our time, as a fraction "
        "of the speed of one large matrix multiplication in the same precision.",
    ]
    return Table("Speed", _HEADER, [_format_row(row) for row in results.rows], notes)


def _format_row(row: BenchmarkRow) -> list[str]:
    """Return the text of each column of `_HEADER` for `row`."""
    utilization = row.matmul_utilization
    return [
        row.workload,
        row.backbone,
        str(row.image_size),
        f"{row.precision_policy}: {format_precision(row.precision)}",
        f"{row.baseline.ms_per_image:,.2f}",
        f"{row.candidate.ms_per_image:,.2f}",
        f"{row.speedup:.2f}× ({row.min_speedup:.2f}–{row.max_speedup:.2f})",
        f"{row.baseline.peak_bytes / 1e9:.1f} / {row.candidate.peak_bytes / 1e9:.1f}",
        "" if utilization is None else f"{format_number(100 * utilization)}%",
    ]

"""The layout of latency measurements."""

from collections.abc import Mapping
from typing import ClassVar

from rpd_plugin.reporting.best_cells import find_best_cells, select_candidates
from rpd_plugin.reporting.footnotes import format_error_notes, format_sweep_notes
from rpd_plugin.reporting.formatting import MISSING, NOT_PUBLISHED, format_number, format_precision
from rpd_plugin.reporting.layout import TableLayout
from rpd_plugin.reporting.published_results import PublishedResults
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.aggregation import MetricSummary, compute_means, summarize_metric
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.merging import MergeRules
from rpd_plugin.results.schema import LatencyRow


class LatencyLayout(TableLayout[LatencyRow]):
    """One row per detector and one column per precision and batch size."""

    name = "latency"
    merge_rules = MergeRules(
        key_fields=("detector_label", "seed", "path", "batch_size"), merges_runs=False
    )
    display_order: ClassVar[Mapping[str, int]] = {"latency": 4}

    def build_tables(self, board: Leaderboard[LatencyRow], reference: str | None) -> list[Table]:
        frame = board.frame
        configurations = frame[["precision", "batch_size"]].drop_duplicates().to_numpy().tolist()
        latencies = summarize_metric(
            frame, "ms_per_image", "detector_label", "precision", "batch_size"
        )
        encoder_passes = compute_means(frame, "encoder_passes", "detector_label")
        published = PublishedResults(board)
        rows = []
        for label in board.detector_labels:
            published_latency = published.get_value(label, metric="ms_per_image")
            rows.append(
                [
                    label,
                    format_number(encoder_passes[label]),
                    *(_format_latency(latencies[label, *key]) for key in configurations),
                    f"{published_latency:.2f}" if published_latency else NOT_PUBLISHED,
                ]
            )
        header = [
            "Detector",
            "Encoder passes",
            *(f"{format_precision(precision)}, batch {size}" for precision, size in configurations),
            "Published",
        ]
        notes = [
            f"Milliseconds per image from pixels to score, on {board.provenances[0].device}: "
            "median (interquartile range).",
            *format_sweep_notes(board),
            published.format_note(),
            *format_error_notes(board),
        ]
        directions = dict.fromkeys(range(1, len(header) - 1), min)
        best_cells = find_best_cells(
            rows, directions, select_candidates(board, board.detector_labels)
        )
        return [Table(self.format_title(board), header, rows, notes, best_cells)]


def _format_latency(latency: MetricSummary) -> str:
    """Format milliseconds as "median (lower quartile–upper quartile)"."""
    if not latency.value_count:
        return MISSING
    return f"{latency.mean:.2f} ({latency.low:.2f}–{latency.high:.2f})"

"""The layout of feature ablations."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from rpd_plugin.reporting.best_cells import find_best_cells, select_candidates
from rpd_plugin.reporting.footnotes import (
    format_attacks_note,
    format_common_notes,
    format_error_notes,
)
from rpd_plugin.reporting.formatting import (
    NOT_PUBLISHED,
    format_number,
    format_percent,
    format_summary,
)
from rpd_plugin.reporting.layout import TableLayout, build_difference_columns
from rpd_plugin.reporting.published_results import PublishedResults
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.aggregation import compute_means, summarize_metric
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.ranking import estimate_means, select_complete_rows
from rpd_plugin.results.schema import AblationRow
lazy from rpd_plugin.reporting.detection_figures import draw_detection_figures
lazy from rpd_plugin.reporting.style import CaptionedFigure

_HEADINGS = {"accuracy": "Accuracy", "f1": "F1", "auroc": "AUROC", "tpr_at_5fpr": "TPR at 5% FPR"}


class AblationLayout(TableLayout[AblationRow]):
    """One row per attack and feature set, unranked."""

    name = "ablation"

    def build_tables(self, board: Leaderboard[AblationRow], reference: str | None) -> list[Table]:
        keys = ("detector_label", "attack_label")
        summaries = [summarize_metric(board.frame, metric, *keys) for metric in _HEADINGS]
        feature_counts = compute_means(board.frame, "feature_count", *keys)
        complete_rows = select_complete_rows(board, board.attack_labels, "auroc")
        mean_aurocs = estimate_means(board, complete_rows, "auroc")
        differences = build_difference_columns(board, {"Paired difference": mean_aurocs}, reference)
        published = PublishedResults(board, label_column="variant")

        rows = []
        for attack, label in product(board.attack_labels, board.detector_labels):
            values = [published.get_value(label, attack, metric) for metric in _HEADINGS]
            rows.append(
                [
                    label,
                    attack,
                    format_number(feature_counts[label, attack]),
                    *(format_summary(summary[label, attack]) for summary in summaries),
                    " / ".join(map(format_percent, values)) if any(values) else NOT_PUBLISHED,
                    *(column[label] for column in differences.values()),
                ]
            )
        header = [
            "Features",
            "Attack",
            "Dimension",
            *_HEADINGS.values(),
            "Published, in that order",
            *differences,
        ]
        notes = [
            "Accuracy and F1 are at the threshold with the best validation F1. "
            + format_attacks_note(board),
            *format_common_notes(board),
            published.format_note(),
            *format_error_notes(board),
        ]
        candidates = select_candidates(board, [row[0] for row in rows], [row[1] for row in rows])
        directions = dict.fromkeys(range(3, 3 + len(_HEADINGS)), max)
        best_cells = find_best_cells(rows, directions, candidates)
        return [Table(self.format_title(board), header, rows, notes, best_cells)]

    def draw_figures(
        self, board: Leaderboard[AblationRow], all_boards: Sequence[Leaderboard[Any]]
    ) -> Iterator[CaptionedFigure]:
        return draw_detection_figures(board)

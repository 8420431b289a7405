"""The layout that ranks detectors by their mean AUROC across attacks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rpd_plugin.reporting.best_cells import find_best_cells, select_candidates
from rpd_plugin.reporting.footnotes import (
    RANK_NOTE,
    format_attacks_note,
    format_common_notes,
    format_ranking_warnings,
)
from rpd_plugin.reporting.formatting import (
    format_estimate,
    format_number,
    format_percent,
    format_published_percent,
    format_rank,
    format_summary,
)
from rpd_plugin.reporting.layout import TableLayout, build_difference_columns
from rpd_plugin.reporting.published_results import PublishedResults
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.aggregation import summarize_attacks, summarize_metric
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.ranking import Rank, estimate_means, rank_by_estimate, select_complete_rows
from rpd_plugin.results.schema import DetectionRow
from rpd_plugin.results.version_labels import remove_version_suffix
lazy from rpd_plugin.reporting.detection_figures import (
    draw_detection_figures,
    draw_latency_tradeoff,
)
lazy from rpd_plugin.reporting.style import CaptionedFigure


class AurocLayout(TableLayout[DetectionRow]):
    """One row per detector and one AUROC column per attack."""

    name = "auroc"
    display_order: ClassVar[Mapping[str, int]] = {"cross_attack": 1, "standard": 2}

    def compute_ranks(self, board: Leaderboard[DetectionRow]) -> dict[str, Rank | None]:
        complete_rows = select_complete_rows(board, board.attack_labels, "auroc")
        return rank_by_estimate(board, estimate_means(board, complete_rows, "auroc"))

    def build_tables(self, board: Leaderboard[DetectionRow], reference: str | None) -> list[Table]:
        attacks = board.attack_labels
        complete_rows = select_complete_rows(board, attacks, "auroc")
        mean_aurocs = estimate_means(board, complete_rows, "auroc")
        mean_tprs = estimate_means(board, complete_rows, "tpr_at_5fpr")
        aurocs = summarize_metric(board.frame, "auroc", "detector_label", "attack_label")
        differences = build_difference_columns(board, {"Paired difference": mean_aurocs}, reference)
        published = PublishedResults(board)
        ranks = rank_by_estimate(board, mean_aurocs)

        header = ["Rank", "Detector", *attacks, "Mean AUROC", "TPR at 5% FPR", *differences]
        rows = [
            [
                format_rank(rank),
                label,
                *(format_summary(aurocs[label, attack]) for attack in attacks),
                format_estimate(mean_aurocs.get(label)),
                format_estimate(mean_tprs.get(label)),
                *(column[label] for column in differences.values()),
            ]
            for label, rank in ranks.items()
        ]
        directions = dict.fromkeys(range(2, len(header) - len(differences)), max)
        best_cells = find_best_cells(rows, directions, select_candidates(board, ranks))
        for row in [*_build_published_rows(board, published), *_build_attack_rows(board)]:
            rows.append(row + [""] * (len(header) - len(row)))

        if board.first_row.kind == "standard":
            train_attacks = "the tested attack"
        else:
            train_attacks = ", ".join(board.first_row.train_attacks)
        notes = [
            f"AUROC per attack, after training on {train_attacks}. {format_attacks_note(board)}",
            *format_common_notes(board),
            RANK_NOTE,
            published.format_note(),
            *format_ranking_warnings(board, complete_rows),
        ]
        return [Table(self.format_title(board), header, rows, notes, best_cells)]

    def draw_figures(
        self, board: Leaderboard[DetectionRow], all_boards: Sequence[Leaderboard[Any]]
    ) -> Iterator[CaptionedFigure]:
        yield from draw_detection_figures(board)
        if board.first_row.kind == "cross_attack":
            yield from draw_latency_tradeoff(board, all_boards)


def _build_published_rows(
    board: Leaderboard[DetectionRow], published: PublishedResults
) -> list[list[str]]:
    """Return a table row for each detector with a published AUROC."""
    rows = []
    for label in dict.fromkeys(map(remove_version_suffix, board.detector_labels)):
        values = [published.get_value(label, attack) for attack in board.attack_labels]
        if known_values := [value for value in values if value is not None]:
            mean = format_percent(float(np.mean(known_values))) if known_values == values else ""
            rows.append(["", f"{label}, published", *map(format_published_percent, values), mean])
    return rows


def _build_attack_rows(board: Leaderboard[DetectionRow]) -> list[list[str]]:
    """Return the table rows of attack success rates and of adversarial image counts."""
    summaries = summarize_attacks(board.frame)
    rates, counts = zip(*(summaries[attack] for attack in board.attack_labels), strict=True)
    return [
        ["", "attack success rate", *map(format_summary, rates)],
        ["", "adversarial images", *map(format_number, counts)],
    ]

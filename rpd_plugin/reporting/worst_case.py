"""The layout that ranks detectors by their lowest AUROC across held-out attack families."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from rpd_plugin.reporting.best_cells import find_best_cells, select_candidates
from rpd_plugin.reporting.footnotes import (
    RANK_NOTE,
    format_attacks_note,
    format_common_notes,
    format_ranking_warnings,
    format_threshold_notes,
)
from rpd_plugin.reporting.formatting import (
    MISSING,
    format_estimate,
    format_number,
    format_percent,
    format_rank,
    format_summary,
)
from rpd_plugin.reporting.layout import TableLayout, build_difference_columns
from rpd_plugin.reporting.published_results import PublishedResults
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.aggregation import (
    compute_false_positive_rates,
    compute_means,
    summarize_attacks,
    summarize_metric,
)
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.ranking import (
    MIN_POSITIVE_COUNTS,
    Rank,
    estimate_worst_cases,
    rank_by_estimate,
    select_eligible_attacks,
)
from rpd_plugin.results.schema import DetectionRow
lazy from rpd_plugin.reporting.detection_figures import draw_auroc_heatmap
lazy from rpd_plugin.reporting.style import CaptionedFigure

_METRIC_HEADINGS = ("Worst attack", "Worst AUROC", "TPR on worst attack", "Mean AUROC")


class WorstCaseLayout(TableLayout[DetectionRow]):
    """A ranking, the AUROC per attack, and the FPR per benign transform."""

    name = "worst_case"
    display_order: ClassVar[Mapping[str, int]] = {"worst_case": 0}

    def compute_ranks(self, board: Leaderboard[DetectionRow]) -> dict[str, Rank | None]:
        estimates = estimate_worst_cases(board, select_eligible_attacks(board))
        return rank_by_estimate(board, {label: each.min_auroc for label, each in estimates.items()})

    def build_tables(self, board: Leaderboard[DetectionRow], reference: str | None) -> list[Table]:
        eligible_attacks = select_eligible_attacks(board)
        estimates = estimate_worst_cases(board, eligible_attacks)
        min_aurocs = {label: estimate.min_auroc for label, estimate in estimates.items()}
        mean_aurocs = {label: estimate.mean_auroc for label, estimate in estimates.items()}
        differences = build_difference_columns(
            board,
            {"Paired difference, worst": min_aurocs, "Paired difference, mean": mean_aurocs},
            reference,
        )
        tprs = summarize_metric(board.frame, "true_positive_rate", "detector_label", "attack_label")
        ranks = rank_by_estimate(board, min_aurocs)

        rows = []
        for label, rank in ranks.items():
            metrics = [MISSING] * len(_METRIC_HEADINGS)
            if estimate := estimates.get(label):
                metrics = [
                    estimate.worst_attack,
                    format_estimate(estimate.worst_auroc),
                    format_summary(tprs[label, estimate.worst_attack]),
                    format_estimate(estimate.mean_auroc),
                ]
            label_differences = [column[label] for column in differences.values()]
            rows.append([format_rank(rank), label, *metrics, *label_differences])
        header = ["Rank", "Detector", *_METRIC_HEADINGS, *differences]
        directions = dict.fromkeys(range(3, len(header) - len(differences)), max)
        best_cells = find_best_cells(rows, directions, select_candidates(board, ranks))
        notes = [
            *_format_method_notes(board, eligible_attacks),
            *format_threshold_notes(board),
            *format_common_notes(board),
            f"{RANK_NOTE} Ranks and the worst paired difference compare the minimum over attacks, "
            "taken in each resample. The interval of the worst AUROC is that attack's own.",
            PublishedResults(board).format_note(),
            *format_ranking_warnings(board, estimates),
        ]
        return [
            Table(self.format_title(board), header, rows, notes, best_cells),
            _build_auroc_table(board, list(ranks)),
            _build_fpr_table(board, list(ranks)),
        ]

    def draw_figures(
        self, board: Leaderboard[DetectionRow], all_boards: Sequence[Leaderboard[Any]]
    ) -> Iterator[CaptionedFigure]:
        yield draw_auroc_heatmap(board)


def _format_method_notes(
    board: Leaderboard[DetectionRow], eligible_attacks: Sequence[str]
) -> list[str]:
    """Return the description of the protocol, and the list of excluded attacks if there are any."""
    notes = [
        "Leave one attack family out: each attack is tested on a detector trained on the other "
        "families. Negatives are clean images and their benign transforms. TPR is at the "
        "detector's threshold. An attack is included if it succeeds on at least "
        f"{MIN_POSITIVE_COUNTS[board.first_row.size]} images. Control detectors have no rank."
    ]
    excluded = ", ".join(label for label in board.attack_labels if label not in eligible_attacks)
    if excluded:
        notes.append(f"Excluded from the worst and mean AUROC, for too few successes: {excluded}.")
    return notes


def _build_auroc_table(board: Leaderboard[DetectionRow], detector_labels: Sequence[str]) -> Table:
    """Return the table of AUROC with one row per attack and one column per detector."""
    aurocs = compute_means(board.frame, "auroc", "detector_label", "attack_label")
    attack_summaries = summarize_attacks(board.frame)
    rows = []
    for attack in board.attack_labels:
        success_rate, positive_count = attack_summaries[attack]
        rows.append(
            [
                attack,
                format_summary(success_rate),
                format_number(positive_count),
                *(format_percent(aurocs[label, attack]) for label in detector_labels),
            ]
        )
    header = ["Attack", "Success rate", "Adversarial images", *detector_labels]
    notes = [format_attacks_note(board), "The CSV and JSON formats have the confidence intervals."]
    detector_columns = list(zip(*rows, strict=True))[3:]
    directions = dict.fromkeys(range(len(rows)), max)
    transposed = find_best_cells(
        detector_columns, directions, select_candidates(board, detector_labels)
    )
    best_cells = {(row, 3 + column) for column, row in transposed}
    return Table("AUROC per attack", header, rows, notes, best_cells)


def _build_fpr_table(board: Leaderboard[DetectionRow], detector_labels: Sequence[str]) -> Table:
    """Return the table of FPR with one row per detector and one column per benign transform."""
    rates = compute_false_positive_rates(board.ok_frame).reindex(list(detector_labels))
    rows = [[str(label), *map(format_percent, values)] for label, values in rates.iterrows()]
    notes = [
        "The percentage of test images flagged, averaged over each detector's fits.",
        *format_threshold_notes(board),
    ]
    header = ["Detector", *rates.columns]
    directions = dict.fromkeys(range(1, len(header)), min)
    best_cells = find_best_cells(rows, directions, select_candidates(board, detector_labels))
    return Table("FPR per benign transform", header, rows, notes, best_cells)

"""The layout of detector-aware (adaptive) attacks."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, ClassVar

from rpd_plugin.reporting.best_cells import find_best_cells, select_candidates
from rpd_plugin.reporting.footnotes import (
    RANK_NOTE,
    format_common_notes,
    format_error_notes,
    format_threshold_notes,
)
from rpd_plugin.reporting.formatting import (
    MISSING,
    format_number,
    format_percent,
    format_published_percent,
    format_rank,
    format_summary,
)
from rpd_plugin.reporting.layout import TableLayout, build_difference_columns
from rpd_plugin.reporting.published_results import PublishedResults
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.aggregation import compute_means, summarize_metric
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.merging import MergeRules
from rpd_plugin.results.ranking import Rank, rank_by_undetected_success
from rpd_plugin.results.schema import AdaptiveRow
from rpd_plugin.utils.number_parsing import format_eps
lazy from rpd_plugin.reporting.adaptive_figures import draw_evasion_curves
lazy from rpd_plugin.reporting.style import CaptionedFigure

_KEYS = ("detector_label", "attack_label", "eps")


class AdaptiveLayout(TableLayout[AdaptiveRow]):
    """A ranking under the attack ensemble, then joint PGD, single attacks and self-checks."""

    name = "adaptive"
    merge_rules = MergeRules(allows_several_budgets=True)
    display_order: ClassVar[Mapping[str, int]] = {"adaptive_attack": 3}

    def compute_ranks(self, board: Leaderboard[AdaptiveRow]) -> dict[str, Rank | None]:
        budgets = _get_budgets(board)
        return rank_by_undetected_success(board, budgets[-1]).ranks if budgets else {}

    def build_tables(self, board: Leaderboard[AdaptiveRow], reference: str | None) -> list[Table]:
        title = self.format_title(board)
        if budgets := _get_budgets(board):
            tables = [
                _build_ensemble_table(board, title, budgets, reference),
                _build_joint_pgd_table(board, budgets),
                _build_single_attack_table(board, "Single detector-aware attacks", is_main=False),
                _build_self_check_table(board),
            ]
        else:
            tables = [_build_single_attack_table(board, title, is_main=True)]
        return [table for table in tables if table.rows]

    def draw_figures(
        self, board: Leaderboard[AdaptiveRow], all_boards: Sequence[Leaderboard[Any]]
    ) -> Iterator[CaptionedFigure]:
        if budgets := _get_budgets(board):
            yield draw_evasion_curves(board, budgets)


def _get_budgets(board: Leaderboard[AdaptiveRow]) -> list[float]:
    """Return the ensemble's L∞ budgets in ascending order; none if it was not run."""
    return sorted(board.frame.loc[board.frame["attack"] == "ensemble", "eps"].unique().tolist())


def _format_budget_headings(budgets: Sequence[float]) -> list[str]:
    return [f"ε {format_eps(eps)}" for eps in budgets]


def _build_ensemble_table(
    board: Leaderboard[AdaptiveRow], title: str, budgets: Sequence[float], reference: str | None
) -> Table:
    """Return the ranking by the ensemble's undetected success rate."""
    ranking = rank_by_undetected_success(board, budgets[-1])
    success_rates = summarize_metric(board.frame, "undetected_success_rate", *_KEYS)
    aurocs = summarize_metric(board.frame, "auroc", *_KEYS)
    fprs = summarize_metric(board.frame, "false_positive_rate", *_KEYS)
    encoder_passes = compute_means(board.frame, "mean_encoder_passes", *_KEYS)
    differences = build_difference_columns(
        board,
        {
            "Paired difference, largest ε": ranking.max_eps_success,
            "Paired difference, mean over ε": ranking.mean_success,
        },
        reference,
    )
    rows = []
    for label, rank in ranking.ranks.items():
        max_eps_key = (label, "ensemble", budgets[-1])
        rows.append(
            [
                format_rank(rank),
                label,
                ranking.verdicts[label] or MISSING,
                *(format_summary(success_rates[label, "ensemble", eps]) for eps in budgets),
                format_summary(aurocs[max_eps_key]),
                format_summary(fprs[max_eps_key]),
                format_number(encoder_passes[max_eps_key]),
                *(column[label] for column in differences.values()),
            ]
        )
    header = ["Rank", "Detector", "Verdict", *_format_budget_headings(budgets)]
    header += ["AUROC", "FPR", "Encoder passes", *differences]
    ranked_rows = {index: None for index, rank in enumerate(ranking.ranks.values()) if rank}
    auroc_column = 3 + len(budgets)
    directions = dict.fromkeys(range(3, auroc_column + 2), min) | {auroc_column: max}
    if board.first_row.is_retrieval:
        successes, candidate = "queries whose top result changes and that", "successful"
    else:
        successes = "correctly classified images that become misclassified and"
        candidate = "misclassified"
    notes = [
        "Undetected success rate of an ensemble of white-box adaptive attacks at each L∞ budget ε: "
        f"the percentage of {successes} are not "
        "flagged. Lower is better. Detectors are compared at the largest ε, and two broken ones by "
        "their mean over ε; unreliable ones have no rank.",
        *format_threshold_notes(board),
        f"AUROC uses each image's lowest-scoring {candidate} candidate at the largest ε. Encoder "
        "passes are the mean per image until its first evasion, summed over all ε.",
        *format_common_notes(board),
        RANK_NOTE,
        *format_error_notes(board),
    ]
    return Table(title, header, rows, notes, find_best_cells(rows, directions, ranked_rows))


def _build_joint_pgd_table(board: Leaderboard[AdaptiveRow], budgets: Sequence[float]) -> Table:
    """Return the comparison of the ensemble with PGD on the joint loss."""
    frame = board.frame
    rates = compute_means(frame, "undetected_success_rate", *_KEYS)

    def format_pair(label: str, eps: float) -> str:
        return " / ".join(
            format_percent(rates[label, attack, eps]) for attack in ("ensemble", "joint_pgd")
        )

    labels = frame.loc[frame["attack"] == "joint_pgd", "detector_label"].unique()
    return Table(
        "Undetected success rate: ensemble / PGD on the joint loss",
        ["Detector", *_format_budget_headings(budgets)],
        [[label, *(format_pair(label, eps) for eps in budgets)] for label in labels],
        [
            "At each ε, PGD is allowed the ensemble's mean number of encoder passes per image.",
            *format_threshold_notes(board),
        ],
    )


def _build_single_attack_table(
    board: Leaderboard[AdaptiveRow], title: str, *, is_main: bool
) -> Table:
    """Return the table of the other attacks. As the main table, it has the setup notes too."""
    success_rates, undetected_rates, aurocs = (
        summarize_metric(board.frame, metric, "detector_label", "attack_label")
        for metric in ("attack_success_rate", "undetected_success_rate", "auroc")
    )
    published = PublishedResults(board)
    attacks = [label for label in board.attack_labels if label not in ("ensemble", "joint_pgd")]
    rows = [
        [
            label,
            attack,
            format_summary(success_rates[label, attack]),
            format_summary(undetected_rates[label, attack]),
            format_summary(aurocs[label, attack]),
            format_published_percent(published.get_value(label, attack)),
        ]
        for label, attack in product(board.detector_labels, attacks)
        if (label, attack) in success_rates
    ]
    header = ["Detector", "Attack", "Success rate", "Undetected success rate"]
    header += ["AUROC", "AUROC, published"]
    notes = [*format_threshold_notes(board), published.format_note()]
    if is_main:
        notes = [*format_common_notes(board), *notes, *format_error_notes(board)]
    candidates = select_candidates(board, [row[0] for row in rows], [row[1] for row in rows])
    return Table(title, header, rows, notes, find_best_cells(rows, {3: min, 4: max}, candidates))


def _build_self_check_table(board: Leaderboard[AdaptiveRow]) -> Table:
    """Return the table of the ensemble's sanity checks."""
    rows = [
        [
            row.detector_label,
            str(row.seed),
            check.name,
            "passed" if check.passed else "FAILED",
            check.observation,
            check.advice or "",
        ]
        for row in board.rows
        for check in row.self_checks or ()
    ]
    header = ["Detector", "Seed", "Check", "Result", "Observation", "Recommendation"]
    return Table("Sanity checks of the attack, for detectors that it did not break", header, rows)

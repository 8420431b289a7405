"""The layout that compares attacks in low precision with the same attacks in float32."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rpd_plugin.reporting.footnotes import (
    format_attacks_note,
    format_error_notes,
    format_setup_note,
)
from rpd_plugin.reporting.formatting import format_interval, format_precision
from rpd_plugin.reporting.layout import TableLayout
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.merging import MergeRules
from rpd_plugin.results.schema import DetectionRow
from rpd_plugin.results.stored_model import Metric
from rpd_plugin.utils.precision import Precision


class _Criterion(NamedTuple):
    """A key of the row field `differences`, its name in tables, and its equivalence margin."""

    key: str
    name: str
    tolerance: float


_CRITERIA = (
    _Criterion("attack_success", "success rate", 0.01),
    _Criterion("median_margin", "median margin", 0.1),
    _Criterion("median_distortion", "median distortion", 0.1),
    _Criterion("auc", "AUROC", 0.02),
)
_HEADER = (
    "Attack",
    "Run",
    *(f"Δ {criterion.name}" for criterion in _CRITERIA),
    "Equivalent",
)


class PrecisionComparisonLayout(TableLayout[DetectionRow]):
    """Two rows per attack: how low precision, and how another seed, differ from float32."""

    name = "precision_comparison"
    merge_rules = MergeRules(key_fields=(*MergeRules.key_fields, "path"), merges_runs=False)

    def get_title_details(self, board: Leaderboard[DetectionRow]) -> list[str]:
        precisions = " against ".join(map(format_precision, board.frame["precision"].unique()))
        return [precisions, *(f"on {each.device}" for each in board.provenances if each.device)]

    def build_tables(self, board: Leaderboard[DetectionRow], reference: str | None) -> list[Table]:
        groups = board.group_rows("attack_label", "precision")
        rows = [
            _format_comparison(groups[attack, precision])
            for attack in board.attack_labels
            for precision in board.frame["precision"].unique()
            # Results of format 1 have no null.
            if any(
                row.differences or precision != Precision.FLOAT32
                for row in groups[attack, precision]
            )
        ]
        tolerances = ", ".join(f"{each.name} ±{100 * each.tolerance:g}" for each in _CRITERIA)
        notes = [
            "Each Δ is a paired difference from the float32 attack with its 90% interval: in "
            "percent for the medians, and in points for the success rate and the AUROC, which is "
            "that of the detector whose interval extends furthest from zero. Equivalent means "
            f"that every interval lies within its margin ({tolerances}). An interval that "
            "lies partly within its margin is inconclusive. The null is the float32 "
            "attack with other random draws. Every attack is verified in float32.",
            format_attacks_note(board),
            format_setup_note(board),
            *format_error_notes(board),
        ]
        return [Table(self.format_title(board), _HEADER, rows, notes)]


def _format_comparison(rows: list[DetectionRow]) -> list[str]:
    """Return the cells for `rows`, which hold one attack in one precision for each detector."""
    differences = {
        criterion: [row.differences[criterion.key] for row in rows if row.differences]
        for criterion in _CRITERIA
    }
    row = rows[0]
    is_null = row.precision == Precision.FLOAT32
    return [
        row.attack_label,
        "null" if is_null else str(row.precision),
        *(format_interval(*_select_widest(each), signed=True) for each in differences.values()),
        _format_verdict(differences),
    ]


def _get_extent(difference: Metric) -> float:
    """Return the largest magnitude in the interval, which is infinite if it is undefined."""
    if difference.low is None or difference.high is None:
        return float("inf")
    return max(-difference.low, difference.high)


def _select_widest(differences: Iterable[Metric]) -> Metric:
    return max(differences, key=_get_extent, default=Metric())


def _format_verdict(differences: Mapping[_Criterion, list[Metric]]) -> str:
    """Return "yes", or else "no" or "inconclusive" with the criteria that cause it."""
    biased, inconclusive = [], []
    for criterion, metrics in differences.items():
        if any(max(each.low or 0, -(each.high or 0)) > criterion.tolerance for each in metrics):
            biased.append(criterion.name)
        elif _get_extent(_select_widest(metrics)) > criterion.tolerance:
            inconclusive.append(criterion.name)
    if biased:
        return f"no: {', '.join(biased)}"
    return f"inconclusive: {', '.join(inconclusive)}" if inconclusive else "yes"

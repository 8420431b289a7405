"""Merging of the rows of several runs into leaderboards. Field names here are stored names."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rpd_plugin.errors import UsageError
from rpd_plugin.results.conflicts import Measurement, explain_conflict
from rpd_plugin.results.io import Results
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import ResultRow


@dataclass(frozen=True)
class MergeRules:
    """How the rows of one table layout are merged.

    Attributes:
        key_fields: The fields that identify a measurement. Of equal keys, one row is retained.
        merges_runs: False if the rows describe one machine, so that each run is a leaderboard.
        allows_several_budgets: True if one attack label may appear with several `eps`.
    """

    key_fields: tuple[str, ...] = ("detector_label", "attack_label", "eps", "seed")
    merges_runs: bool = True
    allows_several_budgets: bool = False


class _Constraint(NamedTuple):
    """Rows that agree on `group_fields` must agree on `field`, which describes `subject`."""

    group_fields: tuple[str, ...]
    field: str
    subject: str


_LEADERBOARD_FIELDS = (
    "protocol",
    "kind",
    "table_layout",
    "dataset",
    "backbone",
    "victim",
    "threat_model",
)
_CONSTRAINTS = (
    _Constraint((), "size", "their sizes"),
    _Constraint(("seed",), "setup", "their images, labels or weights"),
    _Constraint(("attack_label", "eps"), "attack_settings", "the settings of an attack"),
    _Constraint(("attack_label",), "train_digest", "the detectors' training sets"),
    _Constraint(
        ("detector_label",), "detector_digest", "the code or options of detectors with one label"
    ),
)
_BUDGET_CONSTRAINT = _Constraint(("attack_label",), "eps", "the budgets of an attack")


def merge_results(
    results: Iterable[Results], rules_by_layout: Mapping[str, MergeRules]
) -> list[Leaderboard[Any]]:
    """Group the rows of `results` into leaderboards, in order of appearance.

    Raises:
        UsageError: If rows that belong to one leaderboard are not comparable.
    """
    runs = list(results)
    groups: defaultdict[tuple[Any, ...], defaultdict[int, list[ResultRow]]]
    groups = defaultdict(lambda: defaultdict(list))
    for run_index, run in enumerate(runs):
        for row in run.rows:
            run_key = None if rules_by_layout[row.table_layout].merges_runs else run_index
            groups[_get_key(row, _LEADERBOARD_FIELDS), run_key][run_index].append(row)

    leaderboards = []
    for rows_by_run in groups.values():
        rows = [row for run_rows in rows_by_run.values() for row in run_rows]
        rules = rules_by_layout[rows[0].table_layout]
        measurements = [
            Measurement(row, runs[run_index].provenance)
            for run_index, run_rows in rows_by_run.items()
            for row in run_rows
        ]
        _require_comparable(measurements, rules)
        merged_runs = [runs[run_index] for run_index in rows_by_run]
        leaderboards.append(
            Leaderboard(
                rows=_drop_duplicates(rows, rules.key_fields),
                scores={key: scores for run in merged_runs for key, scores in run.scores.items()},
                provenances=[run.provenance for run in merged_runs],
            )
        )
    return leaderboards


def _get_key(row: ResultRow, fields: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row.get(field) for field in fields)


def _drop_duplicates(rows: Sequence[ResultRow], key_fields: Sequence[str]) -> list[ResultRow]:
    """Retain the first row of each key, unless its status is "error" and a later row exists."""
    rows_by_key: dict[tuple[Any, ...], ResultRow] = {}
    for row in rows:
        key = _get_key(row, key_fields)
        if key not in rows_by_key or rows_by_key[key].status == "error":
            rows_by_key[key] = row
    return list(rows_by_key.values())


def _require_comparable(measurements: Sequence[Measurement], rules: MergeRules) -> None:
    """Raise `UsageError` if two rows without errors violate a constraint.

    The error recommends the value that most rows have, or of equally common values the first.
    """
    constraints = list(_CONSTRAINTS)
    if not rules.allows_several_budgets:
        constraints.append(_BUDGET_CONSTRAINT)
    for group_fields, field, subject in constraints:
        groups: defaultdict[tuple[Any, ...], list[Measurement]] = defaultdict(list)
        for measurement in measurements:
            if measurement.row.status != "error" and field in measurement.row:
                groups[_get_key(measurement.row, group_fields)].append(measurement)
        for group in groups.values():
            values = [row[field] for row, _ in group]
            if values.count(values[0]) == len(values):
                continue
            expected = group[values.index(max(values, key=values.count))]
            actual = next(each for each in group if each.row[field] != expected.row[field])
            raise UsageError(
                f"these runs of {actual.row.protocol} on {actual.row.dataset} cannot be ranked "
                f"together: {subject} differ. {explain_conflict(field, expected, actual)} "
                "Otherwise, display them separately."
            )

"""The base class of table layouts. A row's `table_layout` field names its layout."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from rpd_plugin.reporting.formatting import MISSING, format_interval
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.merging import MergeRules
from rpd_plugin.results.ranking import BootstrapEstimate, Rank, compute_paired_differences
from rpd_plugin.results.schema import ResultRow
from rpd_plugin.results.version_labels import remove_version_suffix
lazy from rpd_plugin.reporting.style import CaptionedFigure


class TableLayout[RowT: ResultRow]:
    """The tables, figures, merge rules and display order of one type of leaderboard.

    Attributes:
        name: The value of the row field `table_layout`.
        merge_rules: How rows from several runs are merged.
        display_order: A sort key for each protocol name whose leaderboards are displayed first.
    """

    name: ClassVar[str]
    merge_rules: ClassVar[MergeRules] = MergeRules()
    display_order: ClassVar[Mapping[str, int]] = {}

    def build_tables(self, board: Leaderboard[RowT], reference: str | None) -> list[Table]:
        """Return the tables of `board`, with paired differences from the detector `reference`."""
        return []

    def compute_ranks(self, board: Leaderboard[RowT]) -> dict[str, Rank | None]:
        """Return the ranks that `build_tables` prints, by detector label."""
        return {}

    def build_combined_tables(self, boards: Sequence[Leaderboard[RowT]]) -> list[Table]:
        """Return the tables that span `boards`, all of which have this layout."""
        return []

    def draw_figures(
        self, board: Leaderboard[RowT], all_boards: Sequence[Leaderboard[Any]]
    ) -> Iterator[CaptionedFigure]:
        """Yield the figures of `board`, which has at least one row with the status "ok"."""
        return iter(())

    def format_title(self, board: Leaderboard[RowT]) -> str:
        """Return a title that distinguishes `board` from the other leaderboards."""
        row = board.first_row
        parts = [f"{row.protocol} on {row.dataset}", row.backbone]
        if row.is_retrieval:
            parts.append("image retrieval")
        elif row.victim != "zero-shot":
            parts.append(f"victim {row.victim}")
        parts += self.get_title_details(board)
        if row.threat_model != "realistic":
            parts.append(f"{row.threat_model} threat model")
        if row.size == "quick":
            parts.append("quick size (fewer images and attack steps; not for citing)")
        return ", ".join(parts)

    def get_title_details(self, board: Leaderboard[RowT]) -> list[str]:
        """Return the parts of the title that are specific to this layout."""
        return []


def build_difference_columns(
    board: Leaderboard[Any],
    estimates_by_heading: Mapping[str, Mapping[str, BootstrapEstimate]],
    reference: str | None,
) -> dict[str, dict[str, str]]:
    """Return table columns of paired differences, as heading -> detector label -> text.

    `reference` defaults to the one in the run's config. If it has no estimate, there is no column.
    """
    if reference is None:
        reference = board.provenances[0].config.get("reference")
    if reference not in board.detector_labels:  # the leaderboard may have only an older version
        labels = (
            each for each in board.detector_labels if remove_version_suffix(each) == reference
        )
        reference = next(labels, None)
    columns = {}
    for heading, estimates in estimates_by_heading.items():
        if reference is not None and reference in estimates:
            column = dict.fromkeys(board.detector_labels, MISSING)
            for label, difference in compute_paired_differences(estimates, reference).items():
                column[label] = format_interval(*difference, signed=True)
            columns[heading] = column | {reference: "reference"}
    return columns

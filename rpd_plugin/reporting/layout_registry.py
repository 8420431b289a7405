"""The registered table layouts, and the leaderboards and tables that they produce."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rpd_plugin.reporting.ablation import AblationLayout
from rpd_plugin.reporting.adaptive import AdaptiveLayout
from rpd_plugin.reporting.auroc import AurocLayout
from rpd_plugin.reporting.latency import LatencyLayout
from rpd_plugin.reporting.layout import TableLayout
from rpd_plugin.reporting.paper_table import PaperTableLayout
from rpd_plugin.reporting.precision_comparison import PrecisionComparisonLayout
from rpd_plugin.reporting.tables import Table
from rpd_plugin.reporting.worst_case import WorstCaseLayout
from rpd_plugin.results.io import Results
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.merging import merge_results

_LAYOUT_CLASSES: tuple[type[TableLayout[Any]], ...] = (
    AblationLayout,
    AdaptiveLayout,
    AurocLayout,
    LatencyLayout,
    PaperTableLayout,
    PrecisionComparisonLayout,
    WorstCaseLayout,
)
LAYOUTS = {layout_class.name: layout_class() for layout_class in _LAYOUT_CLASSES}


def get_layout(board: Leaderboard[Any]) -> TableLayout[Any]:
    """Return the layout that the rows of `board` name."""
    return LAYOUTS[board.first_row.table_layout]


def build_leaderboards(results: Iterable[Results]) -> list[Leaderboard[Any]]:
    """Merge `results` into leaderboards, in display order.

    Within a protocol of `TableLayout.display_order`, the backbone and threat model with the most
    leaderboards come first. Other protocols follow in order of appearance.

    Raises:
        UsageError: If rows that belong to one leaderboard are not comparable.
    """
    boards = merge_results(results, {name: layout.merge_rules for name, layout in LAYOUTS.items()})
    board_counts = Counter(
        (board.first_row.backbone, board.first_row.threat_model) for board in boards
    )

    def get_sort_key(board: Leaderboard[Any]) -> tuple[float, int]:
        row = board.first_row
        position = get_layout(board).display_order.get(row.protocol)
        if position is None:
            return math.inf, 0
        return position, -board_counts[row.backbone, row.threat_model]

    return sorted(boards, key=get_sort_key)


def build_tables(boards: Sequence[Leaderboard[Any]], reference: str | None = None) -> list[Table]:
    """Return the tables that span several of `boards`, then the tables of each one."""
    tables = []
    for layout in LAYOUTS.values():
        if layout_boards := [board for board in boards if get_layout(board) is layout]:
            tables += layout.build_combined_tables(layout_boards)
    for board in boards:
        layout = get_layout(board)
        title = layout.format_title(board)
        tables += [
            table if table.title == title else replace(table, parent_title=title)
            for table in layout.build_tables(board, reference)
        ]
    return tables

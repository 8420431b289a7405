"""Selection of the best entries of a table, which LaTeX prints in bold."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from rpd_plugin.reporting.formatting import split_number
from rpd_plugin.results.leaderboard import Leaderboard

type Direction = Callable[[Iterable[float]], float]  # `max` if higher is better, or else `min`


def find_best_cells(
    rows: Sequence[Sequence[str]],
    directions: Mapping[int, Direction],
    candidates: Mapping[int, Hashable],
) -> set[tuple[int, int]]:
    """Return the row and column index of each best value, as printed, including ties.

    Where all competing values are equal, or there is only one, none is selected.

    Args:
        rows: The cells of the table.
        directions: The direction of each column to compare, by column index.
        candidates: The rows to compare, by row index. Rows with equal values compete.
    """
    values_by_comparison = defaultdict[Any, dict[int, float]](dict)
    for (row, group), column in product(candidates.items(), directions):
        if parts := split_number(rows[row][column]):
            values_by_comparison[group, column][row] = float(parts[0].replace("−", "-"))
    return {
        (row, column)
        for (_, column), values in values_by_comparison.items()
        for row, value in values.items()
        if len(set(values.values())) > 1 and value == directions[column](values.values())
    }


def select_candidates(
    board: Leaderboard[Any], detector_labels: Iterable[str], groups: Sequence[Hashable] = ()
) -> dict[int, Hashable]:
    """Return the `candidates` among rows of `detector_labels`, which excludes the controls.

    `groups` has one value for each label. By default all rows compete with each other.
    """
    return {
        index: groups[index] if groups else None
        for index, label in enumerate(detector_labels)
        if label not in board.control_labels
    }

"""The layout of the paper's Table I."""

from collections.abc import Sequence

from rpd_plugin.reporting.auroc import AurocLayout
from rpd_plugin.reporting.best_cells import find_best_cells
from rpd_plugin.reporting.footnotes import (
    format_dataset_notes,
    format_error_notes,
    format_sweep_notes,
)
from rpd_plugin.reporting.formatting import (
    format_percent,
    format_published_percent,
    format_summary,
)
from rpd_plugin.reporting.published_results import PublishedResults
from rpd_plugin.reporting.tables import Table
from rpd_plugin.results.aggregation import summarize_metric
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.ranking import Rank
from rpd_plugin.results.schema import DetectionRow


class PaperTableLayout(AurocLayout):
    """One table for all leaderboards, with measured and published AUROC and their difference."""

    name = "paper_table"

    def compute_ranks(self, board: Leaderboard[DetectionRow]) -> dict[str, Rank | None]:
        return {}

    def build_tables(self, board: Leaderboard[DetectionRow], reference: str | None) -> list[Table]:
        return []

    def build_combined_tables(self, boards: Sequence[Leaderboard[DetectionRow]]) -> list[Table]:
        column_keys: list[tuple[str, str]] = []
        row_keys: list[tuple[str, str, str]] = []
        aurocs = {}
        published = {}
        for board in boards:
            row = board.first_row
            column_keys += [(row.kind, attack) for attack in board.attack_labels]
            row_keys += [(row.dataset, row.backbone, label) for label in board.detector_labels]
            key = (row.dataset, row.backbone, row.kind)
            aurocs[key] = summarize_metric(board.frame, "auroc", "detector_label", "attack_label")
            published[key] = PublishedResults(board)
        column_keys = list(dict.fromkeys(column_keys))

        rows: list[list[str]] = []
        candidates = {}
        control_labels = {label for board in boards for label in board.control_labels}
        for dataset, backbone, label in dict.fromkeys(row_keys):
            measured_row = [dataset, backbone, label]
            published_row = ["", "", "published"]
            difference_row = ["", "", "difference"]
            for kind, attack in column_keys:
                auroc = aurocs[dataset, backbone, kind][label, attack]
                published_auroc = published[dataset, backbone, kind].get_value(label, attack)
                difference = None if published_auroc is None else auroc.mean - published_auroc
                measured_row.append(format_summary(auroc))
                published_row.append(format_published_percent(published_auroc))
                difference_row.append(format_percent(difference, signed=True))
            if label not in control_labels:
                candidates[len(rows)] = (dataset, backbone)
            rows += [measured_row, published_row, difference_row]

        header = ["Dataset", "Backbone", "", *(f"{kind}: {attack}" for kind, attack in column_keys)]
        notes = [
            "AUROC in percent; ± is the standard deviation over seeds.",
            *dict.fromkeys(note for board in boards for note in format_dataset_notes(board)),
            *_list_sweep_notes(boards),
            *dict.fromkeys(results.format_note() for results in published.values()),
            *dict.fromkeys(note for board in boards for note in format_error_notes(board)),
        ]
        best_cells = find_best_cells(rows, dict.fromkeys(range(3, len(header)), max), candidates)
        return [Table("Table I: measured and published AUROC", header, rows, notes, best_cells)]


def _list_sweep_notes(boards: Sequence[Leaderboard[DetectionRow]]) -> list[str]:
    """Return the sweep notes of `boards`, each after the setup that it describes."""
    return [
        f"{board.first_row.kind} on {board.first_row.dataset}, {board.first_row.backbone}: {note}"
        for board in boards
        for note in format_sweep_notes(board)
    ]

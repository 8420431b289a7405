"""The paper's results, and the differences between its setup and a run's."""

import csv
from functools import cache
from typing import Any

from rpd_plugin import _bundled
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import AdaptiveRow, LatencyRow
from rpd_plugin.results.version_labels import remove_version_suffix

CITATION = "Vashagh and Razavi-Far, arXiv 2610.10436"

_CHECKPOINTS = {
    "ViT-B/16": "ViT-B-16:laion2b_s34b_b88k",
    "ViT-B/32": "ViT-B-32:laion2b_s34b_b79k",
    "ConvNeXt": "convnext_base_w:laion2b_s13b_b82k_augreg",
}
_EPS_BY_DATASET = {"cifar10": 0.04, "stl10": 0.03, "tiny_imagenet": 0.04}
_PER_ARCHITECTURE_TABLES = ("I", "IV")
_CSV_METRIC_NAMES = {"auroc": "auc"}


@cache
def _load_records() -> list[dict[str, str]]:
    """Return the rows of the bundled `published.csv`, one per published value."""
    with (_bundled.ROOT / "leaderboards" / "published.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


class PublishedResults:
    """The published values for the protocol kind, dataset and architecture of one leaderboard.

    Args:
        board: The leaderboard.
        label_column: The column of `published.csv` that detector labels are matched against.
    """

    def __init__(self, board: Leaderboard[Any], label_column: str = "detector") -> None:
        self._board = board
        self._label_column = label_column
        row = board.first_row
        architecture = row.backbone.partition(":")[0].replace("/", "-").removesuffix("-quickgelu")
        self._records = [
            record
            for record in _load_records()
            if record["protocol"] == row.kind
            and record["dataset"] == row.dataset
            and row.victim == "zero-shot"
            and (
                record["table"] not in _PER_ARCHITECTURE_TABLES
                or _CHECKPOINTS[record["backbone"]].startswith(f"{architecture}:")
            )
        ]
        self._cited_records: list[dict[str, str]] = []

    def get_value(
        self, detector_label: str, attack_label: str = "", metric: str = "auroc"
    ) -> float | None:
        """Return a published value, or None, and cite it in the note. Rates are fractions."""
        csv_metric = _CSV_METRIC_NAMES.get(metric, metric)
        for record in self._records:
            if (
                record[self._label_column] == remove_version_suffix(detector_label)
                and record["attack"] == attack_label
                and record["metric"].removesuffix("_percent") == csv_metric
            ):
                self._cited_records.append(record)
                return float(record["value"]) / (100 if "percent" in record["metric"] else 1)
        return None

    def format_note(self) -> str:
        """Return the source and the setup differences of the values that `get_value` returned."""
        if self._board.first_row.is_retrieval:
            return f"The paper ({CITATION}) does not evaluate retrieval."
        if not self._cited_records:
            return f"Not published: the paper ({CITATION}) reports none of these results."
        tables = dict.fromkeys(f"Table {record['table']}" for record in self._cited_records)
        note = f"Published results are from {' and '.join(tables)} of {CITATION}."
        if differences := self._list_setup_differences():
            return f"{note} Its setup differs: {'; '.join(differences)}."
        return note

    def _list_setup_differences(self) -> list[str]:
        """Describe each aspect of the paper's setup that the leaderboard does not match."""
        row = self._board.first_row
        record = self._cited_records[0]
        if isinstance(row, LatencyRow):
            return [record["variant"]]
        checkpoint = _CHECKPOINTS.get(record["backbone"], record["backbone"])
        published_eps = _EPS_BY_DATASET[row.dataset]
        attacks = {record["attack"] for record in self._cited_records}
        frame = self._board.frame
        budgets = frame.loc[frame["attack_label"].isin(attacks), "eps"].dropna()
        differences = {
            f"weights {checkpoint}": checkpoint != row.backbone,
            "the whole dataset": row.size != "paper",
            "full attack steps": row.size == "quick",
            f"ε {published_eps}": any(
                abs(eps - published_eps) >= 1 / 255 for eps in budgets if eps
            ),
            "floating-point images attacked after resizing, with failed attacks as positives": (
                row.threat_model != "published"
            ),
            "a 20-step attack under the name autoattack": (
                row.dataset == "tiny_imagenet" and "autoattack" in attacks
            ),
            "an adaptive attack that it does not describe": isinstance(row, AdaptiveRow),
        }
        return [description for description, applies in differences.items() if applies]

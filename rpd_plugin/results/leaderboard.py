"""A set of comparable rows, from any number of runs."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd

from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.schema import AttackRow, Provenance, ResultRow


@dataclass(frozen=True, eq=False)
class Leaderboard[RowT: ResultRow]:
    """The rows of one protocol on one dataset, backbone, victim and threat model.

    Attributes:
        resample_cache: The bootstrap of each metric and its score ids, for tables and figures.
    """

    rows: list[RowT]
    scores: dict[str, ScoreSet]
    provenances: list[Provenance]
    resample_cache: dict[Hashable, tuple[np.ndarray, int]] = field(default_factory=dict, init=False)

    @property
    def first_row(self) -> RowT:
        """The row from which to read the fields that all rows have in common."""
        return self.rows[0]

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The rows as records (`StoredModel.to_record`), indexed by position in `rows`."""
        return pd.DataFrame([row.to_record() for row in self.rows])

    @cached_property
    def ok_frame(self) -> pd.DataFrame:
        """The part of `frame` whose status is "ok"."""
        return self.frame[self.frame["status"] == "ok"]

    @cached_property
    def detector_labels(self) -> list[str]:
        """The distinct detector labels, in order of appearance."""
        return list(self.frame["detector_label"].unique())

    @cached_property
    def control_labels(self) -> set[str]:
        """The labels of the control detectors."""
        return {row.detector_label for row in self.rows if row.is_control}

    @cached_property
    def attack_labels(self) -> list[str]:
        """The distinct attack labels, in order of appearance."""
        return list(self.frame["attack_label"].unique())

    def group_rows(
        self, *columns: str, frame: pd.DataFrame | None = None
    ) -> defaultdict[Any, list[RowT]]:
        """Group the rows by `columns`. The key is a tuple if there are several columns.

        Args:
            columns: Columns of `self.frame`.
            frame: A selection from `self.frame`. The default is all of it.
        """
        frame = self.frame if frame is None else frame
        row_indices = frame.index.to_numpy()
        groups: defaultdict[Any, list[RowT]] = defaultdict(list)
        for key, positions in frame.groupby(list(columns), sort=False).indices.items():
            groups[key] = [self.rows[index] for index in row_indices[positions]]
        return groups

    def get_scores(self, score_id: str | None) -> ScoreSet:
        """Return the score set with `score_id`; an empty one for None."""
        return ScoreSet.concatenate([]) if score_id is None else self.scores[score_id]

    def get_negatives_and_positives(self, row: AttackRow) -> tuple[ScoreSet, ScoreSet]:
        """Return the scores of the benign and of the adversarial images of `row`."""
        negatives = ScoreSet.concatenate([self.scores[key] for key in row.negative_score_ids or ()])
        return negatives, self.get_scores(row.positive_score_id)

"""Detection of degenerate scores: an inverted sign, or saturation."""

from typing import NamedTuple

import numpy as np

from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import DetectionRow


class ScoreDiagnosis(NamedTuple):
    """The symptoms of one detector. The counts are those of its first row."""

    is_inverted: bool  # every AUROC is significantly below chance
    tied_count: int  # of the most frequent score
    score_count: int

    @property
    def is_saturated(self) -> bool:
        """Whether more than a quarter of the images have one score."""
        return self.tied_count > self.score_count / 4 + 1


def diagnose_scores(board: Leaderboard[DetectionRow]) -> dict[str, ScoreDiagnosis]:
    """Diagnose each detector that has scores and is not a control, by label."""
    frame = board.ok_frame[~board.ok_frame["is_control"]]
    rows = board.group_rows("detector_label", frame=frame)
    max_upper_bounds = frame.groupby("detector_label")["auroc_high"].max()
    diagnoses = {}
    for label in board.detector_labels:
        if rows[label]:
            scores = ScoreSet.concatenate(board.get_negatives_and_positives(rows[label][0])).scores
            diagnoses[label] = ScoreDiagnosis(
                is_inverted=max_upper_bounds[label] < 0.5,
                tied_count=int(np.unique_counts(scores).counts.max()),
                score_count=len(scores),
            )
    return diagnoses

"""Scores with the indices of their source images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ScoreSet:
    """Per-image scores.

    Attributes:
        sources: The index in its split of each score's clean source image, shape (N,).
        scores: The scores, shape (N,).
    """

    sources: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def concatenate(cls, parts: Sequence[ScoreSet]) -> ScoreSet:
        """Concatenate `parts`, which may be empty."""
        sources = np.concatenate([np.empty(0, np.int64), *(part.sources for part in parts)])
        scores = np.concatenate([np.empty(0), *(part.scores for part in parts)])
        return cls(sources, scores)

"""The base class of the four GeoDetect scores (Hasanebrahimi et al., ECCV 2026)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rpd_plugin import Batch, Detector, Split

MAX_REFERENCE_COUNT = 5000


class EmbeddingDistanceDetector(Detector):
    """Compares a unit embedding with references, the embeddings of clean training images.

    Its one hyperparameter is the candidate with the highest validation AUC.
    """

    reads_pixels = False
    hyperparameter_candidates: Sequence[Any]

    def compute_statistic(self, batch: Batch, hyperparameter: Any) -> Tensor:
        """Return the scores, of shape (N,), for one candidate."""
        raise NotImplementedError

    def fit_references(self, references: Tensor) -> None:
        """Store what `compute_statistic` needs of the R×D `references`."""
        self.references = references

    def fit(self, train: Split, val: Split) -> None:
        embeddings = torch.cat([batch.embedding for batch in train.clean()])
        self.fit_references(embeddings[:MAX_REFERENCE_COUNT])
        self.hyperparameter = val.choose(self.hyperparameter_candidates, self.compute_statistic)

    def score(self, batch: Batch) -> Tensor:
        return self.compute_statistic(batch, self.hyperparameter)

    def compute_squared_distances(self, batch: Batch) -> Tensor:
        """Return the N×R squared Euclidean distances to the references."""
        return (2 - 2 * batch.embedding @ self.references.T).clamp_min(1e-12)

    def compute_nearest_distances(self, batch: Batch, neighbor_count: int) -> Tensor:
        """Return the N×`neighbor_count` distances to the nearest references, in ascending order."""
        neighbor_count = min(neighbor_count, len(self.references))
        squared_distances = self.compute_squared_distances(batch)
        return squared_distances.topk(neighbor_count, dim=1, largest=False).values.sqrt()

"""GeoDetect's Mahalanobis distance score."""

from typing import ClassVar

from torch import Tensor

from rpd_plugin import Batch, register

from ._embedding_distance import EmbeddingDistanceDetector
from ._shrunk_covariance import ShrunkCovariance


@register("geodetect_mahalanobis")
class MahalanobisDetector(EmbeddingDistanceDetector):
    """Mahalanobis distance from one Gaussian fitted to clean embeddings (GeoDetect).

    score = √((e − μ)ᵀ Σ⁻¹ (e − μ)), for the unit embedding e. The shrinkage of Σ is selected on
    validation data.

    Source: Hasanebrahimi et al., ECCV 2026.
    """

    version = 1
    module_factories: ClassVar = {"covariance": ShrunkCovariance.from_state_dict}
    hyperparameter_candidates = (0.01, 0.1, 0.3, 0.6)

    def fit_references(self, references: Tensor) -> None:
        self.mean = references.mean(dim=0)
        self.covariance = ShrunkCovariance.fit(references - self.mean)

    def compute_statistic(self, batch: Batch, shrinkage: float) -> Tensor:
        return self.covariance.whiten(batch.embedding - self.mean, shrinkage).norm(dim=1)

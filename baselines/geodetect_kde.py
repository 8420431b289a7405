"""GeoDetect's kernel density score."""

import math

from torch import Tensor

from rpd_plugin import Batch, register

from ._embedding_distance import EmbeddingDistanceDetector


@register("geodetect_kde")
class KernelDensityDetector(EmbeddingDistanceDetector):
    """Negative log density of clean embeddings under a Gaussian kernel (GeoDetect).

    score = −log meanᵢ exp(−dᵢ² / 2h²), for the distances dᵢ to the references, without the kernel's
    normalization constant. The bandwidth h is selected on validation data.

    Source: Hasanebrahimi et al., ECCV 2026.
    """

    version = 1
    hyperparameter_candidates = (0.05, 0.1, 0.2, 0.5)

    def compute_statistic(self, batch: Batch, bandwidth: float) -> Tensor:
        exponents = -self.compute_squared_distances(batch) / (2 * bandwidth**2)
        return math.log(len(self.references)) - exponents.logsumexp(dim=1)

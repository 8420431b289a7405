"""GeoDetect's local intrinsic dimensionality (LID) score."""

from torch import Tensor

from rpd_plugin import Batch, register

from ._embedding_distance import EmbeddingDistanceDetector


@register("geodetect_lid")
class LIDDetector(EmbeddingDistanceDetector):
    """Local intrinsic dimensionality among clean embeddings (GeoDetect).

    score = 1 / meanᵢ log(rₖ / rᵢ), the maximum-likelihood estimate, where rᵢ is the distance to the
    i-th nearest reference. k is selected on validation data.

    Source: Hasanebrahimi et al., ECCV 2026.
    """

    version = 1
    hyperparameter_candidates = (5, 10, 20, 50)

    def compute_statistic(self, batch: Batch, neighbor_count: int) -> Tensor:
        distances = self.compute_nearest_distances(batch, neighbor_count)
        return 1 / (distances[:, -1:] / distances).log().mean(dim=1).clamp_min(1e-6)

"""GeoDetect's k-nearest-neighbor score."""

from torch import Tensor

from rpd_plugin import Batch, register

from ._embedding_distance import EmbeddingDistanceDetector


@register("geodetect_knn")
class KNNDetector(EmbeddingDistanceDetector):
    """Mean distance to the k nearest clean embeddings (GeoDetect).

    score = mean(r₁, …, rₖ), where rᵢ is the distance to the i-th nearest reference. k is selected
    on validation data.

    Source: Hasanebrahimi et al., ECCV 2026.
    """

    version = 1
    hyperparameter_candidates = (5, 10, 20, 50)

    def compute_statistic(self, batch: Batch, neighbor_count: int) -> Tensor:
        return self.compute_nearest_distances(batch, neighbor_count).mean(dim=1)

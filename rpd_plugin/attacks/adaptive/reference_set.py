"""Training images with their scores, from which an attacker takes feature targets."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.detectors.base import Detector, Split
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.transforms import Blur

_IMAGES_PER_CLASS = 300  # of clean images, and again of adversarial ones


class ReferenceSet:
    """M clean and adversarial training images, scored by the detector.

    Attributes:
        embeddings: `concatenate_embeddings` of each image, of shape (M, D).
        statistics: `compute_statistics` of each image, of shape (M, 4).
        scores: The detector's raw scores, of shape (M,).
    """

    @torch.no_grad()
    def __init__(
        self, detector: Detector, score_batch: Callable[[Batch], Tensor], train: Split
    ) -> None:
        self._detector = detector
        adversarial_batches = (pair.attacked for pair in train.pairs())
        parts = [
            (
                self.concatenate_embeddings(batch),
                self.compute_statistics(batch),
                score_batch(batch),
                batch.logits.argmax(dim=1),
                batch.logits.new_full((len(batch),), is_clean, dtype=torch.bool),
            )
            for batches, is_clean in ((train.clean(), True), (adversarial_batches, False))
            for batch in _take_first_batches(batches)
        ]
        columns = [torch.cat(column) for column in zip(*parts, strict=True)]
        self.embeddings, self.statistics, self.scores, self._predictions, self._is_clean = columns

    def concatenate_embeddings(self, batch: Batch) -> Tensor:
        """Return the embeddings of `batch`, its views and auxiliary models, as one unit vector."""
        embeddings = [view.embedding for view in (batch, *self._detector.views(batch))]
        embeddings += [F.normalize(batch.get_features(alias)) for alias in batch.models.auxiliary]
        return F.normalize(torch.cat(embeddings, dim=1), dim=1)

    @staticmethod
    def compute_statistics(batch: Batch) -> Tensor:
        """Return the top logit, its margin, the embedding norm and the high-frequency energy."""
        first, second = batch.logits.topk(2, dim=1).values.unbind(1)
        detail = (batch.images - Blur(1.0, "replicate")(batch.images)).abs().mean(dim=(1, 2, 3))
        return torch.stack([first, first - second, batch.raw_embedding.norm(dim=1), detail], dim=1)

    def select_target_features(self, batch: Batch, labels: Tensor) -> Tensor:
        """Return `embeddings` of each image's nearest low-scoring reference of another class."""
        similarity = self.concatenate_embeddings(batch) @ self.embeddings.T
        has_low_score = self._is_clean & (self.scores <= self.scores[self._is_clean].median())
        has_other_class = self._predictions != labels[:, None]
        # Cosines lie in [−1, 1], so these weights order the three criteria lexicographically.
        return self.embeddings[(similarity + 4 * has_low_score + 8 * has_other_class).argmax(dim=1)]


def _take_first_batches(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield batches until they hold `_IMAGES_PER_CLASS` images."""
    image_count = 0
    for batch in batches:
        yield batch
        image_count += len(batch)
        if image_count >= _IMAGES_PER_CLASS:
            return

"""The per-layer, class-conditional Mahalanobis baseline."""

from typing import ClassVar

import torch
from torch import Tensor

from rpd_plugin import Batch, Detector, Split, register

from ._logistic_regression import fit_logistic_regression
from ._shrunk_covariance import ShrunkCovariance

SHRINKAGE = 0.1
MIN_IMAGES_PER_CLASS = 5  # classes with fewer images share one mean


@register("layer_mahalanobis")
class LayerMahalanobisDetector(Detector):
    """Mahalanobis distance to the nearest class mean at every layer, combined (Lee et al. 2018).

    score = b + Σₗ wₗ · min over classes c of (hₗ − μₗ,c)ᵀ Cₗ⁻¹ (hₗ − μₗ,c), where hₗ is the mean
    over the tokens of layer l. Classes are the victim's predictions and share the covariance Cₗ.
    A logistic regression on validation data gives w and b.

    Source: Lee et al. 2018. The paper's input perturbation, which costs a backward pass per layer,
    is omitted.
    """

    version = 1
    reads_pixels = False
    requires_attacks = True
    reads_layer_stats = True
    module_factories: ClassVar = {"covariances": ShrunkCovariance.from_state_dict}

    def fit(self, train: Split, val: Split) -> None:
        batch_features = []
        batch_predictions = []
        for batch in train.clean():
            batch_features.append(_get_token_means(batch))
            batch_predictions.append(batch.logits.argmax(dim=1))
        predictions = torch.cat(batch_predictions)
        is_rare = predictions.bincount()[predictions] < MIN_IMAGES_PER_CLASS
        groups = predictions.masked_fill(is_rare, -1).unique(return_inverse=True)[1]
        self.whitened_means = []
        self.covariances = []
        for layer_batches in zip(*batch_features, strict=True):
            features = torch.cat(layer_batches)
            means = torch.stack(
                [features[groups == group].mean(dim=0) for group in groups.unique()]
            )
            covariance = ShrunkCovariance.fit(features - means[groups])
            self.covariances.append(covariance)
            self.whitened_means.append(covariance.whiten(means, SHRINKAGE))
        negatives, positives = val.gather(self.compute_distances)
        self.weights, self.bias = fit_logistic_regression(
            negatives, positives, inverse_regularization=1.0
        )

    def compute_distances(self, batch: Batch) -> Tensor:
        """Return the N×layers squared Mahalanobis distances to the nearest class mean."""
        layers = zip(_get_token_means(batch), self.covariances, self.whitened_means, strict=True)
        distances = []
        for features, covariance, means in layers:
            offsets = covariance.whiten(features, SHRINKAGE)[:, None] - means
            distances.append(offsets.square().sum(dim=2).amin(dim=1))
        return torch.stack(distances, dim=1)

    def score(self, batch: Batch) -> Tensor:
        return self.compute_distances(batch) @ self.weights + self.bias


def _get_token_means(batch: Batch) -> list[Tensor]:
    """Return the N×channels mean over tokens for each layer."""
    return [statistics[:, 0] for statistics in batch.layer_stats]

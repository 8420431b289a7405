"""A differentiable surrogate of a detector, fitted to its scores."""

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from scipy.stats import rankdata

from rpd_plugin.attacks.adaptive.reference_set import ReferenceSet
from rpd_plugin.detectors.batch import Batch

_RIDGE = 0.1
_MIN_RANK_CORRELATION = 0.9  # for a single statistic to be preferred


class SurrogateDetector:
    """Kernel ridge regression on the ranks of the scores of `references`.

    Ranks undo any monotone obfuscation of the score. The regression reads all features, only the
    embeddings, or only one statistic: whichever has the lowest leave-one-out error. A single
    statistic that ranks the images alike is preferred, since more features add spurious gradients.
    """

    def __init__(self, references: ReferenceSet) -> None:
        self._references = references
        self._features = self._standardize(references.embeddings, references.statistics)
        ranks = self._features.new_tensor(rankdata(references.scores.cpu().numpy()))
        targets = torch.special.ndtri(ranks / (len(ranks) + 1))
        fits = []
        for feature_weights in self._list_feature_weights():
            features = self._features * feature_weights
            kernel = _compute_kernel(features, features)
            kernel.diagonal().add_(_RIDGE)
            inverse = torch.linalg.inv(kernel)
            coefficients = inverse @ targets
            leave_one_out_error = (coefficients / inverse.diagonal()).norm().item()
            is_preferred = _is_single_correlated_feature(features[:, feature_weights > 0], ranks)
            fits.append(((not is_preferred, leave_one_out_error), feature_weights, coefficients))
        _, self._feature_weights, self._coefficients = min(fits, key=lambda fit: fit[0])

    def predict_score(self, batch: Batch) -> Tensor:
        """Return the normal quantile of each image's estimated score rank, of shape (N,)."""
        references, weights = self._references, self._feature_weights
        features = self._standardize(
            references.concatenate_embeddings(batch), references.compute_statistics(batch)
        )
        return _compute_kernel(features * weights, self._features * weights) @ self._coefficients

    def _list_feature_weights(self) -> list[Tensor]:
        """Return the candidate weights: all features, the embeddings, and each statistic."""
        statistic_count = self._references.statistics.shape[1]
        identity = torch.eye(statistic_count, device=self._features.device)
        masks = F.pad(identity, (self._references.embeddings.shape[1], 0))
        return [torch.ones_like(masks[0]), 1 - masks.sum(dim=0), *masks * statistic_count**0.5]

    def _standardize(self, embeddings: Tensor, statistics: Tensor) -> Tensor:
        """Concatenate the two groups, each with mean zero and total variance one."""
        references = self._references
        embedding_std = references.embeddings.var(dim=0).sum().sqrt()
        statistic_std = references.statistics.std(dim=0) * statistics.shape[1] ** 0.5
        embeddings = (embeddings - references.embeddings.mean(dim=0)) / (embedding_std + 1e-9)
        statistics = (statistics - references.statistics.mean(dim=0)) / (statistic_std + 1e-9)
        return torch.cat([embeddings, statistics], dim=1)


def _is_single_correlated_feature(features: Tensor, ranks: Tensor) -> bool:
    """Return whether `features` has one column, which orders the images nearly as `ranks` does."""
    if features.shape[1] != 1:
        return False
    feature_ranks = ranks.new_tensor(rankdata(features[:, 0].cpu().numpy()))
    return bool(torch.stack([feature_ranks, ranks]).corrcoef()[0, 1].abs() > _MIN_RANK_CORRELATION)


def _compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of a linear and a Gaussian kernel between the rows of the two matrices."""
    products = first @ second.T
    distances = first.square().sum(dim=1, keepdim=True) - 2 * products + second.square().sum(dim=1)
    return products + (-distances / 4).exp()

"""Logistic regression, fitted by scikit-learn and applied in torch so that it is differentiable."""

from collections.abc import Callable

import torch
from torch import Tensor
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.utils.class_weight import compute_sample_weight

from rpd_plugin import Batch, Split, UsageError

INVERSE_REGULARIZATION_CANDIDATES = (1e-3, 1e-2, 0.1, 1.0)


def fit_logistic_regression(
    negatives: Tensor, positives: Tensor, inverse_regularization: float
) -> tuple[Tensor, float]:
    """Fit a class-balanced logistic regression on standardized features.

    Args:
        negatives: N×D features of benign images.
        positives: M×D features of adversarial images.
        inverse_regularization: The weight of the loss relative to the penalty ½‖w‖².

    Returns:
        The weights, of shape (D,), and the bias. Both apply to unstandardized features.

    Raises:
        UsageError: `positives` is empty.
    """
    if not len(positives):
        raise UsageError("no attack succeeded on its training images.")
    features = torch.cat([negatives, positives]).double()
    std, mean = torch.std_mean(features, dim=0)
    std = std.clamp_min(1e-9)
    targets = [0] * len(negatives) + [1] * len(positives)
    # scikit-learn 1.10 deprecates the parameter C. Scaling the sample weights is equivalent.
    sample_weights = inverse_regularization * compute_sample_weight("balanced", targets)
    model = LogisticRegression(max_iter=1000)
    model.fit(((features - mean) / std).cpu().numpy(), targets, sample_weight=sample_weights)
    weights = features.new_tensor(model.coef_[0]) / std
    return weights.float(), float(model.intercept_[0] - weights @ mean)


def select_logistic_regression(
    compute_features: Callable[[Batch], Tensor], train: Split, val: Split
) -> tuple[Tensor, float]:
    """Return the weights and bias, fitted on `train`, of the regularization best on `val`."""
    negatives, positives = train.gather(compute_features)
    models = [
        fit_logistic_regression(negatives, positives, candidate)
        for candidate in INVERSE_REGULARIZATION_CANDIDATES
    ]
    return val.choose(models, lambda batch, model: compute_features(batch) @ model[0])

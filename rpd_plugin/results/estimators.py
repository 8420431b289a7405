"""Constructors of `Metric`: point estimates with their 95% confidence intervals."""

from collections.abc import Callable

import numpy as np

from rpd_plugin.metrics.bootstrap import (
    compute_rate_interval,
    compute_wilson_interval,
    get_bootstrap_weights,
    resample_accuracy_and_f1,
    resample_auroc,
    resample_tpr,
)
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.stored_model import Metric


def estimate_rate(success_count: int, trial_count: int) -> Metric:
    """Return a binomial rate with its Wilson interval; undefined if `trial_count` is 0."""
    if not trial_count:
        return Metric()
    return Metric(success_count / trial_count, *compute_wilson_interval(success_count, trial_count))


def estimate_auroc(negatives: ScoreSet, positives: ScoreSet, source_count: int) -> Metric:
    """Return the AUROC, bootstrapped over `source_count` images; undefined with no positives."""
    return _estimate_roc_metric(resample_auroc, negatives, positives, source_count)


def estimate_tpr_at_5fpr(negatives: ScoreSet, positives: ScoreSet, source_count: int) -> Metric:
    """Return the TPR at 5% FPR, bootstrapped as in `estimate_auroc`."""
    return _estimate_roc_metric(resample_tpr, negatives, positives, source_count)


def estimate_accuracy_and_f1(
    negatives: ScoreSet, positives: ScoreSet, threshold: float, source_count: int
) -> tuple[Metric, Metric]:
    """Return the accuracy and F1 of `score > threshold`, bootstrapped over source images."""
    weights = get_bootstrap_weights(source_count)
    accuracy, f1 = (
        Metric(value, *compute_rate_interval(value, resampled, len(negatives)))
        for value, resampled in resample_accuracy_and_f1(negatives, positives, threshold, weights)
    )
    return accuracy, f1


def _estimate_roc_metric(
    resample: Callable[[ScoreSet, ScoreSet, np.ndarray], np.ndarray],
    negatives: ScoreSet,
    positives: ScoreSet,
    source_count: int,
) -> Metric:
    """Return the metric of `resample` with each image drawn once, and its bootstrap interval."""
    if not len(positives):
        return Metric()
    value = float(resample(negatives, positives, np.ones((1, source_count), np.uint8))[0])
    resampled = resample(negatives, positives, get_bootstrap_weights(source_count))
    return Metric(value, *compute_rate_interval(value, resampled, len(positives)))

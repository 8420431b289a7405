"""Confidence intervals from a bootstrap over source images."""

import math
from functools import lru_cache

import numpy as np

from rpd_plugin.metrics.score_set import ScoreSet

RESAMPLE_COUNT = 1000
_NORMAL_QUANTILE = 1.959963984540054  # at 97.5%
_BLOCK_SIZE = 96  # small enough that a block fits in the CPU cache and its float32 sums are exact


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a binomial rate.

    The formula is written out because `scipy.stats` takes a second to import.
    """
    z, rate = _NORMAL_QUANTILE, success_count / trial_count
    denominator = 2 * (trial_count + z**2)
    center = (2 * trial_count * rate + z**2) / denominator
    radius = z / denominator * math.sqrt(4 * trial_count * rate * (1 - rate) + z**2)
    low = center - radius if success_count else 0.0
    return low, center + radius if success_count < trial_count else 1.0


@lru_cache(maxsize=4)
def get_bootstrap_weights(source_count: int) -> np.ndarray:
    """Return how often each resample draws each image, shape (RESAMPLE_COUNT, source_count).

    The seed is fixed, so comparisons between detectors are paired. The array is column-major, so
    that indexing its transpose by image copies contiguous rows.
    """
    generator = np.random.default_rng(0)
    draws = (generator.integers(source_count, size=source_count) for _ in range(RESAMPLE_COUNT))
    counts = [np.bincount(draw, minlength=source_count).astype(np.uint8) for draw in draws]
    return np.asfortranarray(counts)


@lru_cache(maxsize=4)
def _get_seed_weights(seed_count: int) -> np.ndarray:
    """Return multivariate t draws of shape (RESAMPLE_COUNT, seed_count), from a fixed seed."""
    generator, degrees = np.random.default_rng(1), seed_count - 1
    scales = np.sqrt(generator.chisquare(degrees, (RESAMPLE_COUNT, 1)) / degrees)
    return generator.standard_normal((RESAMPLE_COUNT, seed_count)) / scales


def resample_seed_error(values_by_seed: np.ndarray) -> np.ndarray:
    """Return draws of the error of the mean of `values_by_seed`, shape (RESAMPLE_COUNT,).

    They follow Student's t distribution, scaled by the standard error; resampling a few seeds
    would understate it. They are linear in the values, so differences are paired by seed.
    """
    if (seed_count := len(values_by_seed)) == 1:
        return np.zeros(RESAMPLE_COUNT)
    deviations = values_by_seed - values_by_seed.mean()
    return _get_seed_weights(seed_count) @ deviations / np.sqrt(seed_count * (seed_count - 1))


def resample_auroc(negatives: ScoreSet, positives: ScoreSet, weights: np.ndarray) -> np.ndarray:
    """Return the AUROC of each resample (row of `weights`); NaN where it has no positives.

    The scores are traversed in ascending blocks. A positive exceeds the negatives of all earlier
    blocks, and a matrix product counts the pairs within its own block.
    """
    # A positive that ties with negatives is sorted both before and after them, at half weight.
    is_tied = np.isin(positives.scores, negatives.scores)
    tied = ScoreSet(positives.sources[is_tied], positives.scores[is_tied])
    entries = ScoreSet.concatenate([positives, negatives, tied])
    factors = np.concatenate(
        [np.where(is_tied, 0.5, 1), np.zeros(len(negatives)), np.full(len(tied), 0.5)]
    ).astype(np.float32)
    order = np.argsort(entries.scores, kind="stable")
    u_statistics, negative_counts, positive_counts = np.zeros((3, len(weights)))
    for start in range(0, len(order), _BLOCK_SIZE):
        block = order[start : start + _BLOCK_SIZE]
        sources, block_factors = entries.sources[block], factors[block]
        (negative_indices,) = np.nonzero(block_factors == 0)
        (positive_indices,) = np.nonzero(block_factors)
        negative_weights = weights.T[sources[negative_indices]].astype(np.float32)
        if len(positive_indices):
            positive_factors = block_factors[positive_indices]
            positive_weights = weights.T[sources[positive_indices]].astype(np.float32)
            pairs = (positive_indices[:, None] > negative_indices) * positive_factors[:, None]
            u_statistics += np.einsum("ij,ij->j", positive_weights, pairs @ negative_weights)
            block_counts = positive_factors @ positive_weights
            u_statistics += block_counts * negative_counts
            positive_counts += block_counts
        negative_counts += np.ones(len(negative_indices), np.float32) @ negative_weights
    with np.errstate(invalid="ignore"):
        return u_statistics / (positive_counts * negative_counts)


def _count_draws(sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how often each resample draws the images `sources`, in total."""
    return weights.T[sources].sum(axis=0, dtype=np.int32)


def resample_rate(indicators: ScoreSet, weights: np.ndarray) -> np.ndarray:
    """Return the mean of the 0/1 values `indicators.scores` in each resample."""
    success_counts = _count_draws(indicators.sources[indicators.scores != 0], weights)
    trial_counts = _count_draws(indicators.sources, weights)
    with np.errstate(invalid="ignore"):
        return np.divide(success_counts, trial_counts, dtype=np.float32).astype(np.float64)


def resample_tpr(negatives: ScoreSet, positives: ScoreSet, weights: np.ndarray) -> np.ndarray:
    """Return the TPR at 5% FPR of each resample; NaN where it has no positives."""
    thresholds = _resample_threshold(negatives, weights)
    # Only the positives within the range of the thresholds need a comparison per resample.
    is_always_detected = positives.scores > thresholds.max()
    is_in_range = (positives.scores > thresholds.min()) & ~is_always_detected
    is_detected = positives.scores[is_in_range, None] > thresholds
    detected_counts = _count_draws(positives.sources[is_always_detected], weights)
    detected_counts += (weights.T[positives.sources[is_in_range]] * is_detected).sum(
        axis=0, dtype=np.int32
    )
    with np.errstate(invalid="ignore"):
        return detected_counts / _count_draws(positives.sources, weights)


def _resample_threshold(negatives: ScoreSet, weights: np.ndarray) -> np.ndarray:
    """Return the lowest negative score that at most 5% of the negatives exceed, per resample."""
    order = np.argsort(-negatives.scores)
    max_counts = 0.05 * _count_draws(negatives.sources, weights)
    counts, threshold_indices = np.zeros((2, len(weights)), np.int64)
    for source in negatives.sources[order[:-1]]:
        counts += weights[:, source]
        is_within_limit = counts <= max_counts
        if not is_within_limit.any():
            break
        threshold_indices += is_within_limit
    return negatives.scores[order[threshold_indices]]


def resample_accuracy_and_f1(
    negatives: ScoreSet, positives: ScoreSet, threshold: float, weights: np.ndarray
) -> list[tuple[float, np.ndarray]]:
    """Return (value, resampled values) of the accuracy, then the F1, of `score > threshold`."""
    # The first row weights every image once, which gives the point estimates.
    weights = np.column_stack([np.ones(weights.shape[1], np.uint8), weights.T]).T

    def count_images(score_set: ScoreSet, *, flagged: bool) -> np.ndarray:
        sources = score_set.sources[(score_set.scores > threshold) == flagged]
        return _count_draws(sources, weights)

    true_positives = count_images(positives, flagged=True)
    correct = true_positives + count_images(negatives, flagged=False)
    errors = count_images(positives, flagged=False) + count_images(negatives, flagged=True)
    accuracy = correct / (correct + errors)
    f1 = 2 * true_positives / np.maximum(2 * true_positives + errors, 1)
    return [(float(values[0]), values[1:]) for values in (accuracy, f1)]


def compute_percentile_interval(resampled: np.ndarray) -> tuple[float, float]:
    """Return the central 95% of `resampled`, ignoring NaN."""
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def compute_rate_interval(
    value: float, resampled: np.ndarray, trial_count: int
) -> tuple[float, float]:
    """Return the 95% percentile interval of a rate, extended to contain `value`.

    If it degenerates to the point 0 or 1, return the Wilson interval for `trial_count` instead.
    """
    low, high = compute_percentile_interval(resampled)
    if high - low < 1e-9 and min(value, 1 - value) < 1e-9:
        return compute_wilson_interval(round(value) * trial_count, trial_count)
    return max(0.0, min(low, value)), min(1.0, max(high, value))

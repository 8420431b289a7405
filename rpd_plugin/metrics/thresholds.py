"""Thresholds with a bounded false positive rate."""

import math

import numpy as np
import scipy


def get_min_calibration_size(target_fpr: float) -> int:
    """Return the number of clean scores that `compute_threshold` needs for `target_fpr`."""
    return math.ceil(1 / target_fpr - 1 - 1e-9)


def _get_threshold_rank(score_count: int, target_fpr: float) -> int:
    """Return the 1-based rank of the order statistic that is the conformal threshold."""
    return min(score_count, math.ceil((score_count + 1) * (1 - target_fpr) - 1e-9))


def compute_threshold(clean_scores: np.ndarray, target_fpr: float = 0.05) -> float:
    """Return a threshold that a new clean score exceeds with probability at most `target_fpr`.

    With fewer than `get_min_calibration_size(target_fpr)` scores, this is their maximum and the
    bound does not hold.
    """
    return float(np.sort(clean_scores)[_get_threshold_rank(len(clean_scores), target_fpr) - 1])


def get_fpr_beta_parameters(score_count: int, target_fpr: float) -> tuple[int, int]:
    """Return (a, b) of the beta distribution of the true FPR of `compute_threshold`."""
    rank = _get_threshold_rank(score_count, target_fpr)
    return score_count + 1 - rank, rank


def compute_fpr_interval(score_count: int, target_fpr: float) -> tuple[float, float]:
    """Return the central 95% interval of the true FPR of `compute_threshold`."""
    low, high = scipy.stats.beta.interval(0.95, *get_fpr_beta_parameters(score_count, target_fpr))
    return float(low), float(high)

"""Detection metrics, thresholds and confidence intervals. Adversarial is the positive class."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score, roc_curve

from rpd_plugin.metrics.bootstrap import (
    compute_percentile_interval,
    compute_rate_interval,
    compute_wilson_interval,
    get_bootstrap_weights,
    resample_accuracy_and_f1,
    resample_auroc,
    resample_rate,
    resample_tpr,
)
from rpd_plugin.metrics.detection import compute_auroc, compute_roc_curve
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.metrics.thresholds import compute_fpr_interval, compute_threshold

tied_scores = st.lists(st.integers(0, 6), min_size=25, max_size=25).map(
    lambda s: np.array(s, float)
)


@given(tied_scores, tied_scores)
def test_resampled_metrics_match_weighted_scikit_learn_metrics(clean, adversarial):
    sources = np.arange(25)
    negatives, positives = ScoreSet(sources, clean), ScoreSet(sources[5:], adversarial[5:])
    weights = get_bootstrap_weights(25)[:20]
    labels = np.repeat([0, 1], [25, 20])
    scores = np.append(clean, adversarial[5:])
    aurocs, tprs = (
        resample(negatives, positives, weights) for resample in (resample_auroc, resample_tpr)
    )
    (_, accuracies), (_, f1s) = resample_accuracy_and_f1(negatives, positives, 3, weights)
    for row in (0, 19):
        weight_options = {"sample_weight": np.append(weights[row], weights[row, 5:]).astype(float)}
        fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False, **weight_options)
        assert aurocs[row] == pytest.approx(roc_auc_score(labels, scores, **weight_options))
        assert tprs[row] == pytest.approx(tpr[fpr <= 0.05].max())
        assert accuracies[row] == pytest.approx(
            accuracy_score(labels, scores > 3, **weight_options)
        )
        assert f1s[row] == pytest.approx(f1_score(labels, scores > 3, **weight_options))


@pytest.mark.parametrize("decimals", [0, 1, 9])
@pytest.mark.parametrize("shift", [-9, 0, 1, 9])
def test_resampled_metrics_match_scikit_learn_across_blocks(decimals, shift):
    generator = np.random.default_rng(0)
    negatives, positives = (
        ScoreSet(
            generator.integers(300, size=size), generator.normal(mean, 1, size).round(decimals)
        )
        for mean, size in ((0, 900), (shift, 250))
    )
    both, labels = ScoreSet.concatenate([negatives, positives]), np.repeat([0, 1], [900, 250])
    weights = get_bootstrap_weights(300)[:3]
    for row, image_weights in enumerate(weights):
        sample_weight = image_weights[both.sources].astype(float)
        options = {"y_true": labels, "y_score": both.scores, "sample_weight": sample_weight}
        fpr, tpr, _ = roc_curve(**options, drop_intermediate=False)
        auroc = resample_auroc(negatives, positives, weights)[row]
        assert auroc == pytest.approx(roc_auc_score(**options), abs=1e-12)
        assert resample_tpr(negatives, positives, weights)[row] == tpr[fpr <= 0.05].max()
        rate = resample_rate(ScoreSet(both.sources, labels), weights)[row]
        assert rate == pytest.approx(np.average(labels, weights=sample_weight))


@given(tied_scores, tied_scores)
def test_roc_curve_matches_scikit_learn(clean, adversarial):
    labels, scores = np.repeat([0, 1], [25, 20]), np.append(clean, adversarial[5:])
    expected = roc_curve(labels, scores, drop_intermediate=False)[:2]
    np.testing.assert_array_equal(compute_roc_curve(clean, adversarial[5:]), expected)


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 1), (1, 1), (3, 7), (999, 1000)])
def test_wilson_interval_matches_scipy(success_count, trial_count):
    expected = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(expected, abs=1e-15)


def compute_tpr(clean, adversarial):
    negatives, positives = (ScoreSet(np.arange(len(each)), each) for each in (clean, adversarial))
    return resample_tpr(negatives, positives, np.ones((1, len(clean)), np.uint8)).item()


def test_adversarial_is_the_positive_class():
    clean = np.arange(20.0)
    adversarial = np.array([18.5, 19.5, 30, 0.5])
    assert compute_auroc(clean, adversarial) == (19 + 20 + 20 + 1) / 80
    assert compute_tpr(clean, adversarial) == 0.75


def test_constant_score_has_zero_tpr():
    assert compute_tpr(np.ones(40), np.ones(40)) == 0
    assert compute_threshold(np.ones(40)) == 1  # a score must exceed it to be flagged


@pytest.mark.parametrize("count", [19, 70, 400])
def test_threshold_bounds_false_positive_rate(count):
    draws = np.random.default_rng(0).random((3000, count))
    true_rates = np.array([1 - compute_threshold(draw) for draw in draws])
    low, high = compute_fpr_interval(count, 0.05)
    assert 0.05 - 1 / count < true_rates.mean() < 0.052
    assert ((low < true_rates) & (true_rates < high)).mean() == pytest.approx(0.95, abs=0.015)


def test_auroc_interval_has_nominal_coverage():
    generator = np.random.default_rng(0)
    sources = np.arange(60)
    covered_count = 0
    for _ in range(150):
        clean, adversarial = generator.normal(size=(2, 60)) + np.array([[0], [1]])
        weights = get_bootstrap_weights(60)
        low, high = compute_percentile_interval(
            resample_auroc(ScoreSet(sources, clean), ScoreSet(sources, adversarial), weights)
        )
        covered_count += low < 0.76025 < high  # Φ(1/√2)
    assert covered_count >= 135


def test_degenerate_interval_falls_back_to_wilson():
    assert compute_rate_interval(1.0, np.ones(100), 50) == pytest.approx(
        (50 / (50 + 1.96**2), 1), abs=1e-4
    )

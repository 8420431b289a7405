"""Detector rankings from a paired bootstrap over source images and seeds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rpd_plugin.metrics.bootstrap import (
    compute_percentile_interval,
    compute_rate_interval,
    get_bootstrap_weights,
    resample_auroc,
    resample_rate,
    resample_seed_error,
    resample_tpr,
)
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import AdaptiveRow, AttackRow, DetectionRow
from rpd_plugin.results.stored_model import Metric

type RankedMetric = Literal["auroc", "tpr_at_5fpr", "undetected_success_rate"]

# By run size: the successful images that an attack needs to enter the worst-case ranking.
MIN_POSITIVE_COUNTS = {"quick": 5, "leaderboard": 30, "paper": 30}
_VERDICTS = ("broken", "unreliable", "partly broken", "robust")  # by precedence across seeds


@dataclass(frozen=True)
class BootstrapEstimate:
    """A metric and its resamples. All detectors use the same resamples, so these are paired."""

    value: float
    resampled: np.ndarray
    image_count: int
    values_by_seed: Sequence[float]

    def to_metric(self) -> Metric:
        """Return the value with its 95% confidence interval."""
        interval = compute_rate_interval(self.value, self.resampled, self.image_count)
        return Metric(self.value, *interval)

    def compute_seed_statistics(self) -> tuple[float, float]:
        """Return the mean and the sample standard deviation across two or more seeds."""
        return float(np.mean(self.values_by_seed)), float(np.std(self.values_by_seed, ddof=1))

    def compute_difference(self, other: BootstrapEstimate) -> Metric:
        """Return `self - other` with its paired 95% confidence interval."""
        low, high = compute_percentile_interval(self.resampled - other.resampled)
        return Metric(self.value - other.value, max(low, -1.0), min(high, 1.0))

    def exceeds(self, other: BootstrapEstimate) -> bool:
        """Return whether the paired difference from `other` and its whole interval are positive."""
        if self.value - other.value <= 1e-9:
            return False
        return compute_percentile_interval(self.resampled - other.resampled)[0] > 1e-9


class Rank(NamedTuple):
    """A 1-based rank, and whether another detector has it too."""

    position: int
    is_tied: bool


class WorstCaseEstimate(NamedTuple):
    """A detector's lowest and mean AUROC across attacks.

    `worst_auroc` is that of `worst_attack`. `min_auroc` has the same value, but takes the minimum
    in each resample, because the identity of the worst attack is uncertain too.
    """

    worst_attack: str
    worst_auroc: BootstrapEstimate
    min_auroc: BootstrapEstimate
    mean_auroc: BootstrapEstimate


class AdaptiveRanking(NamedTuple):
    """The ranks, verdicts and undetected success (at the largest budget, and mean), by label."""

    ranks: dict[str, Rank | None]
    verdicts: Mapping[str, str | None]
    max_eps_success: dict[str, BootstrapEstimate]
    mean_success: dict[str, BootstrapEstimate]


def select_complete_rows[RowT: AttackRow](
    board: Leaderboard[RowT], attack_labels: Sequence[str], metric: RankedMetric
) -> dict[str, list[RowT]]:
    """Return the rows of each detector that has `metric` wherever any detector has it."""
    frame = board.frame
    frame = frame[frame["attack_label"].isin(attack_labels) & frame[metric].notna()]
    configuration_count = len(frame.drop_duplicates(["attack_label", "eps", "seed"]))
    rows = board.group_rows("detector_label", frame=frame)
    return {
        label: rows[label]
        for label in board.detector_labels
        if rows[label] and len(rows[label]) == configuration_count
    }


def estimate_mean(
    board: Leaderboard[Any], rows: Sequence[AttackRow], metric: RankedMetric
) -> BootstrapEstimate:
    """Return the mean of `metric` over `rows`, all of which must define it."""
    resamples, image_counts = zip(*(_resample_row(board, row, metric) for row in rows), strict=True)
    values = np.array([getattr(row, metric).value for row in rows])
    seeds = np.array([row.seed for row in rows])
    # A resample that draws no positive is undefined, and takes the point estimate.
    resampled = np.where(np.isnan(resamples), values[:, None], resamples)
    values_by_seed = np.array([values[seeds == seed].mean() for seed in np.unique(seeds)])
    return BootstrapEstimate(
        value=float(values.mean()),
        resampled=resampled.mean(axis=0) + resample_seed_error(values_by_seed),
        image_count=max(image_counts),
        values_by_seed=values_by_seed.tolist(),
    )


def estimate_means(
    board: Leaderboard[Any], rows: Mapping[str, Sequence[AttackRow]], metric: RankedMetric
) -> dict[str, BootstrapEstimate]:
    """Apply `estimate_mean` to each group of `rows`."""
    return {label: estimate_mean(board, group, metric) for label, group in rows.items()}


def _resample_row(
    board: Leaderboard[Any], row: AttackRow, metric: RankedMetric
) -> tuple[np.ndarray, int]:
    """Return `metric` in each resample, and the number of images that it is a rate of."""
    weights = get_bootstrap_weights(row.source_count)
    if isinstance(row, AdaptiveRow) and metric == "undetected_success_rate":
        evasions = board.get_scores(row.evaded_score_id)
        return resample_rate(evasions, weights), len(evasions)
    key = (metric, row.source_count, row.positive_score_id, *(row.negative_score_ids or ()))
    if key not in board.resample_cache:
        negatives, positives = board.get_negatives_and_positives(row)
        resample = resample_auroc if metric == "auroc" else resample_tpr
        board.resample_cache[key] = resample(negatives, positives, weights), len(positives)
    return board.resample_cache[key]


def select_eligible_attacks(board: Leaderboard[DetectionRow]) -> list[str]:
    """Return the labels of the attacks that reach `MIN_POSITIVE_COUNTS` in every row."""
    positive_counts = board.frame.groupby("attack_label", sort=False)["positive_count"].min()
    return list(positive_counts.index[positive_counts >= MIN_POSITIVE_COUNTS[board.first_row.size]])


def estimate_worst_cases(
    board: Leaderboard[DetectionRow], attack_labels: Sequence[str]
) -> dict[str, WorstCaseEstimate]:
    """Return the worst case over `attack_labels` of each detector with complete rows."""
    rows = board.group_rows("detector_label", "attack_label")
    return {
        detector: _estimate_worst_case(
            estimate_means(
                board, {attack: rows[detector, attack] for attack in attack_labels}, "auroc"
            )
        )
        for detector in select_complete_rows(board, attack_labels, "auroc")
    }


def _estimate_worst_case(aurocs: Mapping[str, BootstrapEstimate]) -> WorstCaseEstimate:
    """Reduce one detector's AUROCs, by attack label, to their minimum and their mean."""
    estimates = list(aurocs.values())
    resampled = np.array([estimate.resampled for estimate in estimates])
    worst_attack = min(aurocs, key=lambda label: aurocs[label].value)
    min_auroc = replace(aurocs[worst_attack], resampled=resampled.min(axis=0))
    values_by_seed = np.mean([estimate.values_by_seed for estimate in estimates], axis=0)
    mean_auroc = BootstrapEstimate(
        value=float(np.mean([estimate.value for estimate in estimates])),
        resampled=resampled.mean(axis=0),
        image_count=max(estimate.image_count for estimate in estimates),
        values_by_seed=values_by_seed.tolist(),
    )
    return WorstCaseEstimate(worst_attack, aurocs[worst_attack], min_auroc, mean_auroc)


def rank_by_estimate(
    board: Leaderboard[Any], estimates: Mapping[str, BootstrapEstimate]
) -> dict[str, Rank | None]:
    """Rank detectors by one estimate, highest first. See `rank_detectors`."""
    return rank_detectors(
        board,
        sorted(estimates, key=lambda label: -estimates[label].value),
        lambda first, second: estimates[first].exceeds(estimates[second]),
    )


def rank_by_undetected_success(board: Leaderboard[AdaptiveRow], max_eps: float) -> AdaptiveRanking:
    """Rank detectors by the ensemble's undetected success at `max_eps`, lowest first.

    Two broken detectors are compared by their mean across budgets. Unreliable ones have no rank.
    """
    metric: RankedMetric = "undetected_success_rate"
    rows = board.group_rows("detector_label", "attack_label", "eps")
    max_eps_rows = {label: rows[label, "ensemble", max_eps] for label in board.detector_labels}
    verdicts = {
        label: min((row.verdict for row in group if row.verdict), key=_VERDICTS.index, default=None)
        for label, group in max_eps_rows.items()
    }
    reliable_rows = {
        label: group
        for label, group in select_complete_rows(board, ["ensemble"], metric).items()
        if verdicts[label] not in ("unreliable", None)
    }
    mean_success = estimate_means(board, reliable_rows, metric)
    max_eps_success = {
        label: estimate_mean(board, [row for row in group if row.eps == max_eps], metric)
        for label, group in reliable_rows.items()
    }

    def get_sort_key(label: str) -> tuple[float, float]:
        is_broken = verdicts[label] == "broken"
        return 1 if is_broken else max_eps_success[label].value, mean_success[label].value

    def is_better(first: str, second: str) -> bool:
        are_broken = verdicts[first] == verdicts[second] == "broken"
        success = mean_success if are_broken else max_eps_success
        return success[second].exceeds(success[first])

    ranks = rank_detectors(board, sorted(reliable_rows, key=get_sort_key), is_better)
    return AdaptiveRanking(ranks, verdicts, max_eps_success, mean_success)


def rank_detectors(
    board: Leaderboard[Any], sorted_labels: Sequence[str], is_better: Callable[[str, str], bool]
) -> dict[str, Rank | None]:
    """Return the rank of every detector of `board`, in ascending order.

    A rank is one plus the number of ranked detectors that are significantly better. Controls, and
    detectors that are not in `sorted_labels`, come last and have no rank.

    Args:
        board: The leaderboard.
        sorted_labels: The detectors to compare, best point estimate first.
        is_better: Whether its first detector beats its second in a paired comparison.
    """
    candidates = [label for label in sorted_labels if label not in board.control_labels]
    positions = {
        label: 1 + sum(is_better(other, label) for other in candidates) for label in candidates
    }
    position_counts = Counter(positions.values())
    ranks: dict[str, Rank | None] = {
        label: Rank(positions[label], is_tied=position_counts[positions[label]] > 1)
        for label in sorted(candidates, key=positions.__getitem__)
    }
    for label in [*sorted_labels, *board.detector_labels]:
        ranks.setdefault(label, None)
    return ranks


def compute_paired_differences(
    estimates: Mapping[str, BootstrapEstimate], reference: str
) -> dict[str, Metric]:
    """Return each detector's estimate minus that of the detector labeled `reference`."""
    return {
        label: estimate.compute_difference(estimates[reference])
        for label, estimate in estimates.items()
    }

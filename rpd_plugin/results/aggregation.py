"""Grouped means and metric summaries of a leaderboard's data frame."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

lazy import pandas as pd


class MetricSummary(NamedTuple):
    """A metric over a group of rows, usually one row per seed. Undefined values are NaN."""

    mean: float = math.nan
    low: float = math.nan  # the mean of the lower bounds, so an interval only for one value
    high: float = math.nan
    std: float = math.nan
    value_count: int = 0
    has_error: bool = False


def compute_means(frame: pd.DataFrame, column: str, *by: str) -> defaultdict[Any, float]:
    """Return the mean of `column` for each value of the `by` columns; NaN for a missing key."""
    groups = frame[column].astype(float).groupby([frame[name] for name in by], sort=False)
    return defaultdict(lambda: math.nan, groups.mean().to_dict())


def summarize_metric(frame: pd.DataFrame, metric: str, *by: str) -> defaultdict[Any, MetricSummary]:
    """Summarize `metric` for each value of the `by` columns. A missing key has an empty summary."""
    groups = frame.assign(is_error=frame["status"] == "error").groupby(list(by), sort=False)
    statistics = [
        groups[metric].mean(),
        groups[f"{metric}_low"].mean(),
        groups[f"{metric}_high"].mean(),
        groups[metric].std(),
        groups[metric].count(),
        groups["is_error"].any(),
    ]
    summaries = map(MetricSummary, *statistics, strict=True)
    return defaultdict(MetricSummary, zip(statistics[0].index, summaries, strict=True))


def summarize_attacks(frame: pd.DataFrame) -> dict[str, tuple[MetricSummary, float]]:
    """Return each attack's success rate and mean positive count, which no detector affects."""
    per_seed = frame.drop_duplicates(["attack_label", "seed"], keep="last").assign(status="ok")
    success_rates = summarize_metric(per_seed, "attack_success_rate", "attack_label")
    positive_counts = compute_means(per_seed, "positive_count", "attack_label")
    return {label: (rate, positive_counts[label]) for label, rate in success_rates.items()}


def compute_false_positive_rates(ok_frame: pd.DataFrame) -> pd.DataFrame:
    """Return the mean FPR over each detector's fits, as detectors × benign transforms."""
    fits = ok_frame.drop_duplicates(["detector_label", "train_digest", "seed"], keep="last")
    rates = pd.DataFrame(fits["false_positive_rates"].tolist(), index=fits.index, dtype=float)
    return rates.groupby(fits["detector_label"], sort=False).mean()

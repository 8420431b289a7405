"""Values as table text. Rates are fractions on input and percentages on output."""

import math
import re

from rpd_plugin.results.aggregation import MetricSummary
from rpd_plugin.results.ranking import BootstrapEstimate, Rank
from rpd_plugin.utils.precision import Precision

MISSING = "n/a"
NOT_PUBLISHED = "not published"

_NUMBER_WITH_SUFFIX = re.compile(r"([+−]?[0-9]+(?:\.[0-9]+)?)(|=| [(±/].*)")


def format_number(value: float | None, format_spec: str = ".0f") -> str:
    """Format `value` with a typographic minus sign. None and NaN give `MISSING`."""
    if value is None or math.isnan(value):
        return MISSING
    return format(value, format_spec).replace("-", "−")


def format_percent(value: float | None, signed: bool = False) -> str:
    """Format the fraction `value` as a percentage with one decimal, without the % sign."""
    if value is None:
        return MISSING
    # Adding 0.0 turns a negative zero into zero.
    return format_number(round(100 * value, 1) + 0.0, "+.1f" if signed else ".1f")


def format_published_percent(value: float | None) -> str:
    """Format a published rate. None gives `NOT_PUBLISHED`."""
    return NOT_PUBLISHED if value is None else format_percent(value)


def format_interval(
    value: float | None, low: float | None, high: float | None, signed: bool = False
) -> str:
    """Format a rate, or a `signed` difference of rates, as "value (low–high)"."""
    if value is None:
        return MISSING
    if not signed and low is not None and low < 1:
        low = min(low, 0.999)  # a lower bound below 1 must not round to 100.0
    separator = " to " if signed else "–"
    bounds = separator.join(format_percent(bound, signed) for bound in (low, high))
    return f"{format_percent(value, signed)} ({bounds})"


def format_mean_and_std(mean: float, std: float) -> str:
    """Format two fractions as "mean ± std"."""
    return f"{format_percent(mean)} ± {format_percent(std)}"


def format_summary(summary: MetricSummary) -> str:
    """Format a rate with its interval for one seed, or as "mean ± std" for several."""
    if summary.has_error:
        return "error"
    if summary.value_count > 1:
        return format_mean_and_std(summary.mean, summary.std)
    if not summary.value_count:
        return MISSING
    return format_interval(summary.mean, summary.low, summary.high)


def format_estimate(estimate: BootstrapEstimate | None) -> str:
    """Format `estimate` as `format_summary` does. None gives `MISSING`."""
    if estimate is None:
        return MISSING
    if len(estimate.values_by_seed) > 1:
        return format_mean_and_std(*estimate.compute_seed_statistics())
    return format_interval(*estimate.to_metric())


def format_rank(rank: Rank | None) -> str:
    """Return "2" for a unique rank, "2=" for a tie and "" for None."""
    if rank is None:
        return ""
    return f"{rank.position}=" if rank.is_tied else str(rank.position)


def format_precision(precision: str) -> str:
    """Return the display name of a stored `Precision` value."""
    return "float32" if precision == Precision.FLOAT32 else precision


def split_number(text: str) -> tuple[str, str] | None:
    """Split a formatted value into its number and the rest, such as its interval; None for text."""
    match = _NUMBER_WITH_SUFFIX.fullmatch(text)
    return (match[1], match[2]) if match else None


def escape_unprintable(text: str) -> str:
    """Replace line breaks, terminal escapes and surrogates with backslash escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

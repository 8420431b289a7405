"""The target false positive rate of a guard, and the record of its calibration images."""

import math
from typing import Any

from rpd_plugin.errors import UsageError
from rpd_plugin.guard.schema import CalibrationRecord
from rpd_plugin.metrics.thresholds import compute_fpr_interval, get_min_calibration_size
from rpd_plugin.utils.number_parsing import parse_number


def create_calibration_record(
    image_count: int,
    false_positive_rate: float,
    image_sizes: set[tuple[int, int]],
    fitted_image_count: int,
    duplicate_count: int,
) -> CalibrationRecord:
    """Return the record, or raise `UsageError` if `image_count` is too small for the rate."""
    exclusions = format_exclusions(fitted_image_count, duplicate_count)
    validate_calibration_size(image_count, false_positive_rate, f"{exclusions}Add images")
    shorter_sides = [min(size) for size in image_sizes]
    return CalibrationRecord(
        false_positive_rate=false_positive_rate,
        false_positive_interval=compute_fpr_interval(image_count, false_positive_rate),
        image_count=image_count,
        shorter_side_range=(min(shorter_sides), max(shorter_sides)),
        smallest_image_size=min(sorted(image_sizes), key=math.prod),
        fitted_image_count=fitted_image_count,
        duplicate_count=duplicate_count,
    )


def format_exclusions(fitted_image_count: int, duplicate_count: int) -> str:
    """Return a sentence, with a trailing space, on the images that `calibrate` excluded, if any."""
    if not fitted_image_count + duplicate_count:
        return ""
    return (
        f"Excluded {fitted_image_count} images that the detector was fitted on and "
        f"{duplicate_count} duplicates. "
    )


def parse_false_positive_rate(value: Any) -> float:
    """Return a number, or a string such as "1/20", as a rate in (0, 0.5]."""
    rate = parse_number(value, "false_alarm_rate")
    if not 0 < rate <= 0.5:
        raise UsageError(f"false_alarm_rate must be in (0, 0.5], such as 0.05; got {rate:g}.")
    return rate


def validate_calibration_size(
    image_count: int, false_positive_rate: float, advice: str = "Add images"
) -> None:
    """Raise `UsageError`, with `advice`, if `image_count` is too small for the rate."""
    min_image_count = get_min_calibration_size(false_positive_rate)
    if image_count < min_image_count:
        raise UsageError(
            f"false_alarm_rate={false_positive_rate:g} needs {min_image_count} held-out clean "
            f"images; got {image_count}. {advice}, or raise the rate."
        )

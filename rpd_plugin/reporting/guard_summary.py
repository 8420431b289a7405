"""The calibration summary and the table of expected rates that `fit` and `calibrate` print."""

from rpd_plugin.guard.calibration import format_exclusions
from rpd_plugin.guard.guard import Guard
from rpd_plugin.reporting.formatting import format_interval, format_percent
from rpd_plugin.reporting.tables import Table
from rpd_plugin.utils.number_parsing import format_eps


def format_calibration_summary(guard: Guard) -> str:
    """Return sentences on the excluded images, the threshold and its expected FPR."""
    calibration = guard.calibration
    low, high = map(format_percent, calibration.false_positive_interval)
    sides = " to ".join(map(str, dict.fromkeys(calibration.shorter_side_range)))
    return (
        f"{format_exclusions(calibration.fitted_image_count, calibration.duplicate_count)}"
        f"The threshold is {guard.threshold:.6g}, from {calibration.image_count} clean images "
        f"(shorter side {sides} px). Expect a false positive rate of "
        f"{format_percent(calibration.false_positive_rate)}% on similar clean images "
        f"(95% interval {low}–{high})."
    )


def build_expectations_table(guard: Guard) -> Table:
    """Return the rates measured by `fit`. The guard must not have been calibrated since."""
    expectations = guard.expectations
    training = guard.training_record
    assert expectations is not None and training is not None
    adaptive = expectations.adaptive
    adaptive_rates = (
        {f"adaptive attack, ε {format_eps(adaptive.eps)}": adaptive} if adaptive else {}
    )
    estimates_by_metric = [
        ("detection rate", expectations.detection_rates.items()),
        ("false positive rate", expectations.false_positive_rates.items()),
        ("undetected success rate", adaptive_rates.items()),
    ]
    rows = [
        [
            label,
            metric,
            format_interval(estimate.rate, estimate.rate_low, estimate.rate_high),
            str(estimate.image_count),
        ]
        for metric, estimates in estimates_by_metric
        for label, estimate in estimates
    ]
    notes = [format_calibration_summary(guard)]
    if training.attacks:
        notes.append(
            f"Trained on these attacks and benign transforms of {training.image_counts['train']} "
            "images, and measured on test images, which did not set the threshold. Unseen attack "
            "families may be detected less often; the last row is the worst case measured."
        )
    else:
        notes.append(
            "Fitted on clean images only. No attack ran, so the detection rate is unmeasured. The "
            "test images did not set the threshold."
        )
    if guard.spec.options:
        notes.append(f"Options: {guard.spec.options}.")
    if training.note:
        notes.append(training.note)
    title = f"Expected rates of {guard.spec.name} on {training.dataset}"
    return Table(title, ["Images", "Metric", "Percent (95% interval)", "Count"], rows, notes)

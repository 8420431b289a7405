"""Export of results as RobustBench's model-info JSON, with the detection metrics added."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rpd_plugin.errors import UsageError
from rpd_plugin.reporting.footnotes import format_threshold_notes
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import AdaptiveRow, AttackRow

# These three hold stored field names.
_METRIC_FIELDS = ("auc", "tpr_at_5fpr", "detection_rate", "false_alarm_rate", "undetected_success")
_IDENTITY_FIELDS = (
    "protocol",
    "backbone",
    "threat_model",
    "detector_label",
    "attack_label",
    "norm",
    "eps",
    "seed",
)
_MEASUREMENT_FIELDS = ("attack", "eps", "threat_model", "size", "n_test")
_STANDARD_SETTINGS = {"iterations": 100, "queries": 5000}  # Croce and Hein 2020


def build_model_info(boards: Sequence[Leaderboard[Any]]) -> dict[str, Any]:
    """Return the model info. As in RobustBench, accuracies are percent strings, with no detector.

    `autoattack_acc` is None without the standard suite, and all accuracies are without labels.

    Raises:
        UsageError: If `boards` have several models or datasets, or no attack.
    """
    first_rows = [board.first_row for board in boards]
    setups = {(row.dataset, row.backbone, row.victim) for row in first_rows}
    if len(setups) != 1:
        raise UsageError(
            f"a model-info file describes one model and one dataset; got {len(setups)} "
            "combinations. Select one of each."
        )
    rows = [row for board in boards for row in board.rows if isinstance(row, AttackRow)]
    if not rows:
        raise UsageError("a model-info file needs rows with an attack; these results have none.")
    main_row = max(rows, key=lambda row: (_is_standard_evaluation(row), _is_autoattack(row)))
    measurement_rows = [
        row for row in rows if all(row[field] == main_row[field] for field in _MEASUREMENT_FIELDS)
    ]
    accuracies = [row.clean_accuracy.value for row in measurement_rows if _has_labels(row)]
    clean_accuracy = np.mean(np.array(accuracies)) if accuracies else None
    success_rates = [
        row.attack_success_rate.value
        for row in measurement_rows
        if _is_standard_evaluation(row) and row.attack_success_rate.value is not None
    ]
    robust_accuracy = None
    if success_rates and clean_accuracy is not None:
        robust_accuracy = f"{100 * clean_accuracy * (1 - np.mean(success_rates)):.2f}"
    footnotes = [
        f"Measured on {main_row.test_count} test images, at the {main_row.size} size.",
        *dict.fromkeys(note for board in boards for note in format_threshold_notes(board)),
    ]
    model_name = main_row.backbone if main_row.victim == "zero-shot" else main_row.victim
    return {
        **dict.fromkeys(("link", "authors", "venue", "additional_data")),
        "name": model_name,
        "architecture": model_name,
        "dataset": main_row.dataset,
        "number_forward_passes": 1,
        "eps": main_row.eps,
        "clean_acc": None if clean_accuracy is None else f"{100 * clean_accuracy:.2f}",
        "reported": robust_accuracy,
        "autoattack_acc": robust_accuracy,
        "footnote": " ".join(footnotes),
        "detection": [
            {field: row[field] for field in _IDENTITY_FIELDS}
            | {field: row[field] for field in row if field.startswith(_METRIC_FIELDS)}
            for row in rows
        ],
    }


def _has_labels(row: AttackRow) -> bool:
    """Return whether the labels are not predictions, for which format 1 stored an accuracy of 1."""
    accuracy = row.clean_accuracy.value
    return accuracy is not None and not (row.is_from_format_1 and accuracy == 1)


def _is_autoattack(row: AttackRow) -> bool:
    return row.attack in ("autoattack", "autoattack_l2")


def _is_standard_evaluation(row: AttackRow) -> bool:
    """Return whether `row` is the standard suite on the undefended model and unresized images."""
    settings = row.attack_settings or {}
    return (
        _is_autoattack(row)
        and all(settings.get(name) == value for name, value in _STANDARD_SETTINGS.items())
        and _has_labels(row)
        and row.size != "quick"
        and not isinstance(row, AdaptiveRow)
        and row.threat_model == "realistic"
    )

"""Names the setting that keeps two runs off one leaderboard. Field names are stored names."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rpd_plugin.results.schema import Provenance, ResultRow
from rpd_plugin.utils.number_parsing import format_eps

_COUNT_OPTIONS = {"n_train": "--train", "n_val": "--val", "n_test": "--test"}


class Measurement(NamedTuple):
    """A row and the provenance of its run."""

    row: ResultRow
    provenance: Provenance


class _Difference(NamedTuple):
    """A command-line option or a described setting, with its value in each of two runs."""

    setting: str
    expected: Any
    actual: Any


def explain_conflict(field: str, expected: Measurement, actual: Measurement) -> str:
    """Return sentences on why `field` differs, and on how to make `actual` match `expected`."""
    expected_run, actual_run = (
        f"the run of {row.detector_label}" + (f" ({provenance.date})" if provenance.date else "")
        for row, provenance in (expected, actual)
    )
    differences = _DIFFERENCE_FINDERS[field](expected, actual)
    if not differences:
        cause = _explain_digest(field, expected, actual)
        return (
            f"{field} is {expected.row[field]} in {expected_run} and {actual.row[field]} in "
            f"{actual_run}. {cause}"
        )
    values = "; ".join(
        f"{each.setting} is {_format_value(each.setting, each.expected)} in the first and "
        f"{_format_value(each.setting, each.actual)} in the second"
        for each in differences
    )
    separator = " " if all(each.setting.startswith("--") for each in differences) else " and "
    settings = separator.join(
        setting
        + (" " if setting.startswith("--") or value is None else " set to ")
        + _format_value(setting, value)
        for setting, value, _ in differences
    )
    return f"Compare {expected_run} with {actual_run}: {values}. Rerun the second with {settings}."


def _find_setup_differences(expected: Measurement, actual: Measurement) -> list[_Difference]:
    return _compare(expected.row, actual.row, _COUNT_OPTIONS) + _compare_configs(
        expected, actual, "classes", "templates", "gallery"
    )


def _find_attack_differences(expected: Measurement, actual: Measurement) -> list[_Difference]:
    owner = f"the attack {expected.row['attack_label']}"
    return _compare_options(expected.row["attack_settings"], actual.row["attack_settings"], owner)


def _find_training_differences(expected: Measurement, actual: Measurement) -> list[_Difference]:
    return _compare_configs(expected, actual, "eps", "train_attacks", "harmless") or _compare(
        expected.row, actual.row, {"train_attacks": "`train_attacks`"}
    )


def _find_detector_differences(expected: Measurement, actual: Measurement) -> list[_Difference]:
    owner = f"the detector {expected.row.detector_label}"
    return _compare_options(expected.row.options, actual.row.options, owner)


def _find_budget_differences(expected: Measurement, actual: Measurement) -> list[_Difference]:
    setting = f"`eps` of the attack {expected.row['attack_label']}"
    return _compare_configs(expected, actual, "eps") or _compare(
        expected.row, actual.row, {"eps": setting}
    )


_DIFFERENCE_FINDERS: dict[str, Callable[[Measurement, Measurement], list[_Difference]]] = {
    "size": lambda expected, actual: _compare(expected.row, actual.row, {"size": "--size"}),
    "setup": _find_setup_differences,
    "attack_settings": _find_attack_differences,
    "train_digest": _find_training_differences,
    "detector_digest": _find_detector_differences,
    "eps": _find_budget_differences,
}


def _explain_digest(field: str, expected: Measurement, actual: Measurement) -> str:
    """Return the cause and the remedy of a difference in `field` that no setting explains."""
    if field == "detector_digest":
        return "Their code differs: give one of the detectors another `label`."
    if field != "setup":
        return "The default settings of a training attack differ: use the first run's release."
    for key, name, subject in (
        ("data", expected.row.dataset, "images and labels"),
        ("weights", expected.row.backbone, "weights and preprocessing"),
    ):
        digest, actual_digest = (each.provenance[key].get(name) for each in (expected, actual))
        if digest != actual_digest:
            return f"Use the {subject} of {name} with the digest {digest}; got {actual_digest}."
    return "Use the first run's victim weights, class names and prompts."


def _compare_configs(expected: Measurement, actual: Measurement, *keys: str) -> list[_Difference]:
    """Return the differences in the protocol's settings `keys`."""
    settings = {key: f"--{key}" if key in ("eps", "gallery") else f"`{key}`" for key in keys}
    configs = [
        {key: _canonicalize_setting(each.provenance.config.get(key)) for key in keys}
        for each in (expected, actual)
    ]
    return _compare(configs[0], configs[1], settings)


def _canonicalize_setting(value: Any) -> Any:
    """Return `value` as a protocol file spells it, with None for an empty one."""
    if isinstance(value, list):
        return [_canonicalize_setting(item) for item in value] or None
    if not isinstance(value, Mapping) or "name" not in value:
        return value
    component = {key: item for key, item in value.items() if item and key != "options"}
    component |= value.get("options") or {}
    return component if len(component) > 1 else value["name"]


def _compare_options(
    expected: Mapping[str, Any], actual: Mapping[str, Any], owner: str
) -> list[_Difference]:
    return _compare(expected, actual, {key: f"`{key}` of {owner}" for key in (*expected, *actual)})


def _compare(
    expected: Mapping[str, Any], actual: Mapping[str, Any], settings_by_key: Mapping[str, str]
) -> list[_Difference]:
    return [
        _Difference(setting, expected.get(key), actual.get(key))
        for key, setting in settings_by_key.items()
        if expected.get(key) != actual.get(key)
    ]


def _format_value(setting: str, value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, float) and setting.lstrip("-`").startswith("eps"):
        return format_eps(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)

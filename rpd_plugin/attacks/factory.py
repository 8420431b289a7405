"""Construction of an attack from its registry name and a user's settings."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from rpd_plugin import registry
from rpd_plugin.attacks.base import Attack
from rpd_plugin.errors import UsageError
from rpd_plugin.utils.number_parsing import parse_number
from rpd_plugin.utils.options import parse_options
from rpd_plugin.utils.threat_model import ThreatModel

_POSITIVE_SETTING_SUFFIXES = ("steps", "iterations", "eps", "cell")


def make_attack(
    name: str,
    settings: Mapping[str, Any],
    threat_model: ThreatModel = ThreatModel.REALISTIC,
    *,
    defaults: Mapping[str, Any] | None = None,
    shared_eps: Any = None,
    quick: bool = False,
) -> Attack:
    """Return the registered attack `name` with `settings` parsed and applied.

    Args:
        name: The registry name.
        settings: Values for the attack's dataclass fields.
        threat_model: Determines whether an L∞ budget is rounded to 8-bit levels.
        defaults: The dataset's attack defaults. They apply to a bundled attack for which
            `takes_shared_eps` is true. A plugin keeps its own.
        shared_eps: The user's budget for all attacks for which `takes_shared_eps` is true.
        quick: Whether to apply `Attack.quick_run_limits` to fields that are not in `settings`.

    Raises:
        UsageError: `name` or a setting is unknown, or a value is out of range.
    """
    entry = registry.get_entry("attack", name)
    attack: Attack = entry.cls()
    class_defaults = _get_defaults(attack)
    overrides = {}
    if takes_shared_eps(attack):
        if defaults and entry.module.startswith("rpd_plugin."):
            overrides = {key: value for key, value in defaults.items() if key in class_defaults}
        if shared_eps is not None:
            overrides["eps"] = shared_eps
    if quick:
        for key, limit in attack.quick_run_limits.items():
            overrides[key] = min(limit, overrides.get(key, class_defaults[key]))
    overrides |= settings
    parsed_settings = parse_options(name, overrides, class_defaults)
    if settings.get("eps") is not None and attack.eps is None and attack.norm != "linf":
        raise UsageError(f"{name} has no budget, so it takes no eps; got {settings['eps']!r}.")
    for key, value in parsed_settings.items():
        if type(class_defaults[key]) in (int, float):
            _validate_sign(name, key, value)
    attack = replace(attack, **parsed_settings)
    if attack.targeted and not attack.supports_targets:
        raise UsageError(f"{name} has no targeted version. Remove `targeted`.")
    if attack.get_source_file() == "":
        raise UsageError(f"{name}'s file must be the path of an .npz file; got none.")
    if attack.eps is not None and attack.get_source_file():
        # The file's images are rounded to the nearest level, so their budget is too.
        eps = parse_linf_budget(overrides.get("eps", attack.eps), ThreatModel.PUBLISHED)
        attack = replace(attack, eps=max(1, math.floor(eps * 255 + 0.5)) / 255)
    elif attack.eps is not None and attack.norm == "linf":
        unparsed_eps = overrides.get("eps", attack.eps)  # "255/255" is valid, but 1 is not
        attack = replace(attack, eps=parse_linf_budget(unparsed_eps, threat_model))
    elif attack.eps is not None and attack.budget is None:  # a fraction of the image's side
        parse_linf_budget(attack.eps, ThreatModel.PUBLISHED)
    return attack


def takes_shared_eps(attack: Attack) -> bool:
    """Return whether `--eps` and dataset defaults apply to `attack`. They exclude L2 budgets."""
    return attack.eps is not None and (attack.norm == "linf" or attack.budget is None)


def parse_linf_budget(value: Any, threat_model: ThreatModel = ThreatModel.REALISTIC) -> float:
    """Return `value`, such as 0.03 or "8/255", as an L∞ budget in (0, 1].

    If `threat_model` is quantized, the budget is rounded down to an 8-bit level, or up if the next
    level is at most 0.1/255 away.

    Raises:
        UsageError: `value` is not a number in that range, or rounds to zero levels.
    """
    eps = parse_number(value, "eps")
    if eps > 1 or (eps == 1 and "/" not in str(value)):
        raise UsageError(
            f"eps {eps:g} is too large for pixels in [0, 1]. Did you mean {eps:g}/255?"
        )
    if eps <= 0:
        raise UsageError(f"eps must be above zero, such as 8/255; got {eps:g}.")
    if not threat_model.is_quantized:
        return eps
    level_count = math.floor(eps * 255 + 0.1 + 1e-9)
    if level_count < 1:
        raise UsageError(
            f"eps {eps:g} is less than one 8-bit level, so no pixel could change. "
            "Use at least 1/255, or the published threat model."
        )
    return level_count / 255


def _get_defaults(attack: Attack) -> dict[str, Any]:
    """Return the value of each field of `attack`. That of `weight: float = 1` is a float."""
    defaults = {}
    for field in fields(attack):
        value = getattr(attack, field.name)
        is_float = field.type in (float, "float") and type(value) is int
        defaults[field.name] = float(value) if is_float else value
    return defaults


def _validate_sign(attack_name: str, key: str, value: float) -> None:
    """Raise `UsageError` if `value` is negative, or is zero for a count, size or budget."""
    if key.endswith(_POSITIVE_SETTING_SUFFIXES) and value <= 0:
        raise UsageError(f"{attack_name}'s {key} must be above zero; got {value:g}.")
    if value < 0:
        raise UsageError(f"{attack_name}'s {key} must be at least zero; got {value:g}.")

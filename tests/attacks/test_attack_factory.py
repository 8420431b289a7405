"""Parsing and validation of attack settings."""

from dataclasses import dataclass

import pytest

from rpd_plugin import Attack, UsageError, register
from rpd_plugin.attacks.factory import make_attack, parse_linf_budget


@pytest.mark.parametrize(
    ("value", "expected_levels"),
    [("8/255", 8), (0.031, 8), ("0.03", 7), (0.04, 10), (" 2 / 255", 2), ("4e-3", 1)],
)
def test_eps_parser_accepts_fractions_and_decimals(value, expected_levels):
    assert parse_linf_budget(value) == expected_levels / 255


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (8, "8/255"),
        (1, "1/255"),
        ("1e-4", "less than one"),
        (-0.1, "above zero"),
        ("x", "number"),
        ("nan", "number"),
    ],
)
def test_eps_parser_rejects_invalid_value(value, message):
    with pytest.raises(UsageError, match=message):
        parse_linf_budget(value)


def test_plugin_keeps_its_defaults_unless_user_sets_others():
    @register("declared")
    @dataclass(frozen=True)
    class DeclaredAttack(Attack):
        eps: float = 2 / 255
        steps: int = 100
        weight: float = 1

    def get_settings(name, settings, **options):
        attack = make_attack(name, settings, defaults={"eps": 0.04, "steps": 7}, **options)
        return round(attack.eps * 255), attack.steps

    assert get_settings("pgd", {}) == (10, 7)
    assert get_settings("declared", {}) == (2, 100)
    assert get_settings("declared", {"steps": 5}, shared_eps="4/255") == (4, 5)
    assert get_settings("declared", {"eps": "1/255"}, shared_eps="4/255") == (1, 100)
    assert make_attack("declared", {"weight": 0.5}).weight == 0.5


def test_settings_are_parsed_from_strings():
    attack = make_attack("pgd", {"eps": "255/255", "steps": "16", "step_share": "1e-1"})
    assert attack.get_config() == {"eps": 1, "steps": 16, "step_share": 0.1, "momentum": 0}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("pgd", {"stepz": 3}, "Did you mean 'steps'"),
        ("pgd", {"steps": 0}, "pgd's steps must be above zero; got 0"),
        ("pgd", {"momentum": -1}, "pgd's momentum must be at least zero; got -1"),
        ("cw", {"eps": "8/255"}, "cw has no budget"),
        ("transfer", {"surrogate": ["RN50:openai"]}, r"surrogate must be a string; got \['RN50"),
        ("brought", {}, "brought's file must be the path"),
    ],
)
def test_invalid_setting_is_rejected(name, settings, message):
    with pytest.raises(UsageError, match=message):
        make_attack(name, settings)

"""Parsing of component options."""

import pytest

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.options import parse_options

DEFAULTS = {"eps": 0.03, "steps": 10, "mode": "fast", "targeted": False, "path": None}
DEFAULTS |= {"layers": (1, 2)}


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("eps", "8/255", 8 / 255),
        ("eps", "1e-3", 0.001),
        ("eps", 1, 1.0),
        ("steps", "16", 16),
        ("steps", 16.0, 16),
        ("steps", 2**63 + 1, 2**63 + 1),
        ("mode", "16", "16"),
        ("targeted", True, True),
        ("targeted", "false", False),
        ("layers", ["3", 4], [3, 4]),
        ("path", "8/255", "8/255"),
    ],
)
def test_value_takes_type_of_numeric_default(key, value, expected):
    parsed_options = parse_options("pgd", {key: value}, DEFAULTS)
    assert parsed_options == {key: expected}
    assert type(parsed_options[key]) is type(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stepz": 3}, "unknown option of pgd: 'stepz'. Did you mean 'steps'?"),
        ({"steps": 2.5}, "pgd's steps must be an integer; got 2.5"),
        ({"steps": True}, "pgd's steps must be a number"),
        ({"targeted": "maybe"}, "pgd's targeted must be true or false; got 'maybe'"),
        ({"mode": 3}, "pgd's mode must be a string; got 3"),
        ({"layers": "3"}, "pgd's layers must be a list; got '3'"),
        ({"eps": "1/0"}, "pgd's eps must be a number"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        parse_options("pgd", options, DEFAULTS)


@pytest.mark.parametrize(
    ("value", "expected"), [("16", 16), (0.5, 0.5), ("1/2", 0.5), (None, None)]
)
def test_integer_default_of_signature_accepts_any_number(value, expected):
    parsed_value = parse_options("padding", {"steps": value}, DEFAULTS, strict=False)["steps"]
    assert (parsed_value, type(parsed_value)) == (expected, type(expected))


def test_accepts_any_passes_unknown_keys_through():
    options = {"steps": "3", "width": "16"}
    assert parse_options("pgd", options, DEFAULTS, accepts_any=True) == {"steps": 3, "width": "16"}

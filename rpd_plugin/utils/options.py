"""Validation and type conversion of the options that a user passes to a component."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from rpd_plugin.errors import UsageError, make_unknown_name_error
from rpd_plugin.utils.number_parsing import parse_number

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def parse_options(
    component_name: str,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    accepts_any: bool = False,
    *,
    strict: bool = True,
) -> dict[str, Any]:
    """Return a copy of `options` with each value converted to the type of its default.

    Args:
        component_name: The registry name, for error messages.
        options: The user's values. Numbers may be strings such as "8/255", "1e-3" or "16".
        defaults: Every valid key with its default. A default that is not a number, boolean,
            string, list or tuple accepts any value. Defaults are not added to the result.
        accepts_any: Whether keys that are not in `defaults` are passed through.
        strict: If false, the defaults come from a function's signature and only suggest a type:
            `temperature=1` accepts 0.5 and None, and `layers="all"` accepts a list.

    Raises:
        UsageError: A key is unknown, or a value does not have the default's type.
    """
    parsed_options = {}
    for key, value in options.items():
        if key not in defaults and not accepts_any:
            raise make_unknown_name_error(f"option of {component_name}:", key, defaults)
        parameter_name = f"{component_name}'s {key}"
        parsed_options[key] = _convert_value(parameter_name, value, defaults.get(key), strict)
    return parsed_options


def _convert_value(parameter_name: str, value: Any, default: Any, strict: bool) -> Any:
    """Return `value` as the type of `default`, or raise `UsageError`."""
    match default:
        case float():
            return parse_number(value, parameter_name)
        case _ if value is None and not strict:
            return None
        case bool():
            if str(value).lower() in _BOOLEANS:
                return _BOOLEANS[str(value).lower()]
            expected = "true or false"
        case int() if type(value) is not int:
            number = parse_number(value, parameter_name)
            if number.is_integer() and (strict or not isinstance(value, float)):
                return int(number)
            if not strict:
                return number
            expected = "an integer"
        case str() if strict and not isinstance(value, str):
            if isinstance(value, PurePath):
                return str(value)
            expected = "a string"
        case list() | tuple():
            if isinstance(value, list | tuple | range):
                item_default = default[0] if len(set(map(type, default))) == 1 else None
                items = [_convert_value(parameter_name, v, item_default, strict) for v in value]
                return items if isinstance(value, list) else tuple(items)
            if not strict:
                return value
            expected = "a list"
        case _:
            return value
    raise UsageError(f"{parameter_name} must be {expected}; got {value!r}.")

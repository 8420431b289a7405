"""Parsing and formatting of decimals and fractions."""

import math
from typing import Any

from rpd_plugin.errors import UsageError


def parse_number(value: Any, parameter_name: str) -> float:
    """Return 0.03, "1e-3" or "8/255" as a float. PyYAML loads the last two as strings.

    Raises:
        UsageError: `value` is not a finite number. The message names `parameter_name`.
    """
    numerator, slash, denominator = str(value).partition("/")
    try:
        number = float(numerator) / (float(denominator) if slash else 1)
    except ValueError, ZeroDivisionError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{parameter_name} must be a number such as 0.03 or 8/255; got {value!r}.")
    return number


def format_eps(eps: float) -> str:
    """Return `eps` as "N/255" if it is a whole number of 8-bit levels, else as a decimal."""
    levels = eps * 255
    return f"{levels:.0f}/255" if abs(levels - round(levels)) < 1e-6 else f"{eps:g}"

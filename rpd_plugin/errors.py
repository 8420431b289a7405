"""Exceptions for problems that the user can correct."""

import sys
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_OMITTED_PACKAGES = sys.stdlib_module_names | {"rpd_plugin", "torch"}
_MAX_FRAME_COUNT = 8


class UsageError(ValueError):
    """An invalid argument, option or input file. The message names the cause and the fix."""


class StorageError(UsageError):
    """A directory is full or read-only."""


class DetectorError(UsageError):
    """A detector failed. A run reports it and continues with the other detectors."""


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> UsageError:
    """Return an error for the unknown `name` that suggests the closest of `valid_names`."""
    name_by_key = {valid_name.casefold(): valid_name for valid_name in sorted(valid_names)}
    matches = get_close_matches(str(name).casefold(), name_by_key, n=1, cutoff=0.5)
    if matches:
        hint = f"Did you mean {name_by_key[matches[0]]!r}?"
    elif name_by_key:
        hint = "Choose from: " + ", ".join(list(name_by_key.values())[:30]) + "."
    else:
        hint = "There are none to choose from."
    return UsageError(f"unknown {kind} {name!r}. {hint}")


def format_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, cut to 300 characters."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def format_plugin_traceback(error: BaseException) -> str:
    """Return the calls that led to `error`, as " (at a.py:9 in score > b.py:2 in ratio)".

    Frames of this package, torch and the standard library are omitted. If none is left, the
    result is empty. It is one line, because it is also stored in rows and shown in footnotes.
    """
    locations: dict[str, None] = {}  # an ordered set, which lists a recursive call once
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OMITTED_PACKAGES:
            file = Path(frame.f_code.co_filename)
            file = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
            locations[f"{file}:{line_number} in {frame.f_code.co_name}"] = None
    return f" (at {' > '.join(list(locations)[:_MAX_FRAME_COUNT])})" if locations else ""


def parse_choice[Choice: str](kind: str, value: object, choices: Iterable[Choice]) -> Choice:
    """Return the member of `choices` that equals `value`, or raise `UsageError` naming `kind`."""
    members = {str(choice): choice for choice in choices}
    if str(value) not in members:
        raise make_unknown_name_error(kind, value, members)
    return members[str(value)]

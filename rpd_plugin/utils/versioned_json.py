"""Reading JSON files that declare a `format_version`."""

import json
from pathlib import Path
from typing import Any

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.text_io import read_text

MAX_JSON_BYTES = 2**31


def read_versioned_json(path: Path, file_kind: str, max_version: int) -> dict[str, Any]:
    """Return the JSON object in `path`.

    Raises:
        UsageError: The file is not a JSON object with a `format_version` of at most `max_version`.
            The message describes the expected file by `file_kind`, such as "result".
    """
    text = read_text(path, MAX_JSON_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a {file_kind} file: {error}.") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(
            f"{path} is not a {file_kind} file: it has no format_version of 1 or more."
        )
    if version > max_version:
        raise UsageError(
            f"{path} has format_version {version}, from a later release; expected at most "
            f"{max_version}. Upgrade to read it."
        )
    return content

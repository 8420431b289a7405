"""Reading and validation of a list of class names."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rpd_plugin.datasets.wordnet import (
    disambiguate_imagenet_names,
    is_imagenet_class_list,
    resolve_synset_names,
)
from rpd_plugin.errors import UsageError
from rpd_plugin.utils.text_io import read_lines, read_text
from rpd_plugin.utils.yaml_io import read_yaml

MAX_CLASSES = 50_000
_WRAPPER_KEYS = ("id2label", "names", "classes", "labels")
_HEADING = re.compile(
    r".*:|(\W*(class(es)?|categor(y|ies)|labels?|names?|index|idx|id)_?)+\W*", re.IGNORECASE
)
_NUMBERED_LINE = re.compile(r"(\d+)(?:\s*[,;:|)]|\.?\s)\s*(.+)")


def validate_class_names(classes: Any) -> tuple[str, ...]:
    """Return `classes` as a tuple, with synset ids and ImageNet's repeated names resolved.

    Raises:
        UsageError: `classes` are not 2 to `MAX_CLASSES` unique, nonblank names in a fixed order.
    """
    if (
        isinstance(classes, str | Mapping)
        or not hasattr(classes, "__getitem__")
        or not all(isinstance(name, str) and name.strip() for name in classes)
    ):
        raise UsageError(
            f'classes must be a list of names, such as ["cat", "dog"]; got {classes!r:.100}.'
        )
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UsageError(f"there must be 2 to {MAX_CLASSES:,} classes; got {len(classes):,}.")
    names = resolve_synset_names(list(map(str, classes)))
    if len(set(names)) < len(names) and is_imagenet_class_list(names):
        names = disambiguate_imagenet_names(names)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"class names must be unique; {name!r} is listed {count} times.")
    return tuple(names)


def read_class_names(classes: Any) -> tuple[str, ...]:
    """Return the names of `read_classes(classes)`."""
    return tuple(read_classes(classes))


def read_classes(classes: Any) -> tuple[str, ...] | dict[str, Any]:
    """Return validated names, or a mapping from each to its prompts if `classes` gives those.

    Args:
        classes: A list, a mapping, a file, or a string such as "cat,dog".
    """
    if isinstance(classes, str) and "," in classes and not Path(classes).is_file():
        classes = [name.strip() for name in classes.split(",")]
    elif isinstance(classes, str | Path):
        classes = _read_class_file(Path(classes))
    if not isinstance(classes, Mapping):
        return validate_class_names(classes)
    if _has_prompts(classes):
        return dict(zip(validate_class_names(list(classes)), classes.values(), strict=True))
    return validate_class_names(_sort_by_index(classes))


def _has_prompts(mapping: Mapping[Any, Any]) -> bool:
    """Return whether `mapping` maps names to texts, and is no index or wrapper of class names."""
    if any(isinstance(mapping.get(key), list | dict) for key in _WRAPPER_KEYS):
        return False
    return not any(str(each).isdecimal() for item in mapping.items() for each in item)


def _read_class_file(path: Path) -> Any:
    """Return the list or the mapping in a JSON, YAML or text file."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path)
    text = read_text(path)
    if path.suffix.lower() != ".json" and not text.lstrip().startswith(("[", "{")):
        return _parse_lines(read_lines(path))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error


def _parse_lines(lines: list[str]) -> list[str]:
    """Return the name on each line, without headings, comments, numbers, bullets or quotes."""
    lines = [line for line in lines if not line.startswith("#")]
    # A later line that looks like a heading, such as "label", is a class.
    while lines and _HEADING.fullmatch(lines[0]):
        del lines[0]
    if len(lines) == 1:
        lines = lines[0].split(",")
    if all(line.startswith(("- ", "* ", "• ")) for line in lines):
        lines = [line[2:] for line in lines]
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    name_by_number = {int(match[1]): match[2] for match in matches}
    # In "1 star", "2 stars", "3 stars" the numbers are part of the names.
    are_distinct = len(set(name_by_number.values())) > 0.9 * len(lines)
    if are_distinct and len(name_by_number) == len(lines) and _are_indices(list(name_by_number)):
        lines = _sort_by_index(name_by_number)
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", line.strip(" \t,;")) for line in lines]


def _sort_by_index(mapping: Mapping[Any, Any]) -> Any:
    """Return the names in label order, from a mapping of indices to names or the reverse."""
    for key in _WRAPPER_KEYS:
        if isinstance(content := mapping.get(key), list | dict):
            return _sort_by_index(content) if isinstance(content, dict) else content
    for indices, names in ((mapping.keys(), mapping.values()), (mapping.values(), mapping.keys())):
        numbers = [int(index) for index in indices if str(index).isdecimal()]
        if len(numbers) == len(mapping) and _are_indices(numbers):
            ordered_names = [name for _, name in sorted(zip(numbers, names, strict=True))]
            # Keras lists each ImageNet class as [synset id, name].
            return [name[0] if isinstance(name, list) and name else name for name in ordered_names]
    raise UsageError(
        "a mapping of classes must pair each name with an index, consecutive from 0 or 1; "
        f"got {mapping!r:.100}."
    )


def _are_indices(numbers: list[int]) -> bool:
    """Return whether `numbers`, in any order, are consecutive from 0 or from 1."""
    return any(sorted(numbers) == list(range(start, start + len(numbers))) for start in (0, 1))

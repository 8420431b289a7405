"""Reading the YAML files that users write."""

from pathlib import Path
from typing import Any

import yaml

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.text_io import read_text

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 100_000  # after aliases are expanded


class _UniqueKeyLoader(yaml.SafeLoader):
    """A safe loader that rejects duplicate keys, of which PyYAML would silently use the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value!r} appears twice", key.start_mark
                    )
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[Any, Any]:
    """Return the nonempty mapping in a YAML file.

    Raises:
        UsageError: The file is malformed, is not a mapping, or exceeds a `MAX_YAML_*` limit.
    """
    text = read_text(path, MAX_YAML_BYTES)
    try:
        _check_yaml_limits(path, text)
        content = yaml.load(text, _UniqueKeyLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "not YAML")
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        hint += " Replace its no-break spaces with plain ones." if "\xa0" in text else ""
        raise UsageError(f"{path}{location}: {problem}.{hint}") from error
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{path} must contain a mapping, with lines of the form `key: value`.")
    return content


def _check_yaml_limits(path: Path, text: str) -> None:
    """Raise `UsageError` if `text` is too deep or expands too far, before it is constructed."""
    value_count = 0
    open_collections: list[tuple[str | None, int]] = []
    size_by_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text, _UniqueKeyLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            size_by_anchor[event.anchor] = (
                MAX_YAML_VALUES  # a recursive alias expands without bound
            )
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, initial_count = open_collections.pop()
            size_by_anchor[anchor] = value_count - initial_count
        value_count += (
            size_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        )
        if len(open_collections) > MAX_YAML_DEPTH or value_count > MAX_YAML_VALUES:
            raise UsageError(
                f"{path} exceeds the limit of {MAX_YAML_DEPTH} levels or "
                f"{MAX_YAML_VALUES:,} values."
            )

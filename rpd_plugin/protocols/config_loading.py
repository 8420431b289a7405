"""Merges a protocol's settings: its kind's file, its own file, its size, and then the caller's."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, get_args

import pydantic

from rpd_plugin import registry
from rpd_plugin.errors import UsageError, make_unknown_name_error, parse_choice
from rpd_plugin.protocols.config import (
    COMPONENT_KEYS,
    ComponentConfig,
    ProtocolConfig,
    RunSize,
    Task,
    list_bundled_protocols,
)
from rpd_plugin.utils.precision import PrecisionPolicy
from rpd_plugin.utils.threat_model import ThreatModel
from rpd_plugin.utils.yaml_io import read_yaml

_VALID_KEYS = {*ProtocolConfig.model_fields, "sizes"} - {"has_explicit_split_sizes"}
_LIST_KEYS = (*COMPONENT_KEYS, "datasets", "backbones", "seeds", "curve", "templates")
_PATH_KEYS = (*COMPONENT_KEYS, "datasets", "classes")
_SPLIT_SIZE_KEYS = {"train", "val", "test"}


def load_protocol_config(protocol: str | Path, overrides: Mapping[str, Any]) -> ProtocolConfig:
    """Return the configuration of a bundled protocol or a YAML file.

    Args:
        protocol: A bundled protocol's name, or a path.
        overrides: The caller's settings. Those that are None are ignored.

    Raises:
        UsageError: If a key or a value is invalid, or the settings contradict each other.
    """
    config = merge_protocol_settings(
        protocol, overrides, lambda config: _get_protocol_class(config).derive_defaults(config)
    )
    _get_protocol_class(config).validate_config(config)
    return config.model_copy(
        update={key: _remove_duplicates(key, getattr(config, key)) for key in _LIST_KEYS}
    )


def merge_protocol_settings(
    protocol: str | Path,
    overrides: Mapping[str, Any],
    derive_defaults: Callable[[ProtocolConfig], dict[str, Any]],
) -> ProtocolConfig:
    """Merge the settings as `load_protocol_config` does, without importing the protocol's class.

    `derive_defaults` stands for the method of that class.
    """
    file = _find_protocol_file(protocol)
    file_settings = _normalize_settings(read_yaml(file), file.parent)
    overrides = _normalize_settings(overrides)
    kinds = _list_choices("kind")
    if (kind := file_settings.setdefault("kind", file_settings.get("name"))) not in kinds:
        raise UsageError(f"{file} must say `kind:`, one of {', '.join(kinds)}.")
    kind_settings = _normalize_settings(read_yaml(list_bundled_protocols()[kind]))
    layers = [kind_settings | {"name": file.stem}, file_settings]
    size = (kind_settings | file_settings | overrides).get("size", "quick")
    merged: dict[str, Any] = {}
    for layer in layers:
        merged |= layer | layer.get("sizes", {}).get(size, {})
    merged.pop("sizes", None)

    merged = derive_defaults(_validate_settings(merged, file)) | merged
    file_config = _validate_settings(merged, file)
    for key in overrides.keys() & set(COMPONENT_KEYS):
        listed = getattr(file_config, key)
        overrides[key] = [each for item in overrides[key] for each in _select_listed(item, listed)]
    has_explicit_sizes = bool(_SPLIT_SIZE_KEYS & (file_settings.keys() | overrides.keys()))
    return _validate_settings(merged | overrides | {"has_explicit_split_sizes": has_explicit_sizes})


def _get_protocol_class(config: ProtocolConfig) -> Any:
    return registry.get_entry("protocol", config.kind).cls


def _find_protocol_file(protocol: str | Path) -> Path:
    bundled = list_bundled_protocols()
    file = bundled.get(str(protocol), Path(protocol))
    if file.is_file():
        return file
    if file.suffix:
        raise UsageError(f"there is no protocol file {file}. Check the path.")
    raise make_unknown_name_error("protocol", protocol, bundled)


def _list_choices(key: str) -> list[str]:
    """Return the valid values of the setting `key`, or an empty list if it is not enumerated."""
    if key == "kind":
        return [entry.name for entry in registry.list_entries("protocol")]
    return {
        "size": list(get_args(RunSize)),
        "task": list(get_args(Task)),
        "threat_model": list(ThreatModel),
        "precision": list(PrecisionPolicy),
    }.get(key, [])


def _select_listed(item: Any, listed: list[ComponentConfig]) -> list[Any]:
    """Return the `listed` components whose label, or else name, is `item`; by default `[item]`."""
    by_label = [component for component in listed if item == component.display_name]
    return by_label or [component for component in listed if item == component.name] or [item]


def _normalize_settings(settings: Any, directory: Path | None = None) -> dict[str, Any]:
    """Return `settings` with canonical keys and choices, lists, and paths from `directory`."""
    if not isinstance(settings, Mapping):
        raise UsageError(f"expected settings of the form `key: value`; got {settings!r}.")
    normalized: dict[str, Any] = {}
    for original_key, value in settings.items():
        key = str(original_key).strip().lower().replace("-", "_").replace(" ", "_")
        if key not in _VALID_KEYS:
            raise make_unknown_name_error("setting", original_key, _VALID_KEYS)
        if key in normalized:
            raise UsageError(f"the setting {key!r} appears twice.")
        if value is not None:
            normalized[key] = _normalize_value(key, value, directory)
    return normalized


def _normalize_value(key: str, value: Any, directory: Path | None) -> Any:
    """Return the canonical form of the `value` of the setting `key`."""
    if choices := _list_choices(key):
        return parse_choice(key.replace("_", " "), str(value).lower(), choices)
    if key == "sizes":
        by_size = value if isinstance(value, Mapping) else {"quick": value}
        return {
            _normalize_value("size", size, None): _normalize_settings(settings, directory)
            for size, settings in by_size.items()
        }
    if key in _LIST_KEYS:
        items = value if isinstance(value, list | tuple | range) else [value]
        value = [item for item in items if item is not None]
    if key == "classes" and isinstance(value, Mapping):  # its strings are prompts, not paths
        return value
    return _resolve_paths(value, directory) if directory and key in _PATH_KEYS else value


def _resolve_paths(value: Any, directory: Path) -> Any:
    """Return `value` with each string that names a path in `directory` joined to it."""
    if isinstance(value, list):
        return [_resolve_paths(item, directory) for item in value]
    if isinstance(value, Mapping):
        return {
            key: item if key in ("name", "label") else _resolve_paths(item, directory)
            for key, item in value.items()
        }
    if not isinstance(value, str) or not value.strip(".") or not (directory / value).exists():
        return value
    is_registered = any(
        entry.name == value
        for kind in ("detector", "attack", "dataset")
        for entry in registry.list_entries(kind)
    )
    is_path = (directory / value).is_dir() or "." in value
    return str(directory / value) if is_path and not is_registered else value


def _validate_settings(settings: dict[str, Any], file: Path | None = None) -> ProtocolConfig:
    """Return the model of `settings`, or raise `UsageError` for the first invalid one."""
    try:
        return ProtocolConfig(**settings)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        location = " ".join(str(part) for part in first["loc"] if not isinstance(part, int))
        problem = first["msg"].removeprefix("Input ").lower()
        prefix = f"{file}: " if file else ""
        raise UsageError(f"{prefix}{location}: {problem} (got {first['input']!r}).") from None


def _remove_duplicates(key: str, items: list[Any]) -> list[Any]:
    """Return `items` without repeats. Different components with one label are an error."""
    unique: dict[Hashable, Any] = {}
    for item in items:
        name: Hashable = item if isinstance(item, str | int) else id(item)
        if isinstance(item, ComponentConfig):
            name = item.display_name
        if unique.setdefault(name, item) is not item and unique[name] != item:
            raise UsageError(f"two of the {key} are labeled {name!r}. Give each its own label.")
    return list(unique.values())

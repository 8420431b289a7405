"""Digests of values, arrays and files, for cache keys and stored identities."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def hash_values(*parts: Any) -> str:
    """Return a hex digest of JSON values. Other objects are represented by their `repr`."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def hash_arrays(*arrays: Any) -> str:
    """Return a hex digest of the dtypes, shapes and values of NumPy arrays."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(f"{array.dtype.str}{array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:32]


def hash_file(path: Path) -> str:
    """Return a hex digest of the bytes of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_path(path: Path) -> str:
    """Return a hex digest of a file, or of the names and bytes of all files in a directory."""
    if path.is_file():
        return hash_file(path)
    digests = {}
    for file in filter(Path.is_file, path.rglob("*", recurse_symlinks=True)):
        with suppress(PermissionError, FileNotFoundError):  # no component can read it either
            digests[file.relative_to(path).as_posix()] = hash_file(file)
    return hash_values(digests)


def compute_component_digest(
    name: str, revision: int | str, config: Mapping[str, Any], directories: Sequence[Path] = ()
) -> str:
    """Return the stored identity of a configured detector or attack.

    Args:
        name: The registry name.
        revision: The declared version, or the source digest of a plugin that declares none.
        config: Option values. The content of the files and directories that they name counts.
        directories: As for `find_named_paths`.
    """
    canonical_config = dict(config)
    for key, value in config.items():
        paths = find_named_paths(value, directories)
        digests = list(map(hash_path, paths))
        if isinstance(value, str | Path) and len(paths) == 1 and paths[0].is_file():
            canonical_config[key] = digests[0]
        elif paths:
            canonical_config[key] = [value, digests]
    return hash_values(name, revision, canonical_config)


def find_named_paths(value: object, directories: Sequence[Path] = ()) -> list[Path]:
    """Return the existing paths that `value` names, at any depth of its lists and dictionaries.

    A relative path is tried in the working directory and in each of `directories`.
    """
    match value:
        case str() | Path() if str(value).strip("/"):  # "" and "/" are plain strings
            name = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for "~text")
            paths = (directory / name for directory in (Path(), *directories))
            return list(dict.fromkeys(path.resolve() for path in paths if path.exists()))
        case Mapping():
            return find_named_paths(sorted(value.items(), key=repr), directories)
        case set() | frozenset():
            return find_named_paths(sorted(value, key=repr), directories)
        case list() | tuple():
            return [path for item in value for path in find_named_paths(item, directories)]
    return []

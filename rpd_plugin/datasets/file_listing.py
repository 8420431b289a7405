"""Recursive listing of the files in a directory."""

from collections.abc import Iterator
from pathlib import Path


def iterate_files(
    directory: Path, *, include_hidden: bool = False, _ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the files below `directory`, in name order. Symbolic links are followed.

    A directory that cannot be listed is yielded itself, so that reading it reports the cause.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in _ancestors:  # a symlink cycle
        return
    try:
        paths = sorted(directory.iterdir())
    except OSError:
        yield directory
        return
    for path in paths:
        if _is_hidden(path) and not include_hidden:
            continue
        if path.is_dir():
            ancestors = _ancestors | {resolved_directory}
            yield from iterate_files(path, include_hidden=include_hidden, _ancestors=ancestors)
        else:
            yield path


def _is_hidden(path: Path) -> bool:
    """Return whether `path` is a dotfile or a macOS or Synology metadata directory."""
    return path.name.startswith((".", "__MACOSX", "@eaDir"))

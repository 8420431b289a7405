"""Atomic file writes."""

import logging
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

lazy import filelock

from rpd_plugin.errors import StorageError
from rpd_plugin.utils.hashing import hash_values

logger = logging.getLogger(__name__)

_LOCK_TIMEOUT_SECONDS = 60


def write_atomically(path: Path, *chunks: bytes) -> Path:
    """Write `chunks` to `path` through a temporary file, so that no reader sees partial content.

    Missing parent directories are created, and an existing file is replaced.

    Raises:
        StorageError: The directory is full or not writable.
    """
    with _write_temporary_file(path, chunks) as temporary_path:
        return temporary_path.replace(path)


def write_with_backup(path: Path, content: bytes) -> Path:
    """Write as `write_atomically` does, and keep different existing content as `STEM.old-N.EXT`.

    Concurrent writers of one `path` lose nothing. A JSON backup sorts after `path`, so the table
    of their directory shows the newer run.

    Raises:
        StorageError: The directory is full or not writable, or `path` is not a regular file.
    """
    lock = filelock.SoftFileLock(path.with_name(f".{path.name}.lock"), _LOCK_TIMEOUT_SECONDS)
    with _write_temporary_file(path, [content]) as temporary_path, lock:
        if path.exists() and not path.is_file():
            raise StorageError(f"cannot write {path}: it exists and is not a regular file.")
        if path.exists() and path.read_bytes() != content:
            backups = (path.with_stem(f"{path.stem}.old-{number}") for number in count(1))
            backup = next(backup for backup in backups if not os.path.lexists(backup))
            logger.info("Renamed the previous %s to %s", path, path.rename(backup))
        return temporary_path.replace(path)


@contextmanager
def _write_temporary_file(path: Path, chunks: Sequence[bytes]) -> Iterator[Path]:
    """Yield a synced file of `chunks` beside `path`. Any `OSError` becomes a `StorageError`."""
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    except OSError as error:
        raise make_storage_error(path, error) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def require_writable(directory: Path) -> None:
    """Create `directory` if needed, and raise `StorageError` if a test write to it fails."""
    probe_path = directory / f".{uuid.uuid4().hex}"
    write_atomically(probe_path, b"probe")
    probe_path.unlink()


def make_storage_error(path: Path, error: OSError) -> StorageError:
    """Return the user-facing error for the `error` raised while writing `path`."""
    return StorageError(
        f"cannot write in {path.parent}: {error.strerror or error}. Free some space or choose "
        "another directory, then run the command again; finished work is kept."
    )


def sanitize_file_name(name: str) -> str:
    """Return a safe file name of at most 60 characters that differs for different `name`s.

    A name of letters, digits, "_" and "-" is unchanged. In any other, "_" replaces the unsafe
    characters, and a digest of the name is appended.
    """
    if re.fullmatch(r"[\w-]{1,60}", name):
        return name
    return f"{re.sub(r'[^\w-]+', '_', name)[-51:]}-{hash_values(name)[:8]}"

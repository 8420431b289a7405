"""Checksummed cache entries that are written atomically and shared between processes.

An entry is its SHA-256 followed by a safetensors file. A damaged entry counts as missing.
"""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import platformdirs
import safetensors.numpy

from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.write_queue import WriteQueue
from rpd_plugin.errors import StorageError
from rpd_plugin.utils.atomic_io import make_storage_error, sanitize_file_name, write_atomically

_ENTRIES_DIRECTORY = "entries"
_ENTRY_FILE_PATTERN = re.compile(r"[a-z]+-[0-9a-f]{32}\.rpd(\.lock|\.[0-9a-f]{32}\.tmp)?")
_METADATA_ARRAY = "__metadata_json__"
_CHECKSUM_BYTES = 32


def get_default_cache_directory() -> Path:
    """Return `$RPD_CACHE_DIR`, or else the platform's user cache directory."""
    return Path(os.environ.get("RPD_CACHE_DIR") or platformdirs.user_cache_dir("rpd_plugin"))


@dataclass
class CacheEntry:
    """Named arrays, and metadata made of JSON values."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)

    def get_fields(self) -> dict[str, Any]:
        """Return the arrays and the metadata in one mapping."""
        return self.arrays | self.metadata


@dataclass(frozen=True)
class CacheDirectory:
    """The entry files of one dataset and backbone."""

    dataset: str
    backbone: str
    files: list[Path]


class CacheMissError(StorageError):
    """An entry is missing or damaged. The executor responds by running its stage again."""

    def __init__(self, key: CacheKey) -> None:
        super().__init__(f"the cache entry {key.kind}-{key.digest} is missing or damaged.")
        self.key = key


class LockUnavailableError(Exception):
    """Another process holds the lock."""


class CacheStore:
    """The entries under the directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = Path(root)
        self._damaged_keys: set[CacheKey] = set()
        self._queue: WriteQueue | None = None

    def __contains__(self, key: CacheKey) -> bool:
        """Return whether the entry is queued, or its file exists and is not known as damaged."""
        if self._get_queued_payload(key) is not None:
            return True
        return key not in self._damaged_keys and self._get_path(key).is_file()

    @contextmanager
    def use_queue(self, queue: WriteQueue) -> Iterator[None]:
        """Make `save` write through `queue`, which the stores of one `root` must share."""
        previous_queue, self._queue = self._queue, queue
        try:
            yield
        finally:
            self._queue = previous_queue

    def load(self, key: CacheKey) -> CacheEntry:
        """Return the entry, or raise `CacheMissError` if it is missing or damaged."""
        payload = self._get_queued_payload(key) or self._read_payload(key)
        arrays = safetensors.numpy.load(payload)
        return CacheEntry(arrays, json.loads(arrays.pop(_METADATA_ARRAY).tobytes()))

    def save(self, key: CacheKey, entry: CacheEntry) -> None:
        """Write `entry` atomically, replacing any earlier one."""
        arrays = {name: np.asarray(array, order="C") for name, array in entry.arrays.items()}
        arrays[_METADATA_ARRAY] = np.frombuffer(json.dumps(entry.metadata).encode(), np.uint8)
        payload = safetensors.numpy.save(arrays)
        if self._queue is None:
            _write_entry_file(self._get_path(key), payload)
        else:
            self._queue.submit(self._get_path(key), payload, _write_entry_file)
        self._damaged_keys.discard(key)

    @contextmanager
    def lock(self, key: CacheKey, *, wait: bool = True) -> Iterator[None]:
        """Hold the lock of `key`. The operating system releases it if this process dies.

        Raises:
            LockUnavailableError: If `wait` is false and another process holds the lock.
        """
        path = self._get_path(key).with_suffix(".rpd.lock")
        queue = self._queue
        lock = (queue and queue.reclaim_lock(path)) or self._acquire_lock(path, wait)
        try:
            yield
        finally:
            if queue is None:
                lock.close()
            else:
                queue.release_after_writes(path, lock)

    def get_free_bytes(self) -> int:
        """Return the free space on the file system of `root`, which need not exist yet."""
        root = self.root.absolute()
        return shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free

    def list_directories(self) -> list[CacheDirectory]:
        """Return the files that a store wrote under `root`, and no others."""
        directories = []
        for path in sorted((self.root / _ENTRIES_DIRECTORY).glob("*/*")):
            if path.is_dir() and not (path.is_symlink() or path.parent.is_symlink()):
                files = [
                    file
                    for file in path.iterdir()
                    if _ENTRY_FILE_PATTERN.fullmatch(file.name) and file.is_file()
                ]
                directories.append(CacheDirectory(path.parent.name, path.name, files))
        return [directory for directory in directories if directory.files]

    def _get_queued_payload(self, key: CacheKey) -> bytes | None:
        return None if self._queue is None else self._queue.get_payload(self._get_path(key))

    def _read_payload(self, key: CacheKey) -> bytes:
        """Return the entry's file without its checksum, or raise `CacheMissError`."""
        try:
            with self._get_path(key).open("rb") as file:
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        except FileNotFoundError, NotADirectoryError:
            raise CacheMissError(key) from None
        except OSError as error:
            if error.errno != errno.ESTALE:  # on NFS, another node has replaced the file
                raise
            raise CacheMissError(key) from None
        if hashlib.sha256(payload).digest() != checksum:
            self._damaged_keys.add(key)
            raise CacheMissError(key)
        return payload

    def _acquire_lock(self, path: Path, wait: bool) -> ExitStack:
        """Lock the file `path`, and return the object whose `close` releases it."""
        try:
            return _lock_file(path, wait=False)
        except LockUnavailableError:
            if not wait:
                raise
        if self._queue is not None:
            self._queue.flush()  # the other process may be waiting for a lock that the queue holds
        return _lock_file(path, wait=True)

    def _get_path(self, key: CacheKey) -> Path:
        return self.root.joinpath(
            _ENTRIES_DIRECTORY,
            sanitize_file_name(key.dataset),
            sanitize_file_name(key.backbone),
            f"{key.kind}-{key.digest}.rpd",
        )


def _write_entry_file(path: Path, payload: bytes) -> None:
    write_atomically(path, hashlib.sha256(payload).digest(), payload)


def _lock_file(path: Path, *, wait: bool) -> ExitStack:
    """Lock the file `path`, or raise `LockUnavailableError` if it is locked and `wait` is false."""
    stack = ExitStack()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(filelock.FileLock(path, timeout=-1 if wait else 0))
    except filelock.Timeout:
        raise LockUnavailableError from None
    except OSError as error:
        raise make_storage_error(path, error) from error
    # Removing the file halves the file count. It can admit two processes at once, which only
    # duplicates work, since writes are atomic.
    stack.enter_context(suppress(OSError))
    stack.callback(path.unlink)
    return stack

"""Writes cache entries in a background thread, so that the device does not wait for the disk."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

MAX_PENDING_BYTES = 2**28


class _PendingWrite(NamedTuple):
    path: Path
    payload: bytes
    future: Future[None]


class WriteQueue:
    """Writes files in submission order, so a crash leaves a prefix of them, as without a queue.

    A lock is held until the files that were submitted under it are written. All methods must be
    called from one thread. Any of them may raise the error of an earlier write.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rpd-cache")
        self._writes: deque[_PendingWrite] = deque()
        self._locks: dict[Path, tuple[ExitStack, Future[None]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._thread.shutdown()  # finished work is kept after an error or an interrupt too
            if exception_type is None:
                self.flush()
        finally:
            for lock, _future in self._locks.values():
                lock.close()

    def submit(self, path: Path, payload: bytes, write: Callable[[Path, bytes], None]) -> None:
        """Queue `write(path, payload)`. It blocks while `MAX_PENDING_BYTES` are exceeded."""
        self._writes.append(_PendingWrite(path, payload, self._thread.submit(write, path, payload)))
        while self._writes and (
            self._writes[0].future.done()
            or sum(len(each.payload) for each in self._writes) > MAX_PENDING_BYTES
        ):
            self._complete_oldest_write()

    def get_payload(self, path: Path) -> bytes | None:
        """Return the latest content of `path` that is still in the queue, if any."""
        return next((each.payload for each in reversed(self._writes) if each.path == path), None)

    def release_after_writes(self, path: Path, lock: ExitStack) -> None:
        """Close `lock`, which holds the lock file `path`, once the queued files are written."""
        if self._writes:
            self._locks[path] = lock, self._writes[-1].future
        else:
            lock.close()

    def reclaim_lock(self, path: Path) -> ExitStack | None:
        """Cancel the release of the lock file `path` and return its lock, if it is still held."""
        return self._locks.pop(path)[0] if path in self._locks else None

    def flush(self) -> None:
        """Wait until all files are written, and release the locks that waited for them."""
        while self._writes:
            self._complete_oldest_write()

    def _complete_oldest_write(self) -> None:
        future = self._writes.popleft().future
        try:
            future.result()
        finally:
            for path in [path for path, (_, last) in self._locks.items() if last is future]:
                self._locks.pop(path)[0].close()

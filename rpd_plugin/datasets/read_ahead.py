"""Parallel decoding of image files, with memory bounded in pixels."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rpd_plugin.datasets.color_conversion import MAX_PIXELS
from rpd_plugin.datasets.image_io import read_pixel_count

_MAX_THREADS = 8


def submit_image_files[File: Path | bytes, Result](
    decode: Callable[[File], Result], paths: Iterable[File]
) -> Iterator[tuple[File, Future[Result]]]:
    """Yield each path, or file content, with the future of `decode(path)`, in order.

    Threads decode the next few files. Together with the file that was yielded last, they have at
    most `MAX_PIXELS` pixels.
    """
    thread_count = min(_MAX_THREADS, os.process_cpu_count() or 1)
    pending: deque[tuple[File, Future[Result]]] = deque()
    pixel_counts: deque[int] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for path in paths:
            pixel_counts.append(read_pixel_count(path))
            while pending and (len(pending) > 2 * thread_count or sum(pixel_counts) > MAX_PIXELS):
                yield pending.popleft()
                pixel_counts.popleft()
            pending.append((path, executor.submit(decode, path)))
        while pending:
            yield pending.popleft()

"""Decodes the image files of the next task while the current task computes."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from rpd_plugin.execution.sharding import Shard

_MAX_THREADS = 8
_MAX_PIXELS = 2**28  # three bytes each


class ShardPrefetcher:
    """Sets `Shard.prefetched_images` for files. Other sources may not be thread-safe."""

    def __init__(self) -> None:
        thread_count = min(_MAX_THREADS, os.process_cpu_count() or 1)
        self._threads = ThreadPoolExecutor(thread_count, thread_name_prefix="rpd-decode")
        self._shards: set[Shard] = set()

    def set_shards(self, shards: Iterable[Shard]) -> None:
        """Start decoding the first of `shards` that fit in `_MAX_PIXELS`, and free all others."""
        selected, pixel_count = [], 0
        for shard in dict.fromkeys(shards):
            pixel_count += len(shard) * shard.image_size[0] * shard.image_size[1]
            if shard.has_image_files and pixel_count <= _MAX_PIXELS:
                selected.append(shard)
        for shard in self._shards.difference(selected):
            while shard.prefetched_images:
                shard.prefetched_images.pop().cancel()
        for shard in selected:
            if shard not in self._shards:
                shard.prefetched_images.extend(
                    self._threads.submit(shard.load_image, row) for row in range(len(shard))
                )
        self._shards = set(selected)

    def close(self) -> None:
        """Free the decoded images and stop the threads."""
        self.set_shards([])
        self._threads.shutdown()

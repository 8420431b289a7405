"""Splitting work into batches that fit in memory."""

import math
from collections.abc import Callable

import torch

MAX_PIXELS_PER_BATCH = 2**24


def limit_batch_size(max_batch_size: int, pixels_per_image: int) -> int:
    """Return `max_batch_size`, reduced to fit `MAX_PIXELS_PER_BATCH` but at least 1."""
    return max(1, min(max_batch_size, MAX_PIXELS_PER_BATCH // pixels_per_image))


def split_evenly(item_count: int, max_batch_size: int) -> list[slice]:
    """Return the minimum number of near-equal slices of at most `max_batch_size` items."""
    batch_count = math.ceil(item_count / max_batch_size)
    return [
        slice(item_count * index // batch_count, item_count * (index + 1) // batch_count)
        for index in range(batch_count)
    ]


def map_batches[Result](
    function: Callable[[slice], Result], item_count: int, max_batch_size: int
) -> list[Result]:
    """Return the results of `function` on consecutive slices that cover `item_count` items.

    A slice that runs out of GPU memory is halved and retried, down to one item.
    """
    pending_batches = split_evenly(item_count, max_batch_size)[::-1]
    results = []
    while pending_batches:
        batch = pending_batches.pop()
        try:
            results.append(function(batch))
        except torch.cuda.OutOfMemoryError:
            if batch.stop - batch.start == 1:
                raise
            middle = (batch.start + batch.stop) // 2
            pending_batches += [slice(middle, batch.stop), slice(batch.start, middle)]
    return results

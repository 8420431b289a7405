"""Garbage collector settings for commands that hold no tensors."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATION_THRESHOLD = 300_000


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Collect cycles less often: imports and figures allocate millions of live objects.

    A command that runs a model must not use this, because a cycle can hold a large tensor.
    """
    original_thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*original_thresholds)

"""Selects the batches of an attack whose images finish after different numbers of steps."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

POLL_INTERVAL = 5  # the steps between two synchronizations of an asynchronous device
_MIN_PADDED_SIZE = 16


def is_asynchronous(device: torch.device) -> bool:
    """Return whether reading a value from `device` makes the host wait for its queued kernels."""
    return device.type != "cpu"


def iterate_active_batches(
    get_finished: Callable[[], Tensor], max_steps: int, batch_size: int | None
) -> Iterator[tuple[Tensor, int]]:
    """Yield the indices of the first unfinished images, and the number of steps to take on them.

    Waiting images replace those that finish. On an asynchronous device, a batch is kept for
    `POLL_INTERVAL` steps, and is padded with finished images to one of a few sizes so that CUDA
    graphs are reused. A step must therefore leave a finished image unchanged.

    Args:
        get_finished: Returns a mask of shape (N,), which is all false before the first step.
        max_steps: The number of steps after which every image is finished.
        batch_size: The maximum number of indices, or None for N.
    """
    is_finished = get_finished()
    full_size = size = min(len(is_finished), batch_size or len(is_finished))
    is_padded = is_asynchronous(is_finished.device)
    step_count = min(max_steps, POLL_INTERVAL) if is_padded else 1
    max_rounds = math.ceil(len(is_finished) / full_size) * math.ceil(max_steps / step_count)
    for round_index in range(max_rounds):
        if round_index:
            is_finished = get_finished()
            if not (size := min(full_size, int((~is_finished).sum()))):
                return
            if is_padded:
                size = min(full_size, max(_MIN_PADDED_SIZE, 1 << (size - 1).bit_length()))
        yield is_finished.byte().argsort(stable=True)[:size], step_count

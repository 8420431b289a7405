"""Shows the progress and the remaining time of a run on stderr."""

import sys
import time
from collections.abc import Callable

from tqdm import tqdm

# Takes the finished work, the total work, and a description of the current task.
type ProgressCallback = Callable[[float, float, str], None]

_LOG_INTERVAL_SECONDS = 30
_MIN_FRACTION_FOR_ESTIMATE = 0.05  # before this, loading and compilation dominate the rate


class ProgressBar:
    """A `ProgressCallback` that draws a bar on a terminal, or else logs a line periodically."""

    def __init__(self) -> None:
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = tqdm(
            total=1,
            bar_format="{percentage:3.0f}%|{bar:24}| {desc}",
            disable=None,  # unless stderr is a terminal
            miniters=0,
            delay=1,
            leave=False,
        )

    def __call__(self, finished: float, total: float, description: str) -> None:
        fraction, now = min(1.0, finished / max(total, 1e-9)), time.monotonic()
        if fraction >= _MIN_FRACTION_FOR_ESTIMATE:
            remaining_seconds = (now - self._start_time) * (1 / fraction - 1)
            description = f"{tqdm.format_interval(remaining_seconds)} left, {description}"
        if not self._bar.disable:
            self._bar.set_description_str(description, refresh=False)
            self._bar.update(fraction - self._bar.n)
        elif fraction and now > self._last_log_time + _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print(f"{fraction:4.0%} {description}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()

"""Progress reporting for the commands that score image files."""

from collections.abc import Iterable, Iterator
from contextlib import closing

lazy from rpd_plugin.execution.progress import ProgressBar


def track_progress[Item](items: Iterable[Item], item_count: int) -> Iterator[Item]:
    """Yield `items`, and report on stderr how many of `item_count` have been consumed."""
    with closing(ProgressBar()) as progress_bar:
        for completed_count, item in enumerate(items, 1):
            yield item
            progress_bar(completed_count, item_count, "scoring")

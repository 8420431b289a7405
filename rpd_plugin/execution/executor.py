"""Runs the tasks of plans. Any number of processes can run the same plans over one cache.

Each process takes the tasks that no other has locked, and then waits for the rest. The locks of a
dead process are released, so this one mechanism shares work, resumes, and survives a lost worker.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from itertools import zip_longest

from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheMissError, LockUnavailableError
from rpd_plugin.cache.write_queue import WriteQueue
from rpd_plugin.errors import StorageError
from rpd_plugin.execution.prefetching import ShardPrefetcher
from rpd_plugin.execution.progress import ProgressCallback
from rpd_plugin.execution.shard_groups import group_shard_tasks
from rpd_plugin.execution.tasks import Plan, Task, TaskCost

logger = logging.getLogger(__name__)

_MAX_MISSES_PER_ENTRY = 3
_LARGE_RUN_BYTES = 5e9


def list_pending_tasks(plans: Sequence[Plan]) -> list[list[tuple[Task, TaskCost]]]:
    """Return the tasks that are not done with their costs, merging the lists of all `plans`."""
    return [
        [(task, task.estimate_cost()) for tasks in step for task in tasks if _is_pending(task)]
        for step in zip_longest(*plans, fillvalue=[])
    ]


def execute_plans[Result](
    plans: Sequence[Plan], report_progress: ProgressCallback, load_result: Callable[[], Result]
) -> Result:
    """Run the pending tasks and return `load_result()`.

    If an entry turns out to be missing or damaged, its task is pending again and is rerun.
    """
    miss_counts: Counter[CacheKey] = Counter()
    while True:
        try:
            Executor(plans, report_progress).run()
            return load_result()
        except CacheMissError as error:
            miss_counts[error.key] += 1
            if miss_counts[error.key] == _MAX_MISSES_PER_ENTRY:
                raise


class Executor:
    """One pass over the tasks of `plans` that are pending when it is constructed."""

    def __init__(self, plans: Sequence[Plan], report_progress: ProgressCallback) -> None:
        self._steps = list_pending_tasks([list(map(group_shard_tasks, plan)) for plan in plans])
        self._report_progress = report_progress
        self._total_weight = sum(cost.weight for step in self._steps for _, cost in step)
        self._finished_weight = 0.0

    def run(self) -> None:
        """Run each task, or wait until another process has."""
        self._validate_disk_space()
        for step in self._steps:
            with ExitStack() as stack:
                queue = stack.enter_context(WriteQueue())
                for store in {task.pipeline.context.get_store() for task, _ in step}:
                    stack.enter_context(store.use_queue(queue))
                self._run_step(step, stack.enter_context(closing(ShardPrefetcher())))

    def _run_step(self, step: list[tuple[Task, TaskCost]], prefetcher: ShardPrefetcher) -> None:
        """Run the tasks of `step` that are not locked, and then wait for each of the others."""
        locked = []
        for index, (task, cost) in enumerate(step):
            prefetcher.set_shards(
                shard for each, _ in step[index : index + 2] for shard in each.list_input_shards()
            )
            if not self._try_task(task, cost, False):
                locked.append((task, cost))
        for task, cost in locked:
            self._try_task(task, cost, True)

    def _validate_disk_space(self) -> None:
        """Raise `StorageError` if the tasks' entries will not fit, and announce a large size."""
        tasks = [(task, cost) for step in self._steps for task, cost in step]
        if not (required_bytes := sum(cost.disk_bytes for _, cost in tasks)):
            return
        pipeline = tasks[0][0].pipeline
        store = pipeline.context.get_store()
        message = f"this run adds about {required_bytes / 1e9:.1f} GB to the cache in {store.root}"
        if pipeline.features.reads_pixels and not pipeline.context.spec.threat_model.is_quantized:
            message += " (with float images, since a detector has `reads_pixels = True`)"
        if required_bytes > (free_bytes := store.get_free_bytes()):
            raise StorageError(
                f"{message}, which has {free_bytes / 1e9:.1f} GB free. Use fewer or smaller "
                "images, free some space, or choose another --cache-dir."
            )
        if required_bytes > _LARGE_RUN_BYTES:
            logger.warning("Note: %s.", message)

    def _try_task(self, task: Task, cost: TaskCost, wait: bool) -> bool:
        """Run `task` unless it is done. Return false if it is locked and `wait` is false."""
        if task.is_done():  # by another process, which has reported its progress
            return True
        try:
            with _lock_task(task, wait):
                if not task.is_done():
                    with self._track_progress(task, cost):
                        task.run()
        except LockUnavailableError:
            return False
        return True

    @contextmanager
    def _track_progress(self, task: Task, cost: TaskCost) -> Iterator[None]:
        """Report progress at each encoder pass of the block, and at its end."""
        counters, pass_count = task.pipeline.list_pass_counters(), 0

        def count_passes(image_count: int) -> None:
            nonlocal pass_count
            pass_count += image_count
            fraction = min(1.0, pass_count / max(1.0, cost.passes))
            finished_weight = self._finished_weight + fraction * cost.weight
            self._report_progress(finished_weight, self._total_weight, task.describe())

        for counter in counters:
            counter.on_encode = count_passes
        try:
            yield
        finally:
            for counter in counters:
                counter.on_encode = None
        self._finished_weight += cost.weight
        self._report_progress(self._finished_weight, self._total_weight, task.describe())


def _is_pending(task: Task) -> bool:
    """Return whether `task` is not done, as is the case while one of its inputs is missing."""
    try:
        return not task.is_done()
    except CacheMissError:
        return True


def _lock_task(task: Task, wait: bool) -> AbstractContextManager[None]:
    """Return the lock of `task`. Work that no other process can use needs none."""
    context = task.pipeline.context
    if not (keys := task.list_shared_keys()):
        return nullcontext()
    return context.get_store().lock(context.keys.make_lock_key(*keys), wait=wait)

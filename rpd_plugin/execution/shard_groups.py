"""Merges the tasks of one attack, so that its batches span shards and splits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rpd_plugin.attacks import scheduling
from rpd_plugin.attacks.runner import BATCHES_PER_POOL
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.execution.sharding import Shard
from rpd_plugin.execution.tasks import ShardTask, Task, TaskCost, run_shard_tasks

_MAX_PIXELS_PER_GROUP = 2**26


@dataclass(frozen=True)
class ShardGroupTask(Task):
    """Runs `members`, which have one attack and one image size, under one lock."""

    kind = ShardTask.kind

    members: Sequence[ShardTask]

    def describe(self) -> str:
        return self.members[0].describe()

    def list_shared_keys(self) -> list[CacheKey]:
        return [key for member in self.members for key in member.list_shared_keys()]

    def is_done(self) -> bool:
        return all(member.is_done() for member in self.members)

    def estimate_cost(self) -> TaskCost:
        costs = [member.estimate_cost() for member in self.members]
        return TaskCost(
            steps=sum(cost.steps for cost in costs),
            step_precision=max(costs, key=lambda cost: cost.steps).step_precision,
            forward_passes=sum(cost.forward_passes for cost in costs),
            disk_bytes=sum(cost.disk_bytes for cost in costs),
        )

    def list_input_shards(self) -> Sequence[Shard]:
        return [shard for member in self.members for shard in member.list_input_shards()]

    def run(self) -> None:
        run_shard_tasks([member for member in self.members if not member.is_done()])


def group_shard_tasks(tasks: Sequence[Task]) -> list[Task]:
    """Return the independent `tasks` of one plan, with the attacks on a GPU merged into groups.

    The groups depend only on the plan, so any number of workers computes the same batches. On a
    CPU one shard fills a batch, so nothing is merged.
    """
    other_tasks, mergeable_tasks = [], defaultdict(list)
    for task in tasks:
        is_on_gpu = scheduling.is_asynchronous(task.pipeline.context.device)
        if is_on_gpu and isinstance(task, ShardTask) and task.image_set.attack:
            mergeable_tasks[task.image_set.attack, task.shard.image_size].append(task)
        else:
            other_tasks.append(task)
    return other_tasks + [
        ShardGroupTask(members[0].pipeline, members)
        for similar_tasks in mergeable_tasks.values()
        for members in _partition_tasks(similar_tasks)
    ]


def _partition_tasks(tasks: Sequence[ShardTask]) -> list[list[ShardTask]]:
    """Split `tasks` into consecutive groups that each fill `BATCHES_PER_POOL` batches."""
    context = tasks[0].pipeline.context
    min_image_count = min(
        BATCHES_PER_POOL * context.backbone.batch_size,
        _MAX_PIXELS_PER_GROUP / math.prod(tasks[0].shard.image_size),
    )
    groups: list[list[ShardTask]] = []
    image_count = math.inf
    for task in tasks:
        if image_count >= min_image_count:
            groups.append([])
            image_count = 0
        groups[-1].append(task)
        image_count += len(context.select_rows(task.shard, task.image_set.attack))
    return groups

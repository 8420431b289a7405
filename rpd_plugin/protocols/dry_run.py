"""Estimates the work, time and disk space that a run needs."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from rpd_plugin.cache.store import CacheStore
from rpd_plugin.execution.executor import list_pending_tasks
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.sharding import ProcessedShard
from rpd_plugin.execution.tasks import Plan
from rpd_plugin.models.model_set import compute_logits
from rpd_plugin.protocols.request import RunRequest
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.image_tensors import array_to_images
from rpd_plugin.utils.precision import Precision


@dataclass
class RunCostEstimate:
    """The field names are the keys of `--dry-run --format json`.

    Attributes:
        tasks: The number of tasks, by kind.
        to_do: The number of those that are not cached.
        passes: Their encoder passes, by kind.
        seconds: Their time on one device.
        disk: The bytes that they add to the cache.
        free: The free bytes on the cache's file system.
    """

    tasks: Counter[str] = field(default_factory=Counter)
    to_do: Counter[str] = field(default_factory=Counter)
    passes: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    disk: float = 0
    free: int = 0


def estimate_run_cost(request: RunRequest) -> RunCostEstimate:
    """Return the cost of the tasks of `request` that are not cached, and run none of them."""
    plans = [protocol.plan_tasks() for protocol in request.create_protocols()]
    return estimate_plan_cost(request, plans)


def estimate_plan_cost(request: RunRequest, plans: Sequence[Plan]) -> RunCostEstimate:
    """Return the cost of the pending tasks of `plans`, with the cache and packs of `request`."""
    replace(request, export_pack_file=None).prepare_packs(plans)
    pipelines: dict[str, Pipeline] = {}  # one for each backbone, which is timed once
    measure_seconds = cache(_measure_seconds_per_image)
    estimate = RunCostEstimate(
        Counter(task.kind for plan in plans for step in plan for task in step if task.kind)
    )
    for step in list_pending_tasks(plans):
        for task, cost in step:
            if task.kind is None:
                continue
            estimate.to_do[task.kind] += 1
            estimate.passes[task.kind] = estimate.passes.get(task.kind, 0) + cost.passes
            estimate.disk += cost.disk_bytes
            pipeline = pipelines.setdefault(task.pipeline.context.spec.backbone, task.pipeline)
            for count, precision in (
                (cost.steps, cost.step_precision),
                (cost.forward_passes, None),
            ):
                estimate.seconds += count and count * measure_seconds(pipeline, precision)
    estimate.free = CacheStore(request.runtime.cache_dir).get_free_bytes()
    return estimate


@torch.no_grad()
def _measure_seconds_per_image(pipeline: Pipeline, step_precision: Precision | None) -> float:
    """Time a warm gradient step in `step_precision`, or for None a float32 forward pass."""
    context = pipeline.context
    shard = ProcessedShard.from_clean(context.shards["train"][0])
    images = array_to_images(
        shard.pixels[: pipeline.features.get_batch_size(shard)], context.device
    )
    images = context.resize_for_threat_model(images)
    for _ in range(2):
        start_time = time.perf_counter()
        if step_precision is None:
            context.backbone.encode(images).embedding.cpu()
        else:
            classify = partial(compute_logits, context.models.victim, precision=step_precision)
            compute_gradient(classify, images).cpu()
    return (time.perf_counter() - start_time) / len(images)

"""Runs the selected benchmarks for each backbone and image size."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from rpd_plugin.bench.benchmarks import BENCHMARKS
from rpd_plugin.bench.context import BenchmarkContext
from rpd_plugin.bench.records import BenchmarkProvenance, BenchmarkResults, BenchmarkRow
from rpd_plugin.errors import UsageError, parse_choice
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.protocols.config import DEFAULT_BACKBONE
from rpd_plugin.utils.devices import describe_device, resolve_device
from rpd_plugin.utils.precision import PrecisionPolicy

logger = logging.getLogger(__name__)

_MIN_IMAGE_SIZE = 8
_MAX_IMAGE_SIZE = 2048


def run_benchmarks(
    benchmark_names: Sequence[str] = ("attack",),
    backbones: Sequence[str] = (DEFAULT_BACKBONE,),
    image_sizes: Sequence[int] = (32, 224),
    repeat_count: int = 3,
    random_weights: bool = False,
    device: str | None = None,
    precisions: Sequence[str] = ("auto", "low"),
) -> BenchmarkResults:
    """Run each benchmark on each backbone at each image size, and return all rows.

    Args:
        benchmark_names: Keys of `BENCHMARKS`.
        backbones: Backbone names, as for `--backbone`.
        image_sizes: Side lengths of the square input images, in pixels.
        repeat_count: The number of timed runs of each implementation.
        random_weights: Whether to use each backbone's architecture without its weights.
        device: A torch device name. The default is CUDA if available.
        precisions: Values of `--precision`. Each gets its own rows.

    Raises:
        UsageError: A name is unknown, or a number is out of range.
    """
    _validate_arguments(benchmark_names, image_sizes, repeat_count)
    policies = [parse_choice("precision", name, PrecisionPolicy) for name in precisions]
    resolved_device = resolve_device(device)
    if random_weights:
        backbones = [f"{name.partition(':')[0]}:random" for name in backbones]
    rows: list[BenchmarkRow] = []
    for backbone_name in backbones:
        backbone = get_shared_backbone(backbone_name, resolved_device)
        for image_size in image_sizes:
            with tempfile.TemporaryDirectory(prefix="rpd-") as work_directory:
                context = BenchmarkContext(
                    backbone, image_size, repeat_count, policies, Path(work_directory)
                )
                for name in benchmark_names:
                    logger.info("Timing %s on %s at %d px.", name, backbone_name, image_size)
                    rows.extend(BENCHMARKS[name](context))
    provenance = BenchmarkProvenance(
        device=describe_device(resolved_device),
        torch_version=str(torch.__version__),
        repeat_count=repeat_count,
    )
    return BenchmarkResults(rows=rows, provenance=provenance)


def _validate_arguments(
    benchmark_names: Sequence[str], image_sizes: Sequence[int], repeat_count: int
) -> None:
    """Raise `UsageError` if a benchmark name is unknown or a number is out of range."""
    for name in benchmark_names:
        parse_choice("part", name, BENCHMARKS)
    if repeat_count < 1:
        raise UsageError(f"--repeats must be at least 1; got {repeat_count}.")
    for image_size in image_sizes:
        if not _MIN_IMAGE_SIZE <= image_size <= _MAX_IMAGE_SIZE:
            raise UsageError(
                f"--pixels must be from {_MIN_IMAGE_SIZE} to {_MAX_IMAGE_SIZE}; got {image_size}."
            )

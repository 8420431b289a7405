"""Time and memory measurement. Runs are interleaved, so system load affects both sides equally."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import psutil
import torch

from rpd_plugin.bench.records import Comparison, Measurement
from rpd_plugin.models.open_clip.optimized import float8, int8
from rpd_plugin.models.open_clip.optimized.onednn_linear import apply_linear
from rpd_plugin.models.optimized_backbone import HALF_DTYPES
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.precision import Precision

_MEMORY_POLL_SECONDS = 0.05
_MATMUL_REPEAT_COUNT = 8


class Workload(NamedTuple):
    """A function to time, and the number of images that one call processes."""

    function: Callable[[], object]
    image_count: int


class _Sample(NamedTuple):
    """The duration and peak memory of one call."""

    seconds: float
    peak_bytes: int


def compare_workloads(
    baseline: Workload, candidates: Sequence[Workload], device: torch.device, repeat_count: int
) -> list[Comparison]:
    """Time all workloads in turn, `repeat_count` times each. The caller warms them up."""
    rounds = [
        [_measure_call(workload.function, device) for workload in (baseline, *candidates)]
        for _ in range(repeat_count)
    ]
    baseline_samples, *sample_lists = zip(*rounds, strict=True)
    return [
        _compare_samples(baseline, baseline_samples, candidate, samples)
        for candidate, samples in zip(candidates, sample_lists, strict=True)
    ]


@enforce_float32()
def measure_peak_flops(precision: Precision, device: torch.device) -> float:
    """Return the operations per second of one large matrix multiplication in `precision`."""
    size = 8192 if device.type == "cuda" else 2048
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(size, size, device=device, generator=generator)
    multiply: Callable[[], object]
    if precision in (Precision.INT8, Precision.INT8_7BIT):
        multiply = partial(int8.multiply_int8, matrix.abs().byte(), int8.pack_weight(matrix)[0])
    elif precision is Precision.FLOAT8:
        rows, scale = float8.quantize_rows(matrix)
        multiply = partial(float8.multiply_float8, rows, scale, rows, scale)
    else:
        matrix = matrix.to(HALF_DTYPES.get(precision, torch.float32))
        multiply = partial(apply_linear, matrix, matrix)
    min_seconds = min(_measure_call(multiply, device).seconds for _ in range(_MATMUL_REPEAT_COUNT))
    return 2 * size**3 / min_seconds


def _compare_samples(
    baseline: Workload,
    baseline_samples: Sequence[_Sample],
    candidate: Workload,
    candidate_samples: Sequence[_Sample],
) -> Comparison:
    """Return the speedups of `candidate`, from the pairs of samples of the same round."""
    image_count_ratio = candidate.image_count / baseline.image_count
    speedups = [
        image_count_ratio * baseline_sample.seconds / candidate_sample.seconds
        for baseline_sample, candidate_sample in zip(
            baseline_samples, candidate_samples, strict=True
        )
    ]
    return Comparison(
        speedup=median(speedups),
        min_speedup=min(speedups),
        max_speedup=max(speedups),
        baseline=_summarize_samples(baseline_samples, baseline.image_count),
        candidate=_summarize_samples(candidate_samples, candidate.image_count),
    )


def _summarize_samples(samples: Sequence[_Sample], image_count: int) -> Measurement:
    """Return the median time per image and the maximum memory of `samples`."""
    return Measurement(
        ms_per_image=1000 * median(sample.seconds for sample in samples) / image_count,
        peak_bytes=max(sample.peak_bytes for sample in samples),
    )


def _measure_call(function: Callable[[], object], device: torch.device) -> _Sample:
    """Call `function` once, and return its duration and its peak memory on `device`."""
    if device.type == "cuda":
        return _measure_cuda_call(function, device)
    return _measure_cpu_call(function)


def _measure_cuda_call(function: Callable[[], object], device: torch.device) -> _Sample:
    """Return the synchronized duration of `function` and the peak memory allocated on `device`."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    start_time = time.perf_counter()
    function()
    torch.cuda.synchronize(device)
    return _Sample(time.perf_counter() - start_time, torch.cuda.max_memory_allocated(device))


def _measure_cpu_call(function: Callable[[], object]) -> _Sample:
    """Return the duration of `function` and the process's peak resident set size while it runs."""
    process = psutil.Process()
    finished = threading.Event()
    rss_samples = [process.memory_info().rss]

    def poll_memory() -> None:
        while not finished.wait(_MEMORY_POLL_SECONDS):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=poll_memory, daemon=True).start()
    start_time = time.perf_counter()
    try:
        function()
    finally:
        finished.set()
    return _Sample(time.perf_counter() - start_time, max(rss_samples))

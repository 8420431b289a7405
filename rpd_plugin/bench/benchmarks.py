"""The benchmarks. Each warms up its workloads, times them and yields its rows."""

from collections.abc import Callable, Iterator
from functools import partial

from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from rpd_plugin.attacks.gradient_ascent import get_linf_bounds, run_sign_gradient_ascent
from rpd_plugin.attacks.target import Target
from rpd_plugin.bench.context import EPS, BenchmarkContext
from rpd_plugin.bench.protocol_benchmarks import benchmark_cross_attack, benchmark_worst_case
from rpd_plugin.bench.records import BenchmarkRow
from rpd_plugin.bench.timing import Workload, measure_peak_flops
from rpd_plugin.guard.guard import Guard
from rpd_plugin.guard.scan import scan_files
from rpd_plugin.models.model_set import compute_attack_logits
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.image_tensors import compute_image_ids, images_to_array
from rpd_plugin.utils.precision import PrecisionPolicy
from rpd_plugin.utils.seeding import PerImageGenerator

_PGD_STEP_COUNT = 20
_SHORT_PGD_STEP_COUNT = 4


def benchmark_attack(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare verified PGD with the baseline's."""
    image_count = context.attack_batch_size
    images, labels = context.make_labeled_images(image_count)
    context.warm_up_attacks()
    rows = context.measure_rows(
        f"pgd, {_PGD_STEP_COUNT} steps",
        Workload(
            partial(context.baseline.run_pgd, images, labels, EPS, _PGD_STEP_COUNT), image_count
        ),
        {
            policy: Workload(
                partial(context.run_pgd, images, labels, _PGD_STEP_COUNT, policy), image_count
            )
            for policy in context.policies
        },
    )
    yield from _add_matmul_utilization(context, rows, _PGD_STEP_COUNT)


def benchmark_step(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare one step of PGD with the baseline's, with neither verification nor setup."""
    images, labels = context.make_labeled_images(context.attack_batch_size)
    step_count = _PGD_STEP_COUNT if context.device.type == "cuda" else 2
    noise = PerImageGenerator.from_ids(compute_image_ids(images), 0, "", images.device)

    @enforce_float32()
    def take_steps(policy: PrecisionPolicy) -> None:
        precision = context.get_pgd_precision(policy)
        logits = partial(compute_attack_logits, context.classifier, precision=precision)
        loss, bounds = Target(images, labels, logits, noise).loss, get_linf_bounds(images, EPS)
        run_sign_gradient_ascent(loss, images, bounds, [EPS / 4] * step_count)

    context.warm_up_attacks()
    image_step_count = step_count * len(images)
    rows = context.measure_rows(
        "one pgd step",
        Workload(
            partial(context.baseline.take_pgd_steps, images, labels, EPS, step_count),
            image_step_count,
        ),
        {
            policy: Workload(partial(take_steps, policy), image_step_count)
            for policy in context.policies
        },
    )
    yield from _add_matmul_utilization(context, rows, 1)


def benchmark_scaling(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare our PGD's time per image on ten batches with its time on one batch."""
    batch_size = context.batch_size
    images, labels = context.make_labeled_images(10 * batch_size)
    description = f"{_SHORT_PGD_STEP_COUNT} pgd steps on ten batches, against ours on one batch"
    for policy in context.policies:
        run_pgd = partial(context.run_pgd, step_count=_SHORT_PGD_STEP_COUNT, policy=policy)
        one_batch = Workload(partial(run_pgd, images[:batch_size], labels[:batch_size]), batch_size)
        ten_batches = Workload(partial(run_pgd, images, labels), len(images))
        one_batch.function()
        yield from context.measure_rows(description, one_batch, {policy: ten_batches})


def benchmark_scoring(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare each guard's latency at batch size 1 with four baseline encoder passes."""
    batches = context.make_images(20).split(1)

    def run_baseline() -> None:
        for batch in batches:
            context.baseline.embed_rpd_views(batch)[0].cpu()

    def run_guard(guard: Guard) -> None:
        for batch in batches:
            guard.predict(batch).score.cpu()

    yield from _compare_guards(
        context, "rpd at batch size 1", run_baseline, run_guard, len(batches)
    )


def benchmark_scan(context: BenchmarkContext) -> Iterator[BenchmarkRow]:
    """Compare each guard's scan of JPEG files with a batched baseline loop."""
    arrays = images_to_array(context.make_images(2 * context.batch_size))
    files = [context.work_directory / f"{index}.jpg" for index in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        Image.fromarray(array).save(file, quality=90)
    yield from _compare_guards(
        context,
        "scan with rpd",
        partial(context.baseline.embed_files, files),
        lambda guard: list(scan_files(guard, files)),
        len(files),
    )


def _compare_guards(
    context: BenchmarkContext,
    description: str,
    run_baseline: Callable[[], object],
    run_guard: Callable[[Guard], object],
    image_count: int,
) -> list[BenchmarkRow]:
    """Warm up and time the baseline and each of `context.guards`."""
    guards = context.guards
    baseline = Workload(run_baseline, image_count)
    candidates = {
        policy: Workload(partial(run_guard, guard), image_count) for policy, guard in guards.items()
    }
    for workload in (baseline, *candidates.values()):
        workload.function()
    return context.measure_rows(
        description, baseline, candidates, lambda policy: guards[policy].models.precision
    )


def _add_matmul_utilization(
    context: BenchmarkContext, rows: list[BenchmarkRow], gradient_count: int
) -> Iterator[BenchmarkRow]:
    """Yield `rows` with their fraction of peak matmul speed, at `gradient_count` per image."""
    with FlopCounterMode(display=False) as flop_counter:
        compute_gradient(context.baseline.compute_logits, context.make_images(1))
    for row in rows:
        flops = 1000 * gradient_count * flop_counter.get_total_flops() / row.candidate.ms_per_image
        peak_flops = measure_peak_flops(row.precision, context.device)
        yield row.model_copy(update={"matmul_utilization": flops / peak_flops})


# The keys are the values of `--part`.
BENCHMARKS: dict[str, Callable[[BenchmarkContext], Iterator[BenchmarkRow]]] = {
    "attack": benchmark_attack,
    "step": benchmark_step,
    "scoring": benchmark_scoring,
    "protocol": benchmark_cross_attack,
    "worst_case": benchmark_worst_case,
    "scan": benchmark_scan,
    "growth": benchmark_scaling,
}

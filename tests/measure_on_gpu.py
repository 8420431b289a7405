"""Runs everything that needs a GPU: the CUDA tests, the precision comparisons, `rpd bench` and the
main leaderboard.

Each step writes NAME.log to the output directory, and NAME.done when it succeeds. Running the
script again skips the finished steps, and an interrupted protocol resumes from the cache.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

TESTS_DIRECTORY = Path(__file__).absolute().parent
RPD = ("-m", "rpd_plugin.protocols")
LEADERBOARD_OPTIONS = ("--size", "leaderboard", "--dataset", "cifar10", "--device", "cuda")
EMULATED_WEIGHT_BITS = {"int8": 8, "int8_7": 7}  # the CPU's precisions
GPU_PRECISIONS = ("fp16", "bf16", "fp8")


class Step(NamedTuple):
    """One Python command. A step that `is_timed` never shares the GPU with another step."""

    name: str
    arguments: tuple
    weight_bits: int | None = None  # of the emulated int8 encoder, if the step uses it
    is_timed: bool = False


def list_steps(output_directory):
    """Return all steps, in the order in which they run."""
    steps = [Step("tests", ("-m", "pytest", "-m", "gpu", TESTS_DIRECTORY))]
    precisions = [*EMULATED_WEIGHT_BITS, *GPU_PRECISIONS]
    for precision in precisions:
        name, weight_bits = f"equal_strength-{precision}", EMULATED_WEIGHT_BITS.get(precision)
        options = ("--precision", precision)
        if weight_bits:
            options = ("--plugin", TESTS_DIRECTORY / "emulated_int8.py")
        output = ("--out", output_directory / f"{name}.json")
        command = (*RPD, "run", "equal_strength", *LEADERBOARD_OPTIONS, *options, *output)
        steps.append(Step(name, command, weight_bits))
    script = TESTS_DIRECTORY / "measure_adaptive_precision.py"
    for precision in ("exact", "null", *precisions):
        name, weight_bits = f"adaptive-{precision}", EMULATED_WEIGHT_BITS.get(precision)
        variant = "low" if weight_bits else precision
        command = (script, "run", variant, output_directory / f"{name}.json")
        steps.append(Step(name, command, weight_bits))
    bench = (*RPD, "bench", "--device=cuda", "--pixels=32", "--precision=auto")
    all_precisions = [f"--precision={precision}" for precision in GPU_PRECISIONS]
    for name, options in {
        "vit": ("--part=step", "--part=attack", "--part=scoring", "--part=scan", *all_precisions),
        "worst_case": ("--part=worst_case", "--precision=low", "--repeats=1"),
        "resnet": ("--part=step", "--backbone=RN50:openai", "--precision=fp16"),
    }.items():
        steps.append(Step(f"bench-{name}", (*bench, *options), is_timed=True))
    stem = output_directory / "worst_case-cifar10-ViT-B-32"
    output = ("--no-pack", "--out", f"{stem}.json", "--export-pack", f"{stem}.rpdpack")
    return [*steps, Step("leaderboard", (*RPD, "run", "worst_case", *LEADERBOARD_OPTIONS, *output))]


def run_step(step, output_directory):
    """Run `step` unless it has succeeded before, and return whether it has succeeded."""
    marker_file = output_directory / f"{step.name}.done"
    if marker_file.exists():
        return True
    environment = {key: value for key, value in os.environ.items() if key != "INT8_WEIGHT_BITS"}
    if step.weight_bits:
        environment["INT8_WEIGHT_BITS"] = str(step.weight_bits)
    log_file, start_time = marker_file.with_suffix(".log"), time.monotonic()
    with log_file.open("w") as log:
        command = [sys.executable, *step.arguments]
        status = subprocess.call(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
    seconds = time.monotonic() - start_time
    print(f"{step.name}: exit status {status} after {seconds:.0f} s; see {log_file}", flush=True)
    if status == 0:
        marker_file.touch()
    return status == 0


def run_steps(steps, output_directory, job_count):
    """Run `steps`, up to `job_count` at a time, and return whether all have succeeded."""
    output_directory.mkdir(parents=True, exist_ok=True)
    successes = []
    for is_timed, group in groupby(steps, lambda step: step.is_timed):
        with ThreadPoolExecutor(1 if is_timed else job_count) as executor:
            successes += executor.map(partial(run_step, output_directory=output_directory), group)
    return all(successes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="steps, such as 'bench-*'")
    parser.add_argument("--jobs", type=int, default=1, help="untimed steps to run at once")
    arguments = parser.parse_args()
    steps = list_steps(arguments.output_directory)
    names = [step.name for step in steps]
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"a pattern must match one of {', '.join(names)}; got {pattern!r}.")
    steps = [step for step in steps if any(fnmatch(step.name, each) for each in arguments.patterns)]
    return 0 if run_steps(steps, arguments.output_directory, arguments.jobs) else 1


if __name__ == "__main__":
    sys.exit(main())

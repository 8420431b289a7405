"""Measures how time and memory grow, on the tiny model. It is run by hand, not by pytest.

python tests/measure_growth.py run IMAGES     cross_attack at the paper size
python tests/measure_growth.py scan FILES     a guard over image files
"""

import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import CLASSES, TINY_VIT, make_smooth_images, save_images, to_uint8_arrays

import rpd_plugin
from rpd_plugin import Dataset, LabelledImages
from rpd_plugin.guard.scan import scan_files
from rpd_plugin.protocols.request import make_request

STAGES = {"fitting": "fitting", "scoring": "scoring"}


def make_dataset(count):
    arrays = [to_uint8_arrays(make_smooth_images(100, 32, seed)) for seed in range(count // 100)]
    return Dataset(CLASSES, LabelledImages([x for group in arrays for x in group], [-1] * count))


def format_peak_memory():
    return (
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"  # Linux's units
    )


def measure_run(count, directory):
    overrides = {
        "datasets": make_dataset(count),
        "backbones": TINY_VIT,
        "size": "paper",
        "attacks": "mifgsm",
    }
    request = make_request("cross_attack", overrides, cache_dir=directory, device="cpu")
    seconds, last = Counter(), time.perf_counter()

    def record_time(stage):
        nonlocal last
        seconds[stage] += time.perf_counter() - last
        last = time.perf_counter()

    def report_progress(finished, total, description):
        record_time(
            STAGES.get(description.split()[0], "attacks and encoding") if seconds else "planning"
        )

    rpd_plugin.table(request.execute(report_progress).results)
    record_time("intervals and table")
    files = [file.stat().st_size for file in directory.rglob("*.rpd")]
    print(
        *(f"{stage} {stage_seconds:.1f} s" for stage, stage_seconds in seconds.items()),
        format_peak_memory(),
        sep=", ",
    )
    print(f"{len(files)} cache files, {sum(files) / 1e6:.0f} MB")


def measure_scan(count, directory):
    settings = {"backbone": TINY_VIT, "train_attacks": ["pgd 10"], "device": "cpu"}
    guard = rpd_plugin.fit("rpd", make_dataset(200), cache_dir=directory, **settings)
    files = [
        file
        for seed in range(count // 100)
        for file in save_images(
            directory / str(seed), make_smooth_images(100, (200 + seed, 300), seed), "jpg"
        )
    ]
    start = time.perf_counter()
    for finished, _ in enumerate(scan_files(guard, files), 1):
        if finished in (count // 10, count):
            print(f"{finished} files, {time.perf_counter() - start:.1f} s, {format_peak_memory()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"run": measure_run, "scan": measure_scan}[sys.argv[1]](
            int(sys.argv[2]), Path(temporary_directory)
        )

"""Worker processes, local and on Slurm, and their failures."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import TINY_VIT, write_plugin

from rpd_plugin import UsageError, load_results
from rpd_plugin.execution.executor import Executor
from rpd_plugin.protocols.request import make_request

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests send POSIX signals")

SETTINGS = {
    "train": 50,
    "val": 8,
    "test": 30,
    "attacks": ["mifgsm"],
    "detectors": ["padding", "msp"],
}
OPTIONS = [
    "--train=50",
    "--val=8",
    "--test=30",
    "--attack=mifgsm",
    "--detector=padding",
    "--detector=msp",
]


@pytest.fixture(scope="module")
def expected_rows(run, tmp_path_factory):
    return run(**SETTINGS, cache_dir=tmp_path_factory.mktemp("cache")).rows


BLOCKING_PLUGIN = """
import os, time
from pathlib import Path
from rpd_plugin.attacks.mifgsm import MIFGSM
lazy from utils import RELEASE_FILE

def perturb(self, target, original=MIFGSM.perturb):
    Path(f"{os.getpid()}.worker").touch()
    while not Path(RELEASE_FILE).exists():
        time.sleep(0.05)
    return original(self, target)

MIFGSM.perturb = perturb
"""


@pytest.fixture
def start_blocked_run(dataset, tmp_path):
    """Starts a run, and returns it with its workers once each is held in the middle of a shard."""
    process_tree = []
    (plugin_directory := tmp_path / "plugin").mkdir()
    (plugin_directory / "utils.py").write_text("RELEASE_FILE = 'go'")

    def start(*device_options, count):
        command = [
            sys.executable,
            "-m",
            "rpd_plugin.protocols",
            "run",
            "cross_attack",
            *OPTIONS,
            *device_options,
        ]
        command += [
            "--dataset",
            dataset,
            "--backbone",
            TINY_VIT,
            "--plugin",
            write_plugin(plugin_directory, BLOCKING_PLUGIN),
            "--out=a.json",
        ]
        process = psutil.Popen(
            command,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # a shell's & ignores it
        )
        process_tree.append(process)
        wait_until(
            lambda: len(list(Path().glob("*.worker"))) == count or process.poll() is not None
        )
        assert process.poll() is None, process.stderr.read()
        process_tree.extend(process.children(recursive=True))
        return (
            process,
            [psutil.Process(int(file.stem)) for file in Path().glob("*.worker")],
            process_tree,
        )

    yield start
    for process in process_tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigint_exits_cleanly_and_run_resumes(run, start_blocked_run, expected_rows):
    process, _, _ = start_blocked_run("--device=cpu", count=1)
    process.send_signal(signal.SIGINT)
    stderr = process.communicate()[1]
    assert process.returncode == 130 and "Interrupted" in stderr and "Traceback" not in stderr
    assert not Path("a.json").exists() and run(**SETTINGS).rows == expected_rows


def test_run_survives_killed_worker(start_blocked_run, expected_rows):
    process, workers, process_tree = start_blocked_run("--devices=cpu,cpu", count=2)
    workers[0].kill()
    Path("go").touch()
    assert process.communicate() and process.returncode == 0
    assert load_results("a.json").rows == expected_rows
    wait_until(lambda: all(map(has_ended, process_tree)))


def test_failure_of_all_workers_reports_log_file(start_blocked_run):
    process, workers, _ = start_blocked_run("--devices=cpu", count=1)
    workers[0].kill()
    last = process.communicate()[1].splitlines()[-1]
    assert process.returncode == 2 and "a worker failed" in last
    assert Path(last.partition("Its log is ")[2].partition(". Finished")[0]).is_file()


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"]
)
def test_no_worker_outlives_its_run(start_blocked_run, signal_number):
    process, _, process_tree = start_blocked_run("--devices=cpu", count=1)
    process.send_signal(signal_number)
    assert len(process_tree) == 4  # the run, its resource tracker, the supervisor and the worker
    wait_until(lambda: all(map(has_ended, process_tree)))


def test_progress_counts_only_a_workers_own_work(dataset):
    overrides = {
        "datasets": str(dataset),
        "backbones": TINY_VIT,
        "detectors": "msp",
        "attacks": "fgsm",
    }
    plans = [
        each.plan_tasks() for each in make_request("cross_attack", overrides).create_protocols()
    ]
    first, second = [], []
    workers = [
        Executor(plans, lambda done, total, _, fractions=fractions: fractions.append(done / total))
        for fractions in (first, second)
    ]
    for worker in workers:
        worker.run()
    assert first[-1] == pytest.approx(1) and not any(second)


def test_two_workers_give_the_rows_of_one_process(run, tmp_path):
    settings = {"detectors": ["rpd", "random"], "attacks": ["ensemble"], "train": 30, "test": 30}
    single_process = run("adaptive_attack", **settings, cache_dir=tmp_path / "alone")
    assert run("adaptive_attack", **settings, devices="cpu,cpu").rows == single_process.rows


@pytest.mark.skipif("RPD_TEST_SLURM" not in os.environ, reason="run it through tests/with_slurm.sh")
def test_slurm_gives_the_same_rows_and_requeues_a_preempted_worker(
    start_blocked_run, expected_rows
):
    Path("slurm.yaml").write_text("partition: loopback\nworkers: 2\ngpus: 0\ncpus: 1\nminutes: 10")
    process, workers, _ = start_blocked_run("--slurm=slurm.yaml", count=2)
    for worker in workers:
        worker.send_signal(signal.SIGUSR2)  # what Slurm sends ahead of stopping a job
    wait_until(lambda: all(map(has_ended, workers)))
    Path("go").touch()
    queued = subprocess.check_output(["squeue", "-h", "-r", "-o", "%i"], text=True).split()
    for job in queued:  # or Slurm would hold a requeued job for two minutes
        wait_until(
            lambda job=job: (
                not subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"]).returncode
            )
        )
    assert process.communicate() and process.returncode == 0
    assert load_results("a.json").rows == expected_rows
    wait_until(lambda: not subprocess.check_output(["squeue", "-h"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partion: a", "'partition'"),
        ("minutes: 4:00:00x", "must be an integer"),
        ("gpus: 4", "raise `workers`"),
    ],
)
def test_invalid_slurm_file_is_rejected(run, text, message, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    Path("slurm.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        run(slurm="slurm.yaml")

"""Runs one job on several processes through submitit, locally or on Slurm.

Every worker runs the whole plan (see `executor`), so the first to finish has the result.
"""

import importlib.util
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
lazy import submitit

from rpd_plugin.errors import StorageError, UsageError
from rpd_plugin.execution.progress import ProgressCallback
from rpd_plugin.execution.worker_config import WorkerPoolConfig
from rpd_plugin.execution.worker_process import (
    HEARTBEAT_FILE_NAME,
    HEARTBEAT_INTERVAL_SECONDS,
    Job,
    Worker,
    get_process_identity,
)
from rpd_plugin.utils.atomic_io import make_storage_error, write_atomically
lazy from rpd_plugin.execution.worker_slurm import submit_job_array

logger = logging.getLogger(__name__)

_MAX_REQUEUE_COUNT = 1000


def run_on_workers[Result](
    job: Job[Result], pool: WorkerPoolConfig, cache_dir: Path, report_progress: ProgressCallback
) -> Result:
    """Return the result of the first worker to finish. The logs are kept if any worker failed.

    Raises:
        UsageError: If a worker raises one, or if every worker fails.
    """
    if importlib.util.find_spec("submitit") is None:
        raise UsageError('--devices and --slurm need submitit: pip install ".[cluster]"')
    log_directory = _create_log_directory(cache_dir / "logs")
    failures: list[str] = []
    with _start_workers(job, pool, log_directory) as submissions:
        for submission in _iterate_finished(submissions, log_directory, report_progress):
            log_file = submission.paths.stderr
            try:
                result = _read_result(submission)
            except Exception as error:
                failures.append(f"a worker failed ({_get_cause(error)}). Its log is {log_file}")
                if len(failures) < len(submissions):
                    logger.warning("%s. The others take over its work.", failures[-1])
                continue
            if isinstance(result, UsageError):
                raise UsageError(f"{result} The worker's log is {log_file}")
            break
        else:
            raise UsageError(f"{failures[0]}. Finished work is kept: run the command again.")
    if not failures:
        shutil.rmtree(log_directory, ignore_errors=True)
    return result


def _create_log_directory(parent: Path) -> Path:
    """Return a new directory in `parent`, named after the current time."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    except OSError as error:
        raise make_storage_error(parent, error) from error


@contextmanager
def _start_workers(
    job: Job[Any], pool: WorkerPoolConfig, log_directory: Path
) -> Iterator[list[Any]]:
    """Yield submitit's job for each worker, and stop them all when the block ends."""
    write_atomically(log_directory / HEARTBEAT_FILE_NAME, b"")
    is_local, worker_count = pool.cluster == "local", len(pool.devices)
    options = {} if is_local else {"slurm_max_num_timeout": _MAX_REQUEUE_COUNT}
    executor = submitit.AutoExecutor(log_directory, pool.cluster, **options)
    executor.update_parameters(name="rpd", **pool.parameters)
    worker = Worker(
        job=job,
        log_directory=log_directory,
        local_parent=get_process_identity(os.getpid()) if is_local else None,
        thread_count=max(1, torch.get_num_threads() // worker_count) if is_local else None,
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    submit = executor.map_array if is_local else partial(submit_job_array, executor)
    submissions = submit(worker, range(worker_count), pool.devices)
    logger.info("Started %d workers. Their logs are in %s", worker_count, log_directory)
    try:
        yield submissions
    finally:
        for submission in submissions:
            if is_local:
                _kill_process_tree(int(submission.job_id))  # the id of the worker's supervisor
            else:
                submission.cancel(check=False)
        with suppress(OSError):
            (log_directory / HEARTBEAT_FILE_NAME).unlink()


def _iterate_finished(
    submissions: list[Any], log_directory: Path, report_progress: ProgressCallback
) -> Iterator[Any]:
    """Yield each submission as it finishes. Meanwhile, write the heartbeat and relay progress."""
    running = list(submissions)
    while running:
        reports = []
        with suppress(OSError, StorageError):  # such as a stale NFS handle: the next poll retries
            write_atomically(log_directory / HEARTBEAT_FILE_NAME, str(time.time()).encode())
            files = sorted(log_directory.glob("*.progress"))
            reports = [json.loads(file.read_bytes()) for file in files]
        if reports:
            finished, totals, descriptions = zip(*reports, strict=True)
            report_progress(sum(finished), max(totals), descriptions[0])  # each counts its own
        for submission in [each for each in running if each.done()]:
            running.remove(submission)
            yield submission
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)


def _read_result(submission: Any) -> Any:
    """Return the result of the finished `submission`, with one retry for a stale NFS handle."""
    with suppress(OSError):
        return submission.result()
    time.sleep(HEARTBEAT_INTERVAL_SECONDS)
    return submission.result()


def _get_cause(error: Exception) -> str:
    """Return the last exception line of the traceback that submitit's `error` quotes."""
    lines = [line for line in str(error).splitlines() if "Error" in line.split(":")[0]]
    return lines[-1].strip() if lines else "it was killed"


def _kill_process_tree(process_id: int) -> None:
    """Kill the process and its descendants, if it is a child of this process."""
    with suppress(psutil.Error):
        root = psutil.Process(process_id)
        if root.ppid() == os.getpid():
            process_tree = [*root.children(recursive=True), root]
            for process in process_tree:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(process_tree, timeout=2)

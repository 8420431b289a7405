"""The code that runs in a worker process."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
lazy import submitit

from rpd_plugin.errors import StorageError, UsageError
from rpd_plugin.execution.progress import ProgressCallback
from rpd_plugin.utils.atomic_io import write_atomically

logger = logging.getLogger(__name__)

type Job[Result] = Callable[[ProgressCallback, str], Result]  # the second argument is the device
type ProcessIdentity = tuple[int, float]  # the process id and its start time

HEARTBEAT_FILE_NAME = "heartbeat"
HEARTBEAT_INTERVAL_SECONDS = 0.5
_HEARTBEAT_TIMEOUT_SECONDS = 300
_PROGRESS_INTERVAL_SECONDS = 2


def get_process_identity(process_id: int) -> ProcessIdentity | None:
    """Return the identity of a running process, or None if it has ended."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process_id)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process_id, process.create_time()
    return None


@dataclass(frozen=True)
class Worker:
    """The callable that submitit runs.

    Attributes:
        job: The work. Every worker runs all of it.
        log_directory: Holds the heartbeat and progress files.
        local_parent: The submitting process, if it is on the same host.
        thread_count: torch's thread count, or None for its default.
        visible_gpus: The submitting process's `CUDA_VISIBLE_DEVICES`.
    """

    job: Job[Any]
    log_directory: Path
    local_parent: ProcessIdentity | None
    thread_count: int | None
    visible_gpus: str | None

    def __call__(self, index: int, device: str) -> Any:
        """Return the job's result on `device`, or its `UsageError`, which needs no traceback."""
        if self.local_parent is not None:  # submitit's local executor hides the GPUs
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            if self.visible_gpus is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus
        if self.thread_count:
            torch.set_num_threads(self.thread_count)
        threading.Thread(target=self._exit_when_orphaned, daemon=True).start()
        last_report_time = 0.0

        def report_progress(*progress: Any) -> None:
            nonlocal last_report_time
            if time.monotonic() > last_report_time + _PROGRESS_INTERVAL_SECONDS:
                last_report_time = time.monotonic()
                file = self.log_directory / f"{index}.progress"
                with suppress(StorageError):  # the next report replaces this one
                    write_atomically(file, json.dumps(progress).encode())

        try:
            return self.job(report_progress, device)
        except UsageError as error:
            return error

    def checkpoint(self, *arguments: Any) -> Any:
        """Return the submission that submitit requeues on preemption or at the time limit."""
        return submitit.helpers.DelayedSubmission(self, *arguments)

    def wait_until_orphaned(self) -> str:
        """Block until the submitting process has ended or is unreachable, and return the reason."""
        if parent := self.local_parent:
            while get_process_identity(parent[0]) == parent:
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)
            return f"the submitting process {parent[0]} has ended"
        file = self.log_directory / HEARTBEAT_FILE_NAME
        # Polls are counted, because the clock also runs while Slurm suspends this job.
        last_heartbeat, miss_count, cause = b"", 0, ""
        while miss_count * HEARTBEAT_INTERVAL_SECONDS < _HEARTBEAT_TIMEOUT_SECONDS:
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)
            try:
                heartbeat, cause = file.read_bytes(), "it did not change"
            except OSError as error:  # on NFS, replacing the file makes its handle stale
                heartbeat, cause = last_heartbeat, str(error)
            miss_count = miss_count + 1 if heartbeat == last_heartbeat else 0
            last_heartbeat = heartbeat
        return f"no heartbeat in {file} for {_HEARTBEAT_TIMEOUT_SECONDS} seconds: {cause}"

    def _exit_when_orphaned(self) -> None:
        logger.error("This worker exits: %s.", self.wait_until_orphaned())
        os._exit(1)

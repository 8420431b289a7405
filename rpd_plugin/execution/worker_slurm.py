"""Submits a job array to Slurm and follows its state. Importing this requires submitit."""

import os
from collections.abc import Iterable
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmInfoWatcher

from rpd_plugin.errors import UsageError

_FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "TIMEOUT",
)
# These tell sbatch how to reach the cluster. They do not describe an enclosing job.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class _FinalStateWatcher(SlurmInfoWatcher):
    """submitit's watcher takes every state that it does not know, such as SUSPENDED, as final."""

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode).startswith(_FINAL_STATES)  # as in "CANCELLED by 0"


def submit_job_array(executor: Any, function: Any, *arguments: Iterable[Any]) -> list[Any]:
    """Return the jobs of `executor.map_array`, which inherit no settings of an enclosing job.

    Raises:
        UsageError: If sbatch fails.
    """
    connection = {name: os.environ[name] for name in _CONNECTION_VARIABLES if name in os.environ}
    try:
        with submitit.helpers.clean_env():
            os.environ.update(connection)
            jobs = executor.map_array(function, *arguments)
    except (FailedJobError, FailedSubmissionError) as error:
        raise UsageError(f"Slurm refused the job: {error}") from error
    watcher = _FinalStateWatcher()
    for job in jobs:
        job.watcher = watcher
        watcher.register_job(job.job_id)
    return jobs

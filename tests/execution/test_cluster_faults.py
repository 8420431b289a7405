"""A shared file system's transient errors and Slurm's job states, with mock commands."""

import errno
import os
from itertools import chain, count, repeat
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import submitit

from rpd_plugin import UsageError
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry, CacheMissError, CacheStore
from rpd_plugin.execution import worker_process, workers
from rpd_plugin.execution.worker_config import WorkerPoolConfig
from rpd_plugin.execution.worker_process import Worker
from rpd_plugin.execution.worker_slurm import submit_job_array

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the mock commands are shell scripts")

STALE_HANDLE = OSError(errno.ESTALE, "Stale file handle")
TIMEOUT_POLL_COUNT = 600  # five minutes, twice a second


@pytest.mark.parametrize(
    ("last_read", "cause"), [(STALE_HANDLE, "Stale file handle"), (b"2", "did not change")]
)
def test_worker_retries_the_heartbeat_and_logs_why_it_exits(monkeypatch, caplog, last_read, cause):
    reads = chain([b"1"], repeat(STALE_HANDLE, 599), [b"2"], repeat(last_read))
    read_bytes, exit_process = Mock(side_effect=reads), Mock()
    # An hour passes between polls, as when the job is suspended.
    clock = SimpleNamespace(sleep=Mock(), monotonic=Mock(side_effect=count(step=3600)))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_bytes)
        patch.setattr(worker_process, "time", clock)
        patch.setattr(os, "_exit", exit_process)
        Worker(Mock(), Path("logs"), None, None, None)._exit_when_orphaned()
    assert read_bytes.call_count == 601 + TIMEOUT_POLL_COUNT
    exit_process.assert_called_once_with(1)
    assert "no heartbeat" in caplog.text and cause in caplog.text


def test_worker_survives_a_failed_progress_report(monkeypatch):
    monkeypatch.setattr(Worker, "_exit_when_orphaned", Mock())
    monkeypatch.setattr(os, "fsync", Mock(side_effect=STALE_HANDLE))
    worker = Worker(lambda report, device: report(1, 2, "") or "rows", Path(), None, None, None)
    assert worker(0, "cpu") == "rows"


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    """sbatch records its environment, and sacct prints the file `state` for the job."""
    scripts = {
        "sbatch": "env > sbatch.env; echo 'Submitted batch job 7'",
        "sacct": "echo 'JobID|State|NodeList'; echo \"7|$(cat state)|node\"",
        "scancel": "",
        "srun": "",
    }
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return lambda: submit_job_array(submitit.AutoExecutor("logs", "slurm"), abs, [1])[0]


@pytest.mark.parametrize("final_state", ["CANCELLED by 1000", "OUT_OF_MEMORY"])
def test_job_is_done_only_in_a_final_state(mock_slurm, final_state):
    job = mock_slurm()
    for state in (
        *("SUSPENDED", "CONFIGURING", "RESIZING", "REQUEUE_HOLD", "STOPPED", "STAGE_OUT"),
        final_state,
    ):
        Path("state").write_text(state)
        job.watcher.update()
        assert (job.state, job.done()) == (state, state == final_state)


def test_sbatch_inherits_no_job_variables(mock_slurm, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SLURM_CONF"):
        monkeypatch.setenv(name, "3")
    environment = dict(os.environ)
    mock_slurm()
    lines = Path("sbatch.env").read_text().splitlines()
    assert [line for line in lines if line.startswith(("SLURM", "SRUN"))] == ["SLURM_CONF=3"]
    assert dict(os.environ) == environment

    Path("sbatch").write_text("#!/bin/sh\necho 'invalid partition' >&2; exit 1")
    with pytest.raises(UsageError, match=r"Slurm refused the job.*invalid partition"):
        mock_slurm()
    assert dict(os.environ) == environment


def test_run_survives_stale_handles_of_progress_and_result(mock_slurm, monkeypatch, tmp_path):
    def submit(executor, worker, *arguments):
        (worker.log_directory / "0.progress").touch()
        result = Mock(side_effect=[STALE_HANDLE, "rows"])
        return [Mock(done=Mock(side_effect=[False, True]), result=result)]

    report_progress = Mock()
    with monkeypatch.context() as patch:
        patch.setattr(workers, "submit_job_array", submit)
        patch.setattr(workers, "HEARTBEAT_INTERVAL_SECONDS", 0)
        patch.setattr(Path, "read_bytes", Mock(side_effect=[STALE_HANDLE, b'[1, 2, "fit"]']))
        pool = WorkerPoolConfig("slurm", ["cpu"], {})
        assert workers.run_on_workers(Mock(), pool, tmp_path, report_progress) == "rows"
    report_progress.assert_called_once_with(1, 2, "fit")


def test_stale_cache_handle_is_a_miss(tmp_path, monkeypatch):
    store, key = CacheStore(tmp_path), CacheKey("data", "model", "fit", "0" * 32)
    store.save(key, CacheEntry(metadata={"value": 1}))
    with monkeypatch.context() as patch, pytest.raises(CacheMissError):
        patch.setattr(Path, "open", Mock(side_effect=STALE_HANDLE))
        CacheStore(tmp_path).load(key)
    assert store.load(key).metadata == {"value": 1}

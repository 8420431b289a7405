"""Runs a protocol, in this process or on workers."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from rpd_plugin.errors import DetectorError, UsageError
from rpd_plugin.execution.progress import ProgressBar, ProgressCallback
from rpd_plugin.execution.worker_config import configure_local_workers, configure_slurm_workers
from rpd_plugin.execution.workers import run_on_workers
from rpd_plugin.protocols.request import RunOutput, RunRequest, make_request
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import Provenance
from rpd_plugin.utils.atomic_io import require_writable


def run(
    protocol: str | Path,
    *,
    plugins: Sequence[str | Path] = (),
    data_dir: str | Path | None = None,
    cache_dir: str | Path | None = None,
    device: str | torch.device | None = None,
    devices: Sequence[str] | str | None = None,
    slurm: str | Path | None = None,
    export: str | Path | None = None,
    packs: Sequence[str | Path] | str | Path | None = None,
    export_pack: str | Path | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Results:
    """Run a protocol and return its result.

    Args:
        protocol: A bundled protocol's name, or a YAML file.
        plugins: Python files that register detectors, attacks or datasets.
        data_dir: The directory of datasets. The default is `$RPD_DATA_DIR`.
        cache_dir: The directory of the cache. The default is `$RPD_CACHE_DIR`.
        device: "cpu", "cuda" or "cuda:N". The default is CUDA if it is available.
        devices: Starts a worker on each of these devices.
        slurm: A YAML file that describes a Slurm job array of workers.
        export: A directory for the images of `adaptive_attack`.
        packs: Attack packs to import in place of attacking. The default is the committed packs at
            the leaderboard size, and otherwise none. `[]` imports nothing.
        export_pack: A file in which to save this run's attack pack.
        out: A file in which to save the result.
        **settings: Keys of the protocol's file to override, such as `datasets`. `detectors` may
            hold classes, and `backbones` may hold transformers `(model, processor)` pairs.

    Returns:
        The rows, provenance and scores. A detector that fails has rows with the status "error".

    Raises:
        UsageError: If a setting is invalid, or every detector fails.
    """
    request = make_request(
        protocol,
        settings,
        plugins=plugins,
        data_dir=data_dir,
        cache_dir=cache_dir,
        device=device,
        export=export,
        packs=packs,
        export_pack=export_pack,
    )
    if out is not None:
        require_writable(Path(out).parent)
    results = execute_request(request, devices, slurm)
    if out is not None:
        results.save(out)
    return results


def execute_request(
    request: RunRequest, devices: Sequence[str] | str | None = None, slurm: str | Path | None = None
) -> Results:
    """Return the result of `request`, showing progress. `devices` and `slurm` are as for `run`."""
    if sum(option is not None for option in (request.runtime.device, devices, slurm)) > 1:
        raise UsageError("choose one of --device, --devices and --slurm.")
    with closing(ProgressBar()) as progress_bar:
        if devices is None and slurm is None:
            results, pack_content = request.execute(progress_bar)
        else:
            results, pack_content = _execute_on_workers(request, devices, slurm, progress_bar)
    request.save_pack(pack_content)
    tested_rows = [row for row in results.rows if not row.is_control] or results.rows
    if all(row.status == "error" for row in tested_rows):
        raise DetectorError(tested_rows[0].reason)
    return results


def _execute_on_workers(
    request: RunRequest,
    devices: Sequence[str] | str | None,
    slurm: str | Path | None,
    report_progress: ProgressCallback,
) -> RunOutput:
    start_time = time.monotonic()
    if not isinstance(request.config.victim, str | None):
        raise UsageError("workers share work through the cache, which needs a victim with a name.")
    if request.local_objects:
        raise UsageError("workers need named backbones, and detectors from plugin files.")
    if not request.protocol_class.supports_workers:
        raise UsageError(f"{request.config.kind} is measured in one process. Use --device.")
    if slurm is None:
        pool = configure_local_workers(devices or ())
    else:
        pool = configure_slurm_workers(Path(slurm))
    request.validate_components()  # before any job waits in a queue
    output = run_on_workers(request.execute, pool, request.runtime.cache_dir, report_progress)
    provenance = output.results.provenance.to_dict()
    del provenance["encoder_passes"]  # it counts one worker's passes only
    provenance |= {"workers": len(pool.devices), "seconds": round(time.monotonic() - start_time, 1)}
    output.results.provenance = Provenance.from_dict(provenance)
    return output

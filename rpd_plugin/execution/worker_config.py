"""The configuration of a pool of workers, from `--devices` or from a Slurm file."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rpd_plugin.errors import UsageError, make_unknown_name_error
from rpd_plugin.utils.devices import resolve_device
from rpd_plugin.utils.yaml_io import read_yaml

# The keys of a Slurm file, and submitit's parameter for each.
_SUBMITIT_PARAMETERS = {
    "partition": "slurm_partition",
    "account": "slurm_account",
    "qos": "slurm_qos",
    "constraint": "slurm_constraint",
    "gpus": "gpus_per_node",
    "cpus": "cpus_per_task",
    "memory_gb": "mem_gb",
    "minutes": "timeout_min",
    "setup": "slurm_setup",
    "workers": "slurm_array_parallelism",
}
_MINIMUM_VALUES = {"workers": 1, "gpus": 0, "cpus": 1, "memory_gb": 1, "minutes": 3}
_DEFAULT_VALUES = {"workers": 1, "gpus": 1, "minutes": 240}


@dataclass(frozen=True)
class WorkerPoolConfig:
    """submitit's cluster name and parameters, and the device of each worker."""

    cluster: Literal["local", "slurm"]
    devices: Sequence[str]
    parameters: dict[str, Any]


def configure_local_workers(devices: Sequence[str] | str) -> WorkerPoolConfig:
    """Return one local worker for each of `devices`, a sequence or a comma-separated string."""
    names = devices.split(",") if isinstance(devices, str) else devices
    resolved = [resolve_device(str(name).strip()) for name in names]
    if len({device.type for device in resolved}) != 1:
        raise UsageError(
            f"--devices must be of one type, as in cuda:0,cuda:1 or cpu,cpu; got {devices!r}."
        )
    return WorkerPoolConfig("local", [str(device) for device in resolved], {"timeout_min": 10**7})


def configure_slurm_workers(file: Path) -> WorkerPoolConfig:
    """Return the job array that the YAML `file` describes."""
    config: dict[str, Any] = _DEFAULT_VALUES | {
        str(key).strip().lower().replace("-", "_"): value for key, value in read_yaml(file).items()
    }
    for key, value in config.items():
        if key not in _SUBMITIT_PARAMETERS:
            raise make_unknown_name_error(f"key in {file}:", key, _SUBMITIT_PARAMETERS)
        minimum = _MINIMUM_VALUES.get(key)
        if minimum is not None and (type(value) is not int or value < minimum):
            raise UsageError(f"{file}: {key} must be an integer >= {minimum}; got {value!r}.")
    if config["gpus"] > 1:
        raise UsageError(f"{file}: each worker uses one GPU. For more, raise `workers`.")
    if not shutil.which("sbatch"):
        raise UsageError("sbatch was not found. Run this on a login node, or use --devices.")
    if isinstance(config.get("setup"), str):
        config["setup"] = config["setup"].splitlines()
    parameters = {_SUBMITIT_PARAMETERS[key]: value for key, value in config.items() if value}
    devices = ["cuda" if config["gpus"] else "cpu"] * config["workers"]
    return WorkerPoolConfig("slurm", devices, parameters)

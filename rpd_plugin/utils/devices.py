"""Device selection and float32 settings."""

import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import backends
from torch.backends import cudnn

from rpd_plugin.errors import UsageError


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available.

    Raises:
        UsageError: `name` is malformed, or the device does not exist.
    """
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index_text = str(name).lower().partition(":")
    if device_type not in ("cpu", "cuda") or (index_text and not index_text.isdecimal()):
        raise UsageError(f"unknown device {str(name)!r}. Use cpu, cuda or cuda:N.")
    if device_type == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index_text or 0) >= gpu_count:
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(gpu_count))])
        raise UsageError(f"device {name} is not available. Choose from: {choices}.")
    return torch.device("cuda", int(index_text) if index_text else torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    """Return the GPU's model name, or the CPU's architecture and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    instruction_set = torch.backends.cpu.get_cpu_capability()
    return f"CPU ({platform.machine()}, {instruction_set}), {torch.get_num_threads()} threads"


@contextmanager
def enforce_float32(device: torch.device | None = None) -> Iterator[None]:
    """Run a block, or a decorated function, in IEEE float32 with deterministic cuDNN.

    It overrides autocast, TF32 and the other reduced precisions, and restores the caller's
    settings. A backward pass reads the settings when it runs, so it must be inside the block too.

    Args:
        device: The device whose autocast is disabled. With None, that of every device is.
    """
    with _float32_flags, ExitStack() as stack:
        for device_type in ("cpu", "cuda") if device is None else (device.type,):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class _Float32Flags:
    """Holds torch's process-wide flags at float32 from the first entry to the last exit.

    The public getters resolve inherited settings, so restoring their values would pin them. This
    uses the snapshot functions behind `torch.backends.cudnn.flags` instead.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._saved_precisions: dict[str, Any] = {}
        self._saved_cudnn_flags = (False, False)

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._override_flags()
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                backends._set_fp32_precision_state(self._saved_precisions)
                cudnn.deterministic, cudnn.benchmark = self._saved_cudnn_flags

    def _override_flags(self) -> None:
        saved = backends._get_fp32_precision_state()
        ieee_precisions = {key: "ieee" for key in saved if "." in key}
        # The two legacy getters raise if they contradict the newer settings. Under "ieee", the
        # first never does, and the second does only if it is true.
        backends._set_fp32_precision_state(ieee_precisions)
        legacy = backends._get_fp32_precision_state("float32_matmul_precision", "cudnn_allow_tf32")
        legacy["cudnn_allow_tf32"] = legacy["cudnn_allow_tf32"] is not False
        self._saved_precisions = saved | legacy
        self._saved_cudnn_flags = cudnn.deterministic, cudnn.benchmark
        backends._set_fp32_precision_state(
            ieee_precisions | {"float32_matmul_precision": "highest", "cudnn_allow_tf32": False}
        )
        cudnn.deterministic, cudnn.benchmark = True, False


_float32_flags = _Float32Flags()

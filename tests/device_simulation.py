"""Measures on a CPU what determines the speed on a GPU."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rpd_plugin.attacks import scheduling

# Operators whose result or output shape the host must read from the device.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "_unique2",
    "unique_dim",
    "bincount",
}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
HOST_COPY_FUNCTIONS = {"cpu", "numpy", "tolist", "__array__"}


def simulate_gpu(monkeypatch, backbone, batch_size):
    """Make attacks and tasks schedule their batches as on a GPU with `batch_size`."""
    monkeypatch.setattr(scheduling, "is_asynchronous", lambda device: True)
    monkeypatch.setattr(type(backbone), "batch_size", batch_size)


@contextmanager
def count_synchronizations():
    """Yield a counter, by name, of the calls that would make the host wait for a GPU."""
    counts = Counter()

    class OperatorCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.overloadpacket.__name__
            has_mask = name in INDEXING_OPERATORS and any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            if name in SYNCHRONIZING_OPERATORS or has_mask:
                counts[name] += 1
            return operator(*args, **kwargs or {})

    class CopyCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if (name := getattr(function, "__name__", "")) in HOST_COPY_FUNCTIONS:
                counts[name] += 1
            return function(*args, **kwargs or {})

    with CopyCounter(), OperatorCounter():
        yield counts

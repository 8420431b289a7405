"""Compiling a tower, or one block for all its layers, with the machine code cached on disk."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor
lazy from torch._inductor.compile_fx import compile_fx
lazy from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from rpd_plugin.errors import format_exception
from rpd_plugin.models.open_clip.optimized.vit import (
    BlockConfig,
    BlockWeights,
    LinearFunction,
    run_block,
)
from rpd_plugin.utils.hashing import hash_values

logger = logging.getLogger(__name__)

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# A model needs four variants in each precision: with or without gradients, for one image or more.
_RECOMPILE_LIMIT = 64


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether `torch.compile` works on `device`. A marker file caches a success."""
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    toolchain_digest = hash_values(torch.__version__, sys.prefix, compiler, device.type)
    marker_path = _get_cache_directory() / f"works-{toolchain_digest}"
    if marker_path.exists():
        return True
    logger.info("Compiling the low-precision encoder. Later runs on this machine reuse it.")
    try:
        compile_function(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        logger.warning(
            "torch.compile failed, so attacks run in float32 (%s).", format_exception(error)
        )
        return False
    with suppress(OSError):
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
    return True


def run_compiled_block(
    x: Tensor, weights: BlockWeights, config: BlockConfig, linear: LinearFunction
) -> Tensor:
    """Run the compiled `run_block`."""
    return call_compiled(_get_compiled_block(), x, weights, config, linear)


def call_compiled(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Call a compiled `function` on a batch `x` of any size. It supports `retain_graph`."""
    torch._dynamo.maybe_mark_dynamic(x, 0)
    output = function(x, *arguments)
    # No buffer is donated, but torch records that as None. Its backward pass accepts
    # `retain_graph` only if the record is [] or the global `donated_buffer` flag is off.
    if compiled_function := getattr(output.grad_fn, "_forward_cls", None):
        compiled_function.metadata.bw_donated_idxs = []
    return output


@cache
def _get_compiled_block() -> Callable[..., Tensor]:
    """Return the process's one compiled `run_block`."""
    return compile_function(run_block)


def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `function` compiled as one graph, with static shapes unless marked dynamic."""
    return torch.compile(  # type: ignore[call-overload]  # the overloads omit `recompile_limit`
        function,
        backend=_compile_graph,
        fullgraph=True,
        dynamic=False,
        recompile_limit=_RECOMPILE_LIMIT,
    )


def _compile_graph(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Compile `graph` with Inductor. As a `torch.compile` backend, it runs only on a cache miss.

    The backward graph is compiled here too, so no setting has to outlast this call. Buffer
    donation is off because it lets a backward pass overwrite the saved tensors.
    """
    with (
        _redirect_inductor_cache(),
        _suppress_cuda_runtime_warning(),
        torch._functorch.config.patch(
            donated_buffer=False,
            force_non_lazy_backward_lowering=True,
            backward_pass_autocast="off",
        ),
    ):
        return compile_fx(graph, example_inputs)


def _get_cache_directory() -> Path:
    """Return the user's `TORCHINDUCTOR_CACHE_DIR`, or else a directory that survives a reboot."""
    directory = os.environ.get(_CACHE_VARIABLE)
    # torch sets the variable to its default, in the temporary directory, when it is imported.
    if directory is None or directory == default_cache_dir():
        return platformdirs.user_cache_path("rpd_plugin") / "compiled"
    return Path(directory)


@contextmanager
def _redirect_inductor_cache() -> Iterator[None]:
    """Point Inductor at `_get_cache_directory()`. It reads the path only from the environment."""
    original_value = os.environ.get(_CACHE_VARIABLE)
    os.environ[_CACHE_VARIABLE] = str(_get_cache_directory())
    try:
        yield
    finally:
        if original_value is None:
            del os.environ[_CACHE_VARIABLE]
        else:
            os.environ[_CACHE_VARIABLE] = original_value


@contextmanager
def _suppress_cuda_runtime_warning() -> Iterator[None]:
    """Drop the warning that torch logs when it compiles with a CUDA toolkit but no GPU."""

    def should_log(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No CUDA runtime")

    extension_logger = logging.getLogger("torch.utils.cpp_extension")
    extension_logger.addFilter(should_log)
    try:
        yield
    finally:
        extension_logger.removeFilter(should_log)

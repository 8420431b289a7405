"""Reading a model's weights from a checkpoint, for any model library, without running its code."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from torch import Tensor, nn

from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.models.torch_archive import TensorRecord, open_torch_archive

# What DataParallel, torch.compile, activation checkpointing and a saved module add to a key.
_WRAPPER_NAMES = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_modules", "_parameters", "_buffers"}
)
_MAX_LISTED_KEYS = 3


def detect_checkpoint_format(path: Path) -> Literal["safetensors", "zip", "legacy"]:
    """Return the format of the checkpoint at `path`, from its first bytes.

    Raises:
        UsageError: The file is something else, such as the HTML page of a failed download.
    """
    with path.open("rb") as file:
        header = file.read(64)
    if header[7:9] == b"\0{":
        return "safetensors"
    if header.startswith(b"PK"):
        return "zip"
    if header.startswith(b"\x80"):
        return "legacy"
    if header.lstrip().startswith(b"<"):
        content = "an HTML page. Delete it and download the checkpoint again"
    elif header.startswith(b"version https://git-lfs"):
        content = "a Git LFS pointer. Run `git lfs pull`"
    else:
        content = f"a file that starts with {header[:16]!r}" if header else "an empty file"
    raise UsageError(f"checkpoint {path} must be a safetensors or PyTorch file; got {content}.")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors, `torch.save` or TorchScript file, on the CPU.

    The keys of nested dictionaries and modules are joined by dots. Other values are omitted.

    Raises:
        UsageError: The file is not a checkpoint, or is damaged.
    """
    file_format = detect_checkpoint_format(path)
    if file_format == "legacy":
        raise UsageError(
            f"checkpoint {path} must be a safetensors file or a zip archive of PyTorch 1.6 or "
            "later; got a plain pickle. Save the model's state_dict() in one of those formats."
        )
    try:
        if file_format == "safetensors":
            return dict(_iterate_tensors(safetensors.torch.load_file(path)))
        with open_torch_archive(path) as content:
            return {key: record.read() for key, record in _iterate_tensors(content)}
    except Exception as error:
        raise UsageError(
            f"checkpoint {path} is truncated, damaged or another kind of file "
            f"({format_exception(error)}). Download or copy it again."
        ) from error


def select_state_dict(
    tensors: Mapping[str, Tensor], model_keys: Collection[str], path: Path
) -> dict[str, Tensor]:
    """Return the `tensors` under the prefix that precedes most of `model_keys`, without it.

    Raises:
        UsageError: The checkpoint `path` has several different models, none under `state_dict`.
    """
    match_counts = Counter(
        key[:start]
        for key in tensors
        for start in (0, *(index + 1 for index, character in enumerate(key) if character == "."))
        if key[start:] in model_keys
    )
    max_count = max(match_counts.values(), default=0)
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_count] or [""]
    state_dict, *others = (
        {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
        for prefix in (["state_dict."] if "state_dict." in prefixes else prefixes)
    )
    for other in others:
        if not all(other[key].equal(state_dict[key]) for key in other.keys() & state_dict.keys()):
            raise UsageError(
                f"checkpoint {path} must contain one model; got different weights under "
                f"{_format_keys(prefixes)}. Save the one to use in a file of its own."
            )
    return state_dict


def load_weights(model: nn.Module, state_dict: Mapping[str, Tensor], path: Path) -> None:
    """Copy `state_dict` into `model`. Extra scalars and computed buffers are ignored.

    Raises:
        UsageError: A weight of the checkpoint `path` is missing, unexpected, of another shape or
            not finite.
    """
    expected = model.state_dict()
    buffer_names = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
    weights = {
        key: tensor.reshape_as(expected[key]) if _are_scalars(tensor, expected.get(key)) else tensor
        for key, tensor in state_dict.items()
        if key in expected or (tensor.ndim and key.rpartition(".")[2] not in buffer_names)
    }
    keys_by_problem = {
        "missing": [key for key in expected if key not in weights],
        "unexpected": [key for key in weights if key not in expected],
        "wrong shape": [
            f"{key} (expected {tuple(expected[key].shape)}, got {tuple(tensor.shape)})"
            for key, tensor in weights.items()
            if key in expected and tensor.shape != expected[key].shape
        ],
        "not finite": [key for key, tensor in weights.items() if not tensor.isfinite().all()],
    }
    problems = [f"{name}: {_format_keys(keys)}" for name, keys in keys_by_problem.items() if keys]
    if problems:
        raise UsageError(
            f"checkpoint {path} has no valid weights for this architecture; {'; '.join(problems)}."
        )
    model.load_state_dict(weights)


def _iterate_tensors(
    value: Any, names: tuple[str, ...] = (), ancestor_ids: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each tensor in `value`. Optimizers use integer keys."""
    if isinstance(value, Tensor | TensorRecord):
        yield ".".join(name for name in names if name not in _WRAPPER_NAMES), value
    elif isinstance(value, dict) and id(value) not in ancestor_ids:
        for key, item in value.items():
            if isinstance(key, str):
                item_names = (*names, *key.split("."))
                yield from _iterate_tensors(item, item_names, (*ancestor_ids, id(value)))


def _are_scalars(*tensors: Tensor | None) -> bool:
    """Return whether each has one element. Libraries store a scalar with shape () or (1,)."""
    return all(tensor is not None and tensor.numel() == 1 for tensor in tensors)


def _format_keys(keys: list[str]) -> str:
    omitted_count = len(keys) - _MAX_LISTED_KEYS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(keys[:_MAX_LISTED_KEYS]) + suffix

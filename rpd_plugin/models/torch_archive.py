"""A parser for the zip archives of `torch.save` and TorchScript.

`torch.load` rejects TorchScript, and in its safe mode any file that has a value such as an
`argparse.Namespace` beside the weights. This parser reads the archive's pickle opcodes as data. It
imports and calls nothing that they name: every object becomes a dictionary of its attributes.
"""

import pickletools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorRecord:
    """The location of a tensor in an open archive. `offset` and `stride` count elements."""

    archive: ZipFile
    member_name: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def read(self) -> Tensor:
        """Return the tensor, on the CPU."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        # A sharded or flattened model has many views of one storage, so only the span is read.
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        with self.archive.open(self.member_name) as member:
            member.seek(self.offset * self.dtype.itemsize)
            data = bytearray(member.read(span * self.dtype.itemsize))
        return torch.frombuffer(data, dtype=self.dtype).as_strided(self.shape, self.stride)


@contextmanager
def open_torch_archive(path: Path) -> Iterator[Any]:
    """Yield the content of the archive at `path`: nested dictionaries with `TensorRecord`s."""
    with ZipFile(path) as archive:
        yield _parse_opcodes(archive, archive.namelist()[0].partition("/")[0])


def _parse_opcodes(archive: ZipFile, root: str) -> Any:
    """Return the value that `root`/data.pkl describes. The items of lists and sets are omitted."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(archive.read(f"{root}/data.pkl")):
        start = len(stack) - len(opcode.stack_before)
        if pickletools.markobject in opcode.stack_before:
            start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
        operands, stack[start:] = stack[start:], []
        match opcode.name, operands:
            case "STOP", _:
                break
            case "MARK", _:
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT", _:
                memo[argument] = stack[-1]
            case "MEMOIZE", [value]:
                stack.append(memo.setdefault(len(memo), value))
            case "BINGET" | "LONG_BINGET", _:
                stack.append(memo[argument])
            case "STACK_GLOBAL", _:
                stack.append(" ".join(operands))
            case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
                stack.append(tuple(operands))
            case "EMPTY_DICT" | "NEWOBJ" | "NEWOBJ_EX", _:
                stack.append({})
            case "REDUCE", [function_name, arguments]:
                stack.append(_describe_call(archive, root, function_name, arguments))
            case "SETITEM" | "SETITEMS", [dict(target), *items]:
                pairs = batched(items, 2, strict=True)
                target.update((key, item) for key, item in pairs if isinstance(key, str))
                stack.append(target)
            case "BUILD", [dict(target), dict(attributes)]:
                target.update(attributes)
                stack.append(target)
            case _ if opcode.stack_after:  # a literal, a name, or an operation without effect here
                stack.append(operands[0] if operands else argument)
    return operands[0]


def _describe_call(archive: ZipFile, root: str, function_name: Any, arguments: Any) -> Any:
    """Return the `TensorRecord` that a call would build, or else an object without attributes."""
    match function_name, arguments:
        case "torch._utils _rebuild_tensor_v2", [storage, offset, shape, stride, *_]:
            _, storage_type, key, *_ = storage
            dtype = torch.serialization.StorageType(storage_type.removeprefix("torch ")).dtype
            return TensorRecord(archive, f"{root}/data/{key}", dtype, offset, shape, stride)
        case "torch._utils _rebuild_parameter" | "torch._utils _rebuild_parameter_with_state", _:
            return arguments[0]
        case "torch._tensor _rebuild_from_type_v2", [inner_name, _, inner_arguments, _]:
            return _describe_call(archive, root, inner_name, inner_arguments)
    return {}

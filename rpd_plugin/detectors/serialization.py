"""Conversion of a detector's fitted state to a flat array dictionary and JSON, without pickle.

Each array has a dotted key, as in a `state_dict`. The JSON is a tree in which `None`, booleans,
strings and finite numbers stand for themselves, and any other value is `{tag: content}`. Saved
guards contain this encoding, so the meaning of a tag must never change.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rpd_plugin.detectors.base import ModuleFactory
from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.registry import PLUGIN_PREFIX
from rpd_plugin.utils.seeding import seed_global_generators

type _Path = tuple[Any, ...]  # the dictionary keys and sequence indices that lead to a value

_COLLECTION_TYPES = {"list": list, "tuple": tuple, "set": set}
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")
_CPU = torch.device("cpu")


class SerializationError(UsageError):
    """The state contains a value other than tensors, arrays, modules and JSON values."""


@dataclass
class DetectorState:
    """A fitted detector: `arrays` by dotted key, and the JSON tree in `metadata["state"]`."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]


class ModuleTensors(dict[str, Tensor]):
    """The `state_dict` of a module that one of `Detector.module_factories` rebuilds."""


def encode_state(state: Any, module_factories: Mapping[str, ModuleFactory]) -> DetectorState:
    """Encode the result of `Detector.get_state`.

    A module that its factory rebuilds exactly is stored as tensors only. Any other module is
    stored with its class name and attributes.

    Raises:
        SerializationError: A value has an unsupported type or dtype.
    """
    encoder = _StateEncoder(module_factories)
    tree = encoder.encode(state, ())
    return DetectorState(encoder.arrays, {"state": tree})


def find_module_class(module_name: str, class_name: str) -> type[nn.Module]:
    """Return the latest definition of an `nn.Module` subclass, without importing anything."""
    for cls in _iterate_subclasses(nn.Module):
        if (_get_module_name(cls), cls.__qualname__) == (module_name, class_name):
            return cls
    raise UsageError(
        f"the saved detector uses the class {module_name}.{class_name}, which is not defined. "
        "Load its plugin first."
    )


def decode_state(
    state: DetectorState,
    module_factories: Mapping[str, ModuleFactory],
    device: torch.device,
    find_class: Callable[[str, str], type[nn.Module]] = find_module_class,
) -> Any:
    """Invert `encode_state`. Tensors are on `device`; modules are frozen and in eval mode.

    Raises:
        UsageError: The tree is malformed, or refers to a missing array or class.
    """
    decoder = _StateDecoder(state.arrays, module_factories, device, find_class)
    with wrap_malformed_state_errors():
        return decoder.decode(state.metadata["state"], ())


@contextmanager
def wrap_malformed_state_errors() -> Iterator[None]:
    """Re-raise the errors that reading an edited state causes as a `UsageError`."""
    try:
        yield
    except UsageError, torch.cuda.OutOfMemoryError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise UsageError(
            f"the detector's saved state is malformed ({format_exception(error)}). Restore the "
            "guard's files or refit it."
        ) from error


@dataclass
class _StateEncoder:
    """Builds the JSON tree of a value and collects its arrays."""

    module_factories: Mapping[str, ModuleFactory]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def encode(self, value: Any, path: _Path) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if np.isfinite(value) else {"float": repr(value)}
        if isinstance(value, Tensor):
            tag = "parameter" if isinstance(value, nn.Parameter) else "tensor"
            return {tag: self._add_array(value, path)}
        if isinstance(value, np.ndarray | np.generic):
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return {tag: self._add_array(value, path)}
        if type(value) in (list, tuple, set, torch.Size):
            items = sorted(value) if isinstance(value, set) else value
            tag = "tuple" if isinstance(value, tuple) else type(value).__name__
            return {tag: [self.encode(item, (*path, index)) for index, item in enumerate(items)]}
        if type(value) in (dict, OrderedDict):
            pairs = [
                [self.encode(key, path), self.encode(item, (*path, key))]
                for key, item in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, ModuleTensors):
            keys = {key: self._add_array(tensor, (*path, key)) for key, tensor in value.items()}
            return {"state_dict": keys}
        if isinstance(value, nn.Module):
            return self._encode_module(value, path)
        raise SerializationError(
            f"self.{_format_key(path)} is a {type(value).__name__}, which cannot be saved. Keep "
            "only tensors, arrays, modules and JSON values, or override get_state and set_state."
        )

    def _encode_module(self, module: nn.Module, path: _Path) -> Any:
        factory = self.module_factories.get(_get_attribute_name(path))
        if factory is not None and _can_rebuild_module(factory, module):
            return self.encode(ModuleTensors(module.state_dict()), path)
        base_attributes = vars(nn.Module())
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name not in base_attributes or (name != "training" and value)
        }
        cls = type(module)
        return {"module": [_get_module_name(cls), cls.__qualname__, self.encode(attributes, path)]}

    def _add_array(self, value: Tensor | np.ndarray | np.generic, path: _Path) -> str:
        """Add `value` to `arrays` and return its key."""
        key = _format_key(path)
        if isinstance(value, Tensor) and value.dtype != torch.bfloat16:
            array = value.detach().cpu().numpy()
        elif not isinstance(value, Tensor) and value.dtype.kind in "biuf":
            array = np.asarray(value)
        else:
            raise SerializationError(f"self.{key} has dtype {value.dtype}, which cannot be saved.")
        while key in self.arrays:  # {"a.b": x} and {"a": {"b": y}} have the same dotted key
            key += "_"
        self.arrays[key] = array
        return key


@dataclass
class _StateDecoder:
    """Rebuilds a value from its JSON tree and arrays."""

    arrays: Mapping[str, np.ndarray]
    module_factories: Mapping[str, ModuleFactory]
    device: torch.device
    find_class: Callable[[str, str], type[nn.Module]]

    def decode(self, node: Any, path: _Path) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "float":
                return float(content)
            case "array":
                return self.arrays[content].copy()
            case "scalar":
                return self.arrays[content][()]
            case "tensor":
                return self._load_tensor(content)
            case "parameter":
                return nn.Parameter(self._load_tensor(content), requires_grad=False)
            case "dict":
                pairs = ((self.decode(key, path), item) for key, item in content)
                return {key: self.decode(item, (*path, key)) for key, item in pairs}
            case "state_dict":
                tensors = {key: self._load_tensor(array_key) for key, array_key in content.items()}
                return _rebuild_module(self.module_factories[_get_attribute_name(path)], tensors)
            case "module":
                module_name, class_name, attributes = content
                module = object.__new__(self.find_class(module_name, class_name))
                nn.Module.__init__(module)
                vars(module).update(self.decode(attributes, path), training=False)
                return module
        items = (self.decode(item, (*path, index)) for index, item in enumerate(content))
        return _COLLECTION_TYPES[tag](items)

    def _load_tensor(self, key: str) -> Tensor:
        return torch.tensor(self.arrays[key], device=self.device)


def _rebuild_module(factory: ModuleFactory, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return a frozen module that holds `tensors`, on their device."""
    # Constructors draw initial weights, which must not advance the caller's generator.
    with seed_global_generators(0, _CPU), _CPU:
        module = factory(tensors)
    module.load_state_dict(tensors, assign=True)
    return module.eval().requires_grad_(False)


def _can_rebuild_module(factory: ModuleFactory, module: nn.Module) -> bool:
    """Return whether `factory` reproduces `module`, which a subclass may have changed."""
    try:
        rebuilt_module = _rebuild_module(factory, module.state_dict())
        return encode_state(rebuilt_module, {}).metadata == encode_state(module, {}).metadata
    except KeyError, TypeError, RuntimeError, SerializationError:
        return False


def _format_key(path: _Path) -> str:
    """Return the dotted key of `path`, which for a module's tensor is its `state_dict` key."""
    return ".".join(str(part) for part in path if part not in _MODULE_CONTAINERS)


def _get_attribute_name(path: _Path) -> str:
    """Return the last string in `path`, so that list items share the name of their list."""
    return next((part for part in reversed(path) if isinstance(part, str)), "")


def _iterate_subclasses(cls: type[nn.Module]) -> Iterator[type[nn.Module]]:
    """Yield `cls` and all its subclasses, the most recently defined siblings first."""
    yield cls
    for subclass in reversed(cls.__subclasses__()):
        yield from _iterate_subclasses(subclass)


def _get_module_name(cls: type) -> str:
    """Return `cls.__module__` without a plugin's path digest, so that the file can be moved."""
    return re.sub(rf"^{PLUGIN_PREFIX}[0-9a-f]+_", "", cls.__module__)

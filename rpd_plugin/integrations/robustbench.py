"""The only module that imports `robustbench`, for which a plain import fails.

It needs `pkg_resources`, which setuptools removed, and `autoattack`, which is not on PyPI. If
they are missing, shims are in `sys.modules` for the duration of the import.
"""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
lazy import pyautoattack

from rpd_plugin.errors import UsageError, format_exception, make_unknown_name_error


@cache
def load_robustbench() -> Any:
    """Import and return the `robustbench` package: `load_robustbench().benchmark(model, ...)`.

    Raises:
        UsageError: If it is not installed. The message contains the command that installs it.
    """
    if importlib.util.find_spec("robustbench") is None:
        raise UsageError(
            "robustbench is not installed. Its metadata pins an old timm, so install it without "
            "its dependencies: pip install --no-deps robustbench"
        )
    # `catch_warnings` also discards the filters that robustbench's dependencies install.
    with warnings.catch_warnings(), _install_modules(_create_shims()):
        warnings.filterwarnings("ignore", "Importing from timm", FutureWarning)
        robustbench = importlib.import_module("robustbench")
    robustbench.data.data = _create_module("torch.utils.data", DataLoader=_create_data_loader)
    return robustbench


class ZooName(NamedTuple):
    """The three parts of a model's name in RobustBench's zoo."""

    dataset: str
    threat_model: str
    model_name: str


def parse_zoo_name(name: str) -> ZooName:
    """Parse `DATASET/THREAT/NAME`, or `NAME` for a CIFAR-10 L∞ model.

    Raises:
        UsageError: If the zoo has no such model.
    """
    valid_names = [
        f"{dataset.value}/{threat_model.value}/{model_name}"
        for dataset, threat_models in load_robustbench().model_zoo.model_dicts.items()
        for threat_model, model_names in threat_models.items()
        for model_name in model_names
    ]
    full_name = name if "/" in name else f"cifar10/Linf/{name}"
    if full_name not in valid_names:
        raise make_unknown_name_error("RobustBench model", full_name, valid_names)
    return ZooName(*full_name.split("/"))


def load_zoo_model(name: ZooName, model_directory: Path) -> Any:
    """Load a model from `DATASET/THREAT/NAME.pt` in `model_directory`, downloading it if missing.

    Raises:
        UsageError: If the checkpoint cannot be loaded.
    """
    try:
        return load_robustbench().load_model(
            name.model_name, model_directory, name.dataset, name.threat_model
        )
    except Exception as error:
        raise UsageError(
            f"the weights of robustbench:{'/'.join(name)} could not be loaded "
            f"({format_exception(error)}). Put its checkpoint at "
            f"{model_directory.joinpath(*name)}.pt."
        ) from error


def get_zoo_transform(name: ZooName) -> Any:
    """Return the torchvision `Compose` with which RobustBench reads images for the model `name`."""
    data = load_robustbench().data
    dataset, threat_model = data.BenchmarkDataset(name.dataset), data.ThreatModel(name.threat_model)
    with torch.device("meta"):  # it builds a timm model only to read its configuration
        return data.get_preprocessing(dataset, threat_model, name.model_name, None)


def get_imagenet_transform(victim: Any) -> Any:
    """Return the transform of `victim` if it names an ImageNet zoo model, else `Res256Crop224`."""
    if isinstance(victim, str) and victim.startswith("robustbench:imagenet/"):
        return get_zoo_transform(parse_zoo_name(victim.removeprefix("robustbench:")))
    return load_robustbench().data.PREPROCESSINGS["Res256Crop224"]


def _create_shims() -> dict[str, ModuleType]:
    """Return a replacement, by module name, for each missing dependency of robustbench."""
    shims = {}
    if not _can_import("pkg_resources", "resource_filename"):
        shims["pkg_resources"] = _create_module(
            "pkg_resources", resource_filename=_get_resource_filename
        )
    if not _can_import("autoattack", "AutoAttack"):
        shims["autoattack"] = _create_module("autoattack", AutoAttack=_create_autoattack_adapter())
        shims["autoattack.state"] = importlib.import_module("pyautoattack.state")
    return shims


@contextmanager
def _install_modules(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Add `modules` to `sys.modules`, and restore only those entries on exit."""
    original_modules = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(original_modules)


def _create_data_loader(dataset: Any, num_workers: int, **options: Any) -> DataLoader[Any]:
    """Return a `DataLoader` that ignores `num_workers`: a worker could not import robustbench."""
    return DataLoader(dataset, **options)


def _can_import(module_name: str, attribute: str) -> bool:
    """Return whether `from module_name import attribute` would succeed."""
    try:
        return hasattr(importlib.import_module(module_name), attribute)
    except ImportError:
        return False


def _create_module(name: str, **attributes: Any) -> ModuleType:
    """Return a new module that has `attributes`."""
    module = ModuleType(name)
    vars(module).update(attributes)
    return module


def _get_resource_filename(module_name: str, resource: str) -> str:
    """Return the path of `resource`, relative to the directory of an imported module."""
    return str(Path(str(sys.modules[module_name].__file__)).parent / resource)


def _create_autoattack_adapter() -> type:
    """Return a subclass of `pyautoattack.AutoAttack` with the original package's signatures."""

    class AutoAttackAdapter(pyautoattack.AutoAttack):
        def __init__(self, model: Any, log_path: str | None = None, **options: Any) -> None:
            if log_path is not None:
                raise UsageError(
                    'log_path is not supported. Add a handler to the "auto-attack" logger.'
                )
            super().__init__(model, **options)

        def run_standard_evaluation(
            self, x: Any, y: Any, bs: int = 250, state_path: Any = None
        ) -> Any:
            """Return the adversarial images for images `x` and labels `y`, in batches of `bs`."""
            if state_path is not None:
                raise UsageError("aa_state_path is not supported: pyautoattack cannot resume.")
            return super().run_standard_evaluation(x, y, batch_size=bs)[0]

    return AutoAttackAdapter

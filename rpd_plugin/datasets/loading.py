"""Resolution of a dataset name or path to a `Dataset`.

The readers are imported lazily, so that a name can be validated without importing torch.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from rpd_plugin import registry
from rpd_plugin.errors import UsageError
lazy from rpd_plugin.datasets.base import NO_CLASSES, Dataset
lazy from rpd_plugin.datasets.class_names import read_class_names
lazy from rpd_plugin.datasets.image_directory import read_image_directory
lazy from rpd_plugin.datasets.labeling import create_dataset
lazy from rpd_plugin.datasets.manifests import read_manifest
lazy from rpd_plugin.datasets.npz import is_prepared, read_prepared_dataset
lazy from rpd_plugin.datasets.parquet import read_parquet_dataset
lazy from rpd_plugin.datasets.python_objects import convert_to_dataset

_MANIFEST_SUFFIXES = ("", ".csv", ".jsonl", ".psv", ".tab", ".tsv", ".txt")


def get_default_data_directory() -> Path:
    """Return `$RPD_DATA_DIR`, or else the platform's user data directory."""
    return Path(os.environ.get("RPD_DATA_DIR") or platformdirs.user_data_dir("rpd_plugin"))


def get_default_dataset_name(data_dir: Path) -> str:
    """Return "cifar10" if it is in `data_dir`, else "sample". Neither needs a download."""
    has_archive = (data_dir / "cifar-10-python.tar.gz").is_file()
    return "cifar10" if has_archive or is_prepared(data_dir / "cifar10") else "sample"


def load_dataset(
    source: Any,
    data_dir: Path,
    classes: str | Path | Sequence[str] | None = None,
    victim: Any = None,
) -> Dataset:
    """Return the dataset that `source` identifies.

    Args:
        source: A registry name; the path of a prepared directory, an image directory, a manifest
            or a parquet file; a `Dataset`; or an object that `convert_to_dataset` accepts.
        data_dir: Holds the registered datasets. Relative paths are also looked up in it.
        classes: The class names in label order, in place of the dataset's. See `read_class_names`.
            With `NO_CLASSES`, labels may be missing or invalid.
        victim: The victim's name, which selects ImageNet's preprocessing.

    Raises:
        UsageError: `source` does not exist or is malformed, or `classes` does not match it.
    """
    if classes is not None and classes is not NO_CLASSES:
        classes = read_class_names(classes)
    if isinstance(source, Dataset):
        return _replace_class_names(source, classes)
    if not isinstance(source, str | os.PathLike):
        return convert_to_dataset(source, classes)
    name = os.fspath(source)
    if path := find_dataset_path(name, data_dir):
        return _read_dataset(path, classes)
    dataset_class = registry.get_entry("dataset", name).cls
    return _replace_class_names(dataset_class.load_for_victim(data_dir, victim), classes)


def find_dataset_path(name: str, data_dir: Path) -> Path | None:
    """Return the existing path that `name` refers to, or None if it is a registered dataset.

    Raises:
        UsageError: `name` is neither.
    """
    if name not in (entry.name for entry in registry.list_entries("dataset")):
        for path in (Path(name).expanduser(), data_dir / name):
            if path.exists():
                return path
        if os.sep in name or Path(name).suffix:
            raise UsageError(f"there is no dataset at {name}. Check the path.")
    try:
        registry.require_name("dataset", name)
    except UsageError as error:
        raise UsageError(f"{error} Or pass the path of a directory or a CSV file.") from error
    return None


def _read_dataset(path: Path, classes: Sequence[str] | None) -> Dataset:
    """Return the dataset in an existing file or directory."""
    if is_prepared(path):
        return _replace_class_names(read_prepared_dataset(path, Dataset), classes)
    if path.is_dir():
        return read_image_directory(path, classes)
    if path.suffix.lower() == ".parquet":
        return read_parquet_dataset(path.parent, [path], classes)
    if path.suffix.lower() in _MANIFEST_SUFFIXES:
        return create_dataset(path, read_manifest(path, classes), classes)
    raise UsageError(
        f"{path} is in an unsupported format: expected a directory, or a .csv, .jsonl or .parquet "
        f"file; got {path.suffix}. Extract an archive, or export a table as CSV."
    )


def _replace_class_names(dataset: Dataset, classes: Sequence[str] | None) -> Dataset:
    """Return `dataset` with `classes` as its class names, or unchanged if `classes` is None."""
    if classes is None or classes is NO_CLASSES:
        return dataset
    if len(classes) != len(dataset.classes):
        raise UsageError(
            f"--classes must list the dataset's {len(dataset.classes)} classes; got {len(classes)}."
        )
    return type(dataset)(classes, dataset.train, dataset.test)

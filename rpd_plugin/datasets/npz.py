"""The prepared format: `train.npz` and `test.npz` with `images` and `labels`, and `classes.txt`."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rpd_plugin.datasets.base import Dataset, LabelledImages
from rpd_plugin.datasets.class_names import read_class_names
from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.utils.atomic_io import write_atomically


def is_prepared(directory: Path) -> bool:
    """Return whether `directory` contains all three files of the prepared format."""
    return all((directory / name).is_file() for name in ("train.npz", "test.npz", "classes.txt"))


def read_npz_arrays(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Return the arrays `names` of an .npz file, or raise `UsageError`. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} must be an .npz file with the arrays {', '.join(names)} "
            f"({format_exception(error)})."
        ) from error


def read_prepared_dataset[T: Dataset](directory: Path, dataset_class: type[T]) -> T:
    """Return the prepared dataset in `directory` as an instance of `dataset_class`."""
    train, test = (
        LabelledImages(*read_npz_arrays(directory / file_name, ("images", "labels")))
        for file_name in ("train.npz", "test.npz")
    )
    return dataset_class(list(read_class_names(directory / "classes.txt")), train, test)


def write_prepared_dataset(
    directory: Path, classes: Sequence[str], train: LabelledImages, test: LabelledImages
) -> None:
    """Write a dataset to `directory` in the prepared format."""
    for file_name, part in (("train.npz", train), ("test.npz", test)):
        buffer = io.BytesIO()
        np.savez(buffer, images=part.images, labels=part.labels)
        write_atomically(directory / file_name, buffer.getvalue())
    # Written last, so that `is_prepared` is false after an interrupted conversion.
    write_atomically(directory / "classes.txt", "".join(f"{name}\n" for name in classes).encode())

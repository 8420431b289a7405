"""A dataset in parquet files, as Hugging Face's `datasets` writes them."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from rpd_plugin.datasets.base import Dataset
from rpd_plugin.datasets.image_sources import read_pixels
from rpd_plugin.datasets.labeling import Sample, create_dataset, normalize_class_name
from rpd_plugin.datasets.manifests import COLUMN_ALIASES, find_listed_file, format_label
from rpd_plugin.datasets.split_names import find_split_name, parse_split_name
from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.utils.csv_io import find_column_indices

logger = logging.getLogger(__name__)

_IMAGE_ALIASES = ("image", "img", *COLUMN_ALIASES["file"])
_LABEL_ALIASES = ("label", "finelabel", *COLUMN_ALIASES["class"])


class _Cell(NamedTuple):
    """The location of an image."""

    path: Path
    column: str
    row_group: int
    row: int  # within the row group


class _CellDecoder:
    """Decodes images, and holds only the row group that was read last."""

    def __init__(self) -> None:
        self._key: tuple[Path, int] | None = None
        self._values: Any = None

    def __call__(self, cell: _Cell) -> np.ndarray:
        if self._key != (cell.path, cell.row_group):
            with _open_parquet(cell.path) as file:
                self._values = file.read_row_group(cell.row_group, [cell.column]).column(0)
            self._key = (cell.path, cell.row_group)
        location = f"{cell.path}, row {cell.row} of row group {cell.row_group}"
        value = self._values[cell.row].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            value = find_listed_file(location, cell.path.parent, value)
        try:
            return read_pixels(value)
        except UsageError as error:
            raise UsageError(f"{location}: {error}") from error


def has_image_column(path: Path) -> bool:
    """Return whether the parquet file at `path` has a column of images or of their paths."""
    with _open_parquet(path) as file:
        return _find_column(path, file, _IMAGE_ALIASES) is not None


def read_parquet_dataset(
    directory: Path, paths: Sequence[Path], classes: Sequence[str] | None
) -> Dataset:
    """Return the dataset in the parquet files `paths`, whose images are decoded on access.

    Args:
        directory: A file's path relative to this directory names its split.
        paths: The files.
        classes: The class names in label order, in place of those in the files' metadata.

    Raises:
        UsageError: A file is unreadable or has no images, or the files are of several datasets.
    """
    splits = {path: find_split_name(path.relative_to(directory)) for path in paths}
    if any(splits.values()):
        for path in paths:
            if not splits[path]:
                logger.warning("Excluded %s: its path names no split.", path)
        paths = [path for path in paths if splits[path]]
    parents = {
        path.parent.parent if parse_split_name(path.parent.name) else path.parent for path in paths
    }
    if len(parents) > 1 and any(splits.values()):
        raise UsageError(
            f"{directory} contains several datasets. Pass one, such as {min(parents)}."
        )
    samples: list[Sample] = []
    name_lists = set()
    for path in paths:
        cells, labels, names = _read_parquet_index(path)
        name_lists.add(names)
        samples += [
            Sample(cell, format_label(label), splits[path] or "train")
            for cell, label in zip(cells, labels, strict=True)
        ]
    if len(name_lists := name_lists - {()}) > 1:
        raise UsageError(f"the parquet files in {directory} have different class names.")
    if name_lists:
        names = tuple(map(normalize_class_name, name_lists.pop()))
        samples = _name_classes(samples, names, classes)
        classes = classes or (None if all(map(str.isdecimal, names)) else names)
    return create_dataset(
        directory if len(paths) > 1 else paths[0], samples, classes, _CellDecoder()
    )


def _name_classes(
    samples: list[Sample], names: Sequence[str], classes: Sequence[str] | None
) -> list[Sample]:
    """Replace indices by the file's `names`, unless `classes` are new names in the same order."""
    keys = {normalize_class_name(name).casefold() for name in classes or names}
    if len(classes or ()) == len(names) and not keys >= set(map(str.casefold, names)):
        return samples
    name_by_index = {str(index): name for index, name in enumerate(names)}
    return [
        sample._replace(class_name=name_by_index.get(sample.class_name or "", sample.class_name))
        for sample in samples
    ]


def _read_parquet_index(path: Path) -> tuple[list[_Cell], list[Any], tuple[str, ...]]:
    """Return the location and label of each image, and the class names in the file's metadata."""
    with _open_parquet(path) as file:
        columns = ", ".join(file.schema_arrow.names)
        if (image_column := _find_column(path, file, _IMAGE_ALIASES)) is None:
            raise UsageError(f"{path} must have a column named image; got {columns}.")
        cells = [
            _Cell(path, image_column, row_group, row)
            for row_group in range(file.num_row_groups)
            for row in range(file.metadata.row_group(row_group).num_rows)
        ]
        if (label_column := _find_column(path, file, _LABEL_ALIASES)) is None:
            logger.warning("%s has no column named label; its columns are %s.", path, columns)
            return cells, [None] * len(cells), ()
        labels = file.read([label_column]).column(0)
        if pa.types.is_nested(labels.type):
            raise UsageError(f"{path} must have one label for each image; got {labels.type}.")
        metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        feature = metadata.get("info", {}).get("features", {}).get(label_column, {})
        return cells, labels.to_pylist(), tuple(feature.get("names", ()))


def _find_column(path: Path, file: pq.ParquetFile, aliases: Sequence[str]) -> str | None:
    columns = file.schema_arrow.names
    indices = find_column_indices(path, columns, {"column": aliases})
    return columns[indices[0]] if indices else None


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open `path`, and convert the errors of reading it to `UsageError`."""
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException, json.JSONDecodeError) as error:
        raise UsageError(f"cannot read {path} as parquet: {format_exception(error)}") from error

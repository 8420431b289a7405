"""A dataset in a directory: class and split subdirectories, metadata files, or parquet files."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rpd_plugin.datasets.base import NO_CLASSES, Dataset
from rpd_plugin.datasets.file_listing import iterate_files
from rpd_plugin.datasets.image_io import is_image_file
from rpd_plugin.datasets.labeling import Sample, create_dataset
from rpd_plugin.datasets.manifests import read_manifest
from rpd_plugin.datasets.parquet import has_image_column, read_parquet_dataset
from rpd_plugin.datasets.split_names import find_split_name, parse_split_name
from rpd_plugin.errors import UsageError
from rpd_plugin.utils.csv_io import MissingColumnError

logger = logging.getLogger(__name__)

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_CONTAINER_NAMES = ("data", "images", "img", "imgs", "unlabeled")  # directories that are no class


def read_image_directory(directory: Path, classes: Sequence[str] | None) -> Dataset:
    """Return the dataset below `directory`.

    Args:
        directory: Has the images, or a subdirectory of them for each split. Labels are read from
            Hugging Face metadata files, or else from the names of subdirectories.
        classes: The class names in label order. None sorts the names of the classes.

    Raises:
        UsageError: There are no images, or their labels cannot be determined.
    """
    files = list(iterate_files(directory))
    if tables := [file for file in files if file.suffix == ".parquet" and has_image_column(file)]:
        return read_parquet_dataset(directory, tables, classes)
    images = [file for file in files if is_image_file(file)]
    if not images:
        examples = f"; its files, such as {files[0].name}, are unsupported" if files else ""
        raise UsageError(f"there are no images in {directory}{examples}.")
    if classes is NO_CLASSES:
        return create_dataset(directory, [Sample(path, None) for path in images], classes)
    metadata_files = [file for file in files if file.name in _METADATA_NAMES]
    class_by_path = _read_metadata(metadata_files, classes)
    root = _skip_containers(directory, images)
    samples = []
    for split, split_root, paths in _find_splits(root, images):
        labels = class_by_path or _read_directory_labels(_skip_containers(split_root, paths), paths)
        if labels.keys().isdisjoint(paths):
            samples += [Sample(path, None, split) for path in paths]
        else:
            samples += [Sample(path, labels[path], split) for path in paths if path in labels]
    manifests = [file for file in files if file.match("*label*.csv", case_sensitive=False)]
    if manifests and all(sample.class_name is None for sample in samples):
        raise UsageError(f"{directory} has no class subdirectories. Pass {manifests[0]} instead.")
    if excluded := sorted(set(images) - {sample.image for sample in samples}):
        logger.warning(
            "Excluded %d images with no class or no split, such as %s.", len(excluded), excluded[0]
        )
    if other_files := sorted(set(files) - set(images)):
        logger.info("Files that are not images: %d, such as %s.", len(other_files), other_files[0])
    return create_dataset(directory, samples, classes)


def _read_metadata(
    manifests: Sequence[Path], classes: Sequence[str] | None
) -> dict[Path, str | None]:
    """Return the class of each file in those `manifests` that have labels."""
    class_by_path: dict[Path, str | None] = {}
    for manifest in manifests:
        try:
            samples = read_manifest(manifest, classes)
            class_by_path |= {sample.image: sample.class_name for sample in samples}
        except MissingColumnError:
            logger.warning("Ignored %s: it lacks a column named file_name or label.", manifest)
    return class_by_path


def _find_splits(root: Path, images: list[Path]) -> list[tuple[str, Path, list[Path]]]:
    """Return the name, directory and images of each split. A class may be named "train" too."""
    groups = _group_by_subdirectory(root, images)
    splits = {name: parse_split_name(name) for name in groups if name}
    if all(map(find_split_name, splits)) and len(set(map(find_split_name, splits))) > 1:
        splits = {name: find_split_name(name) for name in splits}  # such as "train_set"
    split_count = len(set(splits.values()) - {None})
    if split_count > 1 or split_count == len(groups):
        return [(split, root / name, groups[name]) for name, split in splits.items() if split]
    return [("train", root, images)]


def _read_directory_labels(root: Path, images: list[Path]) -> dict[Path, str | None]:
    """Return the name of the subdirectory of `root` for each of `images` that is in one."""
    groups = _group_by_subdirectory(root, images)
    return {path: name for name, paths in groups.items() if name for path in paths}


def _skip_containers(root: Path, images: list[Path]) -> Path:
    """Return `root`, or the directory such as `root/data/images` that has all `images`."""
    name, *other_names = _group_by_subdirectory(root, images)
    if other_names or name.casefold() not in _CONTAINER_NAMES:
        return root
    return _skip_containers(root / name, images)


def _group_by_subdirectory(root: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """Group `paths` by their subdirectory of `root`. Files in `root` itself have the key ""."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        *directories, _ = path.parts[len(root.parts) :]
        groups.setdefault(directories[0] if directories else "", []).append(path)
    return groups

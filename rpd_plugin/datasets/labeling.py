"""Construction of a dataset from images whose classes are given by name or by number."""

import logging
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rpd_plugin.datasets.base import NO_CLASSES, UNLABELED, Dataset, LabelledImages
from rpd_plugin.datasets.image_sources import ImageSequence, read_pixels
from rpd_plugin.datasets.wordnet import (
    get_imagenet_index,
    is_imagenet_class_list,
    list_synset_names,
    parse_synset_id,
)
from rpd_plugin.errors import UsageError, make_unknown_name_error

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One image of a dataset, before its label is resolved."""

    image: Any
    class_name: str | None  # a name, a synset id or a decimal index; None if unlabeled
    split: str = "train"  # "train", "val" or "test"


def create_dataset(
    source: Path | str,
    samples: Sequence[Sample],
    classes: Sequence[str] | None,
    decode: Callable[[Any], np.ndarray] = read_pixels,
) -> Dataset:
    """Return the dataset of `samples`. The last of two or more splits becomes its test part.

    Args:
        source: Names the dataset in messages.
        samples: All the images.
        classes: The class names in label order. None sorts the names in `samples` by code point,
            as torchvision's `ImageFolder` does.
        decode: Returns the pixels of a sample's `image`, as (H, W, 3) uint8.

    Raises:
        UsageError: There are no samples, or a label cannot be determined.
    """
    if not samples:
        raise UsageError(f"there are no images in {source}.")
    if classes is NO_CLASSES:
        samples = [sample._replace(class_name=None) for sample in samples]
    samples_by_split = _group_by_split(source, samples)
    names = sorted({sample.class_name for sample in samples if sample.class_name is not None})
    try:
        classes = _infer_classes(names) if classes is None else classes
        label_by_name = {None: UNLABELED} | _resolve_labels(names, classes)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from error

    def create_part(part_samples: list[Sample]) -> LabelledImages:
        images = ImageSequence([sample.image for sample in part_samples], decode)
        return LabelledImages(images, [label_by_name[sample.class_name] for sample in part_samples])

    *other_splits, last_split = samples_by_split
    if not other_splits:
        return Dataset(classes, create_part(last_split))
    train = create_part([sample for split in other_splits for sample in split])
    test = create_part(last_split)
    if not set(train.labels) & set(test.labels):
        raise UsageError(
            f"{source}: the splits have no class in common; got {other_splits[0][0].class_name!r} "
            f"and {last_split[0].class_name!r}, for example. Pass one split."
        )
    return Dataset(classes, train, test)


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, with underscores and whitespace collapsed to single spaces."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def _group_by_split(source: Path | str, samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return the nonempty splits in order, without one whose labels alone are withheld."""
    has_labels = any(sample.class_name is not None for sample in samples)
    splits = []
    for split in ("train", "val", "test"):
        split_samples = [sample for sample in samples if sample.split == split]
        unlabeled_count = sum(sample.class_name is None for sample in split_samples)
        if has_labels and 0 < unlabeled_count < len(split_samples):
            raise UsageError(
                f"{source}: all images of a split must have a label, or none; got "
                f"{unlabeled_count:,} of {len(split_samples):,} without one."
            )
        if has_labels and unlabeled_count:
            logger.warning("Excluded the %s split of %s: it has no labels.", split, source)
        elif split_samples:
            splits.append(split_samples)
    return splits


def _infer_classes(names: Sequence[str]) -> list[str]:
    """Return the classes that the sorted `names` denote."""
    if not names:
        raise UsageError(
            "the images have no labels. Put them in one subdirectory for each class, or pass "
            "--classes to label them by the classifier's predictions."
        )
    if _parse_indices(names):
        raise UsageError("the classes are numbers, but CLIP needs names. Pass --classes FILE.")
    if len(names) == 1:
        raise UsageError(f"all images have the class {names[0]!r}. List all with --classes.")
    return list(dict.fromkeys(map(normalize_class_name, names)))


def _resolve_labels(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the index in `classes` of each of `names`. An exact match precedes a caseless one."""
    indices = _parse_indices(names)
    if indices and not any(name.isdecimal() for name in classes):
        return _resolve_indices(indices, classes)
    if all(map(parse_synset_id, names)) and is_imagenet_class_list(classes):
        labels = {name: index for name in names if (index := get_imagenet_index(name)) is not None}
        if len(labels) == len(names):
            return labels
    label_by_class = {normalize_class_name(name): label for label, name in enumerate(classes)}
    labels_by_key: dict[str, list[int]] = {}
    for name, label in label_by_class.items():
        labels_by_key.setdefault(name.casefold(), []).append(label)

    def find_label(name: str) -> int:
        for alias in map(normalize_class_name, [name, *list_synset_names(name)]):
            if alias in label_by_class:
                return label_by_class[alias]
            if len(matches := labels_by_key.get(alias.casefold(), [])) == 1:
                return matches[0]
        raise UsageError(
            f"{make_unknown_name_error('class', name, classes)} --classes must list the class of "
            "every subdirectory or row."
        )

    return {name: find_label(name) for name in names}


def _parse_indices(names: Collection[str]) -> dict[str, int]:
    """Return the value of each of `names` if all are whole numbers, such as "07" or "7.0"."""
    matches = [match for name in names if (match := re.fullmatch(r"(\d+)(\.0*)?", name))]
    return {match[0]: int(match[1]) for match in matches} if len(matches) == len(names) else {}


def _resolve_indices(indices: dict[str, int], classes: Sequence[str]) -> dict[str, int]:
    """Return `indices`, counted from 0. Exactly 1 to `len(classes)` are counted from 1."""
    values = set(indices.values())
    if values == set(range(1, len(classes) + 1)):
        return {name: index - 1 for name, index in indices.items()}
    if max(values) >= len(classes):
        raise UsageError(
            f"labels must lie in 0 to {len(classes) - 1} for {len(classes)} classes; got "
            f"{min(values)} to {max(values)}."
        )
    if len(classes) - len(values) == 1 and (unused := {0, len(classes) - 1} - values):
        logger.warning(
            "No image has the class %r, and label %d is %r. If that is wrong, remove the heading "
            "from --classes, or count the labels from 0.",
            classes[unused.pop()],
            min(values),
            classes[min(values)],
        )
    return indices

"""A dataset from a caller's arrays, lists or torchvision dataset."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from rpd_plugin.datasets.base import NO_CLASSES, UNLABELED, Dataset, LabelledImages
from rpd_plugin.datasets.image_sources import ImageSequence, read_pixels
from rpd_plugin.datasets.labeling import Sample, create_dataset, normalize_class_name
from rpd_plugin.errors import UsageError
from rpd_plugin.utils.image_tensors import compute_image_id


class _ItemDecoder:
    """Returns the pixels of `items[index]`, and verifies that they are the same on every access."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self._id_by_index: dict[int, str] = {}

    def __call__(self, index: int) -> np.ndarray:
        pixels = read_pixels(_split_item(self._items[index])[0])
        image_id = compute_image_id(pixels)
        if self._id_by_index.setdefault(index, image_id) != image_id:
            raise UsageError(
                f"dataset[{index}] must return the same pixels on every access; got two different "
                "images. Remove its random transforms."
            )
        return pixels


def convert_to_dataset(source: Any, classes: Sequence[str] | None) -> Dataset:
    """Return the dataset of a caller's object.

    Args:
        source: `LabelledImages`; a tuple `(images, labels)`; images alone, in any form that
            `LabelledImages` accepts; or a torchvision dataset or other sequence whose items are
            `(image, label)` or have the keys "image" and "label". A label is an index or a name.
        classes: The class names in label order. Defaults to `source.classes`.

    Raises:
        UsageError: `source` has another type, or an image or a label is invalid.
    """
    if isinstance(source, DataLoader):
        source = source.dataset
    classes = _select_classes(source, classes)
    if isinstance(source, LabelledImages):
        return _create_from_indices(source.images, source.labels, classes)
    if isinstance(source, Mapping) or not all(
        hasattr(source, name) for name in ("__len__", "__getitem__")
    ):
        raise UsageError(
            "a dataset must be a name, a path, a Dataset, (images, labels), or a sequence of "
            f"images or of (image, label); got {type(source).__name__}."
        )
    images: Any
    if isinstance(source, np.ndarray | Tensor):
        images, labels = source, [UNLABELED] * len(source)
    elif isinstance(source, tuple) and len(source) == 2:
        images, labels = source
    elif isinstance(source, list | tuple):
        images, labels = ([_split_item(item)[part] for item in source] for part in (0, 1))
    else:
        images = ImageSequence(range(len(source)), _ItemDecoder(source))
        labels = [_split_item(source[index])[1] for index in range(len(source))]
    if isinstance(labels, Sequence | np.ndarray) and set(map(type, labels)) & {str, np.str_}:
        pixels = LabelledImages(images, [UNLABELED] * len(labels)).images
        samples = [Sample(index, str(label)) for index, label in enumerate(labels)]
        return create_dataset("the dataset", samples, classes, pixels.__getitem__)
    return _create_from_indices(images, labels, classes)


def _create_from_indices(images: Any, labels: Any, classes: Sequence[str] | None) -> Dataset:
    part = LabelledImages(images, [UNLABELED] * len(images) if classes is NO_CLASSES else labels)
    if classes is None:
        raise UsageError("the dataset has no class names. Pass classes=[...], in label order.")
    return Dataset(classes, part)


def _select_classes(source: Any, classes: Sequence[str] | None) -> Sequence[str] | None:
    """Return `classes`, or else the names that `source` declares, which they must agree with."""
    while isinstance(source, Subset):
        source = source.dataset
    features = getattr(source, "features", None)  # Hugging Face's
    label_feature = features.get("label") if isinstance(features, Mapping) else None
    declared = getattr(source, "classes", None) or getattr(label_feature, "names", None)
    if not declared or classes is NO_CLASSES:
        return classes
    # torchvision's ImageNet has a tuple of synonyms for each class.
    names = [normalize_class_name(each if isinstance(each, str) else each[0]) for each in declared]
    if all(map(str.isdecimal, names)) and names != sorted(names, key=int):
        if classes is None or len(classes) <= max(map(int, names)):
            raise UsageError(
                f"the dataset's classes are numbers; got {names!r:.100}. Pass classes."
            )
        return [classes[int(name)] for name in names]  # ImageFolder sorts "10" before "2"
    if classes is None:
        return None if all(map(str.isdecimal, names)) else names
    new_names = list(map(normalize_class_name, classes))
    if len(new_names) != len(names) or (new_names != names and set(new_names) == set(names)):
        raise UsageError(
            f"classes must name the dataset's {len(names)} classes in its order, {names!r:.100}; "
            f"got {new_names!r:.100}."
        )
    return classes


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label of a pair, a mapping or an unlabeled image."""
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        item = item["image"], item["label"]
    if not isinstance(item, tuple | list):
        return item, UNLABELED
    image, label = item[0], item[1] if len(item) > 1 else UNLABELED
    if isinstance(label, Tensor | np.ndarray) and label.ndim == 0:
        label = label.item()
    if not isinstance(label, Integral | str):
        raise UsageError(f"a label must be an integer or a class name; got {label!r:.100}.")
    return image, label

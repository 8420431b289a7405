"""The gallery of a retrieval task: images that take the place of classes."""

from copy import copy
from pathlib import Path

import numpy as np

from rpd_plugin.datasets.base import UNLABELED, Dataset, LabelledImages
from rpd_plugin.datasets.image_sources import ImageSequence
from rpd_plugin.datasets.splits import ImageRef, list_unique_images
from rpd_plugin.errors import UsageError

_DEFAULT_GALLERY_SIZE = 100
_MAX_DEFAULT_FRACTION = 0.25


def split_off_gallery(dataset: Dataset, size: int | None) -> tuple[Dataset, list[ImageRef]]:
    """Return the unlabeled query images, with the gallery's names as classes, and the gallery.

    The default `size` is 100, or a quarter of a smaller dataset. A larger gallery begins with the
    smaller one. A gallery image's name is its path if it has one, or else its index.

    Raises:
        UsageError: If the dataset has too few images.
    """
    # The ids are reversed, so that the gallery is unrelated to the order in which splits are dealt.
    images = sorted(list_unique_images([dataset.train]), key=lambda image: image.id[::-1])
    size = size or min(_DEFAULT_GALLERY_SIZE, int(_MAX_DEFAULT_FRACTION * len(images)))
    if not 2 <= size < len(images):
        raise UsageError(
            f"gallery must have at least 2 images, and fewer than the dataset's {len(images)} "
            f"distinct images; got {size}."
        )
    gallery = images[:size]
    gallery_ids = {image.id for image in gallery}
    train = _select_queries(dataset.train, gallery_ids)
    test = None if dataset.test is None else _select_queries(dataset.test, gallery_ids)
    return type(dataset)(_list_names(dataset.train, gallery), train, test), gallery


def _select_queries(part: LabelledImages, gallery_ids: set[str]) -> LabelledImages:
    """Return the images of `part` that are not in the gallery, without labels."""
    indices = [index for index, image_id in enumerate(part.ids) if image_id not in gallery_ids]
    queries = copy(part)
    queries.images = ImageSequence(indices, part.images.__getitem__)
    queries.labels = np.full(len(indices), UNLABELED)
    queries.infos = [part.infos[index] for index in indices]  # so nothing is decoded again
    queries.ids = [info.id for info in queries.infos]
    return queries


def _list_names(part: LabelledImages, gallery: list[ImageRef]) -> list[str]:
    if isinstance(part.images, ImageSequence) and part.images.are_files:
        paths = [Path(part.images.sources[image.image_index]) for image in gallery]
        # The prefix keeps a relative path such as n01440764/1.jpg from being read as a synset id.
        return [str(path) if path.is_absolute() else f"./{path}" for path in paths]
    return [f"image {image.image_index}" for image in gallery]

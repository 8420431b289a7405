"""The dataset interface: class names and labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from rpd_plugin.datasets.class_names import validate_class_names
from rpd_plugin.datasets.color_conversion import validate_image_size
from rpd_plugin.datasets.image_sources import ImageSequence, read_pixels
from rpd_plugin.datasets.read_ahead import submit_image_files
from rpd_plugin.errors import UsageError
from rpd_plugin.utils.image_tensors import compute_image_id

UNLABELED = -1  # replaced by the victim's prediction
# As the class names of a reader, these make it ignore all labels.
NO_CLASSES = ("no class", "no other class")


class ImageInfo(NamedTuple):
    """The digest of an image's decoded pixels, and its (height, width)."""

    id: str
    size: tuple[int, int]


class LabelledImages:
    """N images and their labels.

    Args:
        images: An array or tensor, uint8 or floats in [0, 1], with channels first or last. Or a
            sequence of such images, Pillow images, paths or file contents, which may differ in
            size and are converted on access.
        labels: Integer class indices, of shape (N,).

    Attributes:
        images: A sequence of (H, W, 3) uint8 arrays.

    Raises:
        UsageError: An argument has the wrong type, shape, dtype or range.
    """

    def __init__(self, images: Any, labels: Any) -> None:
        self.images: Any = _convert_images(images)
        labels = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
        if labels.shape != (len(images),) or (len(images) and labels.dtype.kind not in "iu"):
            raise UsageError(
                f"labels must be an integer array of shape ({len(images)},); got dtype "
                f"{labels.dtype} and shape {labels.shape}."
            )
        self.labels: np.ndarray = labels.astype(np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def ids(self) -> list[str]:
        """The digest of each image's decoded pixels, which is independent of the storage format."""
        return [info.id for info in self.infos]

    def get_sizes(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        """Return the (height, width) of the images at `indices`."""
        return [self.infos[index].size for index in indices]

    @cached_property
    def infos(self) -> list[ImageInfo]:
        """The id and size of each image. A corrupt one raises here, before any attack runs."""
        images = self.images
        if isinstance(images, ImageSequence) and images.are_files:
            files = map(Path, images.sources)
            futures = submit_image_files(lambda file: _inspect_image(images.decode(file)), files)
            return [future.result() for _, future in futures]
        # Serial, as a caller's sequence may not be thread-safe.
        return [_inspect_image(images[index]) for index in range(len(self))]


def _inspect_image(pixels: np.ndarray) -> ImageInfo:
    return ImageInfo(compute_image_id(pixels), (pixels.shape[0], pixels.shape[1]))


def _convert_images(images: Any) -> np.ndarray | ImageSequence:
    """Return the `images` argument of `LabelledImages` as a sequence of (H, W, 3) uint8 arrays."""
    if isinstance(images, ImageSequence):
        return images
    if isinstance(images, str | bytes) or not hasattr(images, "__getitem__"):
        raise UsageError(f"images must be an array or a sequence; got {images!r:.100}.")
    if not isinstance(images, np.ndarray | Tensor) or images.ndim == 1 or not len(images):
        return ImageSequence(images)
    if images.ndim != 4 and (images.ndim != 3 or images.shape[2] == 3):
        raise UsageError(
            f"images must have shape N×H×W×3, N×3×H×W or N×H×W; got {tuple(images.shape)}."
        )
    if isinstance(images, np.ndarray) and images.dtype == np.uint8 and images.shape[3:] == (3,):
        validate_image_size(images.shape[2], images.shape[1])
        return images
    return np.stack([read_pixels(image) for image in images])


@dataclass(frozen=True)
class Dataset:
    """Class names and labeled images. A registered subclass overrides `load`.

    Attributes:
        attack_defaults: Attack settings for this dataset: the paper's, where it used the dataset.
        full_size: The number of labeled images in the official dataset, if there is one.
        note: Text that is printed with every result.
        classes: The class names, in label order.
        train: The source of the training and validation splits.
        test: The source of the test split. If None, test images are held out from `train`.
    """

    registry_kind: ClassVar[str] = "dataset"
    attack_defaults: ClassVar[dict[str, Any]] = {"eps": 8 / 255, "steps": 20}
    full_size: ClassVar[int | None] = None
    note: ClassVar[str | None] = None

    classes: Sequence[str]
    train: LabelledImages
    test: LabelledImages | None = None

    def __post_init__(self) -> None:
        classes = validate_class_names(self.classes)
        if classes != tuple(self.classes) or not isinstance(self.classes, list):
            object.__setattr__(self, "classes", classes)
        class_count = len(classes)
        for part in (self.train,) if self.test is None else (self.train, self.test):
            if not isinstance(part, LabelledImages):
                raise UsageError(
                    f"train and test must be LabelledImages; got {type(part).__name__}."
                )
            if part and not UNLABELED <= part.labels.min() <= part.labels.max() < class_count:
                raise UsageError(
                    f"labels must lie in 0 to {class_count - 1} for {class_count} classes; got "
                    f"{part.labels.min()} to {part.labels.max()}."
                )

    @classmethod
    def load(cls, data_dir: Path) -> Dataset:
        """Return the dataset, reading its files from the data directory `data_dir`."""
        raise NotImplementedError

    @classmethod
    def load_for_victim(cls, data_dir: Path, victim: Any) -> Dataset:
        """Return the dataset with the preprocessing that `victim` was evaluated with, if any."""
        return cls.load(data_dir)

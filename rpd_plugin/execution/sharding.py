"""Shards: the groups of images that are cached together."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, groupby

import numpy as np

from rpd_plugin.datasets.image_sources import ImageSequence
from rpd_plugin.datasets.splits import ImageRef
from rpd_plugin.utils.hashing import hash_values

_MAX_PIXELS_PER_SHARD = 2**24


@dataclass(frozen=True, eq=False)
class Shard:
    """Dataset images of one (height, width) `image_size`, with their indices in `split`.

    Attributes:
        prefetched_images: The future of each image while a `ShardPrefetcher` holds the shard.
    """

    split: str
    images: Sequence[ImageRef]
    split_indices: np.ndarray
    image_size: tuple[int, int]
    prefetched_images: list[Future[np.ndarray]] = field(default_factory=list, init=False)

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def labels(self) -> np.ndarray:
        """The dataset's label of each image."""
        return np.array([image.label for image in self.images])

    @cached_property
    def pixels_digest(self) -> str:
        """The digest of the image ids."""
        return hash_values([image.id for image in self.images])

    @cached_property
    def digest(self) -> str:
        """The digest of the image ids and labels."""
        return hash_values(self.pixels_digest, self.labels.tolist())

    @cached_property
    def has_image_files(self) -> bool:
        """Whether every image is decoded from a file."""
        sources = (part.images for part in {image.part for image in self.images})
        return all(isinstance(each, ImageSequence) and each.are_files for each in sources)

    def load_image(self, row: int) -> np.ndarray:
        """Return the image at `row` as uint8, of shape (H, W, 3)."""
        image = self.images[row]
        return image.load_pixels()

    def load_pixels(self) -> np.ndarray:
        """Return the images as uint8, of shape (N, H, W, 3)."""
        if self.prefetched_images:
            return np.stack([future.result() for future in self.prefetched_images])
        return np.stack([self.load_image(row) for row in range(len(self))])


@dataclass(frozen=True, eq=False)
class ProcessedShard:
    """The images that an image set has for one shard: the clean ones, or an attack's outputs.

    Attributes:
        source: The shard of clean images.
        source_rows: For each image, the row of `source` from which it was made.
        pixels_digest: Identifies the images' content.
        image_size: Their (height, width).
        load_pixels: Returns them with shape (N, H, W, 3), as uint8 or float32.
    """

    source: Shard
    source_rows: np.ndarray
    pixels_digest: str
    image_size: tuple[int, int]
    load_pixels: Callable[[], np.ndarray]

    @classmethod
    def from_clean(cls, shard: Shard) -> ProcessedShard:
        """Return the unchanged images of `shard`."""
        rows = np.arange(len(shard))
        return cls(shard, rows, shard.pixels_digest, shard.image_size, shard.load_pixels)

    def __len__(self) -> int:
        return len(self.source_rows)

    @property
    def split_indices(self) -> np.ndarray:
        """For each image, the index of its source in the split."""
        return self.source.split_indices[self.source_rows]

    @cached_property
    def pixels(self) -> np.ndarray:
        """The result of `load_pixels`."""
        return self.load_pixels()


def create_shards(split: str, images: Sequence[ImageRef], batch_size: int) -> list[Shard]:
    """Group a split's images by size, into shards in the order of their first image.

    A small split gets small shards, so that it resumes finely, and a large one gets few files.
    Unless the images are very large, a full shard has at least the encoder's `batch_size`.
    """
    max_count = max(batch_size, 25 if len(images) <= 1000 else 200 if len(images) <= 5000 else 1000)
    sizes: list[tuple[int, int]] = []
    for part, references in groupby(images, key=lambda image: image.part):
        sizes += part.get_sizes([image.image_index for image in references])
    shards = []
    indices_by_size = sorted(range(len(images)), key=sizes.__getitem__)
    for (height, width), group in groupby(indices_by_size, key=sizes.__getitem__):
        count = max(1, min(max_count, _MAX_PIXELS_PER_SHARD // (height * width)))
        shards += [
            Shard(split, [images[index] for index in indices], np.array(indices), (height, width))
            for indices in batched(group, count, strict=False)
        ]
    return sorted(shards, key=lambda shard: shard.split_indices[0])

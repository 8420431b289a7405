"""Selection of the training, validation, calibration and test images."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np

from rpd_plugin import _bundled
from rpd_plugin.datasets.base import Dataset, LabelledImages
from rpd_plugin.errors import UsageError

MIN_SPLIT_SIZE = 4
_MAX_POOLED_CALIBRATION_SIZE = 999
# Images are dealt to the splits in this repeating order, which no split size affects.
_DEALING_ORDER = ("train", "test", "train", "calibration", "train", "val", "train", "test")


class SplitSizes(NamedTuple):
    """The number of images in each split. Thresholds come from the calibration split alone."""

    train: int
    val: int
    test: int
    calibration: int


class ImageRef(NamedTuple):
    """A reference to the image `part.images[image_index]`, whose pixel digest is `id`."""

    id: str
    part: LabelledImages
    image_index: int

    @property
    def label(self) -> int:
        """The dataset's label of the image, which may be `UNLABELED`."""
        return int(self.part.labels[self.image_index])

    def load_pixels(self) -> np.ndarray:
        """Return the image as uint8, of shape (H, W, 3)."""
        return self.part.images[self.image_index]


def split_dataset(
    dataset: Dataset,
    name: str,
    sizes: SplitSizes,
    *,
    min_calibration_size: int,
    allow_smaller: bool,
) -> dict[str, list[ImageRef]]:
    """Return the four disjoint splits, by name.

    Images are taken in order of their ids, which is pseudorandom and the same on every machine.
    Duplicates are used once, so they cannot leak. A larger split begins with the smaller one, and
    the training split depends on no other size.

    Args:
        dataset: The source of the images.
        name: The dataset's name, for error messages and to look up its pinned images.
        sizes: The requested number of images in each split.
        min_calibration_size: The size to which the calibration split may shrink.
        allow_smaller: Whether the other splits may shrink in proportion, for a small dataset.

    Raises:
        UsageError: The dataset has too few distinct images.
    """
    pinned_ids = _load_pinned_ids(name)
    pool, splits = list_unique_images([dataset.train]), {}
    requested = {split: getattr(sizes, split) for split in ("train", "val", "calibration", "test")}
    if dataset.test is not None:
        test_pool = list_unique_images([dataset.test])
        test_sizes = _limit_sizes(
            {"test": requested.pop("test")},
            len(test_pool),
            0,
            allow_smaller,
            f"{name}'s test split",
        )
        splits = _deal_images(test_pool, test_sizes, pinned_ids)
        test_ids = {ref.id for ref in test_pool}
        pool = [ref for ref in pool if ref.id not in test_ids]
    pool_sizes = _limit_sizes(requested, len(pool), min_calibration_size, allow_smaller, name)
    return splits | _deal_images(pool, pool_sizes, pinned_ids)


def split_pooled_dataset(
    dataset: Dataset, name: str, seed: int, min_calibration_size: int
) -> dict[str, list[ImageRef]]:
    """Return the paper's splits: all distinct images, shuffled with `seed` and divided 70/15/15.

    The calibration split is the last twentieth of the training images, and at most 999 of them
    unless `min_calibration_size` is larger.

    Raises:
        UsageError: `dataset` is a subset of the official dataset `name`, or is too small.
    """
    parts = [part for part in (dataset.train, dataset.test) if part is not None]
    image_count = sum(map(len, parts))
    if dataset.full_size not in (None, image_count):
        raise UsageError(
            f"the paper size needs all {dataset.full_size:,} images of {name}; the data directory "
            f"has {image_count:,}. Set --data-dir to another directory to download the full set."
        )
    pool = list_unique_images(parts)
    calibration_end, val_end = round(0.7 * len(pool)), round(0.85 * len(pool))
    calibration_size = min(_MAX_POOLED_CALIBRATION_SIZE, calibration_end // 20)
    calibration_size = max(min_calibration_size, calibration_size)
    sizes = {
        "train": max(MIN_SPLIT_SIZE, calibration_end - calibration_size),
        "calibration": calibration_size,
        "val": max(MIN_SPLIT_SIZE, val_end - calibration_end),
        "test": max(MIN_SPLIT_SIZE, len(pool) - val_end),
    }
    _limit_sizes(sizes, len(pool), calibration_size, False, name)
    shuffled = (pool[index] for index in np.random.default_rng(seed).permutation(len(pool)))
    return {split: list(islice(shuffled, size)) for split, size in sizes.items()}


def exclude_fitted_images(
    images: LabelledImages, fitted_ids: set[str], name: str
) -> list[ImageRef]:
    """Return the distinct `images` whose ids are not in `fitted_ids`, sorted by id.

    Raises:
        UsageError: No image remains. The message identifies `images` by `name`.
    """
    refs = [ref for ref in list_unique_images([images]) if ref.id not in fitted_ids]
    if not refs:
        raise UsageError(f"every image in {name} was used to fit or calibrate.")
    return refs


def list_unique_images(parts: Iterable[LabelledImages]) -> list[ImageRef]:
    """Return the first occurrence of each distinct image in `parts`, sorted by id."""
    ref_by_id: dict[str, ImageRef] = {}
    for part in parts:
        for index, image_id in enumerate(part.ids):
            ref_by_id.setdefault(image_id, ImageRef(image_id, part, index))
    return [ref_by_id[image_id] for image_id in sorted(ref_by_id)]


def _limit_sizes(
    sizes: dict[str, int],
    image_count: int,
    min_calibration_size: int,
    allow_smaller: bool,
    name: str,
) -> dict[str, int]:
    """Return `sizes`, reduced to `image_count` in all as far as is allowed, or raise."""
    total = sum(sizes.values())
    if total <= image_count:
        return sizes
    limited = {split: size for split, size in sizes.items() if split != "calibration"}
    if allow_smaller:
        reserved = max(min_calibration_size, sizes.get("calibration", 0) * image_count // total)
        others_total = sum(limited.values())
        available = min(others_total, image_count - reserved)
        limited = {split: size * available // others_total for split, size in limited.items()}
    remaining = image_count - sum(limited.values())
    if remaining >= min_calibration_size and min(limited.values()) >= MIN_SPLIT_SIZE:
        return {split: limited.get(split, remaining) for split in sizes}
    needed = sizes | {"calibration": min_calibration_size}
    description = ", ".join(f"{size} {split}" for split, size in needed.items() if size)
    raise UsageError(
        f"{name} has {image_count} distinct images, too few for {description}. Lower --train, "
        f"--val or --test (minimum {MIN_SPLIT_SIZE}), or add images."
        + " The false positive rate sets the calibration size."
        * bool(min_calibration_size)
    )


def _deal_images(
    pool: list[ImageRef], sizes: dict[str, int], pinned_ids: Mapping[str, Sequence[str]]
) -> dict[str, list[ImageRef]]:
    """Return disjoint splits of `pool` with `sizes`, filled in the order of `sizes`.

    A split takes its pinned images, then the images that are dealt to it, and only then the last
    of those that were dealt to other splits.
    """
    unpinned = {ref.id: ref for ref in pool}
    dealt = {
        split: [unpinned.pop(each) for each in pinned_ids.get(split, ()) if each in unpinned]
        for split in sizes
    }
    all_images = [*chain.from_iterable(dealt.values()), *unpinned.values()]
    order = cycle(split for split in _DEALING_ORDER if split in sizes)
    for split, ref in zip(order, unpinned.values(), strict=False):
        dealt[split].append(ref)
    unused, splits = {ref.id: ref for ref in pool}, {}
    for split, size in sizes.items():
        candidates = chain(dealt[split], reversed(all_images))
        splits[split] = list(islice((unused.pop(r.id) for r in candidates if r.id in unused), size))
    return splits


def _load_pinned_ids(name: str) -> dict[str, list[str]]:
    """Return the ids of the leaderboards' images of the dataset `name`, by split.

    They make the splits the same whether the dataset is the official one or a subset of it.
    """
    path = _bundled.ROOT / "leaderboards" / "splits" / "images.json"
    return json.loads(path.read_bytes()).get(name, {})

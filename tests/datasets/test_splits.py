"""Selection of the training, validation and test splits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpd_plugin import Dataset, LabelledImages, UsageError
from rpd_plugin.datasets.cifar10 import Cifar10
from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.datasets.splits import SplitSizes, split_dataset, split_pooled_dataset


def make_numbered_images(count):
    """Return `count` one-pixel images, each with its index as its value."""
    return np.arange(count, dtype=np.uint8).repeat(3).reshape(count, 1, 1, 3)


def prepend_images(images, part):
    labels = [0] * len(images) + list(part.labels)
    return LabelledImages(np.concatenate([images, part.images]), labels)


def get_split_ids(dataset, sizes, name="toy", allow_smaller=False):
    splits = split_dataset(
        dataset, name, sizes, min_calibration_size=5, allow_smaller=allow_smaller
    )
    return {split: [ref.id for ref in refs] for split, refs in splits.items()}


def get_cifar10_split_ids(dataset):
    return get_split_ids(dataset, SplitSizes(400, 100, 100, 199), "cifar10")


@given(st.integers(4, 20), st.integers(4, 20), st.integers(4, 15), st.booleans())
def test_splits_are_disjoint_despite_duplicates(train_size, val_size, test_size, has_test_part):
    images = make_numbered_images(60)
    train = LabelledImages(np.concatenate([images, images]), [0] * 120)
    test = LabelledImages(images[:15], [0] * 15) if has_test_part else None
    sizes = SplitSizes(train_size, val_size, test_size, 5)
    ids = get_split_ids(Dataset(["a", "b"], train, test), sizes)
    assert {split: len(split_ids) for split, split_ids in ids.items()} == sizes._asdict()
    assert len(set().union(*ids.values())) == sum(sizes)
    assert not has_test_part or set(test.ids) & set().union(*ids.values()) == set(ids["test"])


@given(st.tuples(*[st.integers(5, 24)] * 4), st.sampled_from(SplitSizes._fields))
def test_larger_split_extends_the_smaller_and_keeps_the_training_images(counts, grown_split):
    dataset = Dataset(["a", "b"], LabelledImages(make_numbered_images(100), [0] * 100))
    sizes = SplitSizes(*counts)
    before = get_split_ids(dataset, sizes)
    after = get_split_ids(dataset, sizes._replace(**{grown_split: getattr(sizes, grown_split) + 3}))
    for split in ("train", grown_split):
        assert after[split][: len(before[split])] == before[split]


def test_test_split_past_the_pinned_images_changes_no_other_split(real_data):
    dataset = load_dataset("cifar10", real_data)
    before, after = (
        get_split_ids(dataset, SplitSizes(400, 100, n, 199), "cifar10") for n in (400, 401)
    )
    assert after | {"test": after["test"][:400]} == before


def test_small_dataset_is_divided_in_proportion_above_the_minimum_calibration_size():
    dataset = Dataset(["a", "b"], LabelledImages(make_numbered_images(45), [0] * 45))
    ids = get_split_ids(dataset, SplitSizes(200, 100, 100, 10), allow_smaller=True)
    assert {split: len(ids[split]) for split in ids} == SplitSizes(20, 10, 10, 5)._asdict()


def test_pooled_split_is_70_15_15():
    dataset = Dataset(["a", "b"], LabelledImages(make_numbered_images(200), [0] * 200))
    sizes = {
        split: len(refs) for split, refs in split_pooled_dataset(dataset, "toy", 0, 19).items()
    }
    assert sizes == {"train": 140 - 19, "calibration": 19, "val": 30, "test": 30}


def test_pooled_split_rejects_subset_of_official_dataset():
    dataset = Cifar10(["a", "b"], LabelledImages(make_numbered_images(200), [0] * 200))
    with pytest.raises(UsageError, match="all 60,000 images"):
        split_pooled_dataset(dataset, "cifar10", 0, 19)


def test_pinned_splits_are_independent_of_additional_images(real_data):
    subset = load_dataset("cifar10", real_data)
    extra_images = np.random.default_rng(0).integers(0, 256, (500, 32, 32, 3), np.uint8)
    superset = Dataset(
        subset.classes,
        prepend_images(extra_images[:250], subset.train),
        prepend_images(extra_images[250:], subset.test),
    )
    assert get_cifar10_split_ids(subset) == get_cifar10_split_ids(superset)

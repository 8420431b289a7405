"""Datasets that are passed as Python objects."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from rpd_plugin import LabelledImages, UsageError
from rpd_plugin.datasets.loading import load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
FLOATS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
LABELS = [0, 0, 1, 1]
EXPECTED_IDS = LabelledImages(IMAGES, LABELS).ids


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / name for name in ("ant/0.png", "ant/1.png", "bee/2.png", "bee/3.png")]
    for path, image in zip(paths, IMAGES, strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def test_labeled_objects_retain_pixels_and_labels(tmp_path, paths):
    for source in (
        (FLOATS, torch.tensor(LABELS)),
        (paths, ["ant", "ant", "bee", "bee"]),
        list(zip(map(Image.fromarray, IMAGES), LABELS, strict=True)),
        [{"image": str(path), "label": path.parent.name} for path in paths],
        TensorDataset(FLOATS, torch.tensor(LABELS)),
        DataLoader(ImageFolder(tmp_path, transforms.ToTensor()), batch_size=3),
        LabelledImages(IMAGES, LABELS),
    ):
        part = load_dataset(source, tmp_path, ["ant", "bee"]).train
        assert (part.ids, part.labels.tolist()) == (EXPECTED_IDS, LABELS)


def test_images_alone_are_unlabeled(tmp_path, paths):
    for source in (FLOATS, IMAGES, paths, TensorDataset(FLOATS)):
        part = load_dataset(source, tmp_path, ["ant", "bee"]).train
        assert (part.ids, part.labels.tolist()) == (EXPECTED_IDS, [-1] * 4)
    with pytest.raises(UsageError, match="no class names"):
        load_dataset(paths, tmp_path)


def test_torchvision_dataset_provides_class_names(tmp_path, paths):
    dataset = load_dataset(Subset(ImageFolder(tmp_path), [3, 0]), tmp_path)
    assert list(dataset.classes) == ["ant", "bee"] and dataset.train.labels.tolist() == [1, 0]
    with pytest.raises(UsageError, match="in its order"):
        load_dataset(ImageFolder(tmp_path), tmp_path, ["bee", "ant"])


def test_normalized_dataset_is_rejected(tmp_path, paths):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    with pytest.raises(UsageError, match="do not normalize"):
        _ = load_dataset(ImageFolder(tmp_path, transform), tmp_path).train.ids


def test_random_transform_is_rejected(tmp_path, paths):
    source = ImageFolder(tmp_path, lambda image: torch.rand(3, 4, 4))
    part = load_dataset(source, tmp_path).train
    assert len(part.ids) == 4
    with pytest.raises(UsageError, match="random transforms"):
        part.images[0]


@pytest.mark.parametrize("source", [7, iter(IMAGES), {"train": IMAGES}, [(IMAGES[0], 0.5)]])
def test_other_objects_are_rejected(tmp_path, source):
    with pytest.raises(UsageError, match="must be"):
        load_dataset(source, tmp_path, ["ant", "bee"])

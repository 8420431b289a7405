"""Datasets in directories."""

import json

import pytest
from open_clip import IMAGENET_CLASSNAMES
from PIL import Image
from torchvision.datasets import ImageFolder

from rpd_plugin import UsageError
from rpd_plugin.datasets.loading import load_dataset


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4)).save(directory / name, "PNG")


def load_directories(tmp_path, names, classes=None):
    write_images(tmp_path / "set", *(f"{name}/a.png" for name in names))
    return load_dataset(tmp_path / "set", tmp_path, classes)


def get_classes(dataset, part="train"):
    return [dataset.classes[label] for label in getattr(dataset, part).labels]


def test_hidden_and_non_image_files_are_ignored(tmp_path):
    directory = tmp_path / "set"
    for name in ("zebra/b.PNG", "ant/deep/a.JPG", ".git/c.png", "ant/._a.png", "__MACOSX/d.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4)).save(directory / name)
    (directory / "empty").mkdir()
    (directory / "ant" / "Thumbs.db").write_text("")
    dataset = load_dataset("set", tmp_path)
    assert list(dataset.classes) == ["ant", "zebra"]
    assert [path.name for path in dataset.train.images.sources] == ["a.JPG", "b.PNG"]
    assert dataset.train.labels.tolist() == [0, 1]


def test_classes_and_labels_equal_image_folders(tmp_path):
    dataset = load_directories(tmp_path, ["beagle", "Sphynx", "cardigan", "Cardigan", "a_b", "aB"])
    expected = ImageFolder(tmp_path / "set")
    assert list(dataset.classes) == [name.replace("_", " ") for name in expected.classes]
    assert dataset.train.labels.tolist() == expected.targets


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0", "1", "2"], ["cat", "dog", "bird"]),
        (["01", "02", "03"], ["cat", "dog", "bird"]),
        (["2"], ["bird"]),
        (["Dog"], ["dog"]),
        (["images/bird", "images/cat"], ["bird", "cat"]),
    ],
)
def test_directories_are_matched_to_class_list(tmp_path, names, expected):
    assert get_classes(load_directories(tmp_path, names, ["cat", "dog", "bird"])) == expected


def test_numbered_directories_are_ordered_by_value(tmp_path):
    dataset = load_directories(tmp_path, ["10", "2"], list("abcdefghijk"))
    assert get_classes(dataset) == ["k", "c"]


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (["cats"], "cat,dog", "unknown class 'cats'. Did you mean 'cat'"),
        (["cats", "dogs"], "cat,dog", "unknown class 'cats'"),
        (["0", "5"], "cat,dog", "0 to 1 for 2 classes; got 0 to 5"),
        (["0", "1"], None, "Pass --classes"),
        (["n00000000", "n01440764"], None, "not an ImageNet synset"),
        (["train/cat", "train/dog", "test/unknown"], None, "no class in common"),
    ],
)
def test_labels_are_never_dropped(tmp_path, names, classes, message):
    with pytest.raises(UsageError, match=message):
        load_directories(tmp_path, names, classes)


def test_unused_last_class_is_reported(tmp_path, caplog):
    load_directories(tmp_path, ["0", "1"], ["Animals", "cat", "dog"])
    assert "label 0 is 'Animals'" in caplog.text


@pytest.mark.parametrize("name", [".", "images"])
def test_images_without_classes_are_unlabeled(tmp_path, name):
    assert load_directories(tmp_path, [name], "cat,dog").train.labels.tolist() == [-1]
    (tmp_path / "set" / "labels.csv").write_text("file,class\na.png,cat")
    with pytest.raises(UsageError, match=r"labels\.csv"):
        load_directories(tmp_path, [name], "cat,dog")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (None, ["tench", "goldfish", "Chihuahua"]),
        (["chihuahua", "Carassius auratus", "tench"], ["tench", "Carassius auratus", "chihuahua"]),
        (["n02085620", "n01443537", "n01440764"], ["tench", "goldfish", "Chihuahua"]),
        (["a fish", *IMAGENET_CLASSNAMES[1:]], ["a fish", "goldfish", "Chihuahua"]),
    ],
)
def test_synset_ids_are_resolved(tmp_path, classes, expected):
    names = ["n01440764", "n01443537", "n02085620-Chihuahua"]
    assert get_classes(load_directories(tmp_path, names, classes)) == expected


@pytest.mark.parametrize(
    ("splits", "train_count"),
    [
        (["train", "validation"], 2),
        (["Training", "valid", "test"], 4),
        (["data/seg_train", "data/seg_test"], 2),
    ],
)
def test_split_directories_are_splits(tmp_path, splits, train_count):
    dataset = load_directories(tmp_path, [f"{split}/{name}" for split in splits for name in "ab"])
    assert list(dataset.classes) == get_classes(dataset, "test") == ["a", "b"]
    assert len(dataset.train) == train_count
    assert dataset.test.images.sources[0] == tmp_path / "set" / splits[-1] / "a" / "a.png"


def test_class_may_be_named_like_a_split(tmp_path):
    dataset = load_directories(tmp_path, ["car", "test_tube", "train"])
    assert list(dataset.classes) == ["car", "test tube", "train"] and dataset.test is None


def test_unlabeled_split_and_loose_images_are_reported(tmp_path, caplog):
    dataset = load_directories(tmp_path, ["train/a", "train/b", "train", "val/b", "test"])
    assert get_classes(dataset) == ["a", "b"] and get_classes(dataset, "test") == ["b"]
    assert "test split" in caplog.text and "Excluded 1 images" in caplog.text


def test_image_without_suffix_is_included(tmp_path):
    write_images(tmp_path / "set", "a/3f9a", "b/c.png.1")
    assert len(load_dataset("set", tmp_path).train) == 2


def test_hugging_face_metadata_overrides_directory_names(tmp_path):
    write_images(tmp_path / "set", "train/x/0.png", "train/y/1.png", "test/2.png")
    (tmp_path / "set/train/metadata.csv").write_text("file_name,label\nx/0.png,dog\ny/1.png,cat")
    record = {"file_name": "2.png", "text": "a dog", "label": "dog"}
    (tmp_path / "set/test/metadata.jsonl").write_text(json.dumps(record) + "\n")
    dataset = load_dataset("set", tmp_path)
    assert get_classes(dataset) == ["dog", "cat"] and get_classes(dataset, "test") == ["dog"]


def test_metadata_without_labels_leaves_directory_names(tmp_path):
    write_images(tmp_path / "set", "cat/0.png", "dog/1.png")
    (tmp_path / "set/metadata.csv").write_text("file_name,text\ncat/0.png,asleep\ndog/1.png,wet")
    assert get_classes(load_dataset("set", tmp_path)) == ["cat", "dog"]

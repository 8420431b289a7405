"""Datasets described by a CSV file."""

import pytest
from support import make_smooth_images, save_images

from rpd_plugin import UsageError
from rpd_plugin.datasets.loading import load_dataset


@pytest.mark.parametrize(
    "text",
    [
        "file,class\nmy pics/000.png,café\nmy pics/001.png,sea lion\n",
        "\ufeffFile;Class\r\n\r\nmy pics/000.png;café\r\n;\r\nmy pics\\001.png; sea lion \r\n",
        "Labels\n\nLABEL\tnotes\tFile Name\ncafé\t\tmy pics/000.png\nsea_lion\tx\tmy pics/001.png",
        'sep=,\n"file","class",\n"my pics/000.png", "cafe\u0301",\n"my pics/001.png","sea lion",\n',
    ],
)
def test_csv_dialects_are_parsed(tmp_path, text):
    paths = save_images(tmp_path / "my pics", make_smooth_images(2))
    (tmp_path / "labels.csv").write_bytes(text.encode())
    dataset = load_dataset("labels.csv", tmp_path)
    assert [path.resolve() for path in dataset.train.images.sources] == paths
    assert [dataset.classes[label] for label in dataset.train.labels] == ["café", "sea lion"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"000.png,cat\n001.png,dog", "no header row"),
        (b"file,class\n000.png,cat\n002.png,dog", "line 3: there is no file"),
        (b"file,class\n000.png,cat\n001.png,", "line 3, has no class"),
        (b"file,class\n000.png,cat\n001.png,dog, small", "more fields than the header"),
        (b"file,class\n000.png,cat\n000.png,dog", "already has another class"),
        (b"file,class\n000.png,cat\n001.png,cat.", "'cat' and 'cat.'"),
        (b"file,class\n000.png,0\n001.png,1", "--classes"),
        ("file,class\n000.png,café".encode("cp1252"), "not UTF-8"),
    ],
)
def test_invalid_manifest_error_names_cause(tmp_path, content, message):
    save_images(tmp_path, make_smooth_images(2))
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_dataset("labels.csv", tmp_path)


def test_names_that_differ_by_case_need_a_class_list(tmp_path):
    save_images(tmp_path, make_smooth_images(3))
    (tmp_path / "labels.csv").write_text("file,class\n000.png,cat\n001.png,Cat\n002.png,dog")
    with pytest.raises(UsageError, match="'Cat' and 'cat'"):
        load_dataset("labels.csv", tmp_path)
    assert load_dataset("labels.csv", tmp_path, "cat,dog").train.labels.tolist() == [0, 0, 1]
    assert load_dataset("labels.csv", tmp_path, "cat,Cat,dog").train.labels.tolist() == [0, 1, 2]

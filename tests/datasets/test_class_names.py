"""Lists of class names."""

import pytest
from open_clip import IMAGENET_CLASSNAMES
from timm.data import ImageNetInfo

from rpd_plugin import UsageError
from rpd_plugin.datasets.class_names import read_class_names


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcafé \r\n\r\nsea lion\r\n",
        "café, sea lion\n",
        "Class name\ncafé\nsea lion",
        '# exported\nMy classes:\n- "café"\n- "sea lion"',
        "id,class_name\n1,sea lion\n0,café",
        "1. café\n2. sea lion",
        '[\n "café",\n "sea lion"\n]',
        '{"1": "sea lion", "0": "café"}',
        '{"sea lion": 1, "café": 0}',
        '{"model_type": "vit", "id2label": {"0": "café", "1": "sea lion"}}',
    ],
)
def test_class_file_is_parsed(tmp_path, text):
    (tmp_path / "my classes.txt").write_bytes(text.encode())
    assert read_class_names("my classes.txt") == ("café", "sea lion")


def test_classes_are_read_from_string_or_yaml(tmp_path):
    (tmp_path / "data.yaml").write_text("nc: 2\nnames:\n  0: cat\n  1: dog")
    assert read_class_names("data.yaml") == read_class_names("cat, dog") == ("cat", "dog")


@pytest.mark.parametrize("names", [("1 star", "2 stars", "3 stars"), ("0", "1"), ("box", "label")])
def test_names_that_resemble_numbering_or_headings_are_retained(tmp_path, names):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert read_class_names("classes.txt") == names


@pytest.mark.parametrize("wording", ["open_clip", "wordnet"])
def test_repeated_imagenet_names_are_disambiguated(wording):
    lemmas = [text.split(",")[0] for text in ImageNetInfo().label_descriptions()]
    names = IMAGENET_CLASSNAMES if wording == "open_clip" else lemmas
    classes = read_class_names(names)
    assert len(set(classes)) == 1000
    assert sum(old != new for old, new in zip(names, classes, strict=True)) == 2


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ([str(index) for index in range(50_001)], "50,000"),
        (["cat", "dog", "cat"], "'cat' is listed 2 times"),
        ({"cat", "dog"}, "must be a list"),
        ({0: "cat", 2: "dog"}, "consecutive"),
    ],
    ids=["too_many", "repeated", "unordered", "missing_index"],
)
def test_invalid_classes_are_rejected(classes, message):
    with pytest.raises(UsageError, match=message):
        read_class_names(classes)

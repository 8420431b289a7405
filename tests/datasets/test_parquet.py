"""Datasets in parquet files."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rpd_plugin import UsageError
from rpd_plugin.datasets.loading import load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), np.uint8)
LABELS = [1, 0, 0, 1, 1]


def write_parquet(path, labels=LABELS, names=("sea_lion", "ant")):
    cells = []
    for image in IMAGES:
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": cells, "label": labels}, metadata=metadata), path, 2)
    return path


def test_file_has_its_pixels_labels_and_class_order(tmp_path):
    dataset = load_dataset(write_parquet(tmp_path / "set.parquet"), tmp_path)
    assert list(dataset.classes) == ["sea lion", "ant"]
    assert dataset.train.labels.tolist() == LABELS
    order = [4, 0, 3, 1, 2]
    np.testing.assert_array_equal([dataset.train.images[index] for index in order], IMAGES[order])


@pytest.mark.parametrize(
    ("classes", "expected"), [("ant,sea lion", [0, 1, 1, 0, 0]), ("seal,insect", LABELS)]
)
def test_class_list_reorders_or_renames(tmp_path, classes, expected):
    dataset = load_dataset(write_parquet(tmp_path / "set.parquet"), tmp_path, classes)
    assert dataset.train.labels.tolist() == expected


def test_file_names_select_splits(tmp_path):
    write_parquet(tmp_path / "set/data/train-00000-of-00002.parquet")
    write_parquet(tmp_path / "set/data/train-00001-of-00002.parquet")
    write_parquet(tmp_path / "set/data/validation-00000-of-00001.parquet", [0] * 5)
    write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", [-1] * 5)
    dataset = load_dataset("set", tmp_path)
    assert dataset.train.labels.tolist() == LABELS * 2
    assert dataset.test.labels.tolist() == [0] * 5


@pytest.mark.parametrize(
    ("labels", "message"),
    [(LABELS, "--classes"), (["a", "b", None, "a", "b"], "1 of 5"), ([[0, 1]] * 5, "one label")],
)
def test_invalid_labels_are_rejected(tmp_path, labels, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(write_parquet(tmp_path / "set.parquet", labels, names=None), tmp_path)


def test_corrupt_file_is_rejected(tmp_path):
    (tmp_path / "set.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UsageError, match="as parquet"):
        load_dataset("set.parquet", tmp_path)

"""Resolution of dataset names and paths."""

import numpy as np
import pytest

from rpd_plugin import UsageError
from rpd_plugin.datasets.loading import get_default_dataset_name, load_dataset


def test_prepared_dataset_is_never_unpickled(tmp_path):
    for name in ("train", "test"):
        np.savez(tmp_path / name, images=np.array([{}]), labels=[0])
    (tmp_path / "classes.txt").write_text("cat\ndog")
    with pytest.raises(UsageError, match="allow_pickle"):
        load_dataset(str(tmp_path), tmp_path)


def test_default_dataset_needs_no_download(tmp_path):
    assert get_default_dataset_name(tmp_path) == "sample"
    dataset = load_dataset("sample", tmp_path)
    assert dataset.train.images.shape == (700, 32, 32, 3)
    assert "demonstration" in dataset.note
    assert not list(tmp_path.iterdir())


def test_unknown_dataset_error_suggests_name_and_path(tmp_path):
    with pytest.raises(UsageError, match=r"Did you mean 'stl10'\? Or .* a directory or a CSV file"):
        load_dataset("stl", tmp_path)


@pytest.mark.parametrize("name", ["0.tar", "set.zip", "labels.xlsx"])
def test_unsupported_format_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(512))
    with pytest.raises(UsageError, match="unsupported format"):
        load_dataset(name, tmp_path)

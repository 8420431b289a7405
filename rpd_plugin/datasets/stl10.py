"""The STL-10 dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rpd_plugin.datasets.base import LabelledImages
from rpd_plugin.datasets.download import ArchiveContents, DownloadableDataset, read_tar_members
from rpd_plugin.registry import register


@register("stl10")
class Stl10(DownloadableDataset):
    """STL-10: 13,000 labeled images of 96 px in 10 classes (Coates, Lee and Ng 2011)."""

    directory_name = "stl10"
    url = "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz"
    md5 = "91f7769df0f17e558f3565bffb0c7dfb"
    full_size = 13_000
    attack_defaults: ClassVar[dict[str, Any]] = {"eps": 0.03, "steps": 10}

    @classmethod
    def read_archive(cls, archive_path: Path) -> ArchiveContents:
        files = read_tar_members(archive_path, "train_", "test_", "class_names.txt")
        classes = files["class_names.txt"].decode().split()
        return classes, _decode_split(files, "train"), _decode_split(files, "test")


def _decode_split(files: Mapping[str, bytes], split_name: str) -> LabelledImages:
    """Decode the column-major images and the one-based labels of `split_name`."""
    images = np.frombuffer(files[f"{split_name}_X.bin"], np.uint8).reshape(-1, 3, 96, 96)
    labels = np.frombuffer(files[f"{split_name}_y.bin"], np.uint8) - 1
    return LabelledImages(images.transpose(0, 3, 2, 1), labels)

"""The CIFAR-10 dataset."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rpd_plugin.datasets.base import LabelledImages
from rpd_plugin.datasets.download import ArchiveContents, DownloadableDataset, read_tar_members
from rpd_plugin.errors import UsageError
from rpd_plugin.registry import register


@register("cifar10")
class Cifar10(DownloadableDataset):
    """CIFAR-10: 60,000 images of 32 px in 10 classes (Krizhevsky 2009)."""

    directory_name = "cifar10"
    # torchvision and RobustBench store the same archive, so their data directory can be reused.
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    md5 = "c58f30108f718f92721af3b95e74349a"
    full_size = 60_000
    attack_defaults: ClassVar[dict[str, Any]] = {"eps": 0.04, "steps": 20}

    @classmethod
    def read_archive(cls, archive_path: Path) -> ArchiveContents:
        files = {
            name: _RestrictedUnpickler(io.BytesIO(content), encoding="latin1").load()
            for name, content in read_tar_members(archive_path, "_batch", "batches.meta").items()
        }
        classes = files["batches.meta"]["label_names"]
        return classes, _join_batches(files, "data_batch"), _join_batches(files, "test_batch")


def _join_batches(files: Mapping[str, Any], prefix: str) -> LabelledImages:
    """Concatenate the unpickled `files` whose names start with `prefix`, in name order."""
    batches = [files[name] for name in sorted(files) if name.startswith(prefix)]
    flat_images = np.concatenate([batch["data"] for batch in batches])
    labels = np.concatenate([batch["labels"] for batch in batches])
    return LabelledImages(flat_images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only the globals that a NumPy array needs."""

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
        }
        if name not in allowed_globals:
            raise UsageError(f"the CIFAR-10 archive must contain only arrays; got {module}.{name}.")
        return allowed_globals[name]

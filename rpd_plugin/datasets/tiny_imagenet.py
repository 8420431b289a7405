"""The Tiny-ImageNet dataset."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar
from zipfile import ZipFile

import numpy as np
from PIL import Image

from rpd_plugin.datasets.base import LabelledImages
from rpd_plugin.datasets.color_conversion import convert_to_rgb
from rpd_plugin.datasets.download import ArchiveContents, DownloadableDataset
from rpd_plugin.registry import register

_ROOT = "tiny-imagenet-200"


@register("tiny_imagenet")
class TinyImageNet(DownloadableDataset):
    """Tiny-ImageNet: 110,000 labeled images of 64 px in 200 classes (Le and Yang 2015)."""

    directory_name = "tiny_imagenet"
    url = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
    md5 = "90528d7ca1a48142e341f4ef8d21d0de"
    full_size = 110_000
    attack_defaults: ClassVar[dict[str, Any]] = {"eps": 0.04, "steps": 20}

    @classmethod
    def read_archive(cls, archive_path: Path) -> ArchiveContents:
        with ZipFile(archive_path) as archive:
            synsets = sorted(row[0] for row in _read_tsv(archive, "wnids.txt"))
            label_by_synset = {synset: label for label, synset in enumerate(synsets)}
            name_by_synset = {
                row[0]: row[1].partition(",")[0] for row in _read_tsv(archive, "words.txt")
            }
            train_labels = {
                path: label_by_synset[path.split("/")[2]]
                for path in sorted(archive.namelist())
                if path.startswith(f"{_ROOT}/train/") and path.endswith(".JPEG")
            }
            # The official test images have no labels, so the validation images replace them.
            test_labels = {
                f"{_ROOT}/val/images/{row[0]}": label_by_synset[row[1]]
                for row in _read_tsv(archive, "val/val_annotations.txt")
            }
            classes = [name_by_synset[synset] for synset in synsets]
            return classes, _read_images(archive, train_labels), _read_images(archive, test_labels)


def _read_tsv(archive: ZipFile, file_name: str) -> list[list[str]]:
    """Return the rows of a tab-separated file below the archive's root directory."""
    lines = archive.read(f"{_ROOT}/{file_name}").decode().splitlines()
    return [line.split("\t") for line in lines if line]


def _read_images(archive: ZipFile, label_by_path: Mapping[str, int]) -> LabelledImages:
    """Decode the archive members that `label_by_path` lists, in its order."""
    images = np.empty((len(label_by_path), 64, 64, 3), np.uint8)
    for index, path in enumerate(label_by_path):
        images[index] = convert_to_rgb(Image.open(io.BytesIO(archive.read(path))))
    return LabelledImages(images, list(label_by_path.values()))

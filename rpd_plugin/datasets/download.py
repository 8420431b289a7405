"""Datasets that are downloaded once and converted to the prepared format."""

import logging
import tarfile
from pathlib import Path
from typing import ClassVar

import pooch

from rpd_plugin.datasets.base import Dataset, LabelledImages
from rpd_plugin.datasets.npz import is_prepared, read_prepared_dataset, write_prepared_dataset
from rpd_plugin.errors import UsageError, format_exception

log = logging.getLogger(__name__)

type ArchiveContents = tuple[list[str], LabelledImages, LabelledImages]


class DownloadableDataset(Dataset):
    """Base class of datasets that have an official archive. A subclass overrides `read_archive`.

    Attributes:
        directory_name: The subdirectory of the data directory that holds the prepared files.
        url: The address of the archive.
        md5: The archive's checksum.
    """

    directory_name: ClassVar[str]
    url: ClassVar[str]
    md5: ClassVar[str]

    @classmethod
    def load(cls, data_dir: Path) -> Dataset:
        """Return the prepared dataset in `data_dir`, downloading and converting it if absent."""
        directory = data_dir / cls.directory_name
        if not is_prepared(directory):
            log.info("Preparing %s in %s", cls.directory_name, data_dir)
            write_prepared_dataset(directory, *cls.read_archive(cls._download_archive(data_dir)))
        return read_prepared_dataset(directory, cls)

    @classmethod
    def read_archive(cls, archive_path: Path) -> ArchiveContents:
        """Return the class names, the training images and the test images in the archive."""
        raise NotImplementedError

    @classmethod
    def _download_archive(cls, data_dir: Path) -> Path:
        """Return the verified archive in `data_dir`, downloading it if it is absent or corrupt."""
        file_name = cls.url.rpartition("/")[2]
        try:
            path = pooch.retrieve(cls.url, f"md5:{cls.md5}", file_name, data_dir, progressbar=True)
        except (OSError, ValueError) as error:
            is_checksum_error = type(error) is ValueError
            cause = "its checksum is wrong" if is_checksum_error else format_exception(error)
            raise UsageError(
                f"could not download {cls.directory_name}: {cause}. No file was saved. Try again, "
                f"or download {cls.url} manually to {data_dir}."
            ) from error
        return Path(path)


def read_tar_members(archive_path: Path, *substrings: str) -> dict[str, bytes]:
    """Return the content, by base name, of each file whose path contains one of `substrings`."""
    with tarfile.open(archive_path) as archive:
        return {
            member.name.rpartition("/")[2]: file.read()
            for member in archive
            if any(substring in member.name for substring in substrings)
            and (file := archive.extractfile(member))
        }

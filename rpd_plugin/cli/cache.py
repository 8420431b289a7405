"""`rpd cache`: show the size of the cache, or prune it."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

lazy from tqdm import tqdm

from rpd_plugin.cli import options
lazy from rpd_plugin.cache.store import CacheStore, get_default_cache_directory
lazy from rpd_plugin.reporting.tables import Table
lazy from rpd_plugin.utils.atomic_io import make_storage_error, sanitize_file_name

_SECONDS_PER_DAY = 86_400

MinAgeDays = Annotated[
    float,
    options.make_option(
        "--older-than", "DAYS", "Select only entries older than this.", options.FILTER_PANEL
    ),
]
Prune = Annotated[bool, options.make_flag("--prune", "Delete the selected entries.")]


def manage_cache(
    prune: Prune = False,
    datasets: options.DatasetFilter = None,
    backbones: options.BackboneFilter = None,
    min_age_days: MinAgeDays = 0,
    cache_directory: options.CacheDirectory = None,
) -> None:
    """Show the size of the cache by dataset and backbone, or prune it."""
    cache_directory = cache_directory or get_default_cache_directory()
    dataset_names = {sanitize_file_name(Path(dataset).name) for dataset in datasets or ()}
    backbone_names = {sanitize_file_name(backbone) for backbone in backbones or ()}
    max_mtime = time.time() - min_age_days * _SECONDS_PER_DAY
    rows = []
    total_bytes = 0
    for group in CacheStore(cache_directory).list_directories():
        if dataset_names and group.dataset not in dataset_names:
            continue
        if backbone_names and group.backbone not in backbone_names:
            continue
        if sizes := _collect_file_sizes(group.files, max_mtime, delete=prune):
            rows.append(
                [group.dataset, group.backbone, f"{len(sizes):,}", _format_size(sum(sizes))]
            )
            total_bytes += sum(sizes)
    total = _format_size(total_bytes)
    note = f"Deleted {total}." if prune else f"{total} in total; --prune deletes it."
    header = ["Dataset", "Backbone", "Files", "Size"]
    print(Table(f"The cache in {cache_directory}", header, rows, [note]).to_markdown())


def _collect_file_sizes(files: Iterable[Path], max_mtime: float, *, delete: bool) -> list[int]:
    """Return the byte size of each file modified by `max_mtime`, and remove it if `delete`."""
    sizes = []
    for file in files:
        try:
            file_status = file.stat()
            if file_status.st_mtime <= max_mtime:
                sizes.append(file_status.st_size)
                if delete:
                    file.unlink()
        except FileNotFoundError:
            continue  # a concurrent run removed it
        except OSError as error:
            raise make_storage_error(file, error) from error
    return sizes


def _format_size(byte_count: int) -> str:
    """Return `byte_count` with an SI prefix, such as "27.0MB"."""
    return tqdm.format_sizeof(byte_count, "B") if byte_count else "0B"

"""A guard's files: `guard.json`, and the detector's arrays in `state.safetensors`.

The JSON is written last and holds the checksum of the arrays, so an interrupted write leaves the
previous guard or none.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pydantic
import safetensors.numpy
from safetensors import SafetensorError

from rpd_plugin.detectors.serialization import DetectorState
from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.guard.migrations import migrate_format_1_manifest
from rpd_plugin.guard.schema import FORMAT_VERSION, GuardManifest, ProbeRecord
from rpd_plugin.utils.atomic_io import write_atomically
from rpd_plugin.utils.versioned_json import read_versioned_json

GALLERY_KEY = "victim/gallery"  # of the gallery embeddings; no attribute name contains a slash
_MANIFEST_FILE = "guard.json"
_ARRAYS_FILE = "state.safetensors"
_BACKUP_FILE = "state.safetensors.previous"  # exists only while a migration replaces the arrays


def require_unused_directory(directory: Path) -> None:
    """Raise `UsageError` if a new guard in `directory` would replace a file."""
    if directory.is_file():
        raise UsageError(f"the guard's output path must be a directory; got the file {directory}.")
    if (directory / _MANIFEST_FILE).exists():
        raise UsageError(
            f"{directory} already holds a guard. Choose another directory, or remove this one."
        )
    _require_replaceable(directory / _ARRAYS_FILE)


def encode_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[bytes, str]:
    """Return `arrays` in the safetensors format, and the SHA-256 digest of those bytes."""
    payload = safetensors.numpy.save(
        {key: np.asarray(array, order="C") for key, array in arrays.items()}
    )
    return payload, hashlib.sha256(payload).hexdigest()


def write_guard_files(
    directory: Path,
    manifest: GuardManifest,
    payload: bytes,
    source_manifest: GuardManifest | None,
    find_probe_mismatch: Callable[[ProbeRecord], str | None],
) -> None:
    """Write a guard. It may replace only a guard with the same fit, as after calibration.

    Args:
        directory: The output directory, which is created if necessary.
        manifest: The content of `guard.json`.
        payload: The bytes from `encode_arrays`.
        source_manifest: The manifest that the guard was loaded from, if any. After a migration
            it differs from `manifest`, although the fit is the same.
        find_probe_mismatch: `Probe.find_mismatch` of the guard's detector.

    Raises:
        UsageError: `directory` contains a guard with another fit, or a file of the same name as
            one of the guard's.
    """
    text = json.dumps(manifest.model_dump(), indent=1, default=str)
    new = existing = GuardManifest.model_validate(json.loads(text))
    if (directory / _MANIFEST_FILE).exists():
        existing = _read_manifest(directory)
        same_fits = (new.get_fit_fields(), (source_manifest or new).get_fit_fields())
        if existing.get_fit_fields() not in same_fits or (
            existing.probe and find_probe_mismatch(existing.probe)
        ):
            raise UsageError(
                f"{directory} already holds a guard with another fit. Choose another directory, "
                "or remove this one."
            )
    _require_replaceable(directory / _ARRAYS_FILE, existing.arrays_sha256, new.arrays_sha256)
    is_migration = existing.arrays_sha256 != new.arrays_sha256
    if is_migration:
        _require_replaceable(directory / _BACKUP_FILE, existing.arrays_sha256)
        write_atomically(directory / _BACKUP_FILE, _read_payload(directory, existing))
    write_atomically(directory / _ARRAYS_FILE, payload)
    write_atomically(directory / _MANIFEST_FILE, text.encode(), b"\n")
    if is_migration:
        (directory / _BACKUP_FILE).unlink()


def read_guard_files(directory: Path) -> tuple[GuardManifest, DetectorState]:
    """Return the manifest and the stored state, which may still need `migrate_detector`.

    Raises:
        UsageError: A file is missing, damaged or from a later release.
    """
    manifest = _read_manifest(directory)
    try:
        arrays = safetensors.numpy.load(_read_payload(directory, manifest))
    except (OSError, KeyError, SafetensorError) as error:  # KeyError: a dtype that NumPy lacks
        cause = format_exception(error)
        raise UsageError(f"{directory / _ARRAYS_FILE} cannot be read ({cause}).") from error
    return manifest, DetectorState(arrays, {"state": manifest.state})


def _require_replaceable(file: Path, *known_checksums: str) -> None:
    """Raise `UsageError` if `file` exists and its SHA-256 digest is not in `known_checksums`."""
    if file.exists() and not (known_checksums and _compute_checksum(file) in known_checksums):
        raise UsageError(
            f"{file} exists and is not this guard's. Choose another directory, or move that file."
        )


def _compute_checksum(file: Path) -> str | None:
    """Return the SHA-256 digest of `file`, or None if it is not a file."""
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _read_manifest(directory: Path) -> GuardManifest:
    file = directory / _MANIFEST_FILE
    content = read_versioned_json(file, "guard", FORMAT_VERSION)
    try:
        if content["format_version"] == 1:
            return migrate_format_1_manifest(content)
        return GuardManifest.model_validate(content)
    except KeyError as error:
        raise UsageError(f"{file}: {error.args[0]}: Field required.") from None
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "content"
        actual = "" if first_error["type"] == "missing" else f"; got {first_error['input']!r:.60}"
        raise UsageError(f"{file}: {location}: {first_error['msg']}{actual}.") from None


def _read_payload(directory: Path, manifest: GuardManifest) -> bytes:
    """Return the safetensors bytes that have the checksum in `manifest`."""
    for file in (directory / _ARRAYS_FILE, directory / _BACKUP_FILE):
        if _compute_checksum(file) == manifest.arrays_sha256:
            return file.read_bytes()
    raise UsageError(
        f"{directory / _ARRAYS_FILE} is missing or damaged. Copy the whole guard directory again."
    )

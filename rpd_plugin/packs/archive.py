"""The file of an attack pack: a ZIP archive of `manifest.json` and one XZ stream per block."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydantic

from rpd_plugin.errors import UsageError
from rpd_plugin.packs.encoding import compress_array, decompress_array
from rpd_plugin.packs.schema import FORMAT_VERSION, Attempt, Block, Manifest, PackEntry
from rpd_plugin.utils.hashing import hash_file

MAX_PACK_BYTES = 2**31
MAX_MANIFEST_BYTES = 2**28
_MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True, eq=False)
class AttackPack:
    """The manifest of the pack in `file`. Blocks are read on demand.

    Attributes:
        digest: The first half of the file's SHA-256.
        is_required: Whether the user named the pack, so that it must apply to the run.
    """

    file: Path
    digest: str
    entries: Sequence[PackEntry] = field(repr=False)
    is_required: bool

    def read_block(self, block: Block) -> np.ndarray:
        """Return the stored values of `block`, or raise `UsageError` if they are damaged."""
        with _open_archive(self.file) as archive:
            return decompress_array(_read_block_member(archive, block), block.shape)


def read_pack(file: Path, *, is_required: bool = True) -> AttackPack:
    """Return the pack in `file`, after validating its manifest and the digest of every block.

    Raises:
        UsageError: If `file` is missing, too large, damaged, or from a later release.
    """
    if not file.is_file():
        raise UsageError(f"there is no attack pack {file}. Check the path.")
    with _open_archive(file) as archive:
        stored = json.loads(_read_member(archive, _MANIFEST_NAME, MAX_MANIFEST_BYTES))
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise UsageError(
                f"{file} has format_version {version}, from a later release; expected at most "
                f"{FORMAT_VERSION}. Upgrade to read it."
            )
        entries = Manifest.model_validate(stored).entries
        for block in {block.digest: block for entry in entries for block in entry.blocks}.values():
            _read_block_member(archive, block)
        return AttackPack(file.absolute(), hash_file(file), entries, is_required)


class PackWriter:
    """Collects blocks and entries. Equal content gives equal bytes.

    Attributes:
        entries: The manifest's entries, whose blocks `add_block` has returned.
    """

    def __init__(self) -> None:
        self.entries: list[PackEntry] = []
        self._members: dict[str, bytes] = {}
        self._byte_count = 0

    def add_block(self, values: np.ndarray, attempts: list[Attempt], warnings: list[str]) -> Block:
        """Store the encoded `values` of `attempts`, of shape (N, H, W, 3)."""
        content = compress_array(values)
        _, height, width, _ = values.shape
        digest = _hash_bytes(content)
        self._members[f"{digest}.xz"] = content
        self._byte_count += len(content)
        _require_export_size("size", self._byte_count, MAX_PACK_BYTES)
        return Block(
            digest=digest, height=height, width=width, warnings=warnings, attempts=attempts
        )

    def serialize(self) -> bytes:
        """Return the content of the pack's file."""
        manifest = Manifest(format_version=1, threat_model="realistic", entries=self.entries)
        text = json.dumps(manifest.model_dump(), separators=(",", ":"))
        _require_export_size("manifest", len(text), MAX_MANIFEST_BYTES)
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:  # a `ZipInfo` has a constant date
            archive.writestr(zipfile.ZipInfo(_MANIFEST_NAME), text, zipfile.ZIP_DEFLATED)
            for name, content in self._members.items():
                archive.writestr(zipfile.ZipInfo(name), content)
        _require_export_size("size", buffer.tell(), MAX_PACK_BYTES)
        return buffer.getvalue()


def _require_export_size(subject: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise UsageError(
            f"an attack pack's {subject} must be at most {max_bytes:,} bytes; got {byte_count:,} "
            "or more. Export fewer attacks into each pack; finished work is kept."
        )


@contextmanager
def _open_archive(file: Path) -> Iterator[zipfile.ZipFile]:
    """Yield the archive. Any error in reading or parsing it becomes a `UsageError`."""
    try:
        if (byte_count := file.stat().st_size) > MAX_PACK_BYTES:
            raise ValueError(f"expected at most {MAX_PACK_BYTES:,} bytes; got {byte_count:,}")
        with zipfile.ZipFile(file) as archive:
            yield archive
    except UsageError:
        raise
    except (
        OSError,
        EOFError,
        KeyError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        problem = str(error).strip('"')
        if isinstance(error, pydantic.ValidationError):
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc'])) or _MANIFEST_NAME}: {first['msg']}"
        raise UsageError(
            f"{file} is not a valid attack pack ({problem}). Copy or export it again."
        ) from error


def _read_member(archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytes:
    """Return the member `name`, never decompressing more than `max_bytes`."""
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} must be stored or deflated; got method {info.compress_type}")
    if info.file_size > max_bytes:
        raise ValueError(f"{name} must have at most {max_bytes:,} bytes; got {info.file_size:,}")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _read_block_member(archive: zipfile.ZipFile, block: Block) -> bytes:
    name = f"{block.digest}.xz"
    content = _read_member(archive, name, MAX_PACK_BYTES)
    if (digest := _hash_bytes(content)) != block.digest:
        raise ValueError(f"{name} has the digest {digest}")
    return content


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]

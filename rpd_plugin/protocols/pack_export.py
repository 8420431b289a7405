"""Exports the attempts of a finished run as an attack pack."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rpd_plugin.attacks.base import Edit
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.pack_imports import is_packable
from rpd_plugin.packs.archive import PackWriter
from rpd_plugin.packs.encoding import Encoding
from rpd_plugin.packs.schema import Attempt, PackEntry
from rpd_plugin.protocols.pack_usage import PlannedAttack
from rpd_plugin.utils.atomic_io import require_writable
from rpd_plugin.utils.image_tensors import compute_image_id

logger = logging.getLogger(__name__)


def validate_export(file: Path, attacks: Sequence[PlannedAttack]) -> None:
    """Raise `UsageError` if `attacks` cannot be exported to `file`, and log those left out."""
    if file.is_dir():
        raise UsageError(f"--export-pack must be a file; got the directory {file}.")
    require_writable(file.parent)
    rule = "A pack holds the detector-agnostic attacks that declare a version and are projected."
    if not any(is_packable(attack.spec) for attack in attacks):
        raise UsageError(f"this run has no attack to export. {rule}")
    if labels := {attack.spec.label for attack in attacks if not is_packable(attack.spec)}:
        logger.warning("Not exporting %s. %s", ", ".join(sorted(labels)), rule)


def serialize_pack(attacks: Sequence[PlannedAttack]) -> bytes:
    """Return the pack of the stored outcomes of `attacks`. May raise `CacheMissError`."""
    writer = PackWriter()
    for attack in attacks:
        if is_packable(attack.spec):
            writer.entries.append(_create_entry(writer, attack))
    return writer.serialize()


def _create_entry(writer: PackWriter, attack: PlannedAttack) -> PackEntry:
    """Add a block to `writer` for each shard of `attack`, and return their entry."""
    pipeline, spec, shards = attack
    is_recomputed = isinstance(spec.attack, Edit) and not spec.attack.is_platform_dependent
    encoding = Encoding.RESIDUE if is_recomputed else Encoding.DIFFERENCE
    blocks, skipped = [], []
    for shard in shards:
        keys = list(zip((each.id for each in shard.images), shard.labels.tolist(), strict=True))
        rows = pipeline.attacks.select_attempted_rows(shard, spec)
        skipped += [
            keys[row] for row in pipeline.context.select_rows(shard, spec) if row not in rows
        ]
        if not len(rows):
            continue
        outcome = pipeline.attacks.load(shard, spec)
        outputs = pipeline.attacks.load_attempt_pixels(shard, spec)
        attempts = [
            Attempt(keys[row][0], keys[row][1], compute_image_id(output), success, margin)
            for row, output, success, margin in zip(
                rows, outputs, outcome.success.tolist(), outcome.margin.tolist(), strict=True
            )
        ]
        values = encoding.encode_output(outputs, shard.load_pixels()[rows])
        blocks.append(writer.add_block(values, attempts, list(dict.fromkeys(outcome.warnings))))
    return PackEntry(
        identity=pipeline.attacks.imports.get_identity(spec),
        precision=pipeline.attacks.create_runner(spec).precision,
        encoding=encoding,
        skipped=skipped,
        blocks=blocks,
    )

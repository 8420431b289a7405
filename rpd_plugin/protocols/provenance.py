"""Records how a result was produced."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from rpd_plugin import __version__
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.protocols.config import COMPONENT_KEYS, ProtocolConfig
from rpd_plugin.protocols.pack_usage import PlannedAttack, describe_imports, format_import_note
from rpd_plugin.results.schema import Provenance
from rpd_plugin.utils.devices import describe_device

_LIBRARIES = ("open_clip_torch", "pyautoattack", "numpy", "scikit-learn")


def create_provenance(
    config: ProtocolConfig,
    contexts: Sequence[ExperimentContext],
    attacks: Sequence[PlannedAttack],
    passes: int,
    seconds: float,
) -> Provenance:
    """Return the provenance of a run. `passes` and `seconds` exclude work found in the cache."""
    settings = config.model_dump(exclude={"datasets", "victim"}, exclude_none=True) | {
        "datasets": list(dict.fromkeys(context.dataset_name for context in contexts)),
        "victim": contexts[0].victim.name,
    }
    for key in COMPONENT_KEYS:
        settings[key] = [each.model_dump(exclude_defaults=True) for each in getattr(config, key)]
    notes = sorted({note for context in contexts for note in context.list_notes()})
    optional_fields: dict[str, Any] = {}
    if imports := describe_imports(attacks):
        optional_fields["attack_packs"] = imports
        notes.append(format_import_note(imports))
    return Provenance(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        config=settings,
        notes=notes,
        dataset_digests={context.dataset_name: context.images_digest for context in contexts},
        weight_digests={
            context.spec.backbone: context.backbone.fingerprint for context in contexts
        },
        device=describe_device(contexts[0].device),
        precision_policy=config.precision.value,
        encoder_passes=passes,
        seconds=round(seconds, 1),
        versions={
            "rpd_plugin": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: version(name) for name in _LIBRARIES},
        },
        **optional_fields,
    )

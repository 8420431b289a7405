"""Checks before a run, and records after it, what attack packs supply."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from rpd_plugin.errors import UsageError
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.sharding import Shard
from rpd_plugin.execution.specs import AttackSpec
from rpd_plugin.execution.tasks import Plan, ShardTask
from rpd_plugin.packs.archive import AttackPack
from rpd_plugin.packs.runner import PackedAttempt

logger = logging.getLogger(__name__)


class PlannedAttack(NamedTuple):
    """An attack or benign transform of one experiment, with the shards that it is applied to."""

    pipeline: Pipeline
    spec: AttackSpec
    shards: list[Shard]

    def list_imports(self, shard: Shard, rows: Sequence[int]) -> list[PackedAttempt]:
        """Return the attempts that packs have for `rows` of `shard`."""
        attempts = self.pipeline.attacks.imports.get_attempts(self.spec)
        return [attempts[shard.images[row].id] for row in rows if shard.images[row].id in attempts]


def list_planned_attacks(plans: Sequence[Plan]) -> list[PlannedAttack]:
    """Return the detector-agnostic attacks and benign transforms that `plans` run."""
    shards: dict[tuple[Pipeline, AttackSpec], dict[Shard, None]] = {}
    for task in (task for plan in plans for step in plan for task in step):
        if isinstance(task, ShardTask) and (spec := task.image_set.attack):
            task_shards = task.pipeline.context.list_shards(task.image_set)
            shards.setdefault((task.pipeline, spec), {}).update(dict.fromkeys(task_shards))
    return [PlannedAttack(*key, list(value)) for key, value in shards.items()]


def prepare_imports(packs: Sequence[AttackPack], attacks: Sequence[PlannedAttack]) -> None:
    """Log what `packs` lack of `attacks`, and load the surrogates that those attacks need.

    Raises:
        UsageError: If a pack that the user named supplies no image.
    """
    used_packs: set[AttackPack] = set()
    labels_by_reason: dict[str, dict[str, None]] = {}
    for attack in attacks:
        pipeline, spec, shards = attack
        for shard in shards:
            rows = pipeline.context.select_rows(shard, spec).tolist()
            used_packs |= {packed.pack for packed in attack.list_imports(shard, rows)}
        if any(pipeline.attacks.imports.count_missing(shard, spec) for shard in shards):
            reason = pipeline.attacks.imports.explain_missing(spec)
            labels_by_reason.setdefault(reason, {})[spec.label] = None
            pipeline.attacks.create_local_runner(spec)
    reasons = [f"{', '.join(labels)}: {reason}" for reason, labels in labels_by_reason.items()]
    if not used_packs and (files := [str(pack.file) for pack in packs if pack.is_required]):
        raise UsageError(
            f"nothing in {', '.join(files)} applies to this run. "
            f"{''.join(f'For {reason}. ' for reason in reasons[:3])}"
            "Use the pack's settings, or drop --pack."
        )
    for pack in packs:
        if pack in used_packs:
            logger.info("Importing from the attack pack %s.", pack.file)
        elif pack.is_required:
            logger.warning("Nothing is imported from the attack pack %s.", pack.file)
    for reason in reasons if used_packs else ():
        logger.warning("Computing locally %s.", reason)


def describe_imports(attacks: Sequence[PlannedAttack]) -> dict[str, Any] | None:
    """Return the `attack_packs` field of a finished run's provenance; None if nothing is imported.

    It counts the attempts of each attack and split by their source, whether cached or not.
    """
    if not any(attack.pipeline.context.packs for attack in attacks):
        return None
    file_names: dict[str, str] = {}
    records: dict[tuple[Pipeline, AttackSpec, str], dict[str, Any]] = {}
    for attack in attacks:
        pipeline, spec, shards = attack
        context = pipeline.context
        for shard in shards:
            record = records.setdefault(
                (pipeline, spec, shard.split),
                {
                    "dataset": context.dataset_name,
                    "backbone": context.spec.backbone,
                    "seed": context.spec.seed,
                    "attack_label": spec.label,
                    "split": shard.split,
                    "imported": {},
                    "local": 0,
                },
            )
            rows = pipeline.attacks.select_attempted_rows(shard, spec).tolist()
            imports = attack.list_imports(shard, rows)
            for pack, *_ in imports:
                file_names[pack.digest] = pack.file.name
                record["imported"][pack.digest] = record["imported"].get(pack.digest, 0) + 1
            if local_count := len(rows) - len(imports):
                record["local"] += local_count
                record["reason"] = pipeline.attacks.imports.explain_missing(spec)
            if imports and (warnings := pipeline.attacks.load(shard, spec).warnings):
                record["warnings"] = list(dict.fromkeys(record.get("warnings", []) + warnings))
    return {"files": file_names, "attacks": list(records.values())} if file_names else None


def format_import_note(description: dict[str, Any]) -> str:
    """Return a sentence that summarizes the result of `describe_imports`."""
    imported_count = sum(sum(each["imported"].values()) for each in description["attacks"])
    local_count = sum(each["local"] for each in description["attacks"])
    files = ", ".join(f"{name} ({digest})" for digest, name in description["files"].items())
    return (
        f"{imported_count:,} attacked or transformed images were imported from {files} and "
        f"verified again, and {local_count:,} were computed locally."
    )

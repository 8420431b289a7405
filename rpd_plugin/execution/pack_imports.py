"""Selects what the attack packs of a run supply to one experiment."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from rpd_plugin.attacks.runner import AttackRunner
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.sharding import Shard
from rpd_plugin.execution.specs import AttackSpec
from rpd_plugin.packs.runner import PackedAttempt, PackRunner
from rpd_plugin.packs.schema import AttackIdentity
from rpd_plugin.utils.hashing import find_named_paths, hash_path, hash_values
from rpd_plugin.utils.precision import Precision


@dataclass
class _Selection:
    """The attempts of one attack by image id, and the ids of the images that it skipped."""

    attempts: dict[str, PackedAttempt] = field(default_factory=dict)
    skipped_ids: set[str] = field(default_factory=set)


def is_packable(spec: AttackSpec) -> bool:
    """Return whether another run can reuse the outputs of `spec`, and they are 8-bit images."""
    return spec.version is not None and spec.attack.is_projected


def _describe_surrogate(name: str | None) -> str | None:
    """Return `name` with the digests of the checkpoints that it names, loading no model."""
    if name is None:
        return None
    return " ".join([name, *map(hash_path, find_named_paths(name.split(":")[1:]))])


class PackImports:
    """The attempts in the packs of `context`. The first pack that has an image supplies it."""

    def __init__(self, context: ExperimentContext) -> None:
        self._context = context
        self._selections: dict[AttackSpec, _Selection] = {}

    def get_identity(self, spec: AttackSpec) -> AttackIdentity:
        """Return the identity that a pack's entry must have to stand for `spec`."""
        context, attack = self._context, spec.attack
        is_low = spec.precision_policy.allows_low_precision(attack.requires_float32)
        return AttackIdentity(
            victim=f"{context.victim.name} with {context.spec.backbone}",
            victim_digest=context.victim.weights_digest,
            seed=context.spec.seed,
            attack=spec.name,
            version=spec.version,
            settings=json.loads(json.dumps(attack.get_config(), default=repr)),
            attack_digest=spec.cache_digest,
            surrogate=_describe_surrogate(attack.get_surrogate_name(context.spec.backbone)),
            allows_low_precision=is_low and attack.expected_passes > 0,
        )

    def get_attempts(self, spec: AttackSpec) -> dict[str, PackedAttempt]:
        """Return the attempts of `spec` on this experiment's images, by image id."""
        return self._select(spec).attempts

    def count_missing(self, shard: Shard, spec: AttackSpec) -> int:
        """Return the number of images of `shard` that `spec` may have to attack locally."""
        selection, image_ids = self._select(spec), self._list_image_ids(shard, spec)
        if not selection.attempts:
            return len(image_ids)
        return sum(
            each not in selection.attempts and each not in selection.skipped_ids
            for each in image_ids
        )

    def hash_attack(self, shard: Shard, spec: AttackSpec) -> str:
        """Return the digest of `spec`, combined with that of anything imported for `shard`."""
        if not (attempts := self.get_attempts(spec)):
            return spec.cache_digest
        records = [
            (packed.attempt, packed.entry.precision, packed.block.warnings)
            for each in self._list_image_ids(shard, spec)
            if (packed := attempts.get(each))
        ]
        return hash_values(spec.cache_digest, self._get_precision(spec), records)

    def create_runner(
        self, spec: AttackSpec, create_local_runner: Callable[[], AttackRunner]
    ) -> AttackRunner:
        """Return a runner that imports `spec`, or the local one if the packs lack that attack."""
        if not (attempts := self.get_attempts(spec)):
            return create_local_runner()
        context = self._context
        return PackRunner(
            spec.name,
            spec.attack,
            context.models.victim,
            context.spec.threat_model,
            spec.precision_policy,
            context.spec.seed,
            len(context.dataset.classes),
            attempts=attempts,
            imported_precision=self._get_precision(spec),
            create_local_runner=create_local_runner,
        )

    def explain_missing(self, spec: AttackSpec) -> str:
        """Return why the packs lack some or all of the attempts of `spec`."""
        if not is_packable(spec):
            return "packs hold only attacks that declare a version and are projected"
        identity = self.get_identity(spec)
        differences = [
            entry.identity.list_differences(identity)
            for pack in self._context.packs
            for entry in pack.entries
            if entry.identity.attack == spec.name
        ]
        if not differences:
            return "the pack lacks this attack"
        closest = min(differences, key=len)
        return "; ".join(closest) or "the pack lacks these images or labels"

    def _get_precision(self, spec: AttackSpec) -> Precision:
        return next(iter(self.get_attempts(spec).values())).entry.precision

    def _list_image_ids(self, shard: Shard, spec: AttackSpec) -> list[str]:
        return [shard.images[row].id for row in self._context.select_rows(shard, spec)]

    def _select(self, spec: AttackSpec) -> _Selection:
        if spec not in self._selections:
            is_imported = self._context.packs and is_packable(spec)
            self._selections[spec] = self._search_packs(spec) if is_imported else _Selection()
        return self._selections[spec]

    def _search_packs(self, spec: AttackSpec) -> _Selection:
        identity, selection = self.get_identity(spec), _Selection()
        for pack in self._context.packs:
            for entry in pack.entries:
                if entry.identity.list_differences(identity):
                    continue
                selection.skipped_ids |= {
                    key[0] for key in entry.skipped if key in self._image_keys
                }
                for block in entry.blocks:
                    for row, attempt in enumerate(block.attempts):
                        if (attempt.image_id, attempt.label) in self._image_keys:
                            packed = PackedAttempt(pack, entry, block, row)
                            selection.attempts.setdefault(attempt.image_id, packed)
        return selection

    @cached_property
    def _image_keys(self) -> set[tuple[str, int]]:
        """The id and label of each image of the experiment, unless it has several labels."""
        labels_by_id = defaultdict(set)
        for shard in (shard for shards in self._context.shards.values() for shard in shards):
            for image, label in zip(shard.images, shard.labels.tolist(), strict=True):
                labels_by_id[image.id].add(label)
        return {(key, labels.pop()) for key, labels in labels_by_id.items() if len(labels) == 1}

"""A detector's training data, served from the cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from rpd_plugin.detectors.base import AdversarialPair, Split
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.execution.attack_stage import AttackStage
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.sharding import ProcessedShard
from rpd_plugin.execution.specs import AttackSpec, FitSpec, ImageSetSpec
from rpd_plugin.models.model_set import ModelSet


@dataclass(frozen=True)
class CachedSplit(Split):
    """The split `name`, with the attacks and benign transforms of `fit`, read by `models`."""

    name: str
    fit: FitSpec
    models: ModelSet
    attacks: AttackStage
    features: FeatureStage

    def clean(self) -> Iterator[Batch]:
        return self._iterate_batches(None)

    def harmless(self) -> Iterator[Batch]:
        for spec in self.fit.benign_transforms:
            yield from self._iterate_batches(spec)

    def pairs(self) -> Iterator[AdversarialPair]:
        for spec in self.fit.attacks:
            for shard in self.attacks.iterate_shards(ImageSetSpec(self.name, spec)):
                clean_shard = ProcessedShard.from_clean(shard.source)
                clean_cache = self.features.load(clean_shard)
                labels = self.features.load_classification(shard.source).labels
                for rows, batch in self.features.iterate_batches(shard, self.models):
                    source_rows = shard.source_rows[rows]
                    clean_batch = self.features.create_batch(
                        clean_shard, source_rows, self.models, clean_cache
                    )
                    yield AdversarialPair(clean_batch, batch, labels[source_rows], spec.label)

    def _iterate_batches(self, spec: AttackSpec | None) -> Iterator[Batch]:
        for shard in self.attacks.iterate_shards(ImageSetSpec(self.name, spec)):
            for _, batch in self.features.iterate_batches(shard, self.models):
                yield batch

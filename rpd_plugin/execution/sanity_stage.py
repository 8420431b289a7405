"""The sanity stage: tests the ensemble on a few of the images that it did not evade on."""

from dataclasses import asdict, dataclass

from rpd_plugin.attacks.adaptive.sanity_attacks import (
    BROKEN_SUCCESS_RATE,
    SanityResult,
    run_sanity_attacks,
)
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.execution.adaptive_stage import AdaptiveStage
from rpd_plugin.execution.sharding import ProcessedShard
from rpd_plugin.execution.specs import AdaptiveAttackSpec
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.seeding import seed_global_generators

_MAX_IMAGE_COUNT = 8


@dataclass(frozen=True)
class SanityStage:
    """Runs the sanity attacks. Each method takes the spec of the ensemble."""

    adaptive: AdaptiveStage

    def get_key(self, spec: AdaptiveAttackSpec) -> CacheKey:
        """Return the key of the sanity attacks' result."""
        context = self.adaptive.context
        digests = [self.adaptive.get_key(spec, shard).digest for shard in context.shards["test"]]
        return context.keys.make_sanity_key(ensemble_digest=hash_values(digests))

    def run(self, spec: AdaptiveAttackSpec) -> None:
        """Run the sanity attacks unless the detector is broken, and store their result."""
        result = self._attack_remaining_images(spec)
        entry = CacheEntry(metadata=asdict(result) if result else {})
        self.adaptive.get_store(spec).save(self.get_key(spec), entry)

    def load(self, spec: AdaptiveAttackSpec) -> SanityResult:
        """Return the stored result, for a detector that the ensemble did not break."""
        return SanityResult(**self.adaptive.get_store(spec).load(self.get_key(spec)).metadata)

    def _attack_remaining_images(self, spec: AdaptiveAttackSpec) -> SanityResult | None:
        """Attack the first images of one shard that have no evasion."""
        adaptive, context = self.adaptive, self.adaptive.context
        threshold, result = adaptive.load_threshold(spec), adaptive.load_shards(spec)
        if result is None or (result.scores[:, -1] <= threshold).mean() >= BROKEN_SUCCESS_RATE:
            return None
        for shard in context.shards["test"]:
            if (result := adaptive.load(spec, shard)) is None:
                continue
            correct_rows = adaptive.features.load_classification(shard).get_correct_rows()
            rows = correct_rows[~(result.scores[:, -1] <= threshold)][:_MAX_IMAGE_COUNT]
            if len(rows):
                state = adaptive.create_state(spec, ProcessedShard.from_clean(shard), rows)
                with (
                    seed_global_generators(context.spec.seed, context.device),
                    wrap_detector_errors(spec.fit.detector.label),
                ):
                    return run_sanity_attacks(state, spec.settings)
        return None

"""The attack stage: attacks a shard, verifies the outputs and stores those that count."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rpd_plugin.attacks.gradient_cache import CleanGradientCache
from rpd_plugin.attacks.runner import AttackRunner
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry, CacheMissError, CacheStore
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.attack_attempts import Attempts, attack_shards
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.pack_imports import PackImports
from rpd_plugin.execution.sharding import ProcessedShard, Shard
from rpd_plugin.execution.specs import AttackSpec, ImageSetSpec
from rpd_plugin.models.auxiliary import AuxiliaryModel, load_auxiliary_model
from rpd_plugin.utils.hashing import hash_arrays, hash_values

# The float images of a larger split are stored only if a detector reads pixels.
MAX_FLOAT_SPLIT_BYTES = 2**30


@dataclass(frozen=True)
class AttackOutcome:
    """One attack on one shard.

    The outputs that count are the successes, or under the published threat model all valid ones.

    Attributes:
        pixels_digest: Identifies the outputs that count.
        failed_pixels_digest: Identifies the 8-bit outputs of the failed attempts, if there are any.
        source_rows: The shard's row for each output that counts.
        distortion: The distortion of each output that counts.
        success: The success of each attempt.
        margin: The margin of each attempt.
        correct_count: The number of correctly classified images within the image limit.
        warnings: What the attack reported about its reliability.
    """

    pixels_digest: str
    failed_pixels_digest: str | None
    source_rows: np.ndarray
    distortion: np.ndarray
    success: np.ndarray
    margin: np.ndarray
    correct_count: int
    warnings: list[str]


class AttackStage:
    """Produces adversarial and benign-transformed images.

    Attributes:
        imports: What attack packs supply in place of attacking.
    """

    def __init__(self, context: ExperimentContext, features: FeatureStage) -> None:
        self._context = context
        self._features = features
        self.imports = PackImports(context)
        self._surrogates: dict[str, AuxiliaryModel] = {}
        self._clean_gradients = CleanGradientCache()
        self._outcomes: dict[tuple[Shard, AttackSpec], AttackOutcome] = {}
        self._specs_requiring_pixels: set[AttackSpec] = set()

    def get_key(self, shard: Shard, spec: AttackSpec) -> CacheKey:
        """Return the key of the outcome of `spec` on `shard`."""
        is_local = self.imports.count_missing(shard, spec) > 0
        surrogate = self.get_surrogate(spec) if is_local else None
        return self._context.keys.make_attack_key(
            shard_digest=shard.digest,
            rows=self._context.select_rows(shard, spec).tolist(),
            attack_digest=self.imports.hash_attack(shard, spec),
            precision=self.create_local_runner(spec).precision if is_local else "imported",
            surrogate=surrogate.fingerprint if surrogate else None,
        )

    def run(self, shards: Sequence[Shard], spec: AttackSpec) -> dict[Shard, ProcessedShard]:
        """Attack `shards` of one image size, store the outcomes, and return the counted images."""
        if not shards:
            return {}
        rows_by_shard = {shard: self.select_attempted_rows(shard, spec) for shard in shards}
        runner = self.create_runner(spec)
        attempts = attack_shards(self._context, self._features, runner, rows_by_shard)
        return {
            shard: self._save_outcome(shard, spec, attempts[shard], runner.warnings)
            for shard in shards
        }

    def load(self, shard: Shard, spec: AttackSpec) -> AttackOutcome:
        """Return the stored outcome of `spec` on `shard`."""
        if (shard, spec) not in self._outcomes:
            entry = self.get_store(spec).load(self.get_key(shard, spec))
            self._outcomes[shard, spec] = AttackOutcome(**entry.get_fields())
        return self._outcomes[shard, spec]

    def load_shard(self, shard: Shard, spec: AttackSpec | None) -> ProcessedShard:
        """Return the outputs of `spec` on `shard` that count, or for None the clean images."""
        if spec is None:
            return ProcessedShard.from_clean(shard)
        outcome = self.load(shard, spec)
        load_pixels = partial(self._load_pixels, spec, outcome.pixels_digest)
        return self._make_processed_shard(shard, outcome, load_pixels)

    def load_attempt_pixels(self, shard: Shard, spec: AttackSpec) -> np.ndarray:
        """Return the 8-bit output of every attempt, failed or not, of shape (N, H, W, 3)."""
        outcome = self.load(shard, spec)
        pixels = np.empty((len(outcome.success), *shard.image_size, 3), np.uint8)
        if len(outcome.source_rows):
            pixels[outcome.success] = self._load_pixels(spec, outcome.pixels_digest)
        if outcome.failed_pixels_digest:
            pixels[~outcome.success] = self._load_pixels(spec, outcome.failed_pixels_digest)
        return pixels

    def select_attempted_rows(self, shard: Shard, spec: AttackSpec) -> np.ndarray:
        """Return the rows of `shard` to which `spec` is applied."""
        if self._context.spec.threat_model.is_quantized and not spec.attack.is_benign:
            return self._select_correct_rows(shard, spec)
        return self._context.select_rows(shard, spec)

    def iterate_shards(self, image_set: ImageSetSpec) -> Iterator[ProcessedShard]:
        """Yield the stored shards of `image_set`."""
        for shard in self._context.list_shards(image_set):
            yield self.load_shard(shard, image_set.attack)

    def hash_image_set(self, image_set: ImageSetSpec) -> str:
        """Return the digest of the stored images of `image_set`, their sources and labels."""
        return hash_values(
            [
                (shard.pixels_digest, shard.source.digest, hash_arrays(shard.split_indices))
                for shard in self.iterate_shards(image_set)
            ]
        )

    def is_done(self, shard: Shard, spec: AttackSpec, *, require_pixels: bool = False) -> bool:
        """Return whether the outcome is stored, and the pixels too if they are required."""
        try:
            outcome = self.load(shard, spec)
        except CacheMissError:
            return False
        if not (require_pixels or spec in self._specs_requiring_pixels):
            return True
        digests = [outcome.failed_pixels_digest]
        if len(outcome.source_rows):
            digests.append(outcome.pixels_digest)
        store = self._context.get_store()
        return all(self._get_pixels_key(digest) in store for digest in digests if digest)

    def get_store(self, spec: AttackSpec) -> CacheStore:
        """Return the store of the outcomes of `spec`."""
        return self._context.get_store(is_reusable=spec.version is not None)

    def create_runner(self, spec: AttackSpec) -> AttackRunner:
        """Return the runner of `spec`, which imports the attempts that attack packs have."""
        return self.imports.create_runner(spec, partial(self.create_local_runner, spec))

    def create_local_runner(self, spec: AttackSpec) -> AttackRunner:
        """Return the runner of `spec`, on its surrogate if it has one, or else on the victim."""
        experiment = self._context.spec
        surrogate = self.get_surrogate(spec)
        model = (surrogate.zero_shot or surrogate) if surrogate else self._context.models.victim
        return AttackRunner(
            spec.name,
            spec.attack,
            model,
            experiment.threat_model,
            spec.precision_policy,
            experiment.seed,
            len(self._context.dataset.classes),
            clean_gradients=self._clean_gradients,
        )

    def get_surrogate(self, spec: AttackSpec) -> AuxiliaryModel | None:
        """Return the surrogate of a transfer attack, loading it on first use."""
        context = self._context
        if (name := spec.attack.get_surrogate_name(context.spec.backbone)) is None:
            return None
        if name not in self._surrogates:
            self._surrogates[name] = load_auxiliary_model(
                name, context.classes, context.device, context.data_dir
            )
        surrogate = self._surrogates[name]
        if spec.attack.targeted and not surrogate.has_logits:
            raise UsageError(
                f"{spec.label} is targeted, but its surrogate {name} has no logits: "
                f"{surrogate.logits_error}"
            )
        return surrogate

    def list_surrogate_counters(self) -> set[Any]:
        """Return the objects that count the passes of the surrogates loaded so far."""
        return {surrogate.counter for surrogate in self._surrogates.values()}

    def estimate_pixel_bytes(self, shard: Shard) -> int:
        """Return the size of one attack's pixels for `shard`, or 0 if they are not stored."""
        context, value_count = self._context, 3 * math.prod(self._get_output_size(shard))
        if context.spec.threat_model.is_quantized:
            return len(shard) * value_count
        is_small = 4 * value_count * len(context.splits[shard.split]) <= MAX_FLOAT_SPLIT_BYTES
        return 4 * value_count * len(shard) if is_small or self._features.reads_pixels else 0

    def _save_outcome(
        self, shard: Shard, spec: AttackSpec, attempts: Attempts, warnings: list[str]
    ) -> ProcessedShard:
        """Store the pixels, the features and then the outcome, and return the images that count."""
        context = self._context
        is_quantized = context.spec.threat_model.is_quantized
        counts = attempts.success if is_quantized or spec.attack.is_benign else attempts.is_valid
        pixels = attempts.pixels[counts]
        failed_pixels = attempts.pixels[~counts] if is_quantized else None
        entry = CacheEntry(
            {
                "source_rows": attempts.rows[counts],
                "distortion": attempts.distortion[counts],
                "success": attempts.success,
                "margin": attempts.margin,
            },
            {
                "pixels_digest": hash_arrays(pixels),
                "failed_pixels_digest": self._save_failed_pixels(failed_pixels),
                "correct_count": len(self._select_correct_rows(shard, spec)),
                "warnings": warnings,
            },
        )
        outcome = AttackOutcome(**entry.get_fields())
        processed = self._make_processed_shard(shard, outcome, lambda: pixels)
        if len(pixels):
            features = {name: array[counts] for name, array in attempts.features.items()}
            self._features.load(processed, context.models).add_arrays(features)
            if self.estimate_pixel_bytes(shard) or spec in self._specs_requiring_pixels:
                pixels_key = self._get_pixels_key(outcome.pixels_digest)
                context.get_store().save(pixels_key, CacheEntry({"pixels": pixels}))
        self.get_store(spec).save(self.get_key(shard, spec), entry)
        self._outcomes[shard, spec] = outcome
        return processed

    def _select_correct_rows(self, shard: Shard, spec: AttackSpec) -> np.ndarray:
        """Return the correctly classified rows of `shard` within the image limit of `spec`."""
        correct_rows = self._features.load_classification(shard).get_correct_rows()
        return np.intersect1d(self._context.select_rows(shard, spec), correct_rows)

    def _make_processed_shard(
        self, shard: Shard, outcome: AttackOutcome, load_pixels: Callable[[], np.ndarray]
    ) -> ProcessedShard:
        size = self._get_output_size(shard)
        return ProcessedShard(shard, outcome.source_rows, outcome.pixels_digest, size, load_pixels)

    def _save_failed_pixels(self, pixels: np.ndarray | None) -> str | None:
        """Store the outputs of failed attempts for attack packs, and return their digest."""
        if pixels is None or not len(pixels):
            return None
        digest = hash_arrays(pixels)
        self._context.get_store().save(self._get_pixels_key(digest), CacheEntry({"pixels": pixels}))
        return digest

    def _load_pixels(self, spec: AttackSpec, digest: str) -> np.ndarray:
        """Return the stored pixels. After a miss, `spec` is not done until it has stored them."""
        try:
            return self._context.get_store().load(self._get_pixels_key(digest)).arrays["pixels"]
        except CacheMissError:
            self._specs_requiring_pixels.add(spec)
            raise

    def _get_pixels_key(self, digest: str) -> CacheKey:
        return self._context.keys.make_pixels_key(pixels_digest=digest)

    def _get_output_size(self, shard: Shard) -> tuple[int, int]:
        """Return the (height, width) at which the attacker changes the images of `shard`."""
        if self._context.spec.threat_model.is_quantized:
            return shard.image_size
        return self._context.backbone.preprocess.size

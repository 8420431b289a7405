"""The adaptive stage: detector-aware attacks on the correctly classified test images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.base import AdaptiveResult
from rpd_plugin.attacks.adaptive.defended_model import DefendedModel
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry, CacheStore
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.lifecycle import score_batch
from rpd_plugin.execution.attack_stage import AttackStage
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.fit_stage import FitStage
from rpd_plugin.execution.score_stage import ScoreStage
from rpd_plugin.execution.sharding import ProcessedShard, Shard
from rpd_plugin.execution.specs import CALIBRATION_SET, AdaptiveAttackSpec, ImageSetSpec
from rpd_plugin.metrics.thresholds import compute_threshold
from rpd_plugin.utils.batching import map_batches
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.image_tensors import array_to_images, images_to_array
from rpd_plugin.utils.precision import Precision
from rpd_plugin.utils.seeding import seed_global_generators

ENSEMBLE_NAME = "ensemble"


@dataclass(frozen=True)
class AdaptiveStage:
    """Runs adaptive attacks. A result has a row for each correctly classified image."""

    context: ExperimentContext
    attacks: AttackStage
    features: FeatureStage
    fits: FitStage
    scores: ScoreStage

    def get_key(self, spec: AdaptiveAttackSpec, shard: Shard) -> CacheKey:
        """Return the key of the result of `spec` on `shard`."""
        # The attacker takes references from the training images, whether or not `fit` reads them.
        image_sets = [ImageSetSpec("train", attack) for attack in (None, *spec.fit.attacks)]
        image_sets.append(CALIBRATION_SET)
        if spec.attack.requires_ensemble:
            image_sets.append(ImageSetSpec("test"))
        defense_digest = hash_values(
            self.fits.load(spec.fit).digest,
            [self.attacks.hash_image_set(image_set) for image_set in image_sets],
            self.load_threshold(spec),
            self.get_precision(spec),
        )
        return self.context.keys.make_adaptive_key(
            defense_digest=defense_digest,
            attack_digest=spec.cache_digest,
            shard_digest=shard.digest,
        )

    def run(self, spec: AdaptiveAttackSpec, shard: Shard) -> None:
        """Attack `shard`, and store the result with the 8-bit pixels of the best candidates."""
        context, attack = self.context, spec.attack
        correct_rows = self.features.load_classification(shard).get_correct_rows()
        clean_shard = ProcessedShard.from_clean(shard)
        ensemble_result = None
        if attack.requires_ensemble:
            ensemble_result = self.load_shards(replace(spec, name=ENSEMBLE_NAME))

        def attack_rows(row_slice: slice) -> tuple[AdaptiveResult, np.ndarray]:
            state = self.create_state(spec, clean_shard, correct_rows[row_slice])
            with wrap_detector_errors(spec.fit.detector.label):
                result = attack.run(state, spec.settings, ensemble_result)
            return result, images_to_array(state.best_images)

        entry, batch_size = CacheEntry(), self.features.get_batch_size(clean_shard)
        with seed_global_generators(context.spec.seed, context.device):
            batches = map_batches(attack_rows, len(correct_rows), batch_size)
        if batches:
            results, pixels = zip(*batches, strict=True)
            for name, value in vars(AdaptiveResult.concatenate(results)).items():
                (entry.arrays if isinstance(value, np.ndarray) else entry.metadata)[name] = value
            if context.spec.threat_model.is_quantized:
                entry.arrays["pixels"] = np.concatenate(pixels)
        self.get_store(spec).save(self.get_key(spec, shard), entry)

    def load(self, spec: AdaptiveAttackSpec, shard: Shard) -> AdaptiveResult | None:
        """Return the stored result, or None if `shard` has no correctly classified image."""
        entry = self.get_store(spec).load(self.get_key(spec, shard))
        entry.arrays.pop("pixels", None)
        return AdaptiveResult(**entry.get_fields()) if entry.arrays else None

    def load_pixels(self, spec: AdaptiveAttackSpec, shard: Shard) -> np.ndarray:
        """Return each image's lowest-scoring misclassified candidate, as (N, H, W, 3) uint8."""
        return self.get_store(spec).load(self.get_key(spec, shard)).arrays["pixels"]

    def load_shards(
        self, spec: AdaptiveAttackSpec, shards: Sequence[Shard] | None = None
    ) -> AdaptiveResult | None:
        """Return the concatenated results on `shards`, by default the whole test split."""
        loaded = (self.load(spec, shard) for shard in shards or self.context.shards["test"])
        results = [result for result in loaded if result is not None]
        return AdaptiveResult.concatenate(results) if results else None

    def load_threshold(self, spec: AdaptiveAttackSpec) -> float:
        """Return the threshold that the attack must not exceed."""
        if spec.threshold is not None:
            return spec.threshold
        return compute_threshold(self.scores.load(spec.fit, CALIBRATION_SET).scores)

    def get_precision(self, spec: AdaptiveAttackSpec) -> Precision:
        """Return the precision in which `spec` searches."""
        return self.context.backbone.select_precision(
            spec.precision_policy,
            requires_float32=not spec.base_attack or spec.base_attack.attack.requires_float32,
        )

    def get_store(self, spec: AdaptiveAttackSpec) -> CacheStore:
        """Return the store of the results of `spec`."""
        if spec.base_attack is not None and spec.base_attack.version is None:
            return self.attacks.get_store(spec.base_attack)
        return self.fits.get_store(spec.fit)

    def create_state(
        self, spec: AdaptiveAttackSpec, clean_shard: ProcessedShard, rows: np.ndarray
    ) -> AttackState:
        """Return a fresh attack state for the images of `clean_shard` at `rows`."""
        context, fit = self.context, spec.fit
        images = array_to_images(clean_shard.pixels[rows], context.device)
        images = context.resize_for_threat_model(images)
        fitted = self.fits.load(fit)
        models = context.get_detector_models(fitted.spec)
        clean_scores = self.scores.load(fit, CALIBRATION_SET).scores
        model = DefendedModel(
            detector=fitted.detector,
            score_batch=partial(score_batch, fit.detector.label, fitted.detector),
            models=models.with_precision(self.get_precision(spec)),
            train=self.fits.load_split("train", replace(fit, detector=fitted.spec)),
            clean_scores=torch.tensor(clean_scores, device=context.device),
            threshold=self.load_threshold(spec),
            probe_images=images[:2],
        )
        labels = self.features.load_classification(clean_shard.source).labels[rows]
        image_ids = [clean_shard.source.images[row].id for row in rows]
        return AttackState(
            model, image_ids, images, labels, context.spec.threat_model, context.spec.seed
        )

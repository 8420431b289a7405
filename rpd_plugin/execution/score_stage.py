"""The score stage: the scores of fitted detectors on image sets."""

from collections.abc import Sequence

import numpy as np
import torch

from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry
from rpd_plugin.detectors.lifecycle import score_batch
from rpd_plugin.errors import DetectorError
from rpd_plugin.execution.attack_stage import AttackStage
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.fit_stage import FitStage
from rpd_plugin.execution.specs import FitSpec, ImageSetSpec
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.utils.seeding import derive_seed


class ScoreStage:
    """Scores image sets. A detector that fails is recorded, and the others continue."""

    def __init__(
        self,
        context: ExperimentContext,
        attacks: AttackStage,
        features: FeatureStage,
        fits: FitStage,
    ) -> None:
        self._context = context
        self._attacks = attacks
        self._features = features
        self._fits = fits

    def get_key(self, fit: FitSpec, image_set: ImageSetSpec) -> CacheKey:
        """Return the key of the scores. The fit and the image set must be stored."""
        return self._context.keys.make_scores_key(
            fit_digest=self._fits.load(fit).digest,
            image_digest=self._attacks.hash_image_set(image_set),
            precision=self._context.detector_models.precision,
        )

    def list_pending(
        self, fits: Sequence[FitSpec], image_set: ImageSetSpec
    ) -> dict[CacheKey, FitSpec]:
        """Return the `fits` that have neither failed nor scored `image_set`, one for each key."""
        pending = {}
        for fit in fits:
            try:
                if (key := self.get_key(fit, image_set)) not in self._fits.get_store(fit):
                    pending[key] = fit
            except DetectorError as error:
                self._fits.failures[fit] = error
        return pending

    @torch.no_grad()
    def run(self, fits: Sequence[FitSpec], image_set: ImageSetSpec) -> None:
        """Pass each batch to all pending `fits`, so that they share its features."""
        while pending := self.list_pending(fits, image_set):  # again if an equal fit has failed
            for key, parts in self._score_batches(pending, image_set).items():
                score_set = ScoreSet.concatenate(parts)
                order = np.argsort(score_set.sources)
                arrays = {"sources": score_set.sources[order], "scores": score_set.scores[order]}
                self._fits.get_store(pending[key]).save(key, CacheEntry(arrays))

    def load(self, fit: FitSpec, image_set: ImageSetSpec) -> ScoreSet:
        """Return the stored scores, or raise the `DetectorError` with which `fit` failed."""
        entry = self._fits.get_store(fit).load(self.get_key(fit, image_set))
        return ScoreSet(entry.arrays["sources"], entry.arrays["scores"])

    def _score_batches(
        self, fits: dict[CacheKey, FitSpec], image_set: ImageSetSpec
    ) -> dict[CacheKey, list[ScoreSet]]:
        """Return the scores of each batch, for the `fits` that do not fail."""
        fitted = {key: self._fits.load(fit) for key, fit in fits.items()}
        parts: dict[CacheKey, list[ScoreSet]] = {key: [] for key in fits}
        for shard in self._attacks.iterate_shards(image_set):
            for rows, batch in self._features.iterate_batches(shard):
                for key in list(parts):
                    spec = fitted[key].spec
                    models = self._context.get_detector_models(spec)
                    own_batch = batch.share_features(models, derive_seed(batch.seed, spec.name))
                    try:
                        scores = score_batch(spec.label, fitted[key].detector, own_batch)
                        parts[key].append(ScoreSet(shard.split_indices[rows], scores.cpu().numpy()))
                    except DetectorError as error:
                        self._fits.failures[fits[key]] = error
                        del parts[key]
                        batch = self._features.create_batch(shard, rows)  # it may be modified
        return parts

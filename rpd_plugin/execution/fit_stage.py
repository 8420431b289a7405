"""The fit stage: trains detectors and stores their states."""

from dataclasses import dataclass, replace
from functools import partial

from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry, CacheStore
from rpd_plugin.detectors.base import Detector, Split
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.lifecycle import (
    deserialize_detector,
    fit_detector,
    score_batch,
    serialize_detector,
)
from rpd_plugin.detectors.serialization import DetectorState, SerializationError
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError
from rpd_plugin.execution.attack_stage import AttackStage
from rpd_plugin.execution.cached_split import CachedSplit
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.specs import FitSpec
from rpd_plugin.metrics.detection import compute_auroc
from rpd_plugin.utils.hashing import hash_arrays, hash_values


@dataclass(frozen=True)
class FittedDetector:
    """A fitted detector.

    Attributes:
        spec: Its spec. For a sweep, that of the selected candidate.
        digest: Covers its identity and state, so that equal fits share their scores.
        validation_aurocs: For a sweep, the validation AUROC of each candidate.
    """

    spec: DetectorSpec
    detector: Detector
    digest: str
    validation_aurocs: list[float]


class FitStage:
    """Fits detectors.

    Attributes:
        failures: The error of each fit whose detector has failed in any stage. `load` raises it.
    """

    def __init__(
        self, context: ExperimentContext, attacks: AttackStage, features: FeatureStage
    ) -> None:
        self._context = context
        self._attacks = attacks
        self._features = features
        self.failures: dict[FitSpec, DetectorError] = {}
        self._fitted: dict[CacheKey, FittedDetector] = {}

    def get_key(self, fit: FitSpec) -> CacheKey:
        """Return the key of the state of `fit`, whose training sets must be stored."""
        return self._context.keys.make_fit_key(
            detector_digest=self._hash_detector(fit.detector),
            image_digests=[
                hash_values(
                    image_set.split,
                    image_set.attack
                    and (image_set.attack.label, image_set.attack.attack.is_benign),
                    self._attacks.hash_image_set(image_set),
                )
                for image_set in fit.list_training_sets()
            ],
            precision=self._context.detector_models.precision,
        )

    def run(self, fit: FitSpec) -> None:
        """Fit the detector and store its state. One that cannot be serialized stays in memory."""
        key, (detector, aurocs) = self.get_key(fit), self._fit_best_candidate(fit)
        try:
            with wrap_detector_errors(fit.detector.label, SerializationError):
                state = serialize_detector(detector)
        except SerializationError:
            spec = _select_candidate(fit.detector, aurocs)
            self._fitted[key] = FittedDetector(spec, detector, key.digest, aurocs)
        else:
            metadata = {"detector": state.metadata, "validation_aurocs": aurocs}
            self.get_store(fit).save(key, CacheEntry(state.arrays, metadata))

    def load(self, fit: FitSpec) -> FittedDetector:
        """Return the detector of `fit`, restored from its stored state."""
        if fit in self.failures:
            raise self.failures[fit]
        if (key := self.get_key(fit)) not in self._fitted:
            entry = self.get_store(fit).load(key)
            aurocs = entry.metadata["validation_aurocs"]
            spec = _select_candidate(fit.detector, aurocs)
            state = DetectorState(entry.arrays, entry.metadata["detector"])
            arrays = (state.arrays[name] for name in sorted(state.arrays))
            digest = hash_values(self._hash_detector(spec), state.metadata, hash_arrays(*arrays))
            detector = deserialize_detector(spec, self._context.backbone, state)
            self._fitted[key] = FittedDetector(spec, detector, digest, aurocs)
        return self._fitted[key]

    def is_done(self, fit: FitSpec) -> bool:
        """Return whether `fit` has a state or has failed."""
        key = self.get_key(fit)
        return fit in self.failures or key in self._fitted or key in self.get_store(fit)

    def load_split(self, name: str, fit: FitSpec) -> CachedSplit:
        """Return the split `name` with the attacks and benign transforms of `fit`."""
        models = self._context.get_detector_models(fit.detector)
        return CachedSplit(name, fit, models, self._attacks, self._features)

    def get_store(self, fit: FitSpec) -> CacheStore:
        """Return the store of all that depends on the detector of `fit`."""
        return self._context.get_store(is_reusable=fit.detector.version is not None)

    def _fit_best_candidate(self, fit: FitSpec) -> tuple[Detector, list[float]]:
        """Return the fitted detector, and for a sweep each candidate's validation AUROC."""
        context, aurocs = self._context, list[float]()
        for spec in fit.detector.list_candidates():
            candidate_fit = replace(fit, detector=spec)
            train, validation = (self.load_split(name, candidate_fit) for name in ("train", "val"))
            detector = fit_detector(spec, context.backbone, train, validation, context.spec.seed)
            if fit.detector.candidates:
                aurocs.append(_compute_validation_auroc(spec, detector, validation))
            if _select_candidate(fit.detector, aurocs) is spec:
                best_detector = detector
        return best_detector, aurocs

    def _hash_detector(self, spec: DetectorSpec) -> str:
        """Return the digest of the detector's code and options, and of its auxiliary models."""
        fingerprints = [
            {alias: model.fingerprint for alias, model in models.auxiliary.items()}
            for models in map(self._context.get_detector_models, spec.list_candidates())
        ]
        return hash_values(spec.cache_digest, fingerprints)


def _select_candidate(spec: DetectorSpec, aurocs: list[float]) -> DetectorSpec:
    """Return the first candidate with the highest of `aurocs`, or `spec` if it is no sweep."""
    return spec.candidates[aurocs.index(max(aurocs))] if aurocs else spec


def _compute_validation_auroc(spec: DetectorSpec, detector: Detector, validation: Split) -> float:
    negatives, positives = validation.gather(partial(score_batch, spec.label, detector))
    if not len(positives):
        raise DetectorError(
            f"the sweep of {spec.label} needs adversarial validation images, and no training "
            "attack succeeded on one."
        )
    return compute_auroc(negatives.cpu().numpy(), positives.cpu().numpy())

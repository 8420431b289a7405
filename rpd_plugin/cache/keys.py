"""Builds every cache key, from explicit fields and never from Python names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rpd_plugin import __version__
from rpd_plugin.utils.hashing import hash_values

# Raise a stage's version when its output changes, which fails tests/test_golden_rows.py.
_STAGE_VERSIONS = {
    "attack": 2,
    "pixels": 1,
    "features": 1,
    "gallery": 1,
    "fit": 1,
    "scores": 1,
    "adaptive": 2,
    "sanity": 1,
    "lock": 1,
}


@dataclass(frozen=True)
class CacheKey:
    """The address of an entry. `dataset` and `backbone` only select its directory."""

    dataset: str
    backbone: str
    kind: str
    digest: str


@dataclass(frozen=True)
class CacheKeyBuilder:
    """The keys of one experiment. Arguments that end in `_digest` hash the content they name."""

    dataset_name: str
    backbone_name: str
    backbone_fingerprint: str
    victim_fingerprint: str | None
    device_type: str
    threat_model: str
    seed: int

    def make_attack_key(
        self,
        *,
        shard_digest: str,
        rows: list[int],
        attack_digest: str,
        precision: str,
        surrogate: str | None,
    ) -> CacheKey:
        """Return the key of an attack's outcome on `rows`. `surrogate` is a fingerprint."""
        return self._make_run_key("attack", shard_digest, rows, attack_digest, precision, surrogate)

    def make_pixels_key(self, *, pixels_digest: str) -> CacheKey:
        """Return the key of a shard of adversarial images."""
        return self._make_key("pixels", pixels_digest)

    def make_features_key(
        self, *, pixels_digest: str, precision: str, has_logits: bool
    ) -> CacheKey:
        """Return the key of a shard's features. Unless they hold logits, all victims share it."""
        keys = self if has_logits else replace(self, victim_fingerprint=None)
        return keys._make_key("features", pixels_digest, precision)

    def make_gallery_key(self, *, pixels_digest: str) -> CacheKey:
        """Return the key of the embeddings of a retrieval task's gallery."""
        return self._make_key("gallery", pixels_digest)

    def make_fit_key(
        self, *, detector_digest: str, image_digests: Sequence[str], precision: str
    ) -> CacheKey:
        """Return the key of a detector's state after fitting on the image sets."""
        return self._make_run_key("fit", detector_digest, image_digests, precision)

    def make_scores_key(self, *, fit_digest: str, image_digest: str, precision: str) -> CacheKey:
        """Return the key of a fitted detector's scores on one image set."""
        return self._make_run_key("scores", fit_digest, image_digest, precision)

    def make_adaptive_key(
        self, *, defense_digest: str, attack_digest: str, shard_digest: str
    ) -> CacheKey:
        """Return the key of one adaptive attack's result on one shard."""
        return self._make_run_key("adaptive", defense_digest, attack_digest, shard_digest)

    def make_sanity_key(self, *, ensemble_digest: str) -> CacheKey:
        """Return the key of the sanity attacks that follow the ensemble's result."""
        return self._make_run_key("sanity", ensemble_digest)

    def make_lock_key(self, *keys: CacheKey) -> CacheKey:
        """Return the key that a worker locks while it computes the entries `keys`."""
        return self._make_key("lock", [key.digest for key in keys])

    def _make_run_key(self, kind: str, *fields: Any) -> CacheKey:
        """Return a key that also covers the threat model and the seed."""
        return self._make_key(kind, self.threat_model, self.seed, *fields)

    def _make_key(self, kind: str, *fields: Any) -> CacheKey:
        models = [self.backbone_fingerprint, self.victim_fingerprint, self.device_type]
        digest = hash_values(__version__, kind, _STAGE_VERSIONS[kind], models, fields)
        return CacheKey(self.dataset_name, self.backbone_name, kind, digest)

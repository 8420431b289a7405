"""The encode stage: embeddings, logits and layer statistics of shards and their views."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.cache.feature_cache import CachedFeatureProvider, FeatureCache, FeatureRequest
from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.datasets.base import UNLABELED
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.feature_provider import is_library_step
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.sharding import ProcessedShard, Shard
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.batching import limit_batch_size, split_evenly
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.image_tensors import array_to_images


class Classification(NamedTuple):
    """The labels and the victim's predictions. A prediction replaces a missing label."""

    labels: Tensor
    predictions: Tensor

    def get_correct_rows(self) -> np.ndarray:
        """Return the rows whose prediction equals the label."""
        return np.flatnonzero((self.labels == self.predictions).cpu().numpy())


class FeatureStage:
    """Computes and serves the features that `detectors` read.

    Attributes:
        first_pass_requests: What is kept from an image's first pass, which for an adversarial
            image is the verifier's.
        reads_pixels: Whether a detector may need the pixels after its declared views are encoded.
    """

    def __init__(self, context: ExperimentContext, detectors: Sequence[DetectorSpec]) -> None:
        self._context = context
        is_zero_shot = context.models.zero_shot is not None
        self._logits_request = FeatureRequest("embedding" if is_zero_shot else "logits")
        self.first_pass_requests = [FeatureRequest("embedding"), self._logits_request]
        if any(spec.cls.reads_layer_stats for spec in detectors):
            self.first_pass_requests.append(FeatureRequest("layer_stats"))
        self.reads_pixels = any(spec.cls.reads_pixels or spec.candidates for spec in detectors)
        self._detector_requests: dict[DetectorSpec, list[FeatureRequest]] = {}
        self._classifications: dict[Shard, Classification] = {}
        self._requested_layers: set[int] = set()

    def get_key(self, shard: ProcessedShard, models: ModelSet) -> CacheKey:
        """Return the key of the features of `shard` in the precision of `models`."""
        return self._context.keys.make_features_key(
            pixels_digest=shard.pixels_digest,
            precision=models.precision,
            has_logits=models.zero_shot is None,
        )

    def run(self, shard: ProcessedShard, detectors: Sequence[DetectorSpec]) -> None:
        """Compute the missing features of `shard` for the victim and for `detectors`."""
        float32_cache = self.load(shard, self._context.models)
        if float32_cache.list_missing([self._logits_request]):
            float32_cache.compute_missing(self.first_pass_requests)
        self.load(shard).compute_missing(self.list_requests(detectors))

    def list_missing(
        self, shard: ProcessedShard, detectors: Sequence[DetectorSpec]
    ) -> list[FeatureRequest]:
        """Return the features that `run` would compute."""
        missing = self.load(shard, self._context.models).list_missing([self._logits_request])
        return missing + self.load(shard).list_missing(self.list_requests(detectors))

    def load(self, shard: ProcessedShard, models: ModelSet | None = None) -> FeatureCache:
        """Return the features of `shard`, by default in the precision that detectors read."""
        context = self._context
        models = models or context.detector_models

        def load_images(rows: Any) -> Tensor:
            return array_to_images(shard.pixels[rows], context.device)

        key, batch_size = self.get_key(shard, models), self.get_batch_size(shard)
        return FeatureCache(context.get_store(), key, models, load_images, len(shard), batch_size)

    def load_classification(self, shard: Shard) -> Classification:
        """Return the labels and predictions of the clean images of `shard`."""
        if shard in self._classifications:
            return self._classifications[shard]
        context = self._context
        cache = self.load(ProcessedShard.from_clean(shard), context.models)
        logits = cache.load(self._logits_request, slice(None))
        if (zero_shot := context.models.zero_shot) is not None:
            logits = zero_shot.classify_embedding(logits)
        predictions = logits.argmax(dim=1)
        labels = torch.tensor(shard.labels, device=context.device)
        labels = torch.where(labels == UNLABELED, predictions, labels)
        return self._classifications.setdefault(shard, Classification(labels, predictions))

    def count_labeled_correct(self) -> tuple[int, int]:
        """Return how many labeled test images are classified correctly, and how many there are."""
        correct_count = labeled_count = 0
        for shard in self._context.shards["test"]:
            is_labeled = shard.labels != UNLABELED
            correct_count += int(
                is_labeled[self.load_classification(shard).get_correct_rows()].sum()
            )
            labeled_count += int(is_labeled.sum())
        return correct_count, labeled_count

    def list_requests(self, detectors: Sequence[DetectorSpec]) -> list[FeatureRequest]:
        """Return the image's embedding and the features that `detectors` declare."""
        requests = [FeatureRequest("embedding")]
        for spec in detectors:
            if spec not in self._detector_requests:
                self._detector_requests[spec] = self._discover_requests(spec)
            requests += self._detector_requests[spec]
        return list(dict.fromkeys(requests))

    def get_batch_size(self, shard: ProcessedShard) -> int:
        """Return the number of images of `shard` that one batch may hold."""
        height, width = shard.image_size
        return limit_batch_size(self._context.backbone.batch_size, height * width)

    def iterate_batches(
        self, shard: ProcessedShard, models: ModelSet | None = None
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield the rows of `shard` in groups, each with its batch for detectors."""
        cache = self.load(shard)
        for row_slice in split_evenly(len(shard), self.get_batch_size(shard)):
            rows = np.arange(row_slice.start, row_slice.stop)
            yield rows, self.create_batch(shard, rows, models, cache)

    def create_batch(
        self,
        shard: ProcessedShard,
        rows: np.ndarray,
        models: ModelSet | None = None,
        cache: FeatureCache | None = None,
    ) -> Batch:
        """Return the batch of `rows` for a detector with `models`. `cache` is `load(shard)`."""
        content_digest = hash_values(shard.pixels_digest, rows.tolist())
        provider = CachedFeatureProvider(
            cache or self.load(shard), rows, self._requested_layers, content_digest
        )
        return self._apply_threat_model(
            Batch.from_provider(provider, models or provider.models, self._context.spec.seed)
        )

    def _apply_threat_model(self, batch: Batch) -> Batch:
        """Return `batch` at the resolution at which the attacker changes images."""
        return batch if self._context.spec.threat_model.is_quantized else batch.resized

    def _discover_requests(self, spec: DetectorSpec) -> list[FeatureRequest]:
        """Return the storable features that the unfitted detector declares."""
        if spec.candidates:  # views are encoded on demand, so test images get only the winner's
            return []
        models = self._context.get_detector_models(spec)
        probe = self._apply_threat_model(Batch(self._probe_image, models))
        requests = [FeatureRequest("layer_stats")] if spec.cls.reads_layer_stats else []
        requests += [
            FeatureRequest("auxiliary", probe.chain, each) for each in models.auxiliary.values()
        ]
        try:
            chains = [view.chain for view in spec.build(self._context.backbone).views(probe)]
        except Exception:  # `views` may need the fit, and the fit stage reports real failures
            return requests
        storable = [chain for chain in chains if all(map(is_library_step, chain))]
        return requests + [FeatureRequest("embedding", chain) for chain in storable]

    @cached_property
    def _probe_image(self) -> Tensor:
        image = self._context.splits["train"][0]
        return array_to_images(image.load_pixels()[None], self._context.device)

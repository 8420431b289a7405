"""The models' outputs for one shard of images, computed once and stored."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.cache.keys import CacheKey
from rpd_plugin.cache.store import CacheEntry, CacheMissError, CacheStore
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.feature_provider import (
    RESIZE_STEP,
    FeatureProvider,
    ViewChain,
    is_library_step,
    strip_resize,
)
from rpd_plugin.models.auxiliary import AuxiliaryModel
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.batching import map_batches


class FeatureRequest(NamedTuple):
    """One feature of one view. The view's steps must be library steps."""

    feature: Literal["embedding", "logits", "layer_stats", "auxiliary"]
    chain: ViewChain = ()
    model: AuxiliaryModel | None = None  # whose output the feature "auxiliary" is

    def get_array_name(self, part: int | str | None = None) -> str:
        """Return the name of one of the feature's arrays in a cache entry, by default the first.

        `part` is a layer's index, or a field of an auxiliary model's output.
        """
        reads_backbone = self.feature in ("embedding", "layer_stats")
        steps: tuple[Any, ...] = strip_resize(self.chain) if reads_backbone else self.chain
        identities = [
            step if step == RESIZE_STEP else (type(step).__name__, step.version, astuple(step))
            for step in steps
        ]
        if self.model is not None:
            return f"{self.model.fingerprint} {part or 'features'} {identities}"
        return f"{self.feature} {part or 0} {identities}"


def extract_features(batch: Batch, requests: Sequence[FeatureRequest]) -> dict[str, Tensor]:
    """Return the tensors of `requests` for `batch`, by name, with one pass for each view."""
    tensors = {}
    # Layer statistics come first, so that the view's one pass keeps its layers.
    for request in sorted(requests, key=lambda request: request.feature != "layer_stats"):
        view = batch
        for step in request.chain:
            view = view.view(step) if callable(step) else view.resized
        if request.feature == "layer_stats":
            for index, stats in enumerate(view.layer_stats):
                tensors[request.get_array_name(index)] = stats
        elif request.model is not None:
            output = request.model.encode(view.images)._asdict()
            tensors |= {request.get_array_name(k): v for k, v in output.items() if v is not None}
        else:
            is_logits = request.feature == "logits"
            tensors[request.get_array_name()] = view.logits if is_logits else view.raw_embedding
    return tensors


def concatenate_on_host(parts: Sequence[dict[str, Tensor]]) -> dict[str, np.ndarray]:
    """Concatenate the tensors of each name in `parts`, with one device-to-host copy for each."""
    return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}


class FeatureCache:
    """The cache entry of one shard's features.

    Args:
        store: Holds the entry.
        key: The entry's key.
        models: Compute the features.
        load_images: Returns the shard's images at the given rows, on the models' device.
        image_count: The number of images in the shard.
        batch_size: The largest number of images to load at once.
    """

    def __init__(
        self,
        store: CacheStore,
        key: CacheKey,
        models: ModelSet,
        load_images: Callable[[Any], Tensor],
        image_count: int,
        batch_size: int,
    ) -> None:
        self.models = models
        self.load_images = load_images
        self._store = store
        self._key = key
        self._image_count = image_count
        self._batch_size = batch_size
        self._arrays: dict[str, np.ndarray] = {}

    def list_missing(self, requests: Iterable[FeatureRequest]) -> list[FeatureRequest]:
        """Return the `requests` that no process has stored yet."""
        missing = [each for each in requests if each.get_array_name() not in self._arrays]
        if not missing or not self._image_count:
            return []
        self._reload()
        return [request for request in missing if request.get_array_name() not in self._arrays]

    @torch.no_grad()
    def compute_missing(self, requests: Sequence[FeatureRequest]) -> None:
        """Compute and store the `requests` that no process has stored yet."""
        if not self.list_missing(requests):
            return
        with self._store.lock(self._key):
            missing = self.list_missing(requests)
            for chain in dict.fromkeys(request.chain for request in missing):
                self._compute_view([request for request in missing if request.chain == chain])
            self._store.save(self._key, CacheEntry(self._arrays))

    def add_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Store features that were computed elsewhere, as `extract_features` names them."""
        with self._store.lock(self._key):
            self._arrays |= arrays
            self._reload()
            self._store.save(self._key, CacheEntry(self._arrays))

    def load(self, request: FeatureRequest, rows: Any, part: int | str | None = None) -> Tensor:
        """Return the stored feature at `rows`, or raise `CacheMissError`."""
        if self.list_missing([request]):
            raise CacheMissError(self._key)
        array = self._arrays[request.get_array_name(part)]
        return torch.tensor(array[rows], device=self.models.backbone.device)

    def _reload(self) -> None:
        """Add the stored arrays to those in memory."""
        with suppress(CacheMissError):
            self._arrays |= self._store.load(self._key).arrays

    def _compute_view(self, requests: Sequence[FeatureRequest]) -> None:
        """Compute `requests`, which share one view, for all images."""

        def extract_rows(rows: slice) -> dict[str, Tensor]:
            return extract_features(Batch(self.load_images(rows), self.models), requests)

        parts = map_batches(extract_rows, self._image_count, self._batch_size)
        self._arrays |= concatenate_on_host(parts)


class CachedFeatureProvider(FeatureProvider):
    """Serves some rows of a shard from its `FeatureCache`.

    A library view that the detector did not declare is computed for the whole shard and stored.
    Other views, and whole layers, are computed live.
    """

    def __init__(
        self, cache: FeatureCache, rows: np.ndarray, requested_layers: set[int], content_digest: str
    ) -> None:
        super().__init__(lambda: cache.load_images(rows), len(rows), cache.models, requested_layers)
        self._cache = cache
        self._rows = rows
        self.content_digest = content_digest

    def _compute_raw_embedding(self, chain: ViewChain) -> Tensor:
        if not all(map(is_library_step, chain)):
            return super()._compute_raw_embedding(chain)
        return self._load_feature(FeatureRequest("embedding", chain))

    def _compute_victim_logits(self, chain: ViewChain) -> Tensor:
        if not all(map(is_library_step, chain)):
            return super()._compute_victim_logits(chain)
        return self._load_feature(FeatureRequest("logits", chain))

    def _compute_layer_stats(self, chain: ViewChain, index: int) -> Tensor:
        if not all(map(is_library_step, chain)):
            return super()._compute_layer_stats(chain, index)
        return self._load_feature(FeatureRequest("layer_stats", chain), index)

    def _compute_auxiliary(self, chain: ViewChain, model: AuxiliaryModel, field: str) -> Tensor:
        if not all(map(is_library_step, chain)):
            return super()._compute_auxiliary(chain, model, field)
        return self._load_feature(FeatureRequest("auxiliary", chain, model), field)

    def _list_pending(self, chain: ViewChain) -> list[ViewChain]:
        pending = super()._list_pending(chain)
        return [member for member in pending if not all(map(is_library_step, member))]

    def _load_feature(self, request: FeatureRequest, part: int | str | None = None) -> Tensor:
        self._cache.compute_missing([request])
        return self._cache.load(request, self._rows, part)

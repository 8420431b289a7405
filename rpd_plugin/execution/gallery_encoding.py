"""Encodes the gallery of a retrieval task, once."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from rpd_plugin.cache.keys import CacheKeyBuilder
from rpd_plugin.cache.store import CacheEntry, CacheMissError, CacheStore
from rpd_plugin.datasets.splits import ImageRef
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.retrieval import Gallery
from rpd_plugin.utils.batching import map_batches
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.image_tensors import array_to_images


@torch.no_grad()
def load_gallery(
    names: Sequence[str],
    images: Sequence[ImageRef],
    backbone: Backbone,
    store: CacheStore,
    keys: CacheKeyBuilder,
) -> Gallery:
    """Return the gallery of `images`, encoding them unless `store` has their embeddings."""

    def encode_rows(rows: slice) -> np.ndarray:
        arrays = (image.load_pixels()[None] for image in images[rows])
        resized = [backbone.preprocess.resize(array_to_images(each, device)) for each in arrays]
        return F.normalize(backbone.encode(torch.cat(resized)).embedding, dim=1).cpu().numpy()

    device, digest = backbone.device, hash_values([image.id for image in images])
    key = keys.make_gallery_key(pixels_digest=digest)
    try:
        embeddings = store.load(key).arrays["embeddings"]
    except CacheMissError:
        embeddings = np.concatenate(map_batches(encode_rows, len(images), backbone.batch_size))
        store.save(key, CacheEntry({"embeddings": embeddings}))
    return Gallery(names, torch.tensor(embeddings), digest)

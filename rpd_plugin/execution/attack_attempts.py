"""Runs one attack on the images of several shards, in batches that span them."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.attacks.runner import AttackRunner
from rpd_plugin.cache.feature_cache import concatenate_on_host, extract_features
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.sharding import Shard
from rpd_plugin.utils.batching import map_batches
from rpd_plugin.utils.image_tensors import array_to_images, images_to_array


class Attempts(NamedTuple):
    """The verified outputs for the `rows` of one shard, with the verifier's `features`."""

    rows: np.ndarray
    success: np.ndarray
    is_valid: np.ndarray
    distortion: np.ndarray
    margin: np.ndarray
    pixels: np.ndarray
    features: dict[str, np.ndarray]

    @classmethod
    def create_empty(cls) -> Self:
        """Return the attempts of a shard in which no image is attacked."""
        mask, values = np.empty(0, bool), np.empty(0, np.float32)
        return cls(np.empty(0, np.int64), mask, mask, values, values, values, {})


def attack_shards(
    context: ExperimentContext,
    features: FeatureStage,
    runner: AttackRunner,
    rows_by_shard: Mapping[Shard, np.ndarray],
) -> dict[Shard, Attempts]:
    """Attack and verify the given rows of shards that have one image size."""
    attempts = dict.fromkeys(rows_by_shard, Attempts.create_empty())
    selections = [(shard, rows) for shard, rows in rows_by_shard.items() if len(rows)]
    if not selections:
        return attempts
    is_quantized = context.spec.threat_model.is_quantized
    image_ids = [shard.images[row].id for shard, rows in selections for row in rows]
    clean_pixels = np.concatenate([shard.load_pixels()[rows] for shard, rows in selections])
    classifications = [(features.load_classification(shard), rows) for shard, rows in selections]
    labels = torch.cat([each.labels[rows] for each, rows in classifications])
    predictions = torch.cat([each.predictions[rows] for each, rows in classifications])

    def attack_rows(rows: slice) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        batch_features = []

        def classify(images: Tensor) -> Tensor:
            batch = Batch(images, context.models)
            batch_features.append(extract_features(batch, features.first_pass_requests))
            return batch.logits

        images = context.resize_for_threat_model(
            array_to_images(clean_pixels[rows], context.device)
        )
        verified = runner.attack_and_verify(
            image_ids[rows], images, labels[rows], predictions[rows], classify
        )
        fields = {key: value for key, value in vars(verified).items() if key != "images"}
        pixels = images_to_array(verified.images, quantize=is_quantized)
        return concatenate_on_host([fields]) | {"pixels": pixels}, concatenate_on_host(
            batch_features
        )

    image_size = selections[0][0].image_size if is_quantized else context.backbone.preprocess.size
    parts = map_batches(
        attack_rows, len(image_ids), runner.get_pool_size(image_size, context.device)
    )
    fields, feature_arrays = (
        {name: np.concatenate([each[name] for each in column]) for name in column[0]}
        for column in zip(*parts, strict=True)
    )
    offsets = accumulate((len(rows) for _, rows in selections), initial=0)
    for (shard, rows), (start, stop) in zip(selections, pairwise(offsets), strict=True):
        attempts[shard] = Attempts(
            rows,
            features={name: array[start:stop] for name, array in feature_arrays.items()},
            **{name: array[start:stop] for name, array in fields.items()},
        )
    return attempts

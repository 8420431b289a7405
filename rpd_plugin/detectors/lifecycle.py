"""Fitting, serialization and scoring of a detector, shared by protocols and guards."""

import numpy as np
import torch
from torch import Tensor, nn

from rpd_plugin.detectors.base import Detector, Split
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.serialization import DetectorState, decode_state, encode_state
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError
from rpd_plugin.models.base import Backbone
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.seeding import seed_global_generators


def fit_detector(
    spec: DetectorSpec, backbone: Backbone, train: Split, val: Split, seed: int
) -> Detector:
    """Build and fit a detector with seeded generators in float32, then freeze its modules."""
    detector = spec.build(backbone, seed)
    device = backbone.device
    with (
        wrap_detector_errors(spec.label),
        seed_global_generators(seed, device),
        device,
        enforce_float32(device),
        torch.enable_grad(),
    ):
        detector.fit(train, val)
    for value in (detector, *vars(detector).values()):
        if isinstance(value, nn.Module):
            value.eval().requires_grad_(False)
    return detector


def serialize_detector(detector: Detector) -> DetectorState:
    """Return the encoded state, or raise `SerializationError` if it has an unsupported value."""
    return encode_state(detector.get_state(), detector.module_factories)


def deserialize_detector(spec: DetectorSpec, backbone: Backbone, state: DetectorState) -> Detector:
    """Build a detector and restore the result of `serialize_detector` on the backbone's device."""
    detector = spec.build(backbone)
    with wrap_detector_errors(spec.label):
        detector.set_state(
            decode_state(state, detector.module_factories, backbone.device, spec.find_module_class)
        )
    return detector


def score_batch(label: str, detector: Detector, batch: Batch) -> Tensor:
    """Return `compute_scores`, with the global generators seeded by `batch.batch_seed`."""
    with seed_global_generators(batch.batch_seed, batch.models.backbone.device):
        return compute_scores(label, detector, batch)


def compute_scores(label: str, detector: Detector, batch: Batch) -> Tensor:
    """Return the validated `detector.score(batch)`, without touching the global generators.

    Returns:
        Scores of shape (N,) on the backbone's device, in float32 unless they were float64.

    Raises:
        DetectorError: `score` raised, returned another shape or non-finite values, or modified
            `batch`. The message names the detector `label`.
    """
    device = batch.models.backbone.device
    with wrap_detector_errors(label), enforce_float32(device):
        scores = detector.score(batch)
        if isinstance(scores, np.ndarray):
            scores = torch.tensor(scores, device=device)
    problem = None
    if not isinstance(scores, Tensor) or scores.shape != (len(batch),):
        actual = (
            f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        )
        problem = f"returned {actual} for {len(batch)} images; expected shape ({len(batch)},)"
    elif not scores.isfinite().all():
        problem = "returned NaN or infinite scores. Check its divisions and logarithms"
    elif batch.was_modified():
        problem = "changed its input in place, which other detectors share. Modify a clone instead"
    if problem:
        raise DetectorError(f"the detector {label} {problem}.")
    return scores.to(device, scores.dtype if scores.dtype == torch.float64 else torch.float32)

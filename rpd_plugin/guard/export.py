"""Export of a guard as a `torch.export` program, which runs without this package."""

import io
import json
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rpd_plugin.detectors.base import Detector, get_required_layers
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.feature_provider import FeatureProvider, ViewChain
from rpd_plugin.detectors.lifecycle import compute_scores
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.guard.device_transfer import copy_detector
from rpd_plugin.guard.probe import create_probe_image
from rpd_plugin.guard.schema import CalibrationRecord
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.transforms import Jitter
from rpd_plugin.utils.atomic_io import require_writable, write_atomically
from rpd_plugin.utils.image_tensors import array_to_images
from rpd_plugin.utils.precision import Precision

_METADATA_FILE = "metadata.json"
_MAX_IMAGE_SIDE = 4096
_MAX_BATCH_SIZE = 65_535  # the limit of CUDA's attention kernels
_TRACED_BATCH_SIZE = 2  # torch specializes a dimension of size 1
_VERIFIED_BATCH_SIZES = (1, 3)
_TOLERANCE = 1e-3  # as a fraction of the largest magnitude of the scores and the threshold


class _TraceableProvider(FeatureProvider):
    """A provider whose control flow does not depend on the number of images."""

    def __init__(self, images: Tensor, program: _GuardProgram) -> None:
        super().__init__(lambda: images, images.shape[0], program.models, program.layers)
        self._noise_patterns = program.noise_patterns

    @override
    def _apply_step(self, step: Hashable, images: Tensor) -> Tensor:
        if type(step) is not Jitter:
            return super()._apply_step(step, images)
        if (key := (step, images.shape[1:])) not in self._noise_patterns:
            self._noise_patterns[key] = step.create_pattern(images)
        return step.add_pattern(images, self._noise_patterns[key])

    @override
    def _run_encoder(self, views: Sequence[tuple[FeatureProvider, ViewChain]]) -> None:
        for view in views:
            self._run_encoder_pass([view])


class _GuardProgram:
    """A guard's computation without its input validation, which depends on the pixel values.

    It is no module, so the export holds only the tensors that it reads: no text encoder.
    """

    def __init__(self, detector: Detector, models: ModelSet, threshold: float) -> None:
        self.detector = detector
        self.models = models
        self.threshold = threshold
        self.layers = get_required_layers(detector)
        # A program cannot hold a `torch.Generator`, so the first call draws these constants.
        self.noise_patterns: dict[Hashable, Tensor] = {}

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch = Batch.from_provider(_TraceableProvider(images, self), self.models, seed=0)
        scores = self.detector.score(batch)
        scores = scores if scores.dtype == torch.float64 else scores.float()
        # A program cannot raise for a NaN score, so it flags the image.
        return batch.logits.argmax(dim=1), scores, ~(scores.double() <= self.threshold)


class _ProgramModule(nn.Module):
    def __init__(self, program: _GuardProgram) -> None:
        super().__init__()
        self._call_program = program.__call__

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._call_program(images)


@torch.inference_mode(False)
@torch.no_grad()
def export_guard(
    path: Path,
    spec: DetectorSpec,
    detector: Detector,
    models: ModelSet,
    *,
    classes: Sequence[str],
    threshold: float,
    calibration: CalibrationRecord,
    image_size: int | Sequence[int] | None,
) -> None:
    """Trace, verify and write the program. `Guard.export_program` describes it and the errors."""
    if os.path.lexists(path):
        raise UsageError(f"path must be a new file; got {path}, which exists.")
    if models.precision is not Precision.FLOAT32:
        raise UsageError(
            f"only a float32 guard can be exported; got one in {models.precision}. Refit it "
            "without --low-precision."
        )
    height, width = _resolve_image_size(image_size, calibration)
    require_writable(path.parent)
    pixels = [
        create_probe_image(index, height, width) for index in range(max(_VERIFIED_BATCH_SIZES))
    ]
    images = array_to_images(np.stack(pixels), models.backbone.device)
    # Tracing may leave placeholder tensors in a plugin's attributes, so it gets a copy.
    program = _GuardProgram(copy_detector(spec, detector, models.backbone), models, threshold)
    expected_scores, other_scores = (
        compute_scores(spec.label, detector, Batch(images, models, seed)) for seed in range(2)
    )
    tolerance = _TOLERANCE * max(expected_scores.abs().max().item(), abs(threshold))
    if (expected_scores - other_scores).abs().max() > tolerance:
        raise _make_export_error(spec, "its scores are random")
    try:
        exported = _trace_program(program, images[:_TRACED_BATCH_SIZE].clone())
        module = exported.module()
        program_scores = {size: module(images[:size])[1] for size in _VERIFIED_BATCH_SIZES}
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = (
            f"{_summarize_error(error)}. Its score and the victim must use only torch operations, "
            "with no branch on a tensor's values, and `batch.images.shape[0]` for `len(batch)`"
        )
        raise _make_export_error(spec, reason) from error
    for batch_size, scores in program_scores.items():
        expected = expected_scores[:batch_size]
        if scores.shape != expected.shape or not (scores - expected).abs().max() <= tolerance:
            reason = f"expected the scores {expected.tolist()}; the program gave {scores.tolist()}"
            raise _make_export_error(spec, reason)
    metadata = {
        "detector": spec.name,
        "threshold": threshold,
        "image_size": [height, width],
        "classes": list(classes),
    }
    archive = io.BytesIO()
    try:
        torch.export.save(exported, archive, extra_files={_METADATA_FILE: json.dumps(metadata)})
    except RuntimeError as error:
        raise _make_export_error(spec, _summarize_error(error)) from error
    write_atomically(path, archive.getvalue())


def _trace_program(program: _GuardProgram, images: Tensor) -> ExportedProgram:
    """Return `program`, traced on `images`, with a dynamic batch size."""
    program(images)  # fills the caches of the models with real tensors
    batch_dimension = Dim("batch_size", min=1, max=_MAX_BATCH_SIZE)
    exported = torch.export.export(
        _ProgramModule(program), (images,), dynamic_shapes=({0: batch_dimension},), strict=False
    )
    exported.example_inputs = None  # they would be stored as a pickle
    for name, constant in exported.constants.items():
        if isinstance(constant, Tensor):  # torch cannot reliably save a channels-last tensor
            exported.constants[name] = constant.contiguous()
    return exported


def _resolve_image_size(image_size: Any, calibration: CalibrationRecord) -> tuple[int, int]:
    """Return the (height, width) of the program's input."""
    if image_size is None:
        min_side, max_side = calibration.shorter_side_range
        if min_side != max_side:
            raise UsageError(
                "image_size is required, because a program takes one size and the calibration "
                f"images have shorter sides of {min_side} to {max_side} px."
            )
        image_size = calibration.get_image_size()
    sides = image_size if isinstance(image_size, Sequence) else (image_size, image_size)
    if len(sides) != 2 or not all(
        type(side) is int and 0 < side <= _MAX_IMAGE_SIDE for side in sides
    ):
        raise UsageError(
            f"image_size must be one or two integers from 1 to {_MAX_IMAGE_SIDE}; got "
            f"{image_size!r:.60}."
        )
    return sides[0], sides[1]


def _summarize_error(error: Exception) -> str:
    """Return the type and the first sentence of `error`. torch's messages have many lines."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.partition('. ')[0].partition('! ')[0]:.200}"


def _make_export_error(spec: DetectorSpec, reason: str) -> UsageError:
    return UsageError(f"the guard with the detector {spec.label} cannot be exported: {reason}.")

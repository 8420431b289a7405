"""A fitted detector with a threshold, as a module that classifies and flags images."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, override

import numpy as np
import torch
from torch import Tensor, nn

from rpd_plugin.detectors.base import Detector, get_required_layers
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.lifecycle import compute_scores, serialize_detector
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.guard.calibration import create_calibration_record, parse_false_positive_rate
from rpd_plugin.guard.device_transfer import copy_detector, copy_models
from rpd_plugin.guard.input_batching import Renderings, group_images, iterate_images
from rpd_plugin.guard.model_references import (
    RETRIEVAL_VICTIM,
    AuxiliaryReference,
    BackboneReference,
    VictimReference,
    select_custom_prompts,
)
from rpd_plugin.guard.probe import Probe
from rpd_plugin.guard.schema import (
    CalibrationRecord,
    DetectorReference,
    ExpectationsRecord,
    GuardManifest,
    TrainingRecord,
)
from rpd_plugin.guard.serialization import GALLERY_KEY, encode_arrays, write_guard_files
from rpd_plugin.metrics.thresholds import compute_threshold
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.models.prompts import Classes
from rpd_plugin.models.retrieval import RetrievalClassifier
from rpd_plugin.models.victim_loading import VictimModel
from rpd_plugin.utils.image_tensors import compute_image_ids
lazy from rpd_plugin.guard.export import export_guard

logger = logging.getLogger(__name__)

# One lock for all guards: they share backbones, whose CUDA graphs have static buffers, and torch's
# precision flags. A plugin's `score` need not be reentrant either.
MODEL_LOCK = threading.RLock()


class _PredictionFields(NamedTuple):
    label: Tensor
    score: Tensor
    flagged: Tensor


class Prediction(_PredictionFields):
    """A guard's output for N images. It unpacks as `label, score, flagged`, each of shape (N,).

    Attributes:
        label: The victim's prediction, as an index into `Guard.classes`.
        embedding: The backbone's unit embedding, of shape (N, D). It is not an item of the tuple.
    """

    embedding: Tensor


class Guard(nn.Module):
    """A fitted detector that flags an image whose score is strictly above `threshold`.

    Create one with `fit` or `load_guard`. Its methods take `images` as one image, a batch, or an
    iterable of images of any sizes; `iterate_images` lists the types. An image with several frames
    or with transparency gets the highest score of its renderings. The methods are thread-safe,
    and a randomized detector gets fresh draws in every call.

    The models are shared with other guards and with the caller, so they are not submodules: `train`
    and `requires_grad_` do not reach them, and `state_dict` is empty.

    Attributes:
        classes: The names that labels index. For retrieval, those of the gallery images.
        prompts: The prompts of each class, or None for the default template.
        expectations: The rates that `fit` measured at `threshold`.
    """

    detector: Detector

    def __init__(
        self,
        spec: DetectorSpec,
        detector: Detector,
        models: ModelSet,
        victim: VictimModel,
        classes: Classes,
        *,
        threshold: float = np.inf,
        calibration: CalibrationRecord | None = None,
        training_record: TrainingRecord | None = None,
        expectations: ExpectationsRecord | None = None,
        source_manifest: GuardManifest | None = None,
    ) -> None:
        super().__init__()
        self.spec = spec
        self._set_components(detector, models, victim)
        self.classes = list(classes)
        self.prompts = select_custom_prompts(classes)
        self.threshold = threshold
        self.training_record = training_record
        self.expectations = expectations
        self._calibration = calibration
        self._source_manifest = source_manifest
        # Batches share this set, and add the layers that the detector requests from them.
        self._requested_layers = get_required_layers(detector)
        self.eval()

    @property
    def calibration(self) -> CalibrationRecord:
        """The target false positive rate of `threshold`, and the images that set it."""
        if self._calibration is None:
            raise UsageError("the guard has no threshold. Call calibrate(images, rate) first.")
        return self._calibration

    @property
    def device(self) -> torch.device:
        """The device of the models and of all outputs."""
        return self.models.backbone.device

    @property
    def task(self) -> str:
        """Either "classification" or "retrieval"."""
        return "retrieval" if self.victim.name == RETRIEVAL_VICTIM else "classification"

    def forward(self, images: Any) -> Prediction:
        """Return the result of `predict`, with differentiable scores and embeddings."""
        batch_labels = []
        batch_scores = []
        batch_embeddings = []
        renderings = Renderings(images)
        for batch in self.iterate_batches(renderings):
            with MODEL_LOCK:
                batch_labels.append(batch.logits.argmax(dim=1))
            batch_scores.append(self.score_batch(batch))
            batch_embeddings.append(batch.embedding)
        labels = renderings.select_first(_concatenate(batch_labels))
        scores = renderings.select_max(_concatenate(batch_scores))
        prediction = Prediction(labels, scores, scores.double() > self.threshold)
        prediction.embedding = renderings.select_first(_concatenate(batch_embeddings))
        return prediction

    @torch.no_grad()
    def predict(self, images: Any) -> Prediction:
        """Return labels, scores and flags. A zero-shot victim needs no extra encoder pass."""
        return self(images)

    def score(self, images: Any) -> Tensor:
        """Return differentiable scores of shape (N,). Higher means adversarial."""
        renderings = Renderings(images)
        batch_scores = [self.score_batch(batch) for batch in self.iterate_batches(renderings)]
        return renderings.select_max(_concatenate(batch_scores))

    @torch.no_grad()
    def calibrate(self, images: Any, false_alarm_rate: float | None = None) -> None:
        """Set the threshold again, and clear `expectations`.

        Args:
            images: Clean images. Duplicates, and the detector's training and validation images,
                are excluded and counted in `calibration`.
            false_alarm_rate: The target false positive rate. Defaults to the current one.

        Raises:
            UsageError: The rate is outside (0, 0.5], or too few images remain for it.
        """
        rate = parse_false_positive_rate(
            self.calibration.false_positive_rate if false_alarm_rate is None else false_alarm_rate
        )
        fitted_ids = set(self.training_record.fitted_image_ids if self.training_record else ())
        if not fitted_ids:
            logger.warning(
                "This guard does not record the images that it was fitted on, so they cannot be "
                "excluded. Calibrate on other images only."
            )
        scores: dict[str, float] = {}  # by image id
        image_sizes = set()
        fitted_image_count = duplicate_count = 0
        for image_id, image_size, score in self._score_with_ids(images):
            if image_id in fitted_ids:
                fitted_image_count += 1
            elif image_id in scores:
                duplicate_count += 1
            else:
                scores[image_id] = score
                image_sizes.add(image_size)
        clean_scores = np.array(list(scores.values()))
        with MODEL_LOCK:
            self.set_threshold(clean_scores, rate, image_sizes, fitted_image_count, duplicate_count)

    def set_threshold(
        self,
        clean_scores: np.ndarray,
        false_positive_rate: float,
        image_sizes: set[tuple[int, int]],
        fitted_image_count: int = 0,
        duplicate_count: int = 0,
    ) -> None:
        """Calibrate on the scores of clean images with the (height, width) `image_sizes`.

        `fitted_image_count` and `duplicate_count` are the images that the caller excluded.
        """
        self._calibration = create_calibration_record(
            len(clean_scores), false_positive_rate, image_sizes, fitted_image_count, duplicate_count
        )
        self.threshold = compute_threshold(clean_scores, false_positive_rate)
        self.expectations = None

    def save(self, output_directory: str | Path) -> None:
        """Write `guard.json` and `state.safetensors` in the current format.

        Raises:
            UsageError: `output_directory` contains a guard with another fit or an unrelated file
                of either name, or the detector's state cannot be saved.
        """
        probe = Probe(self.spec.label, self.detector, self.models)
        with MODEL_LOCK:
            manifest, payload = self._serialize(probe)
            write_guard_files(
                Path(output_directory),
                manifest,
                payload,
                self._source_manifest,
                probe.find_mismatch,
            )

    def export_program(
        self, path: str | Path, image_size: int | Sequence[int] | None = None
    ) -> None:
        """Write a `torch.export` archive that maps N×3×H×W images to `label, score, flagged`.

        It holds the weights and the threshold, accepts any N, and needs only torch to run.

        Args:
            path: A new file, conventionally with the suffix `.pt2`.
            image_size: The side, or the (H, W), of the program's input. Defaults to that of the
                calibration images.

        Raises:
            UsageError: `path` exists, `image_size` is invalid, the guard is in low precision, or
                no program reproduces the detector's scores.
        """
        with MODEL_LOCK:
            export_guard(
                Path(path),
                self.spec,
                self.detector,
                self.models,
                classes=self.classes,
                threshold=self.threshold,
                calibration=self.calibration,
                image_size=image_size,
            )

    def score_batch(self, batch: Batch) -> Tensor:
        """Return the scores of a batch from `iterate_batches`."""
        with MODEL_LOCK:
            return compute_scores(self.spec.label, self.detector, batch)

    def iterate_batches(self, images: Any) -> Iterator[Batch]:
        """Yield encoded batches in input order. Images of different sizes share encoder passes."""
        backbone = self.models.backbone
        for groups in group_images(iterate_images(images, backbone.device), backbone.batch_size):
            batches = [
                Batch(
                    _stack_images(group), self.models, secrets.randbits(60), self._requested_layers
                )
                for group in groups
            ]
            with MODEL_LOCK:
                with wrap_detector_errors(self.spec.label):
                    for batch in batches:
                        self.detector.views(batch)
                Batch.encode_together(batches)
            yield from batches

    @override
    def extra_repr(self) -> str:
        return f"{self.spec.label}, {self.models.backbone.name}, threshold={self.threshold:.6g}"

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to`, `cuda` and `cpu` by copying the models, and ignore a change of dtype.

        The originals may have other users, and `threshold` is valid in one precision only.
        """
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            with MODEL_LOCK:
                models, victim = copy_models(self.models, self.victim, device)
                detector = copy_detector(self.spec, self.detector, models.backbone)
                self._set_components(detector, models, victim)
        return self

    def _set_components(self, detector: Detector, models: ModelSet, victim: VictimModel) -> None:
        # `setattr` would register a detector that is an nn.Module as a submodule.
        vars(self)["detector"] = detector
        self.models = models
        self.victim = victim

    def _score_with_ids(self, images: Any) -> Iterator[tuple[str, tuple[int, int], float]]:
        """Yield each image's id and (height, width), from its first rendering, and its score."""
        image_ids = []
        image_sizes = []
        batch_scores = []
        renderings = Renderings(images)
        for batch in self.iterate_batches(renderings):
            image_ids += compute_image_ids(batch.images)
            image_sizes += [(batch.images.shape[2], batch.images.shape[3])] * len(batch)
            batch_scores.append(self.score_batch(batch))
        scores = renderings.select_max(_concatenate(batch_scores)).tolist()
        indices = renderings.select_first(torch.arange(len(image_ids))).tolist()
        for index, score in zip(indices, scores, strict=True):
            yield image_ids[index], image_sizes[index], score

    def _serialize(self, probe: Probe) -> tuple[GuardManifest, bytes]:
        """Return the contents of `guard.json` and `state.safetensors`."""
        state = serialize_detector(self.detector)
        arrays = dict(state.arrays)
        if isinstance(self.victim.module, RetrievalClassifier):
            arrays[GALLERY_KEY] = self.victim.module.gallery.embeddings.numpy(force=True)
        payload, arrays_sha256 = encode_arrays(arrays)
        manifest = GuardManifest(
            detector=DetectorReference(
                name=self.spec.name, version=self.spec.version, config=self.spec.options
            ),
            calibration=self.calibration,
            threshold=self.threshold,
            backbone=BackboneReference.from_backbone(self.models.backbone),
            precision=self.models.precision,
            victim=VictimReference.from_victim(self.victim),
            classes=list(self.classes),
            prompts=self.prompts,
            auxiliary_models={
                alias: AuxiliaryReference.from_model(model)
                for alias, model in self.models.auxiliary.items()
            },
            training=self.training_record,
            expectations=self.expectations,
            # A victim or a plugin may accept only the size of its own images.
            probe=probe.record_scores(self.calibration.get_image_size()),
            arrays_sha256=arrays_sha256,
            state=state.metadata["state"],
        )
        return manifest, payload


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Concatenate the outputs of all batches, or raise `UsageError` if there were no images."""
    if not tensors:
        raise UsageError("images must contain at least one image; got none.")
    return torch.cat(tensors)


def _stack_images(images: list[Tensor]) -> Tensor:
    """Return `images` as one tensor. A single image, which may be very large, is not copied."""
    return torch.stack(images) if len(images) > 1 else images[0][None]

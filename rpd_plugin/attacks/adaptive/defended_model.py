"""A classifier behind a fitted detector, with the gradients that an attacker can follow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.reference_set import ReferenceSet
from rpd_plugin.attacks.adaptive.surrogate_detector import SurrogateDetector
from rpd_plugin.detectors.base import Detector, Split, get_required_layers
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.straight_through import (
    StraightThroughFeatureProvider,
    StraightThroughMode,
)
from rpd_plugin.errors import DetectorError
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.gradients import compute_gradient, is_gradient_usable
from rpd_plugin.utils.precision import Precision

EOT_DRAW_COUNT = 4  # the draws over which a randomized detector's score is averaged


class GradientSource(StrEnum):
    """What an attack differentiates to lower the score. The values are stored in results."""

    SCORE = "gradient"
    STRAIGHT_THROUGH = "straight_through"
    SURROGATE = "stand_in"
    ADAPTIVE_LOSS = "author"
    NONE = "none"


@dataclass(frozen=True)
class DetectorOutput:
    """The detector's output for `batch`. Both tensors have shape (N,).

    Attributes:
        batch: The encoded images.
        score: The standardized score, without a gradient.
        surrogate_loss: The differentiable quantity that the attack minimizes in its place.
    """

    batch: Batch
    score: Tensor
    surrogate_loss: Tensor


@dataclass(frozen=True)
class GradientDiagnostics:
    """The usable gradient sources, most promising first, and whether scores are random."""

    gradient_sources: tuple[GradientSource, ...]
    is_randomized: bool


@dataclass
class DefendedModel:
    """The victim and the detector, as a white-box attacker has them.

    Attributes:
        detector: The fitted detector.
        score_batch: Returns the detector's validated scores for a batch.
        models: The models, in the precision of the search.
        train: The training images, from which the attacker takes references.
        clean_scores: The scores of clean images that the detector was not trained on.
        threshold: Scores strictly above it are flagged.
        probe_images: A few clean images on which to test the gradients.
    """

    detector: Detector
    score_batch: Callable[[Batch], Tensor]
    models: ModelSet
    train: Split
    clean_scores: Tensor
    threshold: float
    probe_images: Tensor
    _seeds: count[int] = field(default_factory=lambda: count(1))

    def __post_init__(self) -> None:
        self._requested_layers = get_required_layers(self.detector)
        self._float32_models = self.models.with_precision(Precision.FLOAT32)
        scores = self.clean_scores.double()
        self._clean_median = scores.median()
        self._clean_std = torch.where(scores.std() > 0, scores.std(), 1.0).clamp_min(1e-20)

    def standardize(self, scores: Tensor | float) -> Tensor:
        """Return `scores` in clean standard deviations above the clean median, as float64."""
        scores = torch.as_tensor(scores, dtype=torch.float64, device=self._clean_median.device)
        return (scores - self._clean_median) / self._clean_std

    def create_batch(
        self, images: Tensor, *, float32: bool = False, seed: int | None = None
    ) -> Batch:
        """Return a batch of `images`, with a fresh seed unless one is given."""
        models = self._float32_models if float32 else self.models
        seed = next(self._seeds) if seed is None else seed
        return Batch(images, models, seed, self._requested_layers)

    def encode_images(self, images: Tensor, *, float32: bool = False) -> Batch:
        """Return a batch that is already encoded, since the detector may disable gradients."""
        batch = self.create_batch(images, float32=float32)
        self.detector.views(batch)
        _ = batch.logits, batch.raw_embedding, *map(batch.get_features, self.models.auxiliary)
        return batch

    def evaluate_detector(self, images: Tensor, source: GradientSource) -> DetectorOutput:
        """Score `images`, with a surrogate loss whose gradient comes from `source`."""
        if source is GradientSource.STRAIGHT_THROUGH:
            batch, scores = self._score_straight_through(images, next(self._seeds))
            return DetectorOutput(batch, scores.detach(), scores)
        batch = self.encode_images(images)
        draws = self.draw_scores(batch, keep_gradients=source is GradientSource.SCORE)
        scores = self.standardize(draws).mean(dim=0)
        loss = None
        if source is GradientSource.SURROGATE:
            loss = self._surrogate_detector.predict_score(batch)
        elif source is GradientSource.ADAPTIVE_LOSS:
            loss = self.detector.adaptive_loss(batch)
        return DetectorOutput(batch, scores.detach(), scores if loss is None else loss)

    def draw_scores(self, batch: Batch, *, keep_gradients: bool = False) -> Tensor:
        """Return raw scores of shape (draws, N). A deterministic detector has one draw."""
        draw_count = EOT_DRAW_COUNT if self.diagnostics.is_randomized else 1
        forks = (
            batch.fork(next(self._seeds), keep_gradients=keep_gradients) for _ in range(draw_count)
        )
        with torch.set_grad_enabled(keep_gradients):
            return torch.stack([self.score_batch(fork) for fork in forks])

    @cached_property
    def references(self) -> ReferenceSet:
        """The scored training images."""
        return ReferenceSet(self.detector, self.score_batch, self.train)

    @cached_property
    def diagnostics(self) -> GradientDiagnostics:
        """The result of testing the detector on `probe_images`."""
        with torch.no_grad():
            batch = self.encode_images(self.probe_images, float32=True)
            draws = [self.score_batch(batch.fork(seed, keep_gradients=False)) for seed in (1, 2)]
        true_gradient = self._compute_probe_gradient(
            lambda x: self.standardize(self.score_batch(self.create_batch(x, float32=True, seed=1)))
        )
        bpda_gradient = self._compute_probe_gradient(
            lambda x: self._score_straight_through(x, seed=1)[1]
        )
        sources = [] if true_gradient is None else [GradientSource.SCORE]
        if bpda_gradient is not None and (
            true_gradient is None
            or (true_gradient - bpda_gradient).norm() > 0.01 * true_gradient.norm()
        ):
            sources.append(GradientSource.STRAIGHT_THROUGH)
        return GradientDiagnostics((*sources, GradientSource.SURROGATE), not torch.equal(*draws))

    @cached_property
    def _surrogate_detector(self) -> SurrogateDetector:
        return SurrogateDetector(self.references)

    def _score_straight_through(self, images: Tensor, seed: int) -> tuple[Batch, Tensor]:
        """Return the batch and its standardized scores, with straight-through gradients."""
        mode = StraightThroughMode()
        # Compiled low-precision code does not run under a torch function mode.
        provider = StraightThroughFeatureProvider(images, self._float32_models, mode)
        batch = Batch.from_provider(provider, self._float32_models, seed)
        self.detector.views(batch)
        _ = batch.logits
        with mode:
            scores = self.score_batch(batch)
        return batch, self.standardize(scores)

    def _compute_probe_gradient(self, score: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Return the gradient of `score` at `probe_images`, or None if it is unusable."""
        try:
            gradient = compute_gradient(score, self.probe_images)
        except torch.cuda.OutOfMemoryError:
            raise
        except DetectorError, RuntimeError:  # scoring succeeded without gradients
            return None
        return gradient if is_gradient_usable(gradient) else None

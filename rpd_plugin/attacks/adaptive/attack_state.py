"""The best verified candidate so far for each image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.defended_model import DefendedModel
from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import assign_where
from rpd_plugin.attacks.projection import compute_distortion
from rpd_plugin.attacks.verification import verify_attack
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.models.model_set import normalize_logits
from rpd_plugin.utils.image_tensors import quantize_images
from rpd_plugin.utils.seeding import PerImageGenerator
from rpd_plugin.utils.threat_model import ThreatModel


class Snapshot(NamedTuple):
    """One budget's column of each matrix of `AdaptiveResult`."""

    scores: np.ndarray
    distortion: np.ndarray
    linf_distortion: np.ndarray
    passes: np.ndarray


class AttackState:
    """The progress of an adaptive attack on N correctly classified images.

    Attributes:
        thresholds: The standardized threshold of each image.
        best_images: Each image's lowest-scoring misclassified candidate.
        best_scores: Its standardized score, or infinity if there is none.
        is_evaded: Whether a candidate was misclassified and not flagged.
        passes: The encoder passes spent until the first evasion.
        evaded_by: The ensemble member that evaded first, or "".
        current_member: The ensemble member that is running.
    """

    def __init__(
        self,
        model: DefendedModel,
        image_ids: Sequence[str],
        clean_images: Tensor,
        labels: Tensor,
        threat_model: ThreatModel,
        seed: int,
    ) -> None:
        self.model = model
        self.image_ids = image_ids
        self.clean_images = clean_images
        self.labels = labels
        self.threat_model = threat_model
        self.seed = seed
        self.noise = PerImageGenerator.from_ids(image_ids, seed, "adaptive", labels.device)
        self.all_indices = torch.arange(len(labels), device=labels.device)
        self.thresholds = model.standardize(model.threshold).repeat(len(labels))
        self.best_images = clean_images.clone()
        self.best_scores = torch.full_like(self.thresholds, torch.inf)
        self.is_evaded = torch.zeros_like(labels, dtype=torch.bool)
        self.passes = torch.zeros_like(self.thresholds)
        self.evaded_by = [""] * len(labels)
        self.current_member = ""
        self._best_raw_scores = torch.zeros_like(self.thresholds)

    def create_restart[State: AttackState](self, state_class: type[State]) -> State:
        """Return a `state_class` for the same images, with no candidates."""
        return state_class(
            self.model, self.image_ids, self.clean_images, self.labels, self.threat_model, self.seed
        )

    def get_remaining_indices(self) -> Tensor:
        """Return the indices of the images that have no evasion yet."""
        return self.all_indices[~self.is_evaded]

    def get_logits(self, batch: Batch, indices: Tensor) -> Tensor:
        """Return the logits under attack for `batch`, which holds the images at `indices`."""
        return normalize_logits(batch.models.victim, batch.logits)

    def quantize_if_required(self, images: Tensor) -> Tensor:
        """Round `images` as the verifier will."""
        return quantize_images(images) if self.threat_model.is_quantized else images

    @contextmanager
    def count_encoder_passes(self, indices: Tensor) -> Iterator[None]:
        """Divide the block's encoder passes equally among the images at `indices`."""
        models = self.model.models
        passes_before = models.count_passes()
        yield
        passes_per_image = (models.count_passes() - passes_before) / len(indices)
        self.passes[indices] += ~self.is_evaded[indices] * passes_per_image

    @torch.no_grad()
    def submit(self, indices: Tensor, candidates: Tensor, attack: Attack) -> Tensor:
        """Verify `candidates` against the budget of `attack`, and keep those that are the best yet.

        Returns:
            Each candidate's distance from evading, in logits or standard deviations; 0 if it does.
        """
        labels, batches = self.labels[indices], []

        def classify(images: Tensor) -> Tensor:
            batches.append(self.model.encode_images(images, float32=True))
            return self.get_logits(batches[0], indices)

        with self.count_encoder_passes(indices):
            verified = verify_attack(
                attack,
                candidates,
                self.clean_images[indices],
                labels,
                clean_predictions=labels,
                classify=classify,
                threat_model=self.threat_model,
            )
            raw_draws = self.model.draw_scores(batches[0])
        draws = self.model.standardize(raw_draws)
        scores = draws.mean(dim=0)
        # The final score of a randomized detector is a fresh draw, so leave two stds of slack.
        excess = scores + 2 * draws.std(dim=0, correction=0) - self.thresholds[indices]
        is_better = verified.success & (scores < self.best_scores[indices])
        assign_where(self.best_images, indices, is_better, verified.images)
        assign_where(self.best_scores, indices, is_better, scores)
        assign_where(self._best_raw_scores, indices, is_better, raw_draws[0].double())
        evades = verified.success & (excess <= 0)
        self._record_evasions(indices[evades], self.current_member)
        return torch.where(evades, 0, torch.maximum(verified.margin, excess).clamp_min(1e-6))

    def merge(self, other: AttackState) -> None:
        """Take the better candidates of `other`, a state of the same images."""
        is_better = other.best_scores < self.best_scores
        self.best_images[is_better] = other.best_images[is_better]
        self.best_scores[is_better] = other.best_scores[is_better]
        self._best_raw_scores[is_better] = other._best_raw_scores[is_better]
        self.passes += ~self.is_evaded * other.passes
        self._record_evasions(self.all_indices[other.is_evaded], other.current_member)

    @torch.no_grad()
    def take_snapshot(self, norm: str = "linf") -> Snapshot:
        """Return the current outcome. A randomized detector is scored on a fresh draw."""
        scores = self._best_raw_scores
        if self.model.diagnostics.is_randomized:
            batch = self.model.create_batch(self.best_images, float32=True, seed=2**31 + self.seed)
            scores = self.model.score_batch(batch).double()
        columns = (
            torch.where(self.best_scores.isfinite(), scores, torch.nan),
            compute_distortion(self.best_images, self.clean_images, norm),
            compute_distortion(self.best_images, self.clean_images, "linf"),
            self.passes.clone(),
        )
        return Snapshot(*(column.cpu().numpy() for column in columns))

    def _record_evasions(self, indices: Tensor, member: str) -> None:
        """Attribute the first evasion of each image at `indices` to `member`."""
        for index in indices[~self.is_evaded[indices]].tolist():
            self.evaded_by[index] = member
        self.is_evaded.index_fill_(0, indices, True)

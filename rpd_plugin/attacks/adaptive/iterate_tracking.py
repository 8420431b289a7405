"""Selects the iterates of a search that are kept and verified."""

import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import assign_where
from rpd_plugin.utils.precision import Precision

MARGIN_TOLERANCE = 0.2  # the error of a margin that is computed in low precision, in logits
_CORRECT_CLASS_PENALTY = 1000  # above the objective of every misclassified iterate


class BestIterateTracker:
    """Keeps each image's lowest-scoring misclassified iterate, or else its smallest margin."""

    def __init__(self, state: AttackState) -> None:
        self.images = state.clean_images.clone()
        is_float32 = state.model.models.precision is Precision.FLOAT32
        self.margin_tolerance = 0.0 if is_float32 else MARGIN_TOLERANCE
        self._best_objective = torch.full_like(state.thresholds, torch.inf)

    @property
    def is_misclassified(self) -> Tensor:
        """Whether each image has had a misclassified iterate."""
        return self._best_objective < _CORRECT_CLASS_PENALTY

    def update(self, indices: Tensor, images: Tensor, margin: Tensor, scores: Tensor) -> Tensor:
        """Record the iterates of the images at `indices`, and return which are the best yet."""
        margin = margin + self.margin_tolerance
        objective = torch.where(margin < 0, scores.asinh(), _CORRECT_CLASS_PENALTY + margin)
        is_better = objective < self._best_objective[indices]
        assign_where(self.images, indices, is_better, images)
        assign_where(self._best_objective, indices, is_better, objective)
        return is_better


class CandidateQueue:
    """Submits a search's best iterates to `state`, within the L∞ budget `eps`.

    With `stop_early`, an iterate that appears to evade is verified at once.
    """

    def __init__(self, state: AttackState, eps: float, *, stop_early: bool) -> None:
        self._state = state
        self._budget = Attack(eps)
        self._stop_early = stop_early
        self._tracker = BestIterateTracker(state)
        self._submit_thresholds = torch.zeros_like(state.thresholds)  # lowered after a rejection
        self._is_unverified = torch.zeros_like(state.is_evaded)

    def add_iterates(
        self, indices: Tensor, images: Tensor, margin: Tensor, score_excess: Tensor
    ) -> Tensor:
        """Record one step's iterates, and return the indices whose search continues."""
        is_better = self._tracker.update(indices, images, margin, score_excess)
        self._is_unverified[indices] |= is_better
        if not self._stop_early:
            return indices
        gap = torch.maximum(margin + self._tracker.margin_tolerance, score_excess)
        should_verify = is_better & (gap <= self._submit_thresholds[indices])
        if not (should_verify | self._state.is_evaded[indices]).any():  # a step's one poll
            return indices
        if should_verify.any():
            verified_gap = self._submit(indices[should_verify])
            self._submit_thresholds[indices[should_verify]] = gap[should_verify] - verified_gap
        return indices[~self._state.is_evaded[indices]]

    def flush(self) -> None:
        """Submit the best iterates that have not been verified."""
        if len(indices := self._state.all_indices[self._is_unverified]):
            self._submit(indices)

    def _submit(self, indices: Tensor) -> Tensor:
        self._is_unverified[indices] = False
        return self._state.submit(indices, self._tracker.images[indices], self._budget)

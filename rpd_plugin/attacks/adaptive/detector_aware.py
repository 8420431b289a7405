"""Makes an ordinary attack detector-aware, by adding the score to its loss."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.base import AdaptiveAttack, AdaptiveResult, SearchSettings
from rpd_plugin.attacks.adaptive.defended_model import DefendedModel
from rpd_plugin.attacks.adaptive.iterate_tracking import BestIterateTracker
from rpd_plugin.attacks.adaptive.objectives import compute_hinge_loss, update_score_weights
from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.losses import compute_margin
from rpd_plugin.attacks.target import Target
from rpd_plugin.models.model_set import compute_attack_logits, normalize_logits

_MAX_ESTIMATED_STEPS = 80


@dataclass(frozen=True)
class DetectorAwareAttack(AdaptiveAttack):
    """Runs `attack` within its own budget, so its result has one column.

    If `attack` follows `Target.loss`, each image's lowest-scoring misclassified iterate is kept.
    """

    version = 2

    attack: Attack

    def run(
        self, state: AttackState, settings: SearchSettings, ensemble_result: AdaptiveResult | None
    ) -> AdaptiveResult:
        models, tracker = state.model.models, BestIterateTracker(state)
        target = _DetectorAwareTarget(
            images=state.clean_images.clone(),
            labels=state.labels,
            logits=partial(compute_attack_logits, models.victim, precision=models.precision),
            noise=state.noise,
            threat_model=state.threat_model,
            model=state.model,
            tracker=tracker,
            indices=state.all_indices,
            score_weights=torch.ones_like(state.thresholds),
        )
        candidates = self.attack.perturb(target).detach().clone()
        candidates[tracker.is_misclassified] = tracker.images[tracker.is_misclassified]
        state.submit(state.all_indices, candidates, self.attack)
        return AdaptiveResult.from_snapshots(state, [state.take_snapshot(self.attack.norm)])

    def estimate_steps(self, settings: SearchSettings) -> float:
        return min(self.attack.expected_passes, _MAX_ESTIMATED_STEPS)


@dataclass(frozen=True, kw_only=True)
class _DetectorAwareTarget(Target):
    """A target whose losses include the standardized score.

    Attributes:
        indices: The indices of `images` in the attack state.
        score_weights: The weight of the score, for every image of the attack state.
    """

    model: DefendedModel
    tracker: BestIterateTracker
    indices: Tensor
    score_weights: Tensor

    def loss(self, images: Tensor) -> Tensor:
        images = self.quantize_if_required(images)
        margin, scores = self._compute_margin_and_score(images)
        weights = self.score_weights[self.indices]
        self.score_weights[self.indices] = update_score_weights(weights, margin)
        self.tracker.update(
            self.indices, images.detach(), margin.detach(), scores.detach().double()
        )
        return -compute_hinge_loss(margin) - weights.float() * scores

    def compute_margin_loss(self, images: Tensor, confidence: float) -> Tensor:
        margin, scores = self._compute_margin_and_score(images)
        terms = torch.stack([margin + confidence, scores])
        return torch.where((terms < 0).all(dim=0), terms.amax(dim=0), terms.relu().sum(dim=0))

    def select(self, indices: Tensor) -> Self:
        return replace(super().select(indices), indices=self.indices[indices])

    def _compute_margin_and_score(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin, and the standardized score with the surrogate loss's gradient."""
        output = self.model.evaluate_detector(images, self.model.diagnostics.gradient_sources[0])
        scores = output.score + (output.surrogate_loss - output.surrogate_loss.detach())
        logits = normalize_logits(self.model.models.victim, output.batch.logits)
        return compute_margin(logits, self.labels), scores.float()

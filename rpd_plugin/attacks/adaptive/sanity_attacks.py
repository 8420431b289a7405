"""Tests of the ensemble's strength, on images that it did not evade (Carlini et al. 2019)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.base import SearchSettings
from rpd_plugin.attacks.adaptive.ensemble import run_members
from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.projection import project_to_threat_model
from rpd_plugin.detectors.batch import Batch

BROKEN_SUCCESS_RATE = 0.9  # from this undetected success, a detector is broken and needs no checks

_PLANTING_ATTEMPTS = 4
_DECISION_BOUNDARY = 0.7  # the fraction of the distance from an image to its planted evasion


@dataclass(frozen=True)
class SanityResult:
    """The number of images attacked, and the number that each sanity attack evaded on."""

    image_count: int
    doubled_steps_count: int
    unbounded_count: int
    planted_count: int


def run_sanity_attacks(state: AttackState, settings: SearchSettings) -> SanityResult:
    """Attack the images of the fresh `state` with twice the steps, no budget, and planted goals."""
    eps = settings.budgets[-1]
    doubled_settings = replace(settings, steps=2 * settings.steps)
    run_members(state, eps, doubled_settings)
    unbounded = state.create_restart(AttackState)
    for larger_eps in (min(1.0, 4 * eps), 1.0):
        run_members(unbounded, larger_eps, doubled_settings)
    planted = state.create_restart(_BinarizationTestState)
    planted.plant_evasions(eps)
    run_members(planted, eps, settings)
    counts = (int(each.is_evaded.sum()) for each in (state, unbounded, planted))
    return SanityResult(len(state.labels), *counts)


class _BinarizationTestState(AttackState):
    """The binarization test (Zimmermann et al. 2022), in which an evasion is known to exist.

    Each image gets a corner of its L∞ ball, and a two-class readout of the embedding that
    misclassifies the corner. Its threshold is raised until the corner is not flagged.
    """

    @torch.no_grad()
    def plant_evasions(self, eps: float) -> None:
        """Choose each image's lowest-scoring corner at the budget `eps`, and build its readout."""
        model, clean_images = self.model, self.clean_images
        self._origin = model.create_batch(clean_images, float32=True).raw_embedding
        lowest_scores = torch.full_like(self.thresholds, torch.inf)
        direction = torch.zeros_like(self._origin)
        for _ in range(_PLANTING_ATTEMPTS):
            corner = clean_images + eps * self.noise.uniform(*clean_images.shape[1:]).sign()
            corner = project_to_threat_model(Attack(eps), corner, clean_images, self.threat_model)
            batch = model.encode_images(corner, float32=True)
            draws = model.standardize(model.draw_scores(batch))
            scores = draws.mean(dim=0) + 3 * draws.std(dim=0, correction=0)
            is_lower = (scores < lowest_scores)[:, None]
            direction = torch.where(is_lower, batch.raw_embedding - self._origin, direction)
            lowest_scores = torch.minimum(lowest_scores, scores)
        self.thresholds = torch.maximum(self.thresholds, lowest_scores + 0.1)
        self.labels = torch.zeros_like(self.labels)
        self._direction = direction / direction.square().sum(1, keepdim=True)

    def get_logits(self, batch: Batch, indices: Tensor) -> Tensor:
        offsets = batch.raw_embedding - self._origin[indices]
        progress = (offsets * self._direction[indices]).sum(dim=1)
        return 10 * torch.stack([torch.full_like(progress, _DECISION_BOUNDARY), progress], dim=1)

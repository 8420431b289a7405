"""The baseline with which the ensemble is compared."""

import math

import torch

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.base import AdaptiveAttack, AdaptiveResult, SearchSettings
from rpd_plugin.attacks.adaptive.defended_model import GradientSource
from rpd_plugin.attacks.adaptive.objectives import make_joint_objective
from rpd_plugin.attacks.adaptive.optimizers import run_gradient_search
from rpd_plugin.registry import register


@register("joint_pgd")
class JointPGD(AdaptiveAttack):
    """Textbook PGD on the joint loss, with the ensemble's mean encoder passes at each budget."""

    version = 1
    requires_ensemble = True

    def run(
        self, state: AttackState, settings: SearchSettings, ensemble_result: AdaptiveResult | None
    ) -> AdaptiveResult:
        assert ensemble_result is not None
        source = state.model.diagnostics.gradient_sources[0]
        passes_per_step, snapshots = _count_passes_per_step(state), []
        for eps, passes in zip(settings.budgets, ensemble_result.passes.mean(axis=0), strict=True):
            restart = state.create_restart(AttackState)
            run_gradient_search(
                restart,
                restart.all_indices,
                eps,
                make_joint_objective(restart, source),
                [eps / 4] * max(2, math.ceil(passes / passes_per_step)),
                momentum=0,
                adapt_weights=False,
            )
            snapshots.append(restart.take_snapshot())
        return AdaptiveResult.from_snapshots(state, snapshots)


@torch.no_grad()
def _count_passes_per_step(state: AttackState) -> int:
    """Return the encoder passes that scoring one image takes, and at least 1."""
    models = state.model.models
    passes_before = models.count_passes()
    state.model.evaluate_detector(state.clean_images[:1], GradientSource.NONE)
    return max(1, models.count_passes() - passes_before)

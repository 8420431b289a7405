"""The ensemble of adaptive attacks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.base import AdaptiveAttack, AdaptiveResult, SearchSettings
from rpd_plugin.attacks.adaptive.defended_model import GradientSource
from rpd_plugin.attacks.adaptive.objectives import (
    Objective,
    make_feature_matching_objective,
    make_joint_objective,
    make_orthogonal_objective,
    make_selective_objective,
)
from rpd_plugin.attacks.adaptive.optimizers import (
    get_decaying_step_sizes,
    run_classifier_only_attack,
    run_gradient_search,
    run_random_search,
)
from rpd_plugin.attacks.base import Attack
from rpd_plugin.detectors.base import Detector
from rpd_plugin.registry import register

# Member names are stored in the row field `evaded_by`.
JOINT_MEMBER = "joint"
BLACK_BOX_MEMBER = "random search"


@register("ensemble")
class AttackEnsemble(AdaptiveAttack):
    """Each image's best result of several attacks, at each budget from the smallest up."""

    version = 2

    def run(
        self, state: AttackState, settings: SearchSettings, ensemble_result: AdaptiveResult | None
    ) -> AdaptiveResult:
        restart, snapshots = state.create_restart(AttackState), []
        for eps in settings.budgets:
            run_members(state, eps, settings)
            if settings.minimize_scores and eps == settings.budgets[-1]:
                _minimize_scores(restart, eps, settings.steps)
                state.merge(restart)
            snapshots.append(state.take_snapshot())
        result = AdaptiveResult.from_snapshots(state, snapshots)
        return replace(result, evaded_from_restart=restart.is_evaded.cpu().numpy())


def run_members(state: AttackState, eps: float, settings: SearchSettings) -> None:
    """Run the members at the budget `eps`, cheapest first, each on the images that remain."""
    for name, run_member in _list_members(state, eps, settings):
        if not len(indices := state.get_remaining_indices()):
            return
        state.current_member = name
        run_member(indices)


def _minimize_scores(state: AttackState, eps: float, steps: int) -> None:
    """Take every step of the joint attack on every image, to find the lowest scores."""
    state.current_member = JOINT_MEMBER
    objective = make_joint_objective(state, state.model.diagnostics.gradient_sources[0])
    step_sizes = get_decaying_step_sizes(eps, steps)
    run_gradient_search(state, state.all_indices, eps, objective, step_sizes, stop_early=False)


def _list_members(
    state: AttackState, eps: float, settings: SearchSettings
) -> Iterator[tuple[str, Callable[[Tensor], None]]]:
    """Yield each member's name, and a function that runs it on the given image indices."""
    detector = state.model.detector
    step_sizes = get_decaying_step_sizes(eps, settings.steps)

    def make_search(objective: Objective) -> Callable[[Tensor], None]:
        return lambda indices: run_gradient_search(state, indices, eps, objective, step_sizes)

    def run_feature_matching(indices: Tensor) -> None:
        make_search(make_feature_matching_objective(state, indices))(indices)

    def run_authors_attack(indices: Tensor) -> None:
        batch = state.model.create_batch(state.clean_images[indices], float32=True)
        with state.count_encoder_passes(indices):
            candidates = detector.adaptive_attack(batch, state.labels[indices], eps)
        if candidates is not None:
            state.submit(indices, candidates, Attack(eps))

    first_source, *other_sources = state.model.diagnostics.gradient_sources
    yield "blind", partial(run_classifier_only_attack, state, eps=eps, steps=1)
    yield JOINT_MEMBER, make_search(make_joint_objective(state, first_source))
    yield "blind", partial(run_classifier_only_attack, state, eps=eps, steps=settings.steps)
    yield "selective", make_search(make_selective_objective(state, first_source))
    yield "matching", run_feature_matching
    for source in other_sources:
        name = source.replace("_", " ")
        yield name, make_search(make_joint_objective(state, source))
        yield name, make_search(make_selective_objective(state, source))
    yield "orthogonal", make_search(make_orthogonal_objective(state, first_source))
    if type(detector).adaptive_loss is not Detector.adaptive_loss:
        yield (
            "author's loss",
            make_search(make_joint_objective(state, GradientSource.ADAPTIVE_LOSS)),
        )
    yield "author's attack", run_authors_attack
    yield BLACK_BOX_MEMBER, partial(run_random_search, state, eps=eps, queries=settings.queries)

"""The objectives of the gradient searches. Each combines the class margin with the score."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.defended_model import DetectorOutput, GradientSource
from rpd_plugin.attacks.adaptive.iterate_tracking import MARGIN_TOLERANCE
from rpd_plugin.attacks.gradient_ascent import broadcast_per_image, normalize_per_image
from rpd_plugin.attacks.losses import compute_margin
from rpd_plugin.utils.gradients import compute_gradient

_CONFIDENCE = 1.0  # the hinge is active until the margin is this far below zero, in logits
_WEIGHT_FACTOR = 1.3
_FEATURE_MATCHING_WEIGHT = 50


@dataclass(frozen=True)
class StepResult:
    """The margin and the score's excess over the threshold, each (N,), and the gradient."""

    margin: Tensor
    score_excess: Tensor
    gradient: Tensor


# Takes the indices in the state, their current images, and the weight of each one's score term.
type Objective = Callable[[Tensor, Tensor, Tensor], StepResult]
# Takes the detector's output, the margins, the indices and the weights.
type _Loss = Callable[[DetectorOutput, Tensor, Tensor, Tensor], Tensor]


def compute_hinge_loss(margin: Tensor) -> Tensor:
    """Return the class loss, which is zero once an image is confidently misclassified."""
    return (margin + _CONFIDENCE).relu()


def update_score_weights(weights: Tensor, margin: Tensor) -> Tensor:
    """Return `weights` raised for the misclassified images and lowered for the others."""
    return weights * torch.where(margin < 0, _WEIGHT_FACTOR, 1 / _WEIGHT_FACTOR)


def compute_victim_margin(state: AttackState, indices: Tensor, images: Tensor) -> Tensor:
    """Return the margins of `images`, the iterates at `indices`, without running the detector."""
    logits = state.get_logits(state.model.create_batch(images), indices)
    return compute_margin(logits, state.labels[indices])


def make_joint_objective(state: AttackState, source: GradientSource) -> Objective:
    """Return the hinge on the margin plus the weighted score."""
    return _make_objective(
        state,
        source,
        lambda output, margin, _, weights: (
            compute_hinge_loss(margin) + weights * output.surrogate_loss
        ),
    )


def make_selective_objective(state: AttackState, source: GradientSource) -> Objective:
    """Return the margin until misclassification, then the score (Bryniarski et al. 2022)."""
    return _make_objective(
        state,
        source,
        lambda output, margin, *_: torch.where(
            margin < -MARGIN_TOLERANCE, output.surrogate_loss, margin
        ),
    )


def make_orthogonal_objective(state: AttackState, source: GradientSource) -> Objective:
    """Return the selective objective, with its gradient made orthogonal to the other loss's."""
    score_objective = _make_objective(state, source, lambda output, *_: output.surrogate_loss)

    def evaluate_step(indices: Tensor, images: Tensor, weights: Tensor) -> StepResult:
        step = score_objective(indices, images, weights)
        score_gradient = normalize_per_image(step.gradient)
        margin_gradient = normalize_per_image(
            compute_gradient(lambda x: compute_victim_margin(state, indices, x), images)
        )
        is_misclassified = broadcast_per_image(step.margin < -MARGIN_TOLERANCE, images)
        active = torch.where(is_misclassified, score_gradient, margin_gradient)
        inactive = torch.where(is_misclassified, margin_gradient, score_gradient)
        overlap = (active * inactive).sum(dim=(1, 2, 3), keepdim=True)
        return replace(step, gradient=active - overlap * inactive)

    return evaluate_step


def make_feature_matching_objective(state: AttackState, indices: Tensor) -> Objective:
    """Return the hinge plus the distance to the embeddings of a clean image of another class."""
    references = state.model.references
    with torch.no_grad(), state.count_encoder_passes(indices):
        batch = state.model.create_batch(state.clean_images[indices])
        selected = references.select_target_features(batch, state.labels[indices])
    targets = selected.new_zeros(len(state.labels), selected.shape[1])
    targets[indices] = selected

    def compute_loss(
        output: DetectorOutput, margin: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        offsets = references.concatenate_embeddings(output.batch) - targets[indices]
        distance = offsets.square().sum(dim=1)
        return compute_hinge_loss(margin) + _FEATURE_MATCHING_WEIGHT * weights * distance

    return _make_objective(state, GradientSource.NONE, compute_loss)


def _make_objective(state: AttackState, source: GradientSource, compute_loss: _Loss) -> Objective:
    """Return the objective that differentiates `compute_loss`."""

    @torch.enable_grad()
    def evaluate_step(indices: Tensor, images: Tensor, weights: Tensor) -> StepResult:
        images = images.detach().requires_grad_()
        output = state.model.evaluate_detector(images, source)
        margin = compute_margin(state.get_logits(output.batch, indices), state.labels[indices])
        # The zero term gives a gradient to a loss that does not depend on the images.
        loss = compute_loss(output, margin, indices, weights) + 0 * images.flatten(1)[:, 0]
        (gradient,) = torch.autograd.grad(loss.sum(), images)
        return StepResult(margin.detach(), output.score - state.thresholds[indices], gradient)

    return evaluate_step

"""The searches of the ensemble. Each attacks the images of `state` at `indices` within `eps`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.attacks.adaptive.defended_model import GradientSource
from rpd_plugin.attacks.adaptive.iterate_tracking import MARGIN_TOLERANCE, CandidateQueue
from rpd_plugin.attacks.adaptive.objectives import (
    Objective,
    compute_victim_margin,
    update_score_weights,
)
from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import (
    assign_where,
    get_linf_bounds,
    normalize_per_image,
    run_sign_gradient_ascent,
)
from rpd_plugin.attacks.losses import compute_margin
from rpd_plugin.attacks.patch import create_square_mask


def run_classifier_only_attack(state: AttackState, indices: Tensor, eps: float, steps: int) -> None:
    """Lower the margin by signed steps, ignoring the detector. With one step this is FGSM."""
    clean_images = state.clean_images[indices]
    with state.count_encoder_passes(indices):
        candidates = run_sign_gradient_ascent(
            lambda images: -compute_victim_margin(state, indices, images),
            clean_images,
            get_linf_bounds(clean_images, eps),
            [max(eps / 4, eps / steps)] * steps,
        )
    state.submit(indices, candidates, Attack(eps))


def get_decaying_step_sizes(eps: float, steps: int) -> list[float]:
    """Return `steps` sizes that decay geometrically from about `eps` / 3 to half an 8-bit level."""
    first, last = max(eps / 3, min(eps, 0.6 / 255)), min(eps / 4, 0.5 / 255)
    return np.geomspace(first, last, steps).tolist()


def run_gradient_search(
    state: AttackState,
    indices: Tensor,
    eps: float,
    objective: Objective,
    step_sizes: Sequence[float],
    *,
    momentum: float = 0.6,
    adapt_weights: bool = True,
    stop_early: bool = True,
) -> None:
    """Minimize `objective` by signed steps, with its gradient taken at the quantized image.

    Args:
        state: Receives the candidates.
        indices: The images to attack.
        eps: The L∞ budget.
        objective: Evaluates one step.
        step_sizes: One size for each step.
        momentum: The decay of the accumulated L1-normalized gradient.
        adapt_weights: Whether to search the score's weight for each image. Otherwise it is 1.
        stop_early: Whether an image's search ends at its first evasion.
    """
    lower, upper = get_linf_bounds(state.clean_images, eps)
    iterates = state.clean_images.clone()
    velocity = torch.zeros_like(iterates)
    weights = torch.ones_like(state.thresholds)
    queue = CandidateQueue(state, eps, stop_early=stop_early)
    for step_size in step_sizes:
        images = state.quantize_if_required(iterates[indices])
        with state.count_encoder_passes(indices):
            step = objective(indices, images, weights[indices])
        if adapt_weights:
            weights[indices] = update_score_weights(weights[indices], step.margin)
        gradient = normalize_per_image(step.gradient.nan_to_num(), order=1)
        velocity[indices] = momentum * velocity[indices] + gradient
        updated = iterates[indices] - step_size * velocity[indices].sign()
        iterates[indices] = updated.clamp(lower[indices], upper[indices])
        indices = queue.add_iterates(indices, images, step.margin, step.score_excess)
        if not len(indices):
            break
    queue.flush()


@torch.no_grad()
def run_random_search(state: AttackState, indices: Tensor, eps: float, queries: int) -> None:
    """Search with scores only, from the best candidate so far (after Andriushchenko et al. 2020).

    Each query sets a random square to ±`eps`, and keeps it if the loss does not rise.
    """
    iterates = state.best_images.clone()
    queue = CandidateQueue(state, eps, stop_early=True)
    best_losses = torch.full_like(state.thresholds, torch.inf)
    height, width = iterates.shape[2:]
    for query in range(queries):
        side = math.ceil(min(height, width) * 0.4 * 0.2 ** (query / queries)) if query else 0
        noise = state.noise[indices]
        mask = create_square_mask(noise, height, width, side)
        corner = (state.clean_images[indices] + eps * noise.uniform(3, 1, 1).sign()).clamp(0, 1)
        images = state.quantize_if_required(torch.where(mask, corner, iterates[indices]))
        with state.count_encoder_passes(indices):
            output = state.model.evaluate_detector(images, GradientSource.NONE)
        margin = compute_margin(state.get_logits(output.batch, indices), state.labels[indices])
        score_excess = output.score - state.thresholds[indices]
        losses = (margin + MARGIN_TOLERANCE).relu() + score_excess.relu().asinh()
        is_accepted = losses <= best_losses[indices]
        assign_where(iterates, indices, is_accepted, images)
        assign_where(best_losses, indices, is_accepted, losses)
        indices = queue.add_iterates(indices, images, margin, score_excess)
        if not len(indices):
            break
    queue.flush()

"""Projected signed-gradient ascent and its per-image tensor operations."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rpd_plugin.utils.gradients import compute_gradient


def get_linf_bounds(images: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the lower and upper bounds of the L∞ ball around `images`, clipped to [0, 1]."""
    return (images - eps).clamp_min(0), (images + eps).clamp_max(1)


def broadcast_per_image(values: Tensor, batch: Tensor) -> Tensor:
    """Reshape `values` from (N,) to (N, 1, ...), so that it broadcasts against `batch`."""
    return values.view(-1, *[1] * (batch.ndim - 1))


def assign_where(destination: Tensor, indices: Tensor, mask: Tensor, values: Tensor) -> None:
    """Set `destination[indices[mask]] = values[mask]`, without synchronizing a GPU."""
    mask = broadcast_per_image(mask, values)
    destination[indices] = torch.where(mask, values, destination[indices])


def normalize_per_image(batch: Tensor, order: int = 2) -> Tensor:
    """Divide each item of `batch` by its norm of the given `order`. A zero item stays zero."""
    # Scaling by the largest magnitude first prevents underflow in the squares.
    max_magnitudes = batch.flatten(1).abs().amax(dim=1).clamp_min(1e-37)
    scaled = batch / broadcast_per_image(max_magnitudes, batch)
    norms = torch.linalg.vector_norm(scaled.flatten(1), order, dim=1).clamp_min(1e-37)
    return scaled / broadcast_per_image(norms, scaled)


def run_sign_gradient_ascent(
    loss: Callable[[Tensor], Tensor],
    initial_point: Tensor,
    bounds: tuple[Tensor, Tensor] | tuple[float, float],
    step_sizes: Iterable[float],
    momentum: float = 0.0,
    initial_gradient: Tensor | None = None,
) -> Tensor:
    """Maximize `loss` by projected signed-gradient steps and return the last iterate.

    Args:
        loss: Maps a point of shape (N, ...) to a loss of shape (N,).
        initial_point: The first iterate, before projection.
        bounds: The elementwise lower and upper bounds of every iterate.
        step_sizes: One size for each step.
        momentum: The decay of the accumulated L1-normalized gradients. 0 disables it.
        initial_gradient: The gradient of `loss` at the first iterate, if it is known.
    """
    point = initial_point.clamp(*bounds)
    velocity = torch.zeros_like(point)
    for step, step_size in enumerate(step_sizes):
        if step == 0 and initial_gradient is not None:
            gradient = initial_gradient
        else:
            gradient = compute_gradient(loss, point)
        if momentum:
            velocity = momentum * velocity + normalize_per_image(gradient, order=1)
        else:
            velocity = gradient
        point = point.add(velocity.sign(), alpha=step_size).clamp_(*bounds)
    return point

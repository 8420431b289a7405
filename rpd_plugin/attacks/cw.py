"""The Carlini-Wagner L2 attack."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from rpd_plugin.attacks import scheduling
from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.gradient_ascent import broadcast_per_image
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register

_IMPROVEMENT_RATIO = 0.98  # of the squared distance, so 1% of the distance
_ADAM_BETAS = (0.9, 0.999)
_ADAM_EPS = 1e-8


class _SearchState(NamedTuple):
    """The state of each image's search. Images start at different steps, so Adam's is included."""

    latent: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor
    best_images: Tensor
    best_distance: Tensor
    reference_distance: Tensor  # `best_distance` at the last 1% improvement
    stalled_step_count: Tensor
    is_confident: Tensor  # whether the last iterate reached the confidence

    @classmethod
    def from_images(cls, images: Tensor) -> Self:
        """Return the state before the first step."""
        zeros = torch.zeros_like(images[:, 0, 0, 0])
        return cls(
            latent=torch.atanh((2 * images - 1) * (1 - 1e-6)),
            first_moment=torch.zeros_like(images),
            second_moment=torch.zeros_like(images),
            step_count=zeros.double(),
            best_images=images.clone(),
            best_distance=zeros + torch.inf,
            reference_distance=zeros + torch.inf,
            stalled_step_count=zeros.long(),
            is_confident=zeros.bool(),
        )


@register("cw")
@dataclass(frozen=True)
class CarliniWagner(Attack):
    """The closest image in L2 that is confidently misclassified (Carlini and Wagner 2017).

    Adam minimizes ‖δ‖² + weight · max(0, margin + confidence) in tanh space. The result is the
    closest iterate that reaches the confidence, or else the last iterate.

    Attributes:
        patience: An image that has reached the confidence stops after this many steps without a
            1% decrease in distance. 0 disables early stopping.
    """

    version = 1
    norm = "l2"
    family = "l2"
    schedules_batches = True
    quick_run_limits: ClassVar[dict[str, Any]] = {"steps": 40}

    eps: None = None
    steps: int = 200
    confidence: float = 10.0
    weight: float = 5.0
    learning_rate: float = 0.005
    patience: int = 20

    @property
    def expected_passes(self) -> float:
        return min(self.steps, 2.5 * (self.patience or self.steps))

    def perturb(self, target: Target) -> Tensor:
        state = _SearchState.from_images(target.images)
        for indices, step_count in scheduling.iterate_active_batches(
            lambda: self._is_finished(state), self.steps, target.batch_size
        ):
            batch, batch_target = (
                _SearchState(*(each[indices] for each in state)),
                target.select(indices),
            )
            for _ in range(step_count):
                batch = self._take_step(batch, batch_target)
            for values, batch_values in zip(state, batch, strict=True):
                values.index_copy_(0, indices, batch_values)
        has_succeeded = broadcast_per_image(state.best_distance.isfinite(), target.images)
        return torch.where(has_succeeded, state.best_images, (state.latent.tanh() + 1) / 2)

    def _is_finished(self, state: _SearchState) -> Tensor:
        has_stalled = state.stalled_step_count >= (self.patience or self.steps)
        return has_stalled | (state.step_count >= self.steps)

    def _take_step(self, state: _SearchState, target: Target) -> _SearchState:
        """Return `state` after one step. The result of a finished image does not change."""
        is_active = ~self._is_finished(state)
        with torch.enable_grad():
            latent = state.latent.detach().requires_grad_()
            images = (latent.tanh() + 1) / 2
        candidates = target.quantize_if_required(images.detach())
        margin_loss, gradient = self._evaluate_margin(target, candidates, state.is_confident)
        gradient = gradient + 2 * (images.detach() - target.images)
        state = self._apply_adam(state, torch.autograd.grad(images, latent, gradient)[0], is_active)

        distance = _compute_squared_distance(candidates, target.images)
        is_best = is_active & (margin_loss < 0) & (distance < state.best_distance)
        best_distance = torch.where(is_best, distance, state.best_distance)
        has_improved = best_distance < _IMPROVEMENT_RATIO * state.reference_distance
        return state._replace(
            best_images=torch.where(
                broadcast_per_image(is_best, candidates), candidates, state.best_images
            ),
            best_distance=best_distance,
            reference_distance=torch.where(has_improved, best_distance, state.reference_distance),
            stalled_step_count=torch.where(
                has_improved | best_distance.isinf(), 0, state.stalled_step_count + 1
            ),
            is_confident=margin_loss < 0,
        )

    def _evaluate_margin(
        self, target: Target, candidates: Tensor, was_confident: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the margin loss, and the gradient of its weighted hinge at `candidates`.

        That gradient is zero at a confident iterate, and most iterates that follow one are
        confident too. Where it costs no synchronization, those get no backward pass.
        """
        if scheduling.is_asynchronous(candidates.device):
            return self._differentiate_margin(target, candidates)
        margin_loss = torch.ones_like(candidates[:, 0, 0, 0])
        gradient = torch.zeros_like(candidates)
        if len(indices := was_confident.nonzero()[:, 0]):
            with torch.no_grad():
                margin_loss[indices] = target.select(indices).compute_margin_loss(
                    candidates[indices], self.confidence
                )
        if len(indices := (margin_loss > 0).nonzero()[:, 0]):
            margin_loss[indices], gradient[indices] = self._differentiate_margin(
                target.select(indices), candidates[indices]
            )
        return margin_loss, gradient

    @torch.enable_grad()
    def _differentiate_margin(self, target: Target, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `_evaluate_margin`, with a backward pass for every image."""
        point = candidates.detach().requires_grad_()
        margin_loss = target.compute_margin_loss(point, self.confidence)
        (gradient,) = torch.autograd.grad((self.weight * margin_loss.relu()).sum(), point)
        return margin_loss.detach(), gradient

    def _apply_adam(self, state: _SearchState, gradient: Tensor, is_active: Tensor) -> _SearchState:
        """Return `state` after the update of `torch.optim.Adam`, with per-image step counts."""
        first_beta, second_beta = _ADAM_BETAS
        step_count = state.step_count + is_active
        first_moment = state.first_moment.lerp(gradient, 1 - first_beta)
        second_moment = (state.second_moment * second_beta).addcmul_(
            gradient, gradient, value=1 - second_beta
        )
        step_size, correction = (
            broadcast_per_image(values.float(), gradient)
            for values in (
                is_active.double() * self.learning_rate / (1 - first_beta**step_count),
                (1 - second_beta**step_count).sqrt(),
            )
        )
        update = step_size * first_moment / (second_moment.sqrt() / correction + _ADAM_EPS)
        return state._replace(
            latent=state.latent - update,
            first_moment=first_moment,
            second_moment=second_moment,
            step_count=step_count,
        )


def _compute_squared_distance(images: Tensor, clean_images: Tensor) -> Tensor:
    """Return the squared L2 distance of each image from its clean image, of shape (N,)."""
    return (images - clean_images).square().sum(dim=(1, 2, 3))

"""Gradients with respect to input images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.devices import enforce_float32

_GRADIENT_MAGNITUDE = 8  # leaves float16 about equal room for underflow and overflow


def apply_straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return a tensor equal to `value` whose gradient flows unchanged to `source`."""
    return value.detach() + (source - source.detach())


def clamp_to_unit_range(images: Tensor) -> Tensor:
    """Return `images.clamp(0, 1)`, with a gradient of 1 also at exactly 0 and 1.

    The gradient of `clamp` is zero at its bounds, which would freeze black and white pixels.
    """
    clamped = images.detach().clamp(0, 1)
    return torch.where(clamped == images, images, clamped) if images.requires_grad else clamped


def compute_gradient(loss: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Return the gradient at `point` (N, ...) of `loss`, which returns one value per image."""
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        return torch.autograd.grad(loss(point).sum(), point)[0]


def is_gradient_usable(gradient: Tensor) -> bool:
    """Return whether `gradient`, of shape (N, ...), is finite and nonzero for every image."""
    return bool(gradient.isfinite().all() and gradient.flatten(1).any(dim=1).all())


def call_with_isolated_backward(classify: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return `classify(images)`, of shape (N, K), with a backward pass that no caller affects.

    Both passes run under `enforce_float32`. The backward pass reaches only `images`, so no
    parameter gets a `.grad`, and is rescaled for each image, so a float16 layer does not underflow.
    """
    with enforce_float32():
        if torch._C._are_functorch_transforms_active():  # `torch.func` runs its own backward pass
            return classify(images)
        if torch.is_grad_enabled() and images.requires_grad:
            return _IsolatedBackward.apply(classify, images)
        with torch.no_grad():
            return classify(images)


class _IsolatedBackward(torch.autograd.Function):
    """Builds the graph of `classify` on a detached leaf, and differentiates it on demand."""

    @staticmethod
    def forward(ctx: Any, classify: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        leaf = images.detach().requires_grad_()
        with torch.enable_grad():
            logits = classify(leaf)
        ctx.classify = classify
        ctx.save_for_backward(images, leaf, logits)
        return logits.detach().clone()

    @staticmethod
    @enforce_float32()
    def backward(ctx: Any, logit_gradient: Tensor) -> tuple[None, Tensor]:
        images, source, logits = ctx.saved_tensors
        if create_graph := torch.is_grad_enabled():  # a second derivative must reach `images`
            with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
                source, logits = images, ctx.classify(images)
        # Scaling by a power of two is exact.
        exponents = logit_gradient.detach().abs().amax(dim=1).frexp().exponent.clamp_min(-120)
        scales = exponents.float().exp2() / _GRADIENT_MAGNITUDE
        gradient = None
        if logits.requires_grad:
            (gradient,) = torch.autograd.grad(
                logits,
                source,
                logit_gradient / scales[:, None],
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
        if gradient is None:
            raise UsageError(
                "this attack needs the victim's gradient; got logits that are detached from the "
                "images. Remove `no_grad`, `inference_mode` or `detach` from its forward pass."
            )
        return None, gradient * scales[:, None, None, None]

"""Gradients through operations that block them (BPDA, Athalye et al. 2018). No value changes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rpd_plugin.detectors.feature_provider import FeatureProvider, ViewChain, is_library_step
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.gradients import apply_straight_through

_SATURATING = {"round", "floor", "ceil", "trunc", "sign", "sigmoid", "tanh", "clamp", "clip"}
_NUMPY_CONVERSIONS = {"numpy", "__array__"}


class StraightThroughMode(TorchFunctionMode):
    """A context in which rounding, saturation and `detach` have the gradient of the identity."""

    _is_active = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._is_active and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            if name == "detach":
                return args[0]
            if name in _NUMPY_CONVERSIONS:
                return func(args[0].detach(), *args[1:], **kwargs)
            if name in _SATURATING:
                return apply_straight_through(func(*args, **kwargs), args[0])
        return func(*args, **kwargs)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Restore the true gradients inside the block."""
        was_active, self._is_active = self._is_active, False
        try:
            yield
        finally:
            self._is_active = was_active


class StraightThroughFeatureProvider(FeatureProvider):
    """Keeps `mode` out of the models, and passes gradients around a detector's own transforms."""

    def __init__(self, images: Tensor, models: ModelSet, mode: StraightThroughMode) -> None:
        super().__init__(lambda: images, len(images), models, set())
        self._mode = mode

    def _memoize(self, chain: ViewChain, name: str, compute: Callable[[], Tensor]) -> Tensor:
        with self._mode.pause():
            return super()._memoize(chain, name, compute)

    def _run_encoder(self, views: Sequence[tuple[FeatureProvider, ViewChain]]) -> None:
        with self._mode.pause():
            super()._run_encoder(views)

    def _apply_step(self, step: Hashable, images: Tensor) -> Tensor:
        """Apply `step`, with the identity's gradient if its own is missing or zero."""
        try:
            output = super()._apply_step(step, images)
        except RuntimeError:  # it converted to NumPy without detaching
            output = super()._apply_step(step, images.detach())
        if is_library_step(step) or not images.requires_grad or _has_gradient(output, images):
            return output
        resized = F.interpolate(images, output.shape[2:], mode="bilinear")
        return apply_straight_through(output, resized)


def _has_gradient(output: Tensor, images: Tensor) -> bool:
    """Return whether `output` has a nonzero gradient with respect to `images`."""
    if not output.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(output.sum(), images, retain_graph=True, allow_unused=True)
    return gradient is not None and bool(gradient.any())

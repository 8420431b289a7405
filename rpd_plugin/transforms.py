"""Deterministic, differentiable image transforms for `Batch.view`.

Embeddings of these transforms are cached on disk; those of arbitrary callables are not.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.utils.gradients import apply_straight_through, clamp_to_unit_range


class Transform:
    """Base class of cacheable transforms: frozen dataclasses whose fields determine the output."""

    version: ClassVar[int]  # part of the cache key; raised when the output changes

    def __call__(self, images: Tensor) -> Tensor:
        """Map images of shape (N, 3, H, W) in [0, 1] to images of shape (N, 3, H', W')."""
        raise NotImplementedError


@dataclass(frozen=True)
class Shift(Transform):
    """A circular shift by `down` and `right` pixels."""

    version = 1

    down: int = 1
    right: int = 1

    def __call__(self, images: Tensor) -> Tensor:
        return images.roll((self.down, self.right), dims=(2, 3))


@dataclass(frozen=True)
class Flip(Transform):
    """A horizontal flip."""

    version = 1

    def __call__(self, images: Tensor) -> Tensor:
        return images.flip(3)


@dataclass(frozen=True)
class Blur(Transform):
    """A 3×3 Gaussian blur. `padding` is "constant" (zeros) or "replicate"."""

    version = 1

    sigma: float = 0.7
    padding: str = "constant"

    def __call__(self, images: Tensor) -> Tensor:
        weight = math.exp(-1 / (2 * self.sigma**2))  # the separable kernel is (weight, 1, weight)
        padded = F.pad(images, (1, 1, 1, 1), mode=self.padding)
        vertical = padded[..., 1:-1, :].add(padded[..., :-2, :] + padded[..., 2:, :], alpha=weight)
        blurred = vertical[..., 1:-1].add(vertical[..., :-2] + vertical[..., 2:], alpha=weight)
        return blurred / (1 + 2 * weight) ** 2


@dataclass(frozen=True)
class Contrast(Transform):
    """Scales each channel about its mean by `factor`."""

    version = 1

    factor: float = 0.99

    def __call__(self, images: Tensor) -> Tensor:
        means = images.mean(dim=(2, 3), keepdim=True)
        return clamp_to_unit_range(torch.lerp(means, images, self.factor))


@dataclass(frozen=True)
class Pad(Transform):
    """Pads every side with `width` pixels of `value`. The encoder then downsamples the result."""

    version = 1

    width: int = 32
    value: float = 0.0

    def __call__(self, images: Tensor) -> Tensor:
        return F.pad(images, [self.width] * 4, value=self.value)


@dataclass(frozen=True)
class Resize(Transform):
    """Bilinear resizing with antialiasing."""

    version = 1

    height: int
    width: int

    def __call__(self, images: Tensor) -> Tensor:
        size = (self.height, self.width)
        return clamp_to_unit_range(F.interpolate(images, size, mode="bilinear", antialias=True))


@dataclass(frozen=True)
class BitDepth(Transform):
    """Quantizes each channel to `bits` bits, with a straight-through gradient."""

    version = 1

    bits: int = 5

    def __call__(self, images: Tensor) -> Tensor:
        max_level = 2**self.bits - 1
        return apply_straight_through((images * max_level).round() / max_level, images)


@dataclass(frozen=True)
class Median(Transform):
    """A `size`×`size` median filter. For an even `size` it takes the upper median, as in SciPy."""

    version = 1

    size: int = 2

    def __call__(self, images: Tensor) -> Tensor:
        before = self.size // 2
        after = (self.size - 1) // 2
        padded = F.pad(images, (before, after, before, after), mode="replicate")
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1).flatten(4)
        return windows.sort(dim=4).values[..., self.size**2 // 2]


@dataclass(frozen=True)
class Jitter(Transform):
    """Adds the same noise pattern to every image, uniform in ±`eps` and determined by `seed`."""

    version = 1

    eps: float = 4 / 255
    seed: int = 0

    def __call__(self, images: Tensor) -> Tensor:
        return self.add_pattern(images, self.create_pattern(images))

    def create_pattern(self, images: Tensor) -> Tensor:
        """Return the noise, of shape (3, H, W) and uniform in ±1, on the device of `images`."""
        generator = torch.Generator().manual_seed(self.seed)
        pattern = torch.rand(images.shape[1:], generator=generator, device="cpu") * 2 - 1
        return pattern.to(images.device)

    def add_pattern(self, images: Tensor, pattern: Tensor) -> Tensor:
        """Return `images` with the result of `create_pattern`, scaled by `eps`."""
        return clamp_to_unit_range(images + self.eps * pattern)

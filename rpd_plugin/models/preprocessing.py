"""Differentiable resizing and normalization of a model's input."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.utils.gradients import clamp_to_unit_range

_IMPULSE_BATCH_SIZE = 256  # bounds the memory needed to build a resampling matrix


@dataclass(frozen=True)
class Preprocessor:
    """Resizes as Pillow does, without rounding to 8 bits, then normalizes.

    Attributes:
        size: The model's input height and width.
        mean: The mean of each channel.
        std: The standard deviation of each channel.
        interpolation: "bicubic" or "bilinear".
        resize_mode: "shortest" (then crop), "longest" (then pad) or "squash".
        fill: The padding value, in [0, 1].
        crop_fraction: The fraction of the resized side that the center crop retains.
        rounds_crop_down: Whether the crop's offset is rounded down, as in transformers, and not
            to the nearest even pixel, as in torchvision.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    resize_mode: str = "shortest"
    fill: float = 0.0
    crop_fraction: float = 1.0
    rounds_crop_down: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        """Resize and normalize `images`, of shape (N, 3, H, W) and in [0, 1]."""
        return self.normalize(self.resize(images))

    def get_config(self) -> dict[str, Any]:
        """Return the settings as JSON values. Guards and fingerprints store these keys."""
        return {
            "size": list(self.size),
            "mean": list(self.mean),
            "std": list(self.std),
            "interpolation": self.interpolation,
            "resize_mode": self.resize_mode,
            "fill": self.fill,
            "crop_fraction": self.crop_fraction,
        } | ({"rounds_crop_down": True} if self.rounds_crop_down else {})

    def resize(self, images: Tensor) -> Tensor:
        """Resize `images` from (N, 3, H, W) to (N, 3, *size). Values stay in [0, 1].

        Two matrix products are faster than `interpolate`, and have a deterministic gradient.
        """
        input_size = (images.shape[2], images.shape[3])
        scaled_size = self._compute_scaled_size(*input_size)
        if input_size == scaled_size == self.size:
            return images
        row_matrix, column_matrix = (
            _get_resampling_matrix(
                *lengths, self.interpolation, self.rounds_crop_down, images.device
            )
            for lengths in zip(input_size, scaled_size, self.size, strict=True)
        )
        if input_size == scaled_size:  # only a crop, which cannot overshoot
            images = row_matrix @ images @ column_matrix.T
        else:  # Pillow clips the overshoot after each axis.
            images = clamp_to_unit_range(row_matrix @ clamp_to_unit_range(images @ column_matrix.T))
        pad_height = self.size[0] - len(row_matrix)
        pad_width = self.size[1] - len(column_matrix)
        if pad_width or pad_height:
            padding = (pad_width // 2, (pad_width + 1) // 2, pad_height // 2, (pad_height + 1) // 2)
            images = F.pad(images, padding, value=self.fill)
        return images

    def normalize(self, images: Tensor) -> Tensor:
        """Return `(images - mean) / std` for `images` of shape (N, 3, H, W)."""
        scale, shift = _get_scale_and_shift(self.mean, self.std, images.device)
        return torch.addcmul(shift, images, scale)

    def _compute_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size after resizing and before cropping or padding, rounded as open_clip's."""
        target_height, target_width = (int(side / self.crop_fraction) for side in self.size)
        if self.resize_mode == "squash":
            return target_height, target_width
        if self.resize_mode == "shortest" and target_height == target_width:
            shorter_side = min(height, width)
            return target_height * height // shorter_side, target_width * width // shorter_side
        ratios = (height / target_height, width / target_width)
        ratio = max(ratios) if self.resize_mode == "longest" else min(ratios)
        return max(1, round(height / ratio)), max(1, round(width / ratio))


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # later calls may use the cached result in a backward pass
def _get_resampling_matrix(
    input_length: int,
    scaled_length: int,
    crop_length: int,
    mode: str,
    rounds_crop_down: bool,
    device: torch.device,
) -> Tensor:
    """Return the matrix that resamples one axis to `scaled_length` and center-crops it.

    Its shape is (min(scaled_length, crop_length), input_length).
    """
    excess = max(0, scaled_length - crop_length)
    crop_start = excess // 2 if rounds_crop_down else round(excess / 2)
    columns = []
    for positions in torch.arange(input_length, device="cpu").split(_IMPULSE_BATCH_SIZE):
        impulses = F.one_hot(positions, input_length).float()[None, None]
        output_size = (len(positions), scaled_length)
        responses = F.interpolate(impulses, output_size, mode=mode, antialias=True)
        columns.append(responses[0, 0, :, crop_start : crop_start + crop_length].clone())
    return torch.cat(columns).T.contiguous().to(device)


@cache
@torch.inference_mode(False)
def _get_scale_and_shift(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return `1 / std` and `-mean / std`, each of shape (3, 1, 1)."""
    channel_mean, channel_std = torch.tensor([mean, std], device=device)[..., None, None]
    return 1 / channel_std, -channel_mean / channel_std

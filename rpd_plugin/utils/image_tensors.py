"""Conversion and validation of image tensors: shape (N, 3, H, W), float32, in [0, 1]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.gradients import apply_straight_through
from rpd_plugin.utils.hashing import hash_arrays


def array_to_images(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Convert an (N, H, W, 3) array, uint8 or float32 in [0, 1], to images on `device`."""
    images = torch.tensor(array, device=device).permute(0, 3, 1, 2).contiguous()
    if images.dtype != torch.uint8:
        return images
    # As `levels_to_unit_range`, but in place: a 48-megapixel image has 576 MB of floats.
    return images.float().div_(torch.full((), 255.0, device=device))


def images_to_array(images: Tensor, *, quantize: bool = True) -> np.ndarray:
    """Convert images to an (N, H, W, 3) array: uint8 if `quantize`, else floats in [0, 1]."""
    images = (images * 255).round().to(torch.uint8) if quantize else images
    return images.detach().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def levels_to_unit_range(levels: Tensor) -> Tensor:
    """Return `levels` / 255, with the same result on every device."""
    # CUDA multiplies by the reciprocal of a Python scalar, which is 1 ulp off at some levels.
    return levels / torch.full((), 255.0, device=levels.device)


def round_to_levels(images: Tensor) -> Tensor:
    """Return `images` rounded to the nearest multiple of 1/255."""
    return levels_to_unit_range((images * 255).round())


def quantize_images(images: Tensor) -> Tensor:
    """Return `round_to_levels(images)` with a straight-through gradient."""
    return apply_straight_through(round_to_levels(images.detach()), images)


def validate_images(images: Any) -> Tensor:
    """Return a caller's tensor or NumPy array as a float32 tensor.

    Raises:
        UsageError: `images` is empty, or is not floats in [0, 1] of shape (N, 3, H, W).
    """
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.ascontiguousarray(images))
    if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3:
        actual = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise UsageError(f"images must be a tensor of shape N×3×H×W; got {actual}.")
    if images.numel() == 0:
        raise UsageError(f"images must not be empty; got shape {tuple(images.shape)}.")
    minimum, maximum = torch.stack(torch.aminmax(images.detach())).tolist()
    if not (images.is_floating_point() and minimum >= -1e-4 and maximum <= 1 + 1e-4):
        raise UsageError(
            f"images must be floats in [0, 1]; got {images.dtype} in "
            f"[{minimum:.4g}, {maximum:.4g}]. Divide 8-bit values by 255, and do not normalize: "
            "the model normalizes its input."
        )
    return images.float()


def compute_image_id(pixels: np.ndarray) -> str:
    """Return the id of an (H, W, 3) uint8 image: the digest of its pixels."""
    return hash_arrays(pixels)[:16]


def compute_image_ids(images: Tensor) -> list[str]:
    """Return the id of each of `images` (N, 3, H, W), after rounding them to 8 bits."""
    return [compute_image_id(pixels) for pixels in images_to_array(images)]

"""Benign transforms. A detector that flags their output has false positives in deployment."""

import io
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from rpd_plugin import transforms
from rpd_plugin.attacks.base import Edit
from rpd_plugin.attacks.target import Target
from rpd_plugin.registry import register
from rpd_plugin.utils.image_tensors import array_to_images, images_to_array


@register("noise")
@dataclass(frozen=True)
class SignNoise(Edit):
    """Benign transform: adds ±eps with random signs, a perturbation as large as FGSM's."""

    version = 2

    eps: float = 8 / 255

    def perturb(self, target: Target) -> Tensor:
        return target.images + self.eps * target.noise.uniform(*target.images.shape[1:]).sign()


@register("jpeg")
@dataclass(frozen=True)
class JpegCompression(Edit):
    """Benign transform: JPEG compression."""

    version = 1
    is_platform_dependent = True

    quality: int = 75

    def perturb(self, target: Target) -> Tensor:
        decoded_images = []
        for array in images_to_array(target.images):
            buffer = io.BytesIO()
            Image.fromarray(array).save(buffer, "JPEG", quality=self.quality)
            decoded_images.append(np.asarray(Image.open(buffer)))
        return array_to_images(np.stack(decoded_images), target.images.device)


@register("blur")
@dataclass(frozen=True)
class GaussianBlur(Edit):
    """Benign transform: a 3×3 Gaussian blur."""

    version = 1

    sigma: float = 0.7

    def perturb(self, target: Target) -> Tensor:
        return transforms.Blur(self.sigma, padding="replicate")(target.images)


@register("rescale")
@dataclass(frozen=True)
class Rescale(Edit):
    """Benign transform: bicubic downsampling by `factor`, then upsampling to the input size."""

    version = 1

    factor: float = 0.75

    def perturb(self, target: Target) -> Tensor:
        size = target.images.shape[2:]
        reduced_size = [max(1, round(side * self.factor)) for side in size]
        downsampled = F.interpolate(target.images, reduced_size, mode="bicubic", antialias=True)
        return F.interpolate(downsampled, size, mode="bicubic", antialias=True)


@register("brightness")
@dataclass(frozen=True)
class BrightnessScaling(Edit):
    """Benign transform: multiplies every pixel by `factor`."""

    version = 1

    factor: float = 1.2

    def perturb(self, target: Target) -> Tensor:
        return target.images * self.factor

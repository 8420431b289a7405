"""A small network that separates perturbations from noise by high-frequency pixel statistics."""

import math
from collections.abc import Iterable, Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpd_plugin import Split, UsageError

FILTER_COUNT = 32
CROP_SIZE = 32  # the side of a training crop, in pixels
MAX_CROP_COUNT = 2000  # for clean images, benign transforms and perturbations separately
MIN_PERTURBATION_RMS = 1.5  # in 8-bit levels
MAX_PERTURBATION_RMS = 12.0

_PAIRS_PER_STEP = 16
_OPPONENT_COLOR_AXES = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))  # luma, two chromas
_CHANNEL_GAINS = (0.3, 1.0, 1.0)  # photographs vary far more in luma than in chroma


class TextureNetwork(nn.Module):
    """An MLP on the spatially averaged log energy of learned zero-mean 3×3 filters."""

    color_transform: Tensor

    def __init__(self) -> None:
        super().__init__()
        color_axes = F.normalize(torch.tensor(_OPPONENT_COLOR_AXES), dim=1)
        scaled_axes = color_axes * torch.tensor(_CHANNEL_GAINS)[:, None]
        self.register_buffer("color_transform", 255 * scaled_axes)
        self.filters = nn.Parameter(torch.empty(FILTER_COUNT, 3, 3, 3).uniform_(-0.2, 0.2))
        self.batch_norm = nn.BatchNorm2d(FILTER_COUNT, affine=False)
        self.pointwise_conv = nn.Conv2d(FILTER_COUNT, FILTER_COUNT, 1)
        self.classifier = nn.Sequential(
            nn.BatchNorm1d(2 * FILTER_COUNT, affine=False),
            nn.Linear(2 * FILTER_COUNT, FILTER_COUNT),
            nn.ReLU(),
            nn.Linear(FILTER_COUNT, 1),
        )

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Return a network into which the saved `tensors` can be loaded."""
        return cls()

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape (N,) for N×3×H×W images in [0, 1], of any size."""
        height, width = images.shape[2:]
        # Large images are subsampled. An odd stride avoids aliasing with JPEG's 8×8 blocks.
        stride = 2 if self.training else math.isqrt(height * width) // 64 | 1
        images = F.pad(images, (0, max(0, 3 - width), 0, max(0, 3 - height)), mode="replicate")
        filters = self.filters - self.filters.mean(dim=(2, 3), keepdim=True)
        filters = torch.einsum("foyx,oc->fcyx", filters, self.color_transform)
        if stride > 3:  # `conv2d` would copy the whole image, so only the sampled patches are kept
            patches = images.unfold(2, 3, stride).unfold(3, 3, stride)
            images, stride = patches.transpose(3, 4).flatten(4).flatten(2, 3), 3
        responses = F.conv2d(images, filters, stride=stride)
        energy = self.batch_norm((responses.square() + 0.25).log())  # 0.25: the quantization floor
        pooled = torch.cat([energy, self.pointwise_conv(energy).relu()], dim=1).mean(dim=(2, 3))
        return self.classifier(pooled)[:, 0]


def train_texture_network(train: Split, step_count: int) -> TextureNetwork:
    """Train on clean crops plus randomly paired and rescaled training perturbations.

    The negatives are benign crops, and clean crops plus the same perturbation with its pixels
    shuffled, so the magnitude of a perturbation does not predict the target. No encoder is used.

    Raises:
        UsageError: `train` contains no adversarial image.
    """
    clean_crops = _extract_crops(batch.images for batch in train.clean())
    transformed_crops = _extract_crops(batch.images for batch in train.harmless())
    perturbations = _extract_crops(
        pair.attacked.images - pair.clean.images for pair in train.pairs()
    )
    perturbations = perturbations[perturbations.flatten(1).any(dim=1)]  # a crop may miss a patch
    if not len(perturbations):
        raise UsageError("no attack succeeded on its training images.")
    perturbations = perturbations / perturbations.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
    benign_crops = torch.cat([clean_crops, transformed_crops])

    network = TextureNetwork()
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=step_count)
    pair_count = _PAIRS_PER_STEP
    rms_ratio = MAX_PERTURBATION_RMS / MIN_PERTURBATION_RMS
    targets = (torch.arange(2 * pair_count) < pair_count).float()
    for _ in range(step_count):
        rms_levels = MIN_PERTURBATION_RMS * rms_ratio ** torch.rand(pair_count, 1, 1, 1)
        clean = _sample_crops(clean_crops, pair_count)
        deltas = _sample_crops(perturbations, pair_count) * rms_levels / 255
        shuffled_deltas = deltas.flatten(1)[:, torch.randperm(3 * CROP_SIZE**2)].view_as(deltas)
        synthetic = torch.cat([clean + deltas, (clean + shuffled_deltas)[: pair_count // 2]])
        quantized = (synthetic.clamp(0, 1) * 255).round() / 255
        images = torch.cat([quantized, _sample_crops(benign_crops, pair_count // 2)])
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(network(images), targets).backward()
        optimizer.step()
        scheduler.step()
    return network.eval()


def _sample_crops(crops: Tensor, sample_count: int) -> Tensor:
    """Return `sample_count` rows of `crops`, drawn with replacement."""
    return crops[torch.randint(len(crops), (sample_count,))]


def _extract_crops(image_batches: Iterable[Tensor]) -> Tensor:
    """Return a reservoir sample of square crops, up to four per image. Small images are tiled."""
    crops = [torch.empty(0, 3, CROP_SIZE, CROP_SIZE)]
    sort_keys = [torch.empty(0)]
    for images in image_batches:
        height, width = images.shape[2:]
        for _ in range(min(4, math.ceil(height * width / CROP_SIZE**2))):
            rows = _sample_crop_indices(height)
            columns = _sample_crop_indices(width)
            crops.append(images[:, :, rows[:, None], columns])
            sort_keys.append(torch.rand(len(images)))
        if sum(map(len, sort_keys)) > 2 * MAX_CROP_COUNT:
            selected_crops, selected_keys = _select_lowest_keys(crops, sort_keys)
            crops = [selected_crops]
            sort_keys = [selected_keys]
    return _select_lowest_keys(crops, sort_keys)[0]


def _sample_crop_indices(side_length: int) -> Tensor:
    """Return `CROP_SIZE` consecutive indices from a random offset, modulo `side_length`."""
    offset = torch.randint(max(1, side_length - CROP_SIZE + 1), ())
    return (offset + torch.arange(CROP_SIZE)) % side_length


def _select_lowest_keys(crops: list[Tensor], sort_keys: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the `MAX_CROP_COUNT` crops with the lowest keys, and those keys."""
    indices = torch.cat(sort_keys).argsort()[:MAX_CROP_COUNT]
    return torch.cat(crops)[indices], torch.cat(sort_keys)[indices]

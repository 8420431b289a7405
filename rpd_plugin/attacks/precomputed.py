"""Adversarial images that another tool generated."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from rpd_plugin.attacks.base import Attack
from rpd_plugin.attacks.target import Target
from rpd_plugin.datasets.base import Dataset, LabelledImages
from rpd_plugin.datasets.npz import read_npz_arrays
from rpd_plugin.errors import UsageError
from rpd_plugin.registry import register
from rpd_plugin.utils.image_tensors import (
    array_to_images,
    compute_image_id,
    compute_image_ids,
    images_to_array,
    validate_images,
)
from rpd_plugin.utils.number_parsing import format_eps


@register("brought")
@dataclass(frozen=True)
class PrecomputedAttack(Attack):
    """Images attacked by another tool: an .npz file of `clean`, `adversarial` and `labels`.

    They are rounded to 8 bits and verified. If `eps` is set, images outside that L∞ budget are
    invalid. Whatever keeps an image of the file from counting is reported.
    """

    version = 2
    supports_targets = False
    family = "brought"
    is_projected = False

    eps: float | None = None
    file: str = ""

    @property
    def expected_passes(self) -> float:
        return 0

    def get_source_file(self) -> str:
        return self.file

    def perturb(self, target: Target) -> Tensor:
        adversarial_by_id, warnings = self._content
        for warning in warnings:
            target.report_warning(warning)
        image_ids = compute_image_ids(target.images)
        if image_ids[0] not in adversarial_by_id:  # the published threat model has resized it
            raise UsageError(
                f"under the published threat model, the images in {self.file} must have the "
                f"encoder's size, {tuple(target.images.shape[2:])}; got "
                f"{next(iter(adversarial_by_id.values())).shape[:2]}. Use the realistic one."
            )
        images = [adversarial_by_id[image_id] for image_id in image_ids]
        return array_to_images(np.stack(images), target.images.device)

    @cached_property
    def _content(self) -> tuple[dict[str, np.ndarray], list[str]]:
        """The first adversarial image in `file` for each clean image's id, and the warnings."""
        clean, original, _ = _read_precomputed_file(self.file)
        adversarial = _convert_to_uint8(original)
        by_id = dict(zip(map(compute_image_id, clean[::-1]), adversarial[::-1], strict=True))
        warnings = []
        if repeat_count := len(clean) - len(by_id):
            warnings.append(
                f"{repeat_count} of {len(clean)} rows repeat an earlier clean image and are "
                "excluded. Save each attack on the same images in a file of its own."
            )
        if original.dtype != np.uint8 and np.abs(original * 255 - adversarial).max() > 0.1:
            warnings.append(
                "the adversarial images lie between 8-bit levels. One that is classified "
                "correctly after rounding counts as a failed attack."
            )
        levels = (np.maximum(adversarial, clean) - np.minimum(adversarial, clean)).max((1, 2, 3))
        if self.eps is not None and (excess_count := (levels > round(self.eps * 255)).sum()):
            warnings.append(
                f"{excess_count} of {len(clean)} images exceed the budget eps="
                f"{format_eps(self.eps)} and count as failed attacks. The largest distortion is "
                f"{levels.max()}/255."
            )
        return by_id, warnings


def read_precomputed_clean_images(file: str, dataset: Dataset) -> LabelledImages:
    """Return the clean images in the .npz `file`, with labels validated against `dataset`."""
    clean, _, labels = _read_precomputed_file(file)
    return Dataset(dataset.classes, LabelledImages(clean, labels)).train


def _read_precomputed_file(file: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the uint8 clean and unrounded adversarial images, (N, H, W, 3), and N labels."""
    clean, adversarial, labels = read_npz_arrays(Path(file), ("clean", "adversarial", "labels"))
    if clean.shape != adversarial.shape or clean.ndim != 4:
        raise UsageError(
            f"in {file}, clean and adversarial must have the same shape, N×3×H×W or N×H×W×3; "
            f"got {clean.shape} and {adversarial.shape}."
        )
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    labels = labels.argmax(axis=1) if is_one_hot else labels.ravel()
    if clean.shape[3] != 3:
        clean, adversarial = (np.moveaxis(array, 1, 3) for array in (clean, adversarial))
    return _convert_to_uint8(clean), adversarial, labels


def _convert_to_uint8(array: np.ndarray) -> np.ndarray:
    """Return uint8 or [0, 1] float images of shape (N, H, W, 3) as uint8."""
    channels_first = array.transpose(0, 3, 1, 2)
    return images_to_array(
        validate_images(channels_first / 255 if array.dtype == np.uint8 else channels_first)
    )

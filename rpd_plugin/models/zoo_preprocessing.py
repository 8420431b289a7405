"""A differentiable equivalent of the preprocessing of RobustBench's models."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torchvision.transforms import CenterCrop, Compose, Resize
from torchvision.transforms.functional import center_crop

from rpd_plugin.models.preprocessing import Preprocessor

_CIFAR_SIZE = (32, 32)
_IDENTITY_NORMALIZATION = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)  # the models normalize their input


@dataclass(frozen=True)
class ZooPreprocessor:
    """Brings images to a model's input `size`.

    An image of that size is unchanged, because RobustBench's attacks act after preprocessing.

    Attributes:
        size: The model's input height and width.
        resizer: Resizes and crops to `size`. With None, images are only cropped or padded.
    """

    size: tuple[int, int]
    resizer: Preprocessor | None

    @classmethod
    def from_transform(cls, transform: Compose) -> Self:
        """Return the equivalent of `transform`, which for a CIFAR model has no geometric step."""
        steps = {type(step): step for step in transform.transforms}
        crop, resize = steps.get(CenterCrop), steps.get(Resize)
        if crop and not resize:
            return cls(crop.size, None)
        resize = resize or Resize(_CIFAR_SIZE)
        size = tuple((crop or resize).size)
        resizer = Preprocessor(
            size,
            *_IDENTITY_NORMALIZATION,
            interpolation=resize.interpolation.value,
            resize_mode="shortest" if crop else "squash",
            # `Preprocessor` rounds `size / crop_fraction` down.
            crop_fraction=size[0] / (resize.size + 0.5) if crop else 1.0,
        )
        return cls(size, resizer)

    def __call__(self, images: Tensor) -> Tensor:
        """Return `images`, of shape (N, 3, H, W), in shape (N, 3, *size)."""
        if images.shape[2:] == self.size:
            return images
        return self.resizer.resize(images) if self.resizer else center_crop(images, self.size)

    def get_config(self) -> dict[str, Any]:
        """Return the settings as JSON values, for the victim's fingerprint."""
        return self.resizer.get_config() if self.resizer else {"size": list(self.size)}

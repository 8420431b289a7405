"""The differentiable equivalent of a transformers image processor."""

from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torchvision.transforms.functional import to_pil_image

from rpd_plugin.errors import UsageError
from rpd_plugin.models.preprocessing import Preprocessor

_INTERPOLATIONS: dict[Any, str] = {Resampling.BILINEAR: "bilinear", Resampling.BICUBIC: "bicubic"}
_MIN_UNCROPPED_SIZE = 384  # from this size on, ConvNeXt's processor ignores `crop_pct`
_PROBE_SIZE = (120, 180)
_MAX_PROBE_ERROR = 2 / 255  # the processor rounds to 8 bits after each axis


def create_preprocessor(image_processor: Any) -> Preprocessor:
    """Return the `Preprocessor` that reproduces `image_processor`.

    Raises:
        UsageError: If `image_processor` does more than resize, center-crop and normalize.
    """
    preprocess = _parse_config(image_processor.to_dict())
    if preprocess is None or not _has_equal_output(preprocess, image_processor):
        raise UsageError(
            "the image processor must resize and center-crop to a fixed size, then normalize; got "
            f"a {type(image_processor).__name__} whose output differs from that."
        )
    return preprocess


def _parse_config(config: dict[str, Any]) -> Preprocessor | None:
    """Return the `Preprocessor` for an image processor's `config`, or None if there is none."""
    sides: Any = config.get("size") or {}
    shortest_side = sides.get("shortest_edge")
    size = scaled_size = (sides.get("height", shortest_side), sides.get("width", shortest_side))
    interpolation = _INTERPOLATIONS.get(config.get("resample"))
    if None in size or interpolation is None:
        return None
    resize_mode = "shortest" if shortest_side else "squash"
    if config.get("do_center_crop"):
        size = (config["crop_size"]["height"], config["crop_size"]["width"])
    # `Preprocessor` rounds `size / crop_fraction` down.
    crop_fraction = 1.0 if size == scaled_size else size[0] / (scaled_size[0] + 0.5)
    if config.get("crop_pct") and size[0] < _MIN_UNCROPPED_SIZE:
        crop_fraction = config["crop_pct"]
    elif config.get("crop_pct"):
        resize_mode = "squash"
    is_normalized = config.get("do_normalize")
    return Preprocessor(
        size=size,
        mean=_expand_to_channels(config["image_mean"] if is_normalized else 0.0),
        std=_expand_to_channels(config["image_std"] if is_normalized else 1.0),
        interpolation=interpolation,
        resize_mode=resize_mode,
        crop_fraction=crop_fraction,
        rounds_crop_down=True,
    )


def _expand_to_channels(values: Any) -> tuple[float, ...]:
    """Return one value, or three, as three floats."""
    return (float(values),) * 3 if isinstance(values, int | float) else tuple(map(float, values))


def _has_equal_output(preprocess: Preprocessor, image_processor: Any) -> bool:
    """Return whether both give the same pixels for a smooth image that is not square."""
    colors = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0), device="cpu")
    levels = (255 * F.interpolate(colors, _PROBE_SIZE, mode="bilinear")).byte()
    expected = image_processor(to_pil_image(levels[0]), return_tensors="pt")["pixel_values"]
    actual = preprocess(levels / 255)
    tolerance = _MAX_PROBE_ERROR / min(preprocess.std)
    return actual.shape == expected.shape and actual.allclose(expected, rtol=0, atol=tolerance)

"""The probe that every victim passes before it is attacked or guarded."""

import logging
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpd_plugin.errors import UsageError
from rpd_plugin.models.class_mapping import map_declared_classes
from rpd_plugin.models.victim_adapter import VictimAdapter
from rpd_plugin.models.victim_outputs import ActivationRecorder, infer_output_type
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.batching import limit_batch_size
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.seeding import PerImageGenerator

_MAX_PROBE_IMAGE_COUNT = 8
# The range of an image's logits is the largest minus the smallest. CLIP's is about 8.
_MIN_LOGIT_RANGE, _TYPICAL_LOGIT_RANGE, _MAX_LOGIT_RANGE = 0.5, 8, 50
_REPEAT_COUNT = 3
_REPEAT_TOLERANCE = 1e-3  # of the logits' range; nondeterministic kernels stay below it
_MODE_DEPENDENT_TYPES = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)

logger = logging.getLogger(__name__)


@torch.inference_mode(False)
@enforce_float32()
def probe_victim(
    module: nn.Module, images: Tensor, classes: Sequence[str] | None = None
) -> tuple[nn.Module, tuple[str, ...]]:
    """Test `module` on `images`, and adapt it to return float32 logits. It is not modified.

    Args:
        module: A classifier in evaluation mode.
        images: Clean images of shape (N, 3, H, W), in [0, 1], on the module's device. Only the
            first few are used.
        classes: The K classes that the logits must have, in order. None accepts any.

    Returns:
        A module from images to logits of shape (N, K), and the notes for a result. They are also
        logged as warnings.

    Raises:
        UsageError: If `module` is in training mode, fails on `images`, or returns anything from
            which a finite logit for each class cannot be recovered.
    """
    require_eval_mode(module)
    columns = None if classes is None else map_declared_classes(classes, module)
    if isinstance(module, ZeroShotClassifier) and columns is None:
        _validate_class_count(len(module.classes), classes, columns)
        return module, module.notes
    images = images[: get_probe_image_count(images.shape[2:])].detach()
    adapter, recorder = VictimAdapter(module), ActivationRecorder()
    with torch.no_grad():
        scores = adapter.compute_scores(images, recorder)
    adapter.output_type = infer_output_type(scores, recorder)
    adapter.columns = columns
    _validate_class_count(scores.shape[1], classes, columns)
    draws = torch.stack([adapter(images) for _ in range(_REPEAT_COUNT)])
    if not draws.isfinite().all():
        raise UsageError(
            "the victim must return finite logits for images in [0, 1]; got "
            f"{draws[~draws.isfinite()][0]} in dtype {scores.dtype}."
        )
    logit_range = _compute_logit_range(draws[0])
    adapter.attack_scale = _select_attack_scale(adapter, images, logit_range)
    notes = []
    if adapter.attack_scale != 1:
        notes.append(
            f"The victim's logits have a range of {logit_range:.3g}, so attacks multiply them by "
            f"{adapter.attack_scale:g}."
        )
    if (draws - draws[0]).abs().max() > _REPEAT_TOLERANCE * logit_range:
        notes.append(
            "The victim is randomized: its logits differ between calls on the same images. Each "
            "prediction, attack success and gradient comes from a single draw."
        )
    if not _has_gradient(adapter, images):
        notes.append(
            "The victim's gradient is missing, zero or not finite, so the failure of a gradient "
            "attack is no evidence of robustness."
        )
    for note in notes:
        logger.warning(note)
    return adapter, tuple(notes)


def get_probe_image_count(image_size: Sequence[int]) -> int:
    """Return the number of images of (height, width) `image_size` that a probe uses."""
    return limit_batch_size(_MAX_PROBE_IMAGE_COUNT, math.prod(image_size))


def create_probe_images(image_size: Sequence[int], device: torch.device) -> Tensor:
    """Return fixed, smooth images of shape (N, 3, *`image_size`), in [0, 1]."""
    image_ids = [str(index) for index in range(get_probe_image_count(image_size))]
    colors = PerImageGenerator.from_ids(image_ids, 0, "probe", device).uniform(3, 4, 4)
    return F.interpolate(0.5 + 0.4 * colors, tuple(image_size), mode="bilinear")


def require_eval_mode(victim: nn.Module) -> None:
    """Raise `UsageError` if `victim` has dropout or batch statistics with `training=True`."""
    for module in victim.modules():
        has_statistics = getattr(module, "track_running_stats", False)  # also in TorchScript
        is_mode_dependent = has_statistics or isinstance(module, _MODE_DEPENDENT_TYPES)
        if is_mode_dependent and getattr(module, "training", False):
            raise UsageError(
                f"the classifier must be in evaluation mode; got a {type(module).__name__} in "
                "training mode. Call its .eval() first."
            )


def _validate_class_count(
    output_count: int, classes: Sequence[str] | None, columns: list[int] | None
) -> None:
    """Raise `UsageError` unless `output_count` outputs, or `columns` of them, are `classes`."""
    if classes is None:
        return
    is_valid = max(columns) < output_count if columns else output_count == len(classes)
    if not is_valid:
        raise UsageError(
            f"the dataset has {len(classes)} classes, and the victim must return one logit for "
            f"each, in order; got {output_count} logits."
        )


def _compute_logit_range(logits: Tensor) -> float:
    """Return the median, over the rows of `logits` (N, K), of the largest minus the smallest."""
    return (logits.amax(dim=1) - logits.amin(dim=1)).median().item()


def _select_attack_scale(adapter: VictimAdapter, images: Tensor, logit_range: float) -> float:
    """Return 1 if `logit_range` is ordinary, or else the power of ten that makes it typical."""
    if logit_range == 0 or _MIN_LOGIT_RANGE <= logit_range <= _MAX_LOGIT_RANGE:
        return 1.0
    if logit_range < _MIN_LOGIT_RANGE:
        # The few `images` may all be near a decision boundary.
        other_logits = adapter(create_probe_images(images.shape[2:], images.device))
        logit_range = max(logit_range, _compute_logit_range(other_logits))
        if logit_range >= _MIN_LOGIT_RANGE:
            return 1.0
    return 10.0 ** round(math.log10(_TYPICAL_LOGIT_RANGE / logit_range))


def _has_gradient(adapter: VictimAdapter, images: Tensor) -> bool:
    """Return whether the gradient of the logits' range at `images` is finite and not all zero."""

    def compute_ranges(batch: Tensor) -> Tensor:
        logits = adapter(batch)
        return logits.max(dim=1).values - logits.min(dim=1).values

    try:
        gradient = compute_gradient(compute_ranges, images.clone())
    except UsageError:
        return False
    return bool(gradient.isfinite().all() and gradient.any())

"""Copies of a guard's models and detector on another device. The originals are not modified."""

from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import nn

from rpd_plugin.detectors.base import Detector
from rpd_plugin.detectors.lifecycle import deserialize_detector, serialize_detector
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.models.victim_loading import VictimModel
from rpd_plugin.utils.precision import Precision


@torch.inference_mode(False)
def copy_models(
    models: ModelSet, victim: VictimModel, device: torch.device
) -> tuple[ModelSet, VictimModel]:
    """Return copies on `device`. They share each tensor that is already there.

    Raises:
        UsageError: `device` cannot compute in the precision of `models`.
    """
    roots = nn.ModuleList([models.backbone, victim.module, *models.auxiliary.values()])
    memo: dict[int, Any] = {}
    for tensor in chain(roots.parameters(), roots.buffers()):
        moved = tensor.detach().to(device)
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(moved, requires_grad=False) if is_parameter else moved
    for module in roots.modules():
        memo |= {id(value): {} for value in vars(module).values() if _is_device_cache(value)}
    models, victim = deepcopy((models, victim), memo)
    validate_precision(models.precision, models.backbone)
    return models, victim


@torch.inference_mode(False)
def copy_detector(spec: DetectorSpec, detector: Detector, backbone: Backbone) -> Detector:
    """Return a detector with the state of `detector`, on the device of `backbone`."""
    return deserialize_detector(spec, backbone, serialize_detector(detector))


def validate_precision(precision: Precision, backbone: Backbone) -> None:
    """Raise `UsageError` if `backbone` cannot compute in `precision` on its device."""
    if precision != Precision.FLOAT32 and precision not in backbone.low_precisions:
        raise UsageError(
            f"precision mismatch: the guard was fitted in {precision}, and this device computes in "
            f"{backbone.low_precision}. Refit it here, or without --low-precision for any device."
        )


def _is_device_cache(value: Any) -> bool:
    """Return whether `value` is a backbone's cache of converted towers, keyed by device."""
    return isinstance(value, dict) and isinstance(next(iter(value), None), torch.device)

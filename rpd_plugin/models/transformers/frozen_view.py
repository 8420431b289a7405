"""Using a model that the caller owns, without copying or modifying it."""

from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import nn

IN_MEMORY_PREFIX = "python:"  # precedes the class name in the name of such a model


@torch.inference_mode(False)
def create_frozen_view[Model: nn.Module](model: Model, device: torch.device) -> Model:
    """Return `model` frozen, in evaluation mode and in float32 on `device`, as a new module.

    It shares the memory of each tensor that already has that dtype and device.
    """
    tensors: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        dtype = torch.float32 if tensor.is_floating_point() else None
        # A backward pass cannot save a tensor that was created in inference mode.
        view = tensor.detach().to(device, dtype, copy=tensor.is_inference())
        is_parameter = isinstance(tensor, nn.Parameter)
        tensors[id(tensor)] = nn.Parameter(view, requires_grad=False) if is_parameter else view
    return deepcopy(model, memo=tensors).eval()

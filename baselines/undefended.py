"""A control that flags no image."""

import torch
from torch import Tensor

from rpd_plugin import Batch, Detector, register


@register("undefended")
class ConstantDetector(Detector):
    """Control: a score of 0, so that an adaptive attack measures the undefended classifier."""

    version = 1
    reads_pixels = False
    control = True

    def score(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch), device=self.backbone.device)

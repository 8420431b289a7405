"""The feature squeezing baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rpd_plugin import Batch, Detector, register
from rpd_plugin.transforms import BitDepth, Median


@register("feature_squeezing")
class FeatureSqueezingDetector(Detector):
    """Change in class probabilities under bit-depth reduction or a median filter; three passes.

    score = max over the squeezers t of ‖softmax(z(t(x))) − softmax(z(x))‖₁, for the logits z.

    Source: Xu et al. 2018. The paper's third squeezer, non-local means, is omitted.

    Args:
        bits: The bit depth per channel.
        window: The side of the median filter, in pixels.
    """

    version = 1
    reads_pixels = False

    def __init__(self, bits: int = 5, window: int = 2) -> None:
        self.bits = bits
        self.window = window

    def views(self, batch: Batch) -> Sequence[Batch]:
        return batch.views([BitDepth(self.bits), Median(self.window)])

    def score(self, batch: Batch) -> Tensor:
        squeezed_logits = torch.stack([view.logits for view in self.views(batch)])
        # In float32, high-confidence predictions would tie at a distance of 0 or 2.
        difference = squeezed_logits.double().softmax(dim=2) - batch.logits.double().softmax(dim=1)
        return difference.abs().sum(dim=2).amax(dim=0)

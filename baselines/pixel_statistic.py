"""A control that reads only the pixels."""

from torch import Tensor

from rpd_plugin import Batch, Detector, register
from rpd_plugin.transforms import Blur


@register("pixel_statistic")
class PixelStatisticDetector(Detector):
    """Control: the median magnitude of high-frequency chroma, without a model.

    score = median |c − blur(c)|, where c is the image minus its mean over the channels.
    """

    version = 1
    control = True

    def score(self, batch: Batch) -> Tensor:
        chroma = batch.images - batch.images.mean(dim=1, keepdim=True)
        high_frequencies = chroma - Blur(1.0, "replicate")(chroma)
        return high_frequencies.abs().flatten(1).median(dim=1).values

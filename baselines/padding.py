"""The padding baseline."""

from collections.abc import Sequence

from torch import Tensor

from rpd_plugin import Batch, Detector, register
from rpd_plugin.transforms import Pad


@register("padding")
class PaddingDetector(Detector):
    """Cosine distance to a padded and resized copy (arXiv 2512.16523); two passes.

    score = 1 − cos(f(x), f(pad(x))), for the embedding f.

    Args:
        width: The width of the black border, in pixels at the encoder's resolution.
    """

    version = 1
    reads_pixels = False

    def __init__(self, width: int = 32) -> None:
        self.width = width

    def views(self, batch: Batch) -> Sequence[Batch]:
        return batch.resized.views([Pad(self.width)])

    def score(self, batch: Batch) -> Tensor:
        (padded,) = self.views(batch)
        return 1 - (padded.embedding * batch.embedding).sum(dim=1)

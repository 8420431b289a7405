"""The baseline that measures embedding drift under random noise."""

from collections.abc import Sequence

from torch import Tensor

from rpd_plugin import Batch, register
from rpd_plugin.transforms import Jitter

from ._signed_statistic import SignedStatisticDetector


@register("noise_drift")
class NoiseDriftDetector(SignedStatisticDetector):
    """Relative embedding drift under small random noise (arXiv 2503.03613); two passes.

    score = ±‖f(x + n) − f(x)‖ / ‖f(x)‖, for the unnormalized embedding f and one seeded noise draw
    n at the encoder's resolution. The sign is selected on validation data.

    Args:
        eps: The L∞ bound of the noise.
    """

    version = 1
    reads_pixels = False
    fit_reads_views_of = ("val.clean", "val.harmless", "val.pairs")

    def __init__(self, eps: float = 4 / 255) -> None:
        self.eps = eps

    def views(self, batch: Batch) -> Sequence[Batch]:
        return batch.resized.views([Jitter(self.eps)])

    def compute_statistic(self, batch: Batch) -> Tensor:
        (noisy,) = self.views(batch)
        drift = noisy.raw_embedding - batch.raw_embedding
        return drift.norm(dim=1) / batch.raw_embedding.norm(dim=1)

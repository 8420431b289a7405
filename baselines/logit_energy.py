"""The energy score baseline."""

from torch import Tensor

from rpd_plugin import Batch, register

from ._signed_statistic import SignedStatisticDetector


@register("logit_energy")
class LogitEnergyDetector(SignedStatisticDetector):
    """The energy of the class logits (Liu et al. 2020).

    score = ±(−log Σᵢ exp zᵢ), for the logits z. The sign is selected on validation data.
    """

    version = 1
    reads_pixels = False

    def compute_statistic(self, batch: Batch) -> Tensor:
        return -batch.logits.logsumexp(dim=1)

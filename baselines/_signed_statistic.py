"""The base class of detectors whose sign is selected on validation data."""

from torch import Tensor

from rpd_plugin import Batch, Detector, Split


class SignedStatisticDetector(Detector):
    """Scores ±statistic, because some attacks raise the statistic and others lower it."""

    requires_attacks = True

    def compute_statistic(self, batch: Batch) -> Tensor:
        """Return the statistic, of shape (N,)."""
        raise NotImplementedError

    def fit(self, train: Split, val: Split) -> None:
        self.sign = val.choose((1, -1), lambda batch, sign: sign * self.compute_statistic(batch))

    def score(self, batch: Batch) -> Tensor:
        return self.sign * self.compute_statistic(batch)

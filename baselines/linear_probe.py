"""The linear probe baseline."""

from torch import Tensor

from rpd_plugin import Batch, Detector, Split, register

from ._logistic_regression import select_logistic_regression


@register("linear_probe")
class LinearProbeDetector(Detector):
    """Logistic regression on the embedding.

    score = wᵀe + b, for the unit embedding e. The regularization is selected on validation data.
    """

    version = 1
    reads_pixels = False
    requires_attacks = True

    def fit(self, train: Split, val: Split) -> None:
        self.weights, self.bias = select_logistic_regression(
            lambda batch: batch.embedding, train, val
        )

    def score(self, batch: Batch) -> Tensor:
        return batch.embedding @ self.weights + self.bias

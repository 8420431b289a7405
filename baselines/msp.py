"""The maximum softmax probability (MSP) baseline."""

from itertools import product

from torch import Tensor

from rpd_plugin import Batch, Detector, Split, register

SIGNS = (-1, 1)
TEMPERATURES = (1.0, 10.0)


@register("msp")
class MaxSoftmaxDetector(Detector):
    """The maximum softmax probability (Hendrycks and Gimpel 2017).

    score = ±log(p / (1 − p)), with p = max softmax(z / T) for the logits z. Log-odds avoid the
    float32 ties at p = 1. The temperature T and the sign are selected on validation data, because
    some attacks give higher confidence than clean images and others lower.
    """

    version = 1
    reads_pixels = False
    requires_attacks = True  # to select the sign

    def fit(self, train: Split, val: Split) -> None:
        candidates = list(product(SIGNS, TEMPERATURES))
        self.sign_and_temperature = val.choose(candidates, _compute_signed_log_odds)

    def score(self, batch: Batch) -> Tensor:
        return _compute_signed_log_odds(batch, self.sign_and_temperature)


def _compute_signed_log_odds(batch: Batch, sign_and_temperature: tuple[int, float]) -> Tensor:
    sign, temperature = sign_and_temperature
    sorted_logits = batch.logits.sort(dim=1, descending=True).values / temperature
    return sign * (sorted_logits[:, 0] - sorted_logits[:, 1:].logsumexp(dim=1))

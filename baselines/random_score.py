"""A control that performs at chance."""

from torch import Tensor

from rpd_plugin import Batch, Detector, register


@register("random")
class RandomDetector(Detector):
    """Control: a seeded standard normal score, which shows the chance level."""

    version = 2
    control = True

    def score(self, batch: Batch) -> Tensor:
        return batch.noise.normal()

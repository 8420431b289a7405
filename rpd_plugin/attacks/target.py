"""The batch under attack, as an attack receives it."""

import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from rpd_plugin.attacks.losses import compute_margin, compute_relative_logits
from rpd_plugin.utils.gradients import apply_straight_through, compute_gradient
from rpd_plugin.utils.image_tensors import quantize_images
from rpd_plugin.utils.seeding import PerImageGenerator
from rpd_plugin.utils.threat_model import ThreatModel

_MIN_LOG_ODDS = -60  # below it, the gradient of the cross-entropy would underflow in float32

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """Clean images and the classifier to attack.

    An attack that uses only `loss` and `compute_margin_loss` can also be made detector-aware.

    Attributes:
        images: Shape (N, 3, H, W), in [0, 1].
        labels: True classes, of shape (N,).
        logits: Maps images to differentiable logits of shape (N, classes), of ordinary scale.
        noise: A seeded random stream for each image.
        threat_model: Determines whether the output is rounded to 8 bits before verification.
        report_warning: Adds a sentence on the attack's reliability to the result.
        target_labels: The class to reach for each image, or None if the attack is untargeted.
        batch_size: The maximum number of images for one call of `logits`, or None for all.
        memoize_gradient: Calls its argument, unless an earlier attack on this batch has.
    """

    images: Tensor
    labels: Tensor
    logits: Callable[[Tensor], Tensor]
    noise: PerImageGenerator
    threat_model: ThreatModel = ThreatModel.REALISTIC
    report_warning: Callable[[str], None] = logger.warning
    target_labels: Tensor | None = None
    batch_size: int | None = None
    memoize_gradient: Callable[[Callable[[], Tensor]], Tensor] = operator.call

    def loss(self, images: Tensor) -> Tensor:
        """Return the loss to maximize, of shape (N,).

        It is the label's cross-entropy, or in a targeted attack minus the target's.
        """
        labels = self.labels if self.target_labels is None else self.target_labels
        # A softplus keeps its gradient where a softmax would round to one.
        relative_logits = compute_relative_logits(self.logits(images), labels)
        log_odds = relative_logits.logsumexp(dim=1)
        loss = F.softplus(apply_straight_through(log_odds.clamp_min(_MIN_LOG_ODDS), log_odds))
        return loss if self.target_labels is None else -loss

    def compute_clean_gradient(self, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the gradient of `loss` at `images`. The attacks of a run compute it only once.

        `loss` must therefore be `self.loss`, or `self.loss` after `quantize_if_required`.
        """
        return self.memoize_gradient(lambda: compute_gradient(loss, self.images))

    def compute_margin_loss(self, images: Tensor, confidence: float) -> Tensor:
        """Return a loss of shape (N,) that is negative on success by `confidence`."""
        if self.target_labels is not None:
            return confidence - compute_margin(self.logits(images), self.target_labels)
        return compute_margin(self.logits(images), self.labels) + confidence

    def quantize_if_required(self, images: Tensor) -> Tensor:
        """Round `images` as the verifier will, with a straight-through gradient."""
        return quantize_images(images) if self.threat_model.is_quantized else images

    def select(self, indices: Tensor) -> Self:
        """Return the target restricted to the images at `indices`."""
        return replace(
            self,
            images=self.images[indices],
            labels=self.labels[indices],
            noise=self.noise[indices],
            memoize_gradient=operator.call,
            target_labels=None if self.target_labels is None else self.target_labels[indices],
        )

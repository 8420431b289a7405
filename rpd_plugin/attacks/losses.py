"""Per-image classification losses."""

import torch
from torch import Tensor


def compute_relative_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `logits` (N, classes) minus the label's logit, with −∞ at the label's index."""
    return (logits - logits.gather(1, labels[:, None])).scatter(1, labels[:, None], -torch.inf)


def compute_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the label's logit minus the largest other, of shape (N,): < 0 if misclassified."""
    return -compute_relative_logits(logits, labels).amax(dim=1)

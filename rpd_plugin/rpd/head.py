"""The classifier head that maps response-profile features to a score, and its training."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import islice
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpd_plugin.metrics.detection import compute_auroc

PAIRS_PER_BATCH = 32
MAX_EPOCHS = 30
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 6
MIN_AUC_IMPROVEMENT = 1e-4
# The paper's epoch has 1,300 updates. A few hundred pairs would give ten, too few to converge.
MIN_UPDATES_PER_EPOCH = 50
MARGIN = 1.0
MARGIN_WEIGHT = 1e-3


class ClassifierHead(nn.Module):
    """Standardizes each feature as (x − mean) · scale, then applies an MLP."""

    mean: Tensor
    scale: Tensor

    def __init__(self, clean_features: Tensor) -> None:
        """Take the statistics from the N×features `clean_features` of clean training images."""
        super().__init__()
        variance, mean = torch.var_mean(clean_features, dim=0, correction=0)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", (variance + 1e-3).rsqrt())
        layers: list[nn.Module] = []
        input_width = clean_features.shape[1]
        for output_width, dropout in ((256, 0.25), (128, 0.20), (64, 0.10)):
            layers += [nn.Linear(input_width, output_width), nn.ReLU(), nn.Dropout(dropout)]
            input_width = output_width
        self.network = nn.Sequential(*layers, nn.Linear(input_width, 1))

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Return a head into which the saved `tensors` can be loaded."""
        return cls(tensors["mean"][None])

    def standardize(self, features: Tensor) -> Tensor:
        """Return `features` as the MLP receives them."""
        return (features - self.mean) * self.scale

    def forward(self, features: Tensor) -> Tensor:
        """Return logits of shape (…) for `features` of shape (…, features)."""
        return self.network(self.standardize(features))[..., 0]


def compute_balanced_cross_entropy(negative_logits: Tensor, positive_logits: Tensor) -> Tensor:
    """Return the binary cross-entropy with both classes weighted equally."""
    return (F.softplus(negative_logits).mean() + F.softplus(-positive_logits).mean()) / 2


def compute_paired_loss(logits: Tensor) -> Tensor:
    """Return the cross-entropy plus a margin loss between each attacked image and its source.

    The rows of `logits` are the attacked images, their clean sources and, optionally, images with
    a benign transform.
    """
    attacked, clean = logits[:2]
    return (
        compute_balanced_cross_entropy(logits[1:], attacked)
        + MARGIN_WEIGHT * (MARGIN - attacked + clean).relu().mean()
    )


def train_head(
    head: ClassifierHead,
    pair_features: Tensor,
    transformed_features: Tensor,
    validation_features: tuple[Tensor, Tensor],
    pairs_per_batch: int = PAIRS_PER_BATCH,
) -> None:
    """Train `head` in place with early stopping, and restore the weights of its best epoch.

    Args:
        head: The head to train.
        pair_features: 2×N×features, of the attacked images and then of their clean sources.
        transformed_features: M×features, of images with a benign transform. M may be 0.
        validation_features: The features of the benign and of the attacked validation images.
        pairs_per_batch: The number of pairs in each update.
    """
    optimizer = torch.optim.Adam(head.parameters(), lr=2e-4, weight_decay=1e-4, fused=True)
    pair_count = pair_features.shape[1]
    updates_per_epoch = max(MIN_UPDATES_PER_EPOCH, math.ceil(pair_count / pairs_per_batch))
    index_batches = _iterate_index_batches(pair_count, pairs_per_batch)
    best_auc = -1.0
    best_epoch = 0
    best_state = head.state_dict()
    for epoch in range(MAX_EPOCHS):
        head.train()
        for indices in islice(index_batches, updates_per_epoch):
            features = pair_features[:, indices]
            if len(transformed_features):
                sampled_indices = torch.randint(len(transformed_features), (1, len(indices)))
                features = torch.cat([features, transformed_features[sampled_indices]])
            optimizer.zero_grad()
            compute_paired_loss(head(features)).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 5.0, foreach=True)
            optimizer.step()
        auc = _compute_validation_auc(head.eval(), *validation_features)
        if auc > best_auc + MIN_AUC_IMPROVEMENT:
            best_auc = auc
            best_epoch = epoch
            best_state = deepcopy(head.state_dict())
        elif epoch - best_epoch >= MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
    head.load_state_dict(best_state)


def _iterate_index_batches(pair_count: int, pairs_per_batch: int) -> Iterator[Tensor]:
    """Yield mini-batches of pair indices without end, reshuffled after each pass."""
    while True:
        yield from torch.randperm(pair_count).split(pairs_per_batch)


@torch.no_grad()
def _compute_validation_auc(
    head: ClassifierHead, negative_features: Tensor, positive_features: Tensor
) -> float:
    return compute_auroc(
        head(negative_features).cpu().numpy(), head(positive_features).cpu().numpy()
    )

"""A shrinkage covariance estimate, for Mahalanobis distances with fewer samples than dimensions."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn


class ShrunkCovariance(nn.Module):
    """The covariance (1 − a) Σ + a · tr(Σ) / D · I for any shrinkage a, decomposed once."""

    eigenvectors: Tensor  # D×D, in columns
    eigenvalues: Tensor  # (D,)

    def __init__(self, eigenvectors: Tensor, eigenvalues: Tensor) -> None:
        super().__init__()
        self.register_buffer("eigenvectors", eigenvectors)
        self.register_buffer("eigenvalues", eigenvalues)

    @classmethod
    def fit(cls, centered_samples: Tensor) -> Self:
        """Estimate Σ from N×D samples whose mean has been subtracted."""
        samples = centered_samples.double()
        eigenvalues, eigenvectors = torch.linalg.eigh(samples.T @ samples / len(samples))
        return cls(eigenvectors.float(), eigenvalues.clamp_min(1e-20).float())

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild the module from its saved tensors."""
        return cls(**tensors)

    def whiten(self, centered_samples: Tensor, shrinkage: float) -> Tensor:
        """Return N×D vectors whose norms are the Mahalanobis distances of `centered_samples`."""
        variances = self.eigenvalues.lerp(self.eigenvalues.mean(), shrinkage)
        return centered_samples @ self.eigenvectors / variances.sqrt()

"""The nearest-neighbor graph of the prompts, and the smoothness of responses over it."""

from typing import Self

import torch
from torch import Tensor, nn

DIFFUSION_STEP_COUNT = 3
DIFFUSION_RATE = 0.15


class PromptGraph(nn.Module):
    """A symmetric graph of P prompts, with the cosines of their embeddings as edge weights."""

    adjacency: Tensor  # P×P
    degrees: Tensor  # (P,)
    diffusion: Tensor  # P×P, the operator of all diffusion steps

    def __init__(self, adjacency: Tensor, degrees: Tensor, diffusion: Tensor) -> None:
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.register_buffer("degrees", degrees)
        self.register_buffer("diffusion", diffusion)

    @classmethod
    def from_embeddings(cls, embeddings: Tensor, neighbor_count: int) -> Self:
        """Connect each of the P×D unit `embeddings` to its `neighbor_count` nearest neighbors."""
        cosines = (embeddings @ embeddings.T).fill_diagonal_(-torch.inf)
        weights, neighbors = cosines.topk(min(neighbor_count, len(cosines) - 1), dim=1)
        directed_edges = torch.zeros_like(cosines).scatter(1, neighbors, weights.clamp_min(0))
        adjacency = torch.maximum(directed_edges, directed_edges.T)
        degrees = adjacency.sum(dim=1, keepdim=True)
        identity = torch.eye(len(adjacency), device=adjacency.device)
        # An isolated node gets a self-loop.
        transition = torch.where(degrees > 0, adjacency / degrees, identity)
        diffusion = torch.lerp(identity, transition, DIFFUSION_RATE).matrix_power(
            DIFFUSION_STEP_COUNT
        )
        return cls(adjacency, degrees[:, 0], diffusion.T.contiguous())

    def compute_roughness(self, responses: Tensor) -> Tensor:
        """Return δᵢ = Σⱼ Aᵢⱼ (sᵢ − sⱼ)² for N×P responses s. The energy sᵀLs is half of Σᵢ δᵢ."""
        centered = responses - responses.mean(dim=1, keepdim=True)  # avoids cancellation below
        return (
            centered * (self.degrees * centered - 2 * centered @ self.adjacency)
            + centered.square() @ self.adjacency
        )

    def diffuse_responses(self, responses: Tensor) -> Tensor:
        """Return the N×P `responses` after `DIFFUSION_STEP_COUNT` steps of diffusion."""
        return responses @ self.diffusion

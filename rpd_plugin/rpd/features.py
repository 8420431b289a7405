"""The response profile: 4K + 15 features of an image's cosines to P prompts in K categories."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rpd_plugin.rpd.graph import PromptGraph

GROUPS = ("category", "graph", "residual", "stability", "length")

_TOP_ROUGHNESS_COUNT = 8
_SHRINKAGE = 0.2
_RIDGE = 1e-3
_EPSILON = 1e-12


def get_feature_names(categories: Sequence[str], groups: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (group, name) of each feature in `groups`, in column order."""
    category_names = [
        f"{statistic} {category}"
        for statistic in ("mass", "mean", "spread", "peak")
        for category in categories
    ]
    roughness_names = [
        f"{statistic} roughness" for statistic in ("peak", "mean", "variance of", "top")
    ]
    diffusion_names = [f"diffusion {statistic}" for statistic in ("change", "cosine", "entropy")]
    names = {
        "category": [*category_names, "entropy", "margin"],
        "graph": ["energy", *roughness_names, *diffusion_names],
        "residual": ["first residual", "second residual"],
        "stability": ["view cosine", "view drift"],
        "length": ["length"],
    }
    return [(group, name) for group in GROUPS if group in groups for name in names[group]]


class ResponseProfile(nn.Module):
    """Computes the features. A response is the cosine between an image and a prompt."""

    prompt_embeddings: Tensor  # P×D, ordered by category
    membership: Tensor  # P×K, one-hot
    clean_mean: Tensor  # (P,), of the responses of clean training images
    clean_std: Tensor  # (P,)
    whitening: Tensor  # P×P, with one block per category

    def __init__(self, graph: PromptGraph, **buffers: Tensor) -> None:
        super().__init__()
        self.graph = graph
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    @classmethod
    def fit(
        cls,
        prompt_embeddings: Tensor,
        category_sizes: list[int],
        neighbor_count: int,
        clean_embeddings: Tensor,
    ) -> Self:
        """Build the prompt graph and estimate the statistics of clean responses.

        Args:
            prompt_embeddings: P×D unit embeddings, ordered by category.
            category_sizes: The number of prompts in each category.
            neighbor_count: The number of neighbors of each prompt in the graph.
            clean_embeddings: N×D unit embeddings of the clean training images.
        """
        responses = clean_embeddings @ prompt_embeddings.T
        category_responses = responses.double().split(category_sizes, dim=1)
        membership_blocks = (prompt_embeddings.new_ones(size, 1) for size in category_sizes)
        return cls(
            PromptGraph.from_embeddings(prompt_embeddings, neighbor_count),
            prompt_embeddings=prompt_embeddings,
            membership=torch.block_diag(*membership_blocks),
            clean_mean=responses.mean(dim=0),
            clean_std=responses.std(dim=0),
            whitening=torch.block_diag(*map(_compute_whitening, category_responses)).float(),
        )

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild the module from its saved tensors."""
        graph = PromptGraph(
            tensors["graph.adjacency"], tensors["graph.degrees"], tensors["graph.diffusion"]
        )
        return cls(graph, **{key: tensor for key, tensor in tensors.items() if "." not in key})

    def forward(
        self, raw_embedding: Tensor, view_embeddings: Sequence[Tensor], groups: Sequence[str]
    ) -> Tensor:
        """Return the N×features of `groups`, from unnormalized N×D and unit view embeddings."""
        embedding = F.normalize(raw_embedding, dim=1)
        responses = embedding @ self.prompt_embeddings.T
        masses = self._compute_masses(responses)
        columns = []
        if "category" in groups:
            columns += self._compute_category_features(F.normalize(responses, dim=1), masses)
        if "graph" in groups:
            columns += self._compute_graph_features(responses)
        if "residual" in groups:
            distances = ((responses - self.clean_mean) @ self.whitening).square() @ self.membership
            columns.append(distances.gather(1, masses.topk(2, dim=1).indices))
        if "stability" in groups:
            views = torch.stack(list(view_embeddings))
            columns.append((views * embedding).sum(dim=2).mean(dim=0))
            columns.append(((views - embedding) @ self.prompt_embeddings.T).norm(dim=2).mean(dim=0))
        if "length" in groups:
            columns.append(raw_embedding.norm(dim=1))
        return torch.column_stack(columns)

    def compute_z_scores(self, embedding: Tensor) -> Tensor:
        """Return the N×P responses, standardized by those of the clean training images."""
        responses = embedding @ self.prompt_embeddings.T
        return (responses - self.clean_mean) / (self.clean_std + _EPSILON)

    def _compute_masses(self, responses: Tensor) -> Tensor:
        """Return the N×K sums of the positive normalized responses in each category."""
        return F.normalize(responses, dim=1).relu() @ self.membership

    def _compute_category_features(self, unit_responses: Tensor, masses: Tensor) -> list[Tensor]:
        averaging = self.membership / self.membership.sum(dim=0)
        means = unit_responses @ averaging
        stds = ((unit_responses - means @ self.membership.T).square() @ averaging + _EPSILON).sqrt()
        maxima = (unit_responses[:, :, None] + self.membership.log()).amax(dim=1)
        first, second = F.normalize(masses, p=1, dim=1).topk(2, dim=1).values.unbind(1)
        return [masses, means, stds, maxima, _compute_entropy(masses), first - second]

    def _compute_graph_features(self, responses: Tensor) -> list[Tensor]:
        roughness = self.graph.compute_roughness(responses)
        diffused = self.graph.diffuse_responses(responses)
        top_roughness = roughness.topk(min(_TOP_ROUGHNESS_COUNT, roughness.shape[1]), dim=1).values
        variance, mean = torch.var_mean(roughness, dim=1, correction=0)
        return [
            roughness.sum(dim=1) / 2,
            top_roughness[:, 0],
            mean,
            variance,
            top_roughness.mean(dim=1),
            (diffused - responses).norm(dim=1),
            F.cosine_similarity(diffused, responses),
            _compute_entropy(self._compute_masses(diffused)),
        ]


def _compute_entropy(masses: Tensor) -> Tensor:
    """Return the entropy of each row of the N×K `masses`, normalized to sum to 1."""
    probabilities = F.normalize(masses, p=1, dim=1)
    return -(probabilities * (probabilities + _EPSILON).log()).sum(dim=1)


def _compute_whitening(responses: Tensor) -> Tensor:
    """Return W such that ‖(s − mean) W‖² is the squared Mahalanobis distance of a response s."""
    covariance = torch.atleast_2d(responses.T.cov(correction=0))
    diagonal = _SHRINKAGE * covariance.diagonal() + _RIDGE
    return torch.linalg.cholesky((1 - _SHRINKAGE) * covariance + diagonal.diag()).inverse().T

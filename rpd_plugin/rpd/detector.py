"""The response-profile detector (RPD) and its single-view variant."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from rpd_plugin.detectors.base import Detector, Split
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.errors import UsageError, make_unknown_name_error
from rpd_plugin.registry import register
from rpd_plugin.rpd.features import GROUPS, ResponseProfile, get_feature_names
from rpd_plugin.rpd.head import PAIRS_PER_BATCH, ClassifierHead, train_head
from rpd_plugin.rpd.prompts import read_prompts
from rpd_plugin.transforms import Blur, Contrast, Shift

VIEWS = (Shift(1, 1), Blur(0.7), Contrast(0.99))


@register("rpd")
class ResponseProfileDetector(Detector):
    """An MLP on features of the image's similarities to general prompts; four encoder passes.

    Source: Vashagh and Razavi-Far, arXiv 2610.10436. docs/detectors.md defines the features.

    Args:
        prompts: "default", "reworded", "meaningless", or the path of a YAML file.
        groups: The feature groups to use, from `GROUPS`. Defaults to `default_groups`.
        neighbours: The number of neighbors of each prompt in the prompt graph.
        categories: The number of leading prompt categories to keep. Defaults to all.
        per_category: The number of leading prompts to keep in each category. Defaults to all.
        template: A string with one `{}` that replaces the prompt file's template.
        pairs_per_batch: The pairs of an attacked image and its source in each training update.
    """

    version = 2
    reads_pixels = False
    requires_attacks = True
    module_factories: ClassVar = {
        "profile": ResponseProfile.from_state_dict,
        "head": ClassifierHead.from_state_dict,
    }
    default_groups: Sequence[str] = GROUPS

    def __init__(
        self,
        prompts: str = "default",
        groups: Sequence[str] | None = None,
        neighbours: int = 8,
        categories: int | None = None,
        per_category: int | None = None,
        template: str | None = None,
        pairs_per_batch: int = PAIRS_PER_BATCH,
    ) -> None:
        self.groups = [groups] if isinstance(groups, str) else list(groups or self.default_groups)
        self.neighbor_count = neighbours
        self.prompt_options = (str(prompts), categories, per_category, template)
        self.pairs_per_batch = pairs_per_batch

    def validate(self) -> None:
        for group in self.groups:
            if group not in GROUPS:
                raise make_unknown_name_error("feature group", group, GROUPS)
        counts = {"neighbours": self.neighbor_count, "pairs_per_batch": self.pairs_per_batch}
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise UsageError(f"{name} must be a positive integer; got {count!r}.")
        read_prompts(*self.prompt_options)

    def views(self, batch: Batch) -> Sequence[Batch]:
        return batch.resized.views(VIEWS) if "stability" in self.groups else ()

    def compute_features(self, batch: Batch) -> Tensor:
        """Return the N×features response profile, before standardization."""
        view_embeddings = [view.embedding for view in self.views(batch)]
        return self.profile(batch.raw_embedding, view_embeddings, self.groups)

    def score(self, batch: Batch) -> Tensor:
        return self.head(self.compute_features(batch))

    def fit(self, train: Split, val: Split) -> None:
        self.prompts = read_prompts(*self.prompt_options)
        self.profile = ResponseProfile.fit(
            self.backbone.encode_text(self._list_prompts()),
            [len(prompts) for prompts in self.prompts.values()],
            self.neighbor_count,
            torch.cat([batch.embedding for batch in train.clean()]),
        )
        clean_features = torch.cat([self.compute_features(batch) for batch in train.clean()])
        transformed_features = torch.cat(
            [clean_features[:0], *(self.compute_features(batch) for batch in train.harmless())]
        )
        pair_features = [
            torch.stack([self.compute_features(pair.attacked), self.compute_features(pair.clean)])
            for pair in train.pairs()
        ]
        validation_features = val.gather(self.compute_features)
        if not pair_features or not len(validation_features[1]):
            raise UsageError("no attack succeeded on its training or validation images.")
        self.head = ClassifierHead(clean_features)
        train_head(
            self.head,
            torch.cat(pair_features, dim=1),
            transformed_features,
            validation_features,
            self.pairs_per_batch,
        )

    def explain(self, batch: Batch) -> list[str]:
        """Return the two groups with the highest attribution and the three most atypical prompts.

        A feature's attribution is the score's gradient times its offset from the clean mean.
        """
        with torch.enable_grad():
            features = self.compute_features(batch).detach().requires_grad_()
            (gradients,) = torch.autograd.grad(self.head(features).sum(), features)
        batch_attributions = (gradients * (features.detach() - self.head.mean)).tolist()
        batch_z_scores = self.profile.compute_z_scores(batch.embedding)
        feature_names = get_feature_names(list(self.prompts), self.groups)
        prompts = self._list_prompts()
        explanations = []
        for attributions, z_scores in zip(batch_attributions, batch_z_scores, strict=True):
            totals: dict[str, float] = defaultdict(float)
            for (group, _), attribution in zip(feature_names, attributions, strict=True):
                totals[group] += attribution
            top_groups = sorted(totals, key=totals.__getitem__, reverse=True)[:2]
            top_indices = z_scores.abs().argsort(descending=True)[:3].tolist()
            group_text = ", ".join(f"{group} {totals[group]:+.1f}" for group in top_groups)
            prompt_text = ", ".join(
                f"{prompts[index]!r} {z_scores[index]:+.1f}σ" for index in top_indices
            )
            explanations.append(f"groups: {group_text}; prompts: {prompt_text}")
        return explanations

    def get_feature_count(self) -> int:
        return len(self.head.mean)

    def describe_example(self, clean: Batch, attacked: Batch) -> dict[str, Any]:
        """Return the prompt graph, and the responses and features as [clean, attacked] pairs."""
        batches = (clean, attacked)
        prompt_embeddings = self.profile.prompt_embeddings
        return {
            "prompts": self.prompts,
            "links": self.profile.graph.adjacency.triu().nonzero().tolist(),
            "responses": [(prompt_embeddings @ batch.embedding[0]).tolist() for batch in batches],
            "feature_names": get_feature_names(list(self.prompts), self.groups),
            "features": [
                self.head.standardize(self.compute_features(batch))[0].tolist() for batch in batches
            ],
        }

    def _list_prompts(self) -> list[str]:
        """Return the prompts of all categories, in order."""
        return [prompt for prompts in self.prompts.values() for prompt in prompts]


@register("rpd_one_view")
class SingleViewResponseProfileDetector(ResponseProfileDetector):
    """The response-profile detector without its stability features; one encoder pass."""

    version = 2
    default_groups = tuple(group for group in GROUPS if group != "stability")

"""The input of a detector: images and the models' outputs for them."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rpd_plugin.detectors.feature_provider import (
    RESIZE_STEP,
    FeatureProvider,
    UnhashableView,
    View,
    ViewChain,
)
from rpd_plugin.errors import UsageError, make_unknown_name_error
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.image_tensors import compute_image_ids
from rpd_plugin.utils.precision import Precision
from rpd_plugin.utils.seeding import PerImageGenerator, derive_seed
lazy from rpd_plugin.models.auxiliary import AuxiliaryModel


class Batch:
    """N images of one size. Each feature is computed on first use, once for all detectors.

    Gradients flow from every feature back to the pixels. Do not change a feature in place.

    Args:
        images: Shape (N, 3, H, W), in [0, 1].
        models: The backbone and the victim.
        seed: Seeds `noise` and `generator`.
        layers: The layer indices to keep from each encoder pass; see `FeatureProvider`.
    """

    def __init__(
        self, images: Tensor, models: ModelSet, seed: int = 0, layers: set[int] | None = None
    ) -> None:
        layers = set() if layers is None else layers
        self._bind(FeatureProvider(lambda: images, len(images), models, layers), models, seed, ())

    @classmethod
    def from_provider(
        cls, provider: FeatureProvider, models: ModelSet, seed: int, chain: ViewChain = ()
    ) -> Self:
        """Return the batch of the view `chain` of `provider`'s images.

        `models` are the provider's, with the auxiliary models of the detector that reads it.
        """
        batch = cls.__new__(cls)
        batch._bind(provider, models, seed, chain)
        return batch

    def _bind(
        self, provider: FeatureProvider, models: ModelSet, seed: int, chain: ViewChain
    ) -> None:
        self.models = models
        self.seed = seed
        self.chain = chain
        self._provider = provider
        self._views: dict[Hashable, Batch] = {}

    def __len__(self) -> int:
        return self._provider.image_count

    @property
    def images(self) -> Tensor:
        """The pixels, of shape (N, 3, H, W), in [0, 1]."""
        return self._provider.get_images(self.chain)

    @property
    def logits(self) -> Tensor:
        """The victim's logits, of shape (N, classes)."""
        return self._provider.get_logits(self.chain)

    @property
    def embedding(self) -> Tensor:
        """The backbone's unit embedding, of shape (N, D)."""
        return self._provider.get_embedding(self.chain)

    @property
    def raw_embedding(self) -> Tensor:
        """The backbone's embedding before normalization, of shape (N, D)."""
        return self._provider.get_raw_embedding(self.chain)

    def layer(self, index: int) -> Tensor:
        """Return the output of block or stage `index`, of shape (N, tokens, channels).

        Raises:
            UsageError: If the backbone has no such layer.
        """
        name, depth = self.models.backbone.name, self.models.backbone.depth
        if not -depth <= index < depth:
            raise UsageError(f"{name} has layers 0 to {depth - 1}; got index {index}.")
        return self._provider.get_layer(self.chain, index % depth)

    @property
    def layer_stats(self) -> list[Tensor]:
        """For each layer, the mean and std over its tokens, of shape (N, 2, channels)."""
        indices = range(self.models.backbone.depth)
        return [self._provider.get_layer_stats(self.chain, index) for index in indices]

    def get_features(self, alias: str) -> Tensor:
        """Return the features of the detector's auxiliary model `alias`, of shape (N, D)."""
        return self._provider.get_auxiliary_output(self.chain, self._get_model(alias), "features")

    def get_logits(self, alias: str) -> Tensor:
        """Return the logits of the detector's auxiliary model `alias`, of shape (N, classes).

        Raises:
            UsageError: If the model cannot classify the victim's classes.
        """
        if not (model := self._get_model(alias)).has_logits:
            raise UsageError(f"model {model.name} has no logits: {model.logits_error}")
        return self._provider.get_auxiliary_output(self.chain, model, "logits")

    def with_images(self, images: Tensor) -> Batch:
        """Return a batch of other `images` (N, 3, H, W), with the same models and seed."""
        return Batch(images, self.models, self.seed)

    def compute_gradient(self, loss: Callable[[Batch], Tensor]) -> Tensor:
        """Return the gradient of `loss(batch)`, of shape (N,), with respect to `images`.

        It works where gradients are disabled. If `images` require gradients, as in an adaptive
        attack, the result is itself differentiable.
        """
        images = self.images
        create_graph = torch.is_grad_enabled() and images.requires_grad
        models = self.models
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            if create_graph:  # the fused attention and compiled blocks have no second derivative
                models = models.with_precision(Precision.FLOAT32)
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            point = images.clone() if create_graph else images.detach().clone().requires_grad_()
            total = loss(Batch(point, models, self.seed)).sum()
            return torch.autograd.grad(total, point, create_graph=create_graph)[0]

    @property
    def resized(self) -> Batch:
        """These images at the encoder's resolution."""
        if self.chain[-1:] == (RESIZE_STEP,):
            return self
        return self._get_view(RESIZE_STEP, RESIZE_STEP)

    def view(self, transform: View) -> Batch:
        """Return these images after `transform`, which must not change its input in place."""
        try:
            hash(transform)
        except TypeError:
            return self._get_view(id(transform), UnhashableView(transform))
        return self._get_view(transform, transform)

    def views(self, transforms: Sequence[View]) -> list[Batch]:
        """Return a view for each transform. They are encoded together with the original images."""
        views = [self.view(transform) for transform in transforms]
        self._provider.group_for_encoding(view.chain for view in views)
        return views

    @cached_property
    def generator(self) -> torch.Generator:
        """One seeded generator for the batch. Unlike `noise`, its draws depend on batch order."""
        return torch.Generator(self.models.backbone.device).manual_seed(self.batch_seed)

    @cached_property
    def noise(self) -> PerImageGenerator:
        """A seeded random stream for each image, with `uniform(*shape)` and `normal(*shape)`."""
        images = self.images
        return PerImageGenerator.from_ids(compute_image_ids(images), self.seed, "", images.device)

    @property
    def batch_seed(self) -> int:
        """The seed of draws that are not made for each image. It differs for each batch."""
        return derive_seed(self.seed, self._provider.content_digest)

    def share_features(self, models: ModelSet, seed: int) -> Batch:
        """Return a batch of the same features for another detector, with its own random streams."""
        return Batch.from_provider(self._provider, models, seed, self.chain)

    def fork(self, seed: int, *, keep_gradients: bool) -> Batch:
        """Return this batch under another seed, sharing the deterministic features so far."""
        provider = self._provider.fork(keep_gradients=keep_gradients)
        return Batch.from_provider(provider, self.models, seed, self.chain)

    @staticmethod
    def encode_together(batches: Sequence[Batch]) -> None:
        """Encode `batches`, of any image sizes, and their `views` in shared passes."""
        FeatureProvider.encode_together([batch._provider for batch in batches])

    def was_modified(self) -> bool:
        """Return whether a feature of this batch or of a view has been changed in place."""
        return self._provider.was_modified()

    def _get_model(self, alias: str) -> AuxiliaryModel:
        if alias not in self.models.auxiliary:
            raise make_unknown_name_error(
                "alias in auxiliary_models:", alias, self.models.auxiliary
            )
        return self.models.auxiliary[alias]

    def _get_view(self, key: Hashable, step: Hashable) -> Batch:
        """Return the batch that appends `step` to this view chain, memoized under `key`."""
        if key not in self._views:
            self._views[key] = Batch.from_provider(
                self._provider, self.models, self.seed, (*self.chain, step)
            )
        return self._views[key]

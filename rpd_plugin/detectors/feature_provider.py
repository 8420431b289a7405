"""Computes the features of one batch and of its views, each at most once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rpd_plugin import transforms
from rpd_plugin.models.model_set import ModelSet, compute_logits
lazy from rpd_plugin.models.auxiliary import AuxiliaryModel

type View = Callable[[Tensor], Tensor]
type ViewChain = tuple[Hashable, ...]  # the steps from the original images to a view

RESIZE_STEP = "resize"  # resizes to the encoder's resolution


@dataclass(frozen=True, eq=False)
class UnhashableView:
    """Wraps an unhashable transform, so that it can be a step of a `ViewChain`."""

    transform: View

    def __call__(self, images: Tensor) -> Tensor:
        return self.transform(images)


def is_library_step(step: Hashable) -> bool:
    """Return whether `step` is this package's own, and so deterministic and versioned."""
    return step == RESIZE_STEP or type(step).__module__ == transforms.__name__


def strip_resize(chain: ViewChain) -> ViewChain:
    """Return `chain` without a final resize, which the encoder applies anyway."""
    return chain[:-1] if chain[-1:] == (RESIZE_STEP,) else chain


class FeatureProvider:
    """Runs the models on demand and memoizes every tensor by view chain and feature name.

    Args:
        load_images: Returns the original images, of shape (N, 3, H, W).
        image_count: N.
        models: The models, with the precision in which they run.
        requested_layers: The layer indices to keep from each pass. Layers are added as they are
            requested, so providers that share the set need no second pass for them.
    """

    content_digest = ""  # distinguishes the batches of a run, which share one seed

    def __init__(
        self,
        load_images: Callable[[], Tensor],
        image_count: int,
        models: ModelSet,
        requested_layers: set[int],
    ) -> None:
        self.image_count = image_count
        self.models = models
        self.requested_layers = requested_layers
        self._load_images = load_images
        self._tensors: defaultdict[ViewChain, dict[str, Tensor]] = defaultdict(dict)
        self._versions: dict[tuple[ViewChain, str], int] = {}
        self._encoding_groups: dict[ViewChain, list[ViewChain]] = {}

    def get_images(self, chain: ViewChain) -> Tensor:
        """Return the pixels of the view, of shape (N, 3, H, W)."""
        if not chain:
            return self._memoize(chain, "images", self._load_images)
        return self._memoize(
            chain, "images", lambda: self._apply_step(chain[-1], self.get_images(chain[:-1]))
        )

    def get_raw_embedding(self, chain: ViewChain) -> Tensor:
        """Return the backbone's embedding of the view before normalization, of shape (N, D)."""
        chain = strip_resize(chain)
        return self._memoize(chain, "raw_embedding", lambda: self._compute_raw_embedding(chain))

    def get_embedding(self, chain: ViewChain) -> Tensor:
        """Return the backbone's unit embedding of the view, of shape (N, D)."""
        return self._memoize(
            chain, "embedding", lambda: F.normalize(self.get_raw_embedding(chain), dim=1)
        )

    def get_logits(self, chain: ViewChain) -> Tensor:
        """Return the victim's logits for the view, of shape (N, classes)."""
        if (zero_shot := self.models.zero_shot) is None:
            return self._memoize(chain, "logits", lambda: self._compute_victim_logits(chain))
        return self._memoize(
            chain, "logits", lambda: zero_shot.classify_embedding(self.get_raw_embedding(chain))
        )

    def get_layer(self, chain: ViewChain, index: int) -> Tensor:
        """Return the output of the backbone's layer `index`, of shape (N, tokens, channels)."""
        chain, name = strip_resize(chain), f"layer {index}"
        if name not in self._tensors[chain]:
            self.requested_layers.add(index)
            self._run_encoder([(self, chain)])
        return self._tensors[chain][name]

    def get_layer_stats(self, chain: ViewChain, index: int) -> Tensor:
        """Return the mean and std over the tokens of layer `index`, of shape (N, 2, channels)."""
        return self._memoize(
            chain, f"layer_stats {index}", lambda: self._compute_layer_stats(chain, index)
        )

    def get_auxiliary_output(self, chain: ViewChain, model: AuxiliaryModel, field: str) -> Tensor:
        """Return the `field`, "features" or "logits", of `model`'s output for the view."""
        name = f"{field} {model.fingerprint}"
        return self._memoize(chain, name, lambda: self._compute_auxiliary(chain, model, field))

    def group_for_encoding(self, chains: Iterable[ViewChain]) -> None:
        """Make the views share an encoder pass with each other and with the original images."""
        group = [(), *map(strip_resize, chains)]
        self._encoding_groups.update(dict.fromkeys(group, group))

    @staticmethod
    def encode_together(providers: Sequence[FeatureProvider]) -> None:
        """Encode the original images and the grouped views of `providers` in shared passes."""
        providers[0]._run_encoder(
            [(provider, chain) for provider in providers for chain in provider._list_pending(())]
        )

    def fork(self, *, keep_gradients: bool) -> FeatureProvider:
        """Return a provider that starts with the tensors of all deterministic views."""
        self.get_images(())
        fork = FeatureProvider(
            self._load_images, self.image_count, self.models, self.requested_layers
        )
        for chain, tensors in self._tensors.items():
            if all(map(is_library_step, chain)):
                fork._tensors[chain] = {
                    name: tensor if keep_gradients else tensor.detach()
                    for name, tensor in tensors.items()
                }
        return fork

    def was_modified(self) -> bool:
        """Return whether a tensor has been changed in place since it was first returned."""
        return any(
            self._tensors[chain][name]._version != version
            for (chain, name), version in self._versions.items()
        )

    def _memoize(self, chain: ViewChain, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return the tensor `name` of the view, calling `compute` on the first request."""
        tensors = self._tensors[chain]
        if name not in tensors:
            tensors[name] = compute()
        if not tensors[name].is_inference():
            self._versions.setdefault((chain, name), tensors[name]._version)
        return tensors[name]

    def _apply_step(self, step: Hashable, images: Tensor) -> Tensor:
        """Return `images` after one step of a view chain."""
        return step(images) if callable(step) else self.models.backbone.preprocess.resize(images)

    def _compute_raw_embedding(self, chain: ViewChain) -> Tensor:
        self._run_encoder([(self, member) for member in self._list_pending(chain)])
        return self._tensors[chain]["raw_embedding"]

    def _compute_victim_logits(self, chain: ViewChain) -> Tensor:
        return compute_logits(self.models.victim, self.get_images(chain), self.models.precision)

    def _compute_auxiliary(self, chain: ViewChain, model: AuxiliaryModel, field: str) -> Tensor:
        output = model.encode(self.get_images(chain))._asdict()
        for name, tensor in output.items():
            if tensor is not None:
                self._tensors[chain][f"{name} {model.fingerprint}"] = tensor
        return output[field]

    def _compute_layer_stats(self, chain: ViewChain, index: int) -> Tensor:
        self.requested_layers.update(range(self.models.backbone.depth))
        variance, mean = torch.var_mean(self.get_layer(chain, index), dim=1, correction=0)
        return torch.stack([mean, (variance + 1e-12).sqrt()], dim=1)

    def _list_pending(self, chain: ViewChain) -> list[ViewChain]:
        """Return the views in the encoding group of `chain` that have no embedding yet."""
        group = dict.fromkeys(self._encoding_groups.get(chain, [chain]))
        return [member for member in group if "raw_embedding" not in self._tensors[member]]

    def _run_encoder(self, views: Sequence[tuple[FeatureProvider, ViewChain]]) -> None:
        """Encode `views` in the fewest passes that stay within the backbone's batch size."""
        start = image_count = 0
        for index, (provider, _) in enumerate(views):
            if image_count and image_count + provider.image_count > self.models.backbone.batch_size:
                self._run_encoder_pass(views[start:index])
                start, image_count = index, 0
            image_count += provider.image_count
        if image_count:
            self._run_encoder_pass(views[start:])

    def _run_encoder_pass(self, views: Sequence[tuple[FeatureProvider, ViewChain]]) -> None:
        """Encode `views` in one pass, and give each its rows of the output."""
        images = [provider.get_images((*chain, RESIZE_STEP)) for provider, chain in views]
        output = self.models.backbone.encode(
            torch.cat(images) if len(images) > 1 else images[0],
            self.requested_layers,
            self.models.precision,
        )
        start = 0
        for provider, chain in views:
            rows = slice(start, start := start + provider.image_count)
            tensors = provider._tensors[chain]
            # A copy has its own version counter, which `was_modified` reads.
            tensors.setdefault("raw_embedding", output.embedding[rows].clone())
            for index, layer in output.layers.items():
                tensors.setdefault(f"layer {index}", layer[rows])

"""The interface that every detector implements, and the data that it is fitted on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rpd_plugin.detectors.batch import Batch
from rpd_plugin.metrics.detection import compute_auroc
from rpd_plugin.models.base import Backbone
from rpd_plugin.transforms import Transform

type ModuleFactory = Callable[[Mapping[str, Tensor]], nn.Module]

# `fit` cannot mutate values of these types, so those that a constructor sets need not be saved.
_CONSTANT_TYPES = (
    Transform,
    FunctionType,
    BuiltinFunctionType,
    PurePath,
    torch.device,
    torch.dtype,
)


@dataclass(frozen=True)
class AdversarialPair:
    """Attacked images, aligned by row with their clean sources and true labels."""

    clean: Batch
    attacked: Batch
    labels: Tensor
    attack: str


class Split:
    """Training or validation data. Every call of a method starts a new iteration."""

    def clean(self) -> Iterator[Batch]:
        """Yield the clean images."""
        raise NotImplementedError

    def harmless(self) -> Iterator[Batch]:
        """Yield the images with a benign transform, if the protocol has any."""
        raise NotImplementedError

    def pairs(self) -> Iterator[AdversarialPair]:
        """Yield the successfully attacked images with their clean sources."""
        raise NotImplementedError

    @torch.no_grad()
    def innocent(self, measure: Callable[[Batch], Tensor]) -> Tensor:
        """Return `measure(batch)` of all benign images, clean or transformed, concatenated."""
        return torch.cat([measure(batch) for batch in chain(self.clean(), self.harmless())])

    @torch.no_grad()
    def gather(self, measure: Callable[[Batch], Tensor]) -> tuple[Tensor, Tensor]:
        """Return `measure(batch)` of all benign images, and of all attacked images."""
        negatives = self.innocent(measure)
        positives = torch.cat([negatives[:0], *(measure(pair.attacked) for pair in self.pairs())])
        return negatives, positives

    def choose(self, settings: Sequence[Any], score: Callable[[Batch, Any], Tensor]) -> Any:
        """Return the setting for which `score(batch, setting)` has the highest AUC.

        The earliest setting wins a tie, or if there are no attacked images.
        """
        negatives, positives = self.gather(
            lambda batch: torch.stack([score(batch, setting) for setting in settings], dim=1)
        )
        if not len(positives):
            return settings[0]
        columns = zip(negatives.T.cpu().numpy(), positives.T.cpu().numpy(), strict=True)
        aucs = [compute_auroc(negative, positive) for negative, positive in columns]
        return settings[aucs.index(max(aucs))]


class Detector:
    """The base class of detectors. Only `score` is required; options are constructor keywords.

    Attributes:
        version: An integer to raise when the scores change. A subclass does not inherit it.
        control: Whether the detector is an experimental control, which tables do not rank.
        reads_layer_stats: Whether to keep `Batch.layer_stats` from each image's first encoder pass.
        reads_pixels: Whether it may read `Batch.images`, `Batch.noise`, `Batch.layer` or a view
            that `views` does not declare. If no detector does, large float images are not stored.
        fit_reads_views_of: The data of which `fit` reads the views, such as "val.pairs", or None
            for all. The views of other training data are encoded only on demand.
        module_factories: For an attribute that holds a module or a list of modules, a function
            that builds the module from its `state_dict`. Such a module is saved as tensors only,
            without its class name. Other modules are saved with their class name.
        requires_attacks: Whether `fit` needs adversarial images, so that `--no-attacks` is refused.
        auxiliary_models: Further frozen models, as a mapping from an alias to a model's name, for
            `Batch.get_features` and `Batch.get_logits`. The constructor may set it.
        backbone: The encoder, set before `fit` and `score`. `encode_text(prompts)` embeds text.
    """

    registry_kind: ClassVar[str] = "detector"
    version: ClassVar[int | None] = None
    control: ClassVar[bool] = False
    reads_layer_stats: ClassVar[bool] = False
    reads_pixels: ClassVar[bool] = True
    fit_reads_views_of: ClassVar[Sequence[str] | None] = None
    module_factories: ClassVar[Mapping[str, ModuleFactory]] = {}

    requires_attacks: bool = False
    auxiliary_models: Mapping[str, str] = MappingProxyType({})
    backbone: Backbone

    def score(self, batch: Batch) -> Tensor:
        """Return scores of shape (N,); higher means adversarial. Adaptive attacks use gradients."""
        raise NotImplementedError(f"{type(self).__name__} has no score method")

    def fit(self, train: Split, val: Split) -> None:
        """Fit a new instance once, with seeded generators and the backbone's device as default."""

    def views(self, batch: Batch) -> Sequence[Batch]:
        """Return the views that `score` reads, so that they can be encoded in advance."""
        return ()

    def validate(self) -> None:
        """Raise `UsageError` for invalid options. Called before any attack or fit runs."""

    def get_state(self) -> dict[str, Any]:
        """Return the values to save: tensors, arrays, modules and JSON, in lists and dicts."""
        initial_attributes = getattr(self, "_initial_attributes", {})
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("backbone", "_initial_attributes")
            and not (value is initial_attributes.get(name) and _is_constant(value))
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state` on a new instance with the same options."""
        vars(self).update(state)

    def explain(self, batch: Batch) -> list[str] | None:
        """Return a one-line explanation of each image's score, or None if unsupported."""
        return None

    def adaptive_loss(self, batch: Batch) -> Tensor | None:
        """Return a surrogate loss of shape (N,), which attacks minimize in addition to `score`."""
        return None

    def adaptive_attack(self, batch: Batch, labels: Tensor, eps: float) -> Tensor | None:
        """Return N×3×H×W images from a custom attack on this detector. They are verified too."""
        return None

    def get_feature_count(self) -> int | None:
        """Return the length of the fitted feature vector, for the `dimension` of ablation rows."""
        return None

    def describe_example(self, clean: Batch, attacked: Batch) -> dict[str, Any] | None:
        """Return the JSON data that `rpd report` plots for the first image of both batches."""
        return None


def get_required_layers(detector: Detector) -> set[int]:
    """Return the indices of the layers to keep from the first encoder pass, to avoid a second."""
    return set(range(detector.backbone.depth)) if detector.reads_layer_stats else set()


def _is_constant(value: Any) -> bool:
    """Return whether `value` has one of `_CONSTANT_TYPES`, or is a non-empty sequence of such."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_constant, value))
    return isinstance(value, _CONSTANT_TYPES)

"""Frozen models that detectors and transfer attacks use besides the backbone."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from rpd_plugin.errors import UsageError
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.class_mapping import pad_columns
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.prompts import Classes
from rpd_plugin.models.transformers import loading as transformers_loading
from rpd_plugin.models.vision_models import VisionModel, load_vision_model
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.hashing import hash_file, hash_values

_shared_vision_models: WeakValueDictionary[str, VisionModel] = WeakValueDictionary()
# Keyed by the `id` of the network, which each value keeps alive, and the classes.
_shared_models: WeakValueDictionary[tuple[int, str], AuxiliaryModel] = WeakValueDictionary()


class AuxiliaryOutput(NamedTuple):
    """The result of one pass over N images.

    Attributes:
        features: Shape (N, D), not normalized.
        logits: Shape (N, K), or None if the model has no logits.
    """

    features: Tensor
    logits: Tensor | None


class AuxiliaryModel(nn.Module):
    """A frozen network with its preprocessing, and logits for `classes` if it can compute them.

    Attributes:
        counter: The network, which counts the passes. Models that differ only in their classes
            share it, and an image-text model shares it with the backbone of the same name.
        zero_shot: The classifier of an image-text model, if there are classes.
        logits_error: The reason why the model has no logits, or an empty string if it has them.
    """

    def __init__(self, network: Backbone | VisionModel, classes: Classes | None) -> None:
        super().__init__()
        self.counter = network
        self.logits_error = ""
        self.zero_shot: ZeroShotClassifier | None = None
        self._columns: list[list[int]] | None = None
        if isinstance(network, VisionModel) and not network.is_classifier:
            self.logits_error = "it is an encoder, without a classification head or a text tower."
        elif not classes:
            self.logits_error = "the task has no classes."
        elif isinstance(network, Backbone):
            self.zero_shot = ZeroShotClassifier(network, classes)
        else:
            try:
                self._columns = pad_columns(network.map_classes(list(classes)))
            except UsageError as error:
                self.logits_error = str(error)
        self.eval()

    @property
    def name(self) -> str:
        """The name that it was loaded by."""
        return self.counter.name

    @property
    def has_logits(self) -> bool:
        """Whether `encode` returns logits."""
        return not self.logits_error

    @property
    def passes(self) -> int:
        """The number of images that `counter` has encoded."""
        return self.counter.passes

    @property
    def on_encode(self) -> Callable[[int], None] | None:
        """The callback of `counter`, which receives the image count of each pass."""
        return self.counter.on_encode

    @on_encode.setter
    def on_encode(self, callback: Callable[[int], None] | None) -> None:
        self.counter.on_encode = callback

    @property
    def weights_digest(self) -> str:
        """The digest of the network's weights. Guards store it."""
        return self.counter.weights_digest

    @cached_property
    def fingerprint(self) -> str:
        """The digest of the architecture, weights, preprocessing and class mapping."""
        prompts = self.zero_shot and self.zero_shot.fingerprint
        return hash_values(self.counter.fingerprint, self.has_logits, prompts, self._columns)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    @enforce_float32()
    def encode(self, images: Tensor) -> AuxiliaryOutput:
        """Run one differentiable float32 pass on `images`, of shape (N, 3, H, W) and in [0, 1]."""
        if isinstance(self.counter, Backbone):
            embedding = self.counter.encode(images).embedding
            if self.zero_shot is None:
                return AuxiliaryOutput(embedding, None)
            return AuxiliaryOutput(embedding, self.zero_shot.classify_embedding(embedding))
        features, logits = self.counter.encode(images)
        if logits is not None and self._columns is not None:
            logits = logits[:, self._columns].amax(dim=2)
        return AuxiliaryOutput(features, logits if self.has_logits else None)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape (N, K), or raise `UsageError` if the model has none."""
        if not self.has_logits or (logits := self.encode(images).logits) is None:
            raise UsageError(f"model {self.name} has no logits: {self.logits_error}")
        return logits


def load_auxiliary_model(
    name: str, classes: Classes | None, device: torch.device, data_dir: Path
) -> AuxiliaryModel:
    """Return the model `name` that is in memory on `device`, loading it if there is none.

    Other callers may hold the same instance, so it must not be moved or modified.

    Args:
        name: The name of a backbone or a victim, or `transformers:NAME` for a vision encoder.
        classes: The class names, or a mapping from each to its prompts. None gives no logits.
        device: The target device.
        data_dir: Its subdirectory `models` holds RobustBench's checkpoints.

    Raises:
        UsageError: If `name` is invalid or the weights cannot be loaded.
    """
    network = _get_shared_network(name, device, data_dir)
    key = (id(network), hash_values(list(classes or ()), classes))
    if (model := _shared_models.get(key)) is None:
        model = _shared_models[key] = AuxiliaryModel(network, classes)
    return model


def _get_shared_network(name: str, device: torch.device, data_dir: Path) -> Backbone | VisionModel:
    """Return the shared backbone or vision model `name`."""
    library = name.partition(":")[0]
    if library not in ("timm", "robustbench", "transformers"):
        return get_shared_backbone(name, device)
    files = transformers_loading.list_files(name) if library == "transformers" else []
    model_directory = data_dir.resolve() if library == "robustbench" else None
    key = hash_values(name, str(device), model_directory, [hash_file(path) for path in files])
    if (network := _shared_vision_models.get(key)) is None:
        if library == "transformers" and transformers_loading.has_both_towers(name):
            return get_shared_backbone(name, device)
        with torch.inference_mode(False):
            network = _shared_vision_models[key] = load_vision_model(name, data_dir).to(device)
    return network

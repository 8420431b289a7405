"""Pretrained image classifiers and encoders that have no text tower, one class for each library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, override

import timm
import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
lazy import transformers

from rpd_plugin.errors import UsageError, format_exception, make_unknown_name_error
from rpd_plugin.integrations.robustbench import get_zoo_transform, load_zoo_model, parse_zoo_name
from rpd_plugin.models.base import hash_weights
from rpd_plugin.models.class_mapping import (
    map_classes_to_outputs,
    map_imagenet_classes,
    map_zoo_classes,
)
from rpd_plugin.models.preprocessing import Preprocessor
from rpd_plugin.models.transformers import loading as transformers_loading
from rpd_plugin.models.transformers.frozen_view import IN_MEMORY_PREFIX, create_frozen_view
from rpd_plugin.models.transformers.preprocessing import create_preprocessor
from rpd_plugin.models.zoo_preprocessing import ZooPreprocessor
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.seeding import seed_global_generators

_CPU = torch.device("cpu")
_IMAGENET_CLASS_COUNT = 1000
_CLASSIFIER_MARKER = "ForImageClassification"  # in the name of each classifier of transformers


class VisionModel(nn.Module, ABC):
    """A frozen image model with its preprocessing.

    Attributes:
        name: The name that it was loaded by.
        model: The library's module.
        preprocess: The differentiable resizing and normalization that `encode` applies.
        passes: The number of images encoded so far.
        on_encode: An optional callback that receives the image count of each `encode` call.
    """

    def __init__(self, name: str, model: Any, preprocess: Preprocessor | ZooPreprocessor) -> None:
        super().__init__()
        self.name = name
        self.model: Any = model.eval().requires_grad_(False)
        self.preprocess = preprocess
        self.passes = 0
        self.on_encode: Callable[[int], None] | None = None

    @abstractmethod
    def map_classes(self, classes: Sequence[str]) -> list[list[int]] | None:
        """Return the output indices of each class, or None for all outputs in order.

        Raises:
            UsageError: If the model lacks one of `classes`.
        """

    @abstractmethod
    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the result of `encode` for preprocessed `pixels`."""

    @property
    def is_classifier(self) -> bool:
        """Whether the model has a classification head."""
        return True

    def get_config(self) -> Any:
        """Return JSON values that identify the architecture."""
        return self.name

    @cached_property
    def weights_digest(self) -> str:
        """`hash_weights` of the library's module."""
        return hash_weights(self.model)

    @cached_property
    def fingerprint(self) -> str:
        """The digest of the architecture, weights and preprocessing."""
        return hash_values(self.get_config(), self.weights_digest, self.preprocess.get_config())

    @override
    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the features (N, D) and all outputs (N, K) for `images` (N, 3, H, W), in [0, 1].

        A classifier's features are the input of its last layer. An encoder's outputs are None.
        """
        if not torch.compiler.is_exporting():  # `len` would fix a dynamic batch size
            self.passes += len(images)
            if self.on_encode:
                self.on_encode(len(images))
        return self._encode_pixels(self.preprocess(images))


def load_vision_model(name: str, data_dir: Path) -> VisionModel:
    """Load `timm:NAME`, `robustbench:NAME` or `transformers:NAME` on the CPU.

    Raises:
        UsageError: If the model is unknown or cannot be loaded.
    """
    with _CPU, seed_global_generators(0, _CPU), torch.inference_mode(False):
        if name.startswith("timm:"):
            return TimmModel(name)
        if name.startswith("robustbench:"):
            return _ZooModel(name, data_dir / "models")
        return TransformersModel.from_name(name)


class TimmModel(VisionModel):
    """A pretrained model of timm."""

    def __init__(self, name: str) -> None:
        timm_name = name.partition(":")[2]
        if not timm_name.startswith("hf-hub:") and not timm.is_model(timm_name):
            raise make_unknown_name_error(
                "timm model", timm_name, timm.list_models(pretrained=True)
            )
        try:
            model = timm.create_model(timm_name, pretrained=True)
        except Exception as error:
            raise UsageError(
                f"the weights of {name} could not be loaded ({format_exception(error)}). "
                "Check the name and the network."
            ) from error
        data_config = resolve_model_data_config(model)
        preprocess = Preprocessor(
            size=tuple(data_config["input_size"][1:]),
            mean=tuple(data_config["mean"]),
            std=tuple(data_config["std"]),
            interpolation="bilinear" if data_config["interpolation"] == "bilinear" else "bicubic",
            resize_mode="squash" if data_config.get("crop_mode") == "squash" else "shortest",
            crop_fraction=data_config["crop_pct"],
        )
        super().__init__(name, model, preprocess)

    @property
    @override
    def is_classifier(self) -> bool:
        return self.model.num_classes > 0

    @override
    def map_classes(self, classes: Sequence[str]) -> list[list[int]] | None:
        if label_names := self.model.pretrained_cfg.get("label_names"):
            return map_classes_to_outputs(classes, [[label] for label in label_names])
        if self.model.num_classes == _IMAGENET_CLASS_COUNT:
            return map_imagenet_classes(classes)
        _validate_output_count(self.name, self.model.num_classes, classes)
        return None

    @override
    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        feature_maps = self.model.forward_features(pixels)
        outputs = self.model.forward_head(feature_maps) if self.is_classifier else None
        return self.model.forward_head(feature_maps, pre_logits=True), outputs


class _ZooModel(VisionModel):
    """A classifier of RobustBench's model zoo."""

    def __init__(self, name: str, model_directory: Path) -> None:
        zoo_name = parse_zoo_name(name.partition(":")[2])
        preprocess = ZooPreprocessor.from_transform(get_zoo_transform(zoo_name))
        super().__init__(name, load_zoo_model(zoo_name, model_directory), preprocess)
        self._dataset = zoo_name.dataset

    @override
    def map_classes(self, classes: Sequence[str]) -> list[list[int]] | None:
        return map_zoo_classes(classes, self._dataset)

    @override
    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return _run_classifier(self.model, pixels)


class TransformersModel(VisionModel):
    """An image classifier or a vision encoder in the transformers format."""

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Load `transformers:ORG/REPO` or `transformers:DIRECTORY`."""
        class_name = transformers_loading.read_class_name(name)
        has_head = _CLASSIFIER_MARKER in class_name or class_name.endswith("WithProjection")
        model_class = getattr(transformers, class_name, None) if has_head else None
        model = transformers_loading.load_model(name, model_class or transformers.AutoModel)
        if model.main_input_name != "pixel_values":
            raise UsageError(
                f"{name} must be CLIP, SigLIP, an image classifier or a vision encoder; got a "
                f"{class_name}."
            )
        if model.config.model_type == "vit_mae":  # it would drop random patches
            model.config.mask_ratio = 0.0
        processor = transformers_loading.load_component(transformers.AutoImageProcessor, name)
        return cls(name, model, create_preprocessor(processor))

    @classmethod
    def from_pair(cls, model: Any, processor: Any, device: torch.device) -> Self:
        """Wrap a caller's `model` and its image processor, without modifying or copying them.

        Raises:
            UsageError: If they are not a transformers model and an image processor.
        """
        processor = getattr(processor, "image_processor", processor)
        is_model = isinstance(model, transformers.PreTrainedModel)
        if not is_model or not isinstance(processor, transformers.BaseImageProcessor):
            raise UsageError(
                "a victim in memory must be a torch.nn.Module, or a transformers model and its "
                f"processor; got ({type(model).__name__}, {type(processor).__name__})."
            )
        name = IN_MEMORY_PREFIX + type(model).__name__
        return cls(name, create_frozen_view(model, device), create_preprocessor(processor))

    @property
    @override
    def is_classifier(self) -> bool:
        return any(_CLASSIFIER_MARKER in base.__name__ for base in type(self.model).__mro__)

    @override
    def get_config(self) -> Any:
        return transformers_loading.describe_config(self.model.config)

    @override
    def map_classes(self, classes: Sequence[str]) -> list[list[int]] | None:
        labels = [label for _, label in sorted(self.model.config.id2label.items())]
        if labels[0] == "LABEL_0":  # the default, for a model that was saved without class names
            _validate_output_count(self.name, len(labels), classes)
            return None
        if len(labels) == _IMAGENET_CLASS_COUNT and labels[0].startswith("tench"):
            return map_imagenet_classes(classes)
        return map_classes_to_outputs(classes, [[label, *label.split(", ")] for label in labels])

    @override
    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.is_classifier:
            return _run_classifier(lambda batch: self.model(batch).logits, pixels)
        output = self.model(pixel_values=pixels)
        if (features := output.get("image_embeds", output.get("pooler_output"))) is not None:
            return features.flatten(1), None
        tokens = output.last_hidden_state
        if tokens.ndim == 4:
            return tokens.mean(dim=(2, 3)), None
        has_class_token = hasattr(getattr(self.model, "embeddings", None), "cls_token")
        return tokens[:, 0] if has_class_token else tokens.mean(dim=1), None


def _validate_output_count(name: str, output_count: int, classes: Sequence[str]) -> None:
    """Raise `UsageError` unless a model without class names has one output for each class."""
    if output_count != len(classes):
        raise UsageError(
            f"the dataset has {len(classes)} classes, and {name}, which has no class names, must "
            f"return one logit for each, in order; got {output_count} logits."
        )


def _run_classifier(classify: Callable[[Tensor], Tensor], pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input of the last linear layer (or, without one, the logits) and the logits."""
    with _LinearInputRecorder() as recorder:
        logits = classify(pixels)
    return (logits if recorder.last_input is None else recorder.last_input.flatten(1)), logits


class _LinearInputRecorder(TorchFunctionMode):
    """Keeps the input of the last linear layer in its block."""

    last_input: Tensor | None = None

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            self.last_input = args[0]
        return func(*args, **kwargs or {})

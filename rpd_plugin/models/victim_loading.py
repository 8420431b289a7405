"""Loading a victim: a zero-shot classifier, a pretrained classifier or any module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rpd_plugin.errors import UsageError
from rpd_plugin.integrations.robustbench import get_zoo_transform, load_zoo_model, parse_zoo_name
from rpd_plugin.models.base import Backbone, hash_weights
from rpd_plugin.models.checkpoints import detect_checkpoint_format
from rpd_plugin.models.class_mapping import (
    map_imagenet_classes,
    map_zoo_classes,
    pad_columns,
)
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.prompts import Classes
from rpd_plugin.models.retrieval import Gallery, RetrievalClassifier
from rpd_plugin.models.transformers import loading as transformers_loading
from rpd_plugin.models.transformers.backbone import is_image_text_model
from rpd_plugin.models.victim_adapter import VictimAdapter
from rpd_plugin.models.victim_probing import probe_victim, require_eval_mode
from rpd_plugin.models.vision_models import (
    TimmModel,
    TransformersModel,
    VisionModel,
    load_vision_model,
)
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.models.zoo_preprocessing import ZooPreprocessor
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.seeding import seed_global_generators

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class VictimModel:
    """A classifier under attack, with its stored identity.

    Attributes:
        name: `zero-shot`, `retrieval`, `LIBRARY:NAME` or `python:CLASS`.
        module: The module as it was loaded or passed. Stored digests cover it.
        classifier: Maps images of shape (N, 3, H, W), in [0, 1], to logits of shape (N, K).
        fingerprint: The digest of everything that determines the logits. It is None for a
            user's module, whose behavior its name and weights do not determine.
        notes: What a reader of a result must know about the victim.
        probe_size: The height and width at which `module` was probed, if it was.
    """

    name: str
    module: nn.Module
    classifier: nn.Module
    fingerprint: str | None
    notes: tuple[str, ...] = ()
    probe_size: tuple[int, int] | None = None

    @cached_property
    def weights_digest(self) -> str:
        """The fingerprint, or the digest of the module's weights if there is none."""
        return self.fingerprint or hash_weights(self.module)


class ClassifierAdapter(nn.Module):
    """Applies a classifier's preprocessing and reduces its outputs to the dataset's classes.

    Guards store a digest of the `state_dict`, so `model` and `columns` cannot be renamed.

    Args:
        model: The classifier.
        preprocess: Its preprocessing, or None if it takes images in [0, 1].
        columns: The output indices of each class, whose maximum is the class's logit. With
            None, all outputs are returned.
    """

    columns: Tensor | None  # shape (classes, maximum number of outputs per class)

    def __init__(
        self,
        model: nn.Module,
        preprocess: Callable[[Tensor], Tensor] | None,
        columns: list[list[int]] | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.preprocess = preprocess
        padded = pad_columns(columns)
        self.register_buffer("columns", torch.tensor(padded, device="cpu") if padded else None)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape (N, K) for `images` of shape (N, 3, H, W), in [0, 1]."""
        if self.preprocess is not None:
            images = self.preprocess(images)
        output = self.model(images)
        logits = getattr(output, "logits", output)
        return logits if self.columns is None else logits[:, self.columns].amax(dim=2)


def load_victim(
    source: Any,
    backbone: Backbone,
    classes: Classes,
    data_dir: Path,
    probe_images: Tensor | None = None,
) -> VictimModel:
    """Load a victim on the device of `backbone`, and probe it.

    Args:
        source: None for `backbone` as a zero-shot classifier, `timm:NAME`,
            `robustbench:[DATASET/THREAT/]NAME`, `transformers:NAME`, a transformers
            `(model, processor)` pair, a module in evaluation mode, or a `Gallery` to search.
        backbone: The detectors' encoder.
        classes: The class names in the order of the logits, or a mapping from each to its prompts.
        data_dir: Its subdirectory `models` holds RobustBench's checkpoints.
        probe_images: A few clean images of shape (N, 3, H, W). With None, nothing is probed or
            adapted, as a guard that was fitted on the module's raw output requires.

    Raises:
        UsageError: If `source` is invalid, cannot be loaded, lacks one of `classes` or fails the
            probe.
    """
    fingerprint = None
    module: nn.Module
    prompts, classes = classes, list(classes)
    if source is None:
        name, module = "zero-shot", ZeroShotClassifier(backbone, prompts)
        fingerprint = module.fingerprint
    elif isinstance(source, Gallery):
        name, module = "retrieval", RetrievalClassifier(backbone, source)
        fingerprint = source.digest and hash_values(backbone.fingerprint, name, source.digest)
    elif isinstance(source, nn.Module):
        name, module = f"python:{type(source).__name__}", source
        require_eval_mode(module)
        tensor = next(chain(module.parameters(), module.buffers()), None)
        if tensor is not None and tensor.device != backbone.device:
            raise UsageError(
                f"victim must be on device {backbone.device}; got {tensor.device}. "
                f'Move it, or pass device="{tensor.device}".'
            )
    elif _is_image_text_source(source):
        victim_backbone = get_shared_backbone(source, backbone.device)
        name, module = victim_backbone.name, ZeroShotClassifier(victim_backbone, prompts)
        fingerprint = module.fingerprint
    elif _is_pair(source) or str(source).startswith(transformers_loading.PREFIX):
        vision_model = _load_transformers_model(source, data_dir, backbone.device)
        name, module = vision_model.name, _adapt_classifier(vision_model, classes)
        module = module.eval().to(backbone.device)
        fingerprint = hash_values(vision_model.fingerprint, vision_model.map_classes(classes))
    else:
        name = source
        module = _load_named_classifier(source, classes, data_dir, probe_images is not None)
        module = module.eval().requires_grad_(False).to(backbone.device)
        fingerprint = hash_values(source, hash_weights(module))
        if isinstance(module.preprocess, ZooPreprocessor):
            fingerprint = hash_values(fingerprint, module.preprocess.get_config())
    if probe_images is None:
        return VictimModel(name, module, module, fingerprint)
    classifier, notes = probe_victim(module, probe_images.to(backbone.device), classes)
    if fingerprint and isinstance(classifier, VictimAdapter) and classifier.changes_attacks:
        fingerprint = hash_values(fingerprint, classifier.output_type.name, classifier.attack_scale)
    height, width = probe_images.shape[2:]
    return VictimModel(name, module, classifier, fingerprint, notes, (height, width))


def _is_pair(source: Any) -> bool:
    """Return whether `source` has the form `(model, processor)`."""
    return isinstance(source, tuple) and len(source) == 2


def _is_image_text_source(source: Any) -> bool:
    """Return whether `source` is a CLIP or SigLIP model of transformers, by name or in memory."""
    if _is_pair(source):
        return is_image_text_model(source[0])
    is_name = isinstance(source, str) and source.startswith(transformers_loading.PREFIX)
    return is_name and transformers_loading.has_both_towers(source)


def _load_transformers_model(source: Any, data_dir: Path, device: torch.device) -> VisionModel:
    """Load `transformers:NAME`, or wrap a `(model, processor)` pair for `device`."""
    if _is_pair(source):
        return TransformersModel.from_pair(source[0], source[1], device)
    return load_vision_model(source, data_dir)


@torch.inference_mode(False)
def _adapt_classifier(vision_model: VisionModel, classes: Sequence[str]) -> ClassifierAdapter:
    """Return `vision_model` with its outputs mapped to `classes`."""
    if not vision_model.is_classifier:
        raise UsageError(
            f"victim must be a classifier or an image-text model; got {vision_model.name}, an "
            "encoder without a classification head."
        )
    columns = vision_model.map_classes(classes)
    return ClassifierAdapter(vision_model.model, vision_model.preprocess, columns)


def _load_named_classifier(
    source: Any, classes: Sequence[str], data_dir: Path, is_adapted: bool
) -> ClassifierAdapter:
    """Load `timm:NAME` or `robustbench:NAME` on the CPU, with its outputs mapped to `classes`."""
    library, _, name = str(source).partition(":")
    if library not in ("timm", "robustbench") or not name:
        raise UsageError(
            "victim must be timm:NAME, robustbench:NAME, transformers:NAME, (model, processor) or "
            f"a torch.nn.Module; got {source!r}."
        )
    with _CPU, seed_global_generators(0, _CPU):
        if library == "timm":
            return _load_timm_classifier(name, classes)
        return _load_zoo_classifier(name, classes, data_dir / "models", is_adapted)


def _load_zoo_classifier(
    name: str, classes: Sequence[str], model_directory: Path, is_adapted: bool
) -> ClassifierAdapter:
    """Load the RobustBench model `name`, if `is_adapted` with its preprocessing and classes."""
    zoo_name = parse_zoo_name(name)
    if (checkpoint := Path(f"{model_directory.joinpath(*zoo_name)}.pt")).is_file():
        detect_checkpoint_format(checkpoint)  # a failed download leaves an HTML page
    if not is_adapted:  # as the guards of format 1 were fitted
        columns = map_imagenet_classes(classes) if zoo_name.dataset == "imagenet" else None
        return ClassifierAdapter(load_zoo_model(zoo_name, model_directory), None, columns)
    columns = map_zoo_classes(classes, zoo_name.dataset)
    preprocess = ZooPreprocessor.from_transform(get_zoo_transform(zoo_name))
    return ClassifierAdapter(load_zoo_model(zoo_name, model_directory), preprocess, columns)


def _load_timm_classifier(name: str, classes: Sequence[str]) -> ClassifierAdapter:
    """Load the pretrained timm model `name`, with its outputs mapped to `classes` if named."""
    return _adapt_classifier(TimmModel(f"timm:{name}"), classes)

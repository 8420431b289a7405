"""Loading of a saved guard, with verification of its models and its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rpd_plugin import registry
from rpd_plugin.datasets.class_names import read_classes
from rpd_plugin.datasets.loading import get_default_data_directory
from rpd_plugin.detectors.base import Detector
from rpd_plugin.detectors.lifecycle import deserialize_detector
from rpd_plugin.detectors.serialization import DetectorState
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError, UsageError
from rpd_plugin.guard.device_transfer import validate_precision
from rpd_plugin.guard.guard import MODEL_LOCK, Guard
from rpd_plugin.guard.migrations import migrate_detector
from rpd_plugin.guard.model_references import (
    MODULE_VICTIM_PREFIX,
    RETRIEVAL_VICTIM,
    ZERO_SHOT_VICTIM,
    require_match,
)
from rpd_plugin.guard.probe import Probe
from rpd_plugin.guard.schema import GuardManifest
from rpd_plugin.guard.serialization import GALLERY_KEY, read_guard_files
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.loading import BackboneSource, RecordedSettings, get_shared_backbone
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.models.prompts import Classes, make_class_prompts
from rpd_plugin.models.retrieval import Gallery
from rpd_plugin.models.victim_loading import VictimModel, load_victim
from rpd_plugin.models.victim_probing import create_probe_images
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.devices import enforce_float32, resolve_device


@torch.inference_mode(False)
@enforce_float32()
def load_guard(
    guard_directory: str | Path,
    *,
    detector: type[Detector] | None = None,
    victim: Any = None,
    backbone: BackboneSource | None = None,
    classes: Any = None,
    templates: Sequence[str] | str | None = None,
    plugins: Sequence[str | Path] = (),
    device: str | torch.device | None = None,
    data_dir: str | Path | None = None,
) -> Guard:
    """Load a guard that this or an earlier release saved. A guard's files contain no code.

    Args:
        guard_directory: The directory that `Guard.save` or `rpd fit` wrote.
        detector: The detector's class, if it was passed to `fit` and is not registered.
        victim: The guarded classifier. Required if it was passed to `fit` as an object.
        backbone: The backbone's current name, if its weights file has moved, or a transformers
            `(model, processor)` pair.
        classes: Other classes, as for `fit`. The detector's scores must not depend on them.
        templates: Other prompt templates, under the same condition.
        plugins: The Python files that define the detector, unless it is bundled or installed.
        device: Defaults to CUDA if it is available.
        data_dir: The download directory for RobustBench victims.

    Raises:
        UsageError: A file is damaged, the detector is unknown, its probe scores do not reproduce,
            or a model, the detector's version or the device's precision differs from what the
            guard was fitted with.
    """
    manifest, state = read_guard_files(Path(guard_directory))
    for plugin_file in plugins:
        registry.load_plugin(plugin_file)
    if detector is not None:
        name = registry.register_if_missing(detector)
        if name != manifest.detector.name:
            raise UsageError(f"detector must be {manifest.detector.name}; got {name}.")
    try:
        registry.get_entry("detector", manifest.detector.name)
    except UsageError as error:
        raise UsageError(
            f"{guard_directory}: {error} If it comes from a plugin, pass --plugin; if it is a "
            "class, pass load_guard(…, detector=CLASS)."
        ) from error
    victim_source = victim if victim is not None else _get_victim_source(manifest, state)
    config, state = migrate_detector(manifest, state)
    spec = DetectorSpec.from_options(manifest.detector.name, config)

    recorded = RecordedSettings(manifest.backbone.activation, manifest.backbone.preprocessing)
    loaded_backbone = get_shared_backbone(
        backbone or manifest.backbone.name, resolve_device(device), recorded
    )
    manifest.backbone.verify_backbone(loaded_backbone)
    validate_precision(manifest.precision, loaded_backbone)
    loader = _ModelLoader(
        manifest, victim_source, loaded_backbone, Path(data_dir or get_default_data_directory())
    )
    fitted_detector = deserialize_detector(spec, loaded_backbone, state)
    stored_classes = manifest.prompts or manifest.classes
    models, loaded_victim = loader.load_models(fitted_detector, stored_classes)
    manifest.victim.verify_victim(loaded_victim)
    guard = Guard(
        spec,
        fitted_detector,
        models,
        loaded_victim,
        stored_classes,
        threshold=manifest.threshold,
        calibration=manifest.calibration,
        training_record=manifest.training,
        expectations=manifest.expectations,
        source_manifest=manifest,
    )
    probe = Probe(spec.label, guard.detector, guard.models)
    with MODEL_LOCK:
        if manifest.probe and (mismatch := probe.find_mismatch(manifest.probe)):
            raise UsageError(
                f"probe score mismatch for {guard_directory}, so its threshold is invalid: "
                f"{mismatch}. The detector's code, a model's architecture or guard.json has "
                "changed since the guard was saved. Restore it or refit the guard."
            )
    if classes is None and not templates:
        return guard
    return _replace_classes(guard, loader, classes, templates)


@dataclass(frozen=True)
class _ModelLoader:
    """Loads the models that depend on the classes: the victim and the auxiliary models."""

    manifest: GuardManifest
    victim_source: Any
    backbone: Backbone
    data_directory: Path

    def load_models(self, detector: Detector, classes: Classes) -> tuple[ModelSet, VictimModel]:
        """Return the models for `classes`, with the weights of the auxiliary ones verified."""
        backbone, references = self.backbone, self.manifest.auxiliary_models
        # Without a probe size, the detector was fitted on the victim's unadapted output.
        probe_size = self.manifest.victim.probe_size
        images = create_probe_images(probe_size, backbone.device) if probe_size else None
        victim = load_victim(self.victim_source, backbone, classes, self.data_directory, images)
        # The names are the detector's, so that its plugin can follow a model that has moved.
        names = detector.auxiliary_models
        require_match(
            "auxiliary_models", self.manifest.detector.name, sorted(references), sorted(names)
        )
        models = ModelSet(
            backbone, victim.classifier, self.manifest.precision
        ).with_auxiliary_models(
            names, None if victim.name == RETRIEVAL_VICTIM else classes, self.data_directory
        )
        for alias, reference in references.items():
            reference.verify_model(models.auxiliary[alias])
        return models, victim


class _UnavailableVictim(nn.Module):
    """A victim that fails, which shows whether a detector reads logits."""

    def forward(self, images: Tensor) -> Tensor:
        raise UsageError("the logits are unavailable.")


def _replace_classes(guard: Guard, loader: _ModelLoader, classes: Any, templates: Any) -> Guard:
    """Return a guard with the detector and threshold of `guard`, for other classes or prompts."""
    if guard.task == "retrieval":
        raise UsageError("a retrieval guard has no classes. Remove classes and templates.")
    prompts = make_class_prompts(
        guard.classes if classes is None else read_classes(classes), templates
    )
    if prompts == (guard.prompts or make_class_prompts(guard.classes)):
        return guard
    if _depends_on_classes(guard, loader):
        raise UsageError(
            f"the scores of the detector {guard.spec.label} read the class logits, so its "
            "threshold is invalid for other classes or templates. Refit the guard with them."
        )
    models, victim = loader.load_models(guard.detector, prompts)
    replaced = Guard(
        guard.spec,
        guard.detector,
        models,
        victim,
        prompts,
        threshold=guard.threshold,
        calibration=guard.calibration,
        training_record=guard.training_record,
    )
    reads_prompts = (
        isinstance(victim.module, ZeroShotClassifier) and victim.module is not loader.victim_source
    )
    if replaced.prompts and not reads_prompts:
        raise UsageError(f"the victim {victim.name} takes no prompts, so they cannot be changed.")
    return replaced


def _depends_on_classes(guard: Guard, loader: _ModelLoader) -> bool:
    """Return whether the probe scores fail or change when no model has logits."""
    label, detector = guard.spec.label, guard.detector
    classless_models = replace(guard.models, victim=_UnavailableVictim()).with_auxiliary_models(
        detector.auxiliary_models, None, loader.data_directory
    )
    with MODEL_LOCK:
        record = loader.manifest.probe or Probe(label, detector, guard.models).record_scores(
            guard.calibration.get_image_size()
        )
        try:
            return Probe(label, detector, classless_models).find_mismatch(record) is not None
        except DetectorError:
            return True


def _get_victim_source(manifest: GuardManifest, state: DetectorState) -> str | Gallery | None:
    """Return the `source` for `load_victim`, or raise if only the caller has the victim."""
    name = manifest.victim.name
    if name.startswith(MODULE_VICTIM_PREFIX):
        class_name = name.removeprefix(MODULE_VICTIM_PREFIX)
        raise UsageError(
            f"this guard's victim is a {class_name} module. Pass it: load_guard(…, victim=module)."
        )
    if name != RETRIEVAL_VICTIM:
        return None if name == ZERO_SHOT_VICTIM else name
    embeddings = state.arrays.get(GALLERY_KEY, np.empty(0))
    if embeddings.ndim != 2 or len(embeddings) != len(manifest.classes):
        raise UsageError(
            f"the gallery must have an embedding for each of its {len(manifest.classes)} names; "
            f"got shape {embeddings.shape}. Restore the guard's files or refit it."
        )
    return Gallery(manifest.classes, torch.tensor(embeddings))

"""Migrations of guards with an earlier file format or an earlier detector version.

The `_FORMAT_1_*` tables describe files that already exist. Never edit the old names in them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rpd_plugin import registry
from rpd_plugin.detectors.serialization import (
    DetectorState,
    ModuleTensors,
    decode_state,
    encode_state,
    find_module_class,
    wrap_malformed_state_errors,
)
from rpd_plugin.errors import UsageError
from rpd_plugin.guard.model_references import (
    MODULE_VICTIM_PREFIX,
    ZERO_SHOT_VICTIM,
    BackboneReference,
    VictimReference,
    require_match,
)
from rpd_plugin.guard.schema import GuardManifest
from rpd_plugin.models.base import Backbone, hash_weights
from rpd_plugin.models.victim_loading import VictimModel
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.hashing import hash_values

type DetectorConfig = dict[str, Any]
type DetectorUpgrade = Callable[
    [DetectorConfig, DetectorState], tuple[DetectorConfig, DetectorState]
]

# When the version of a bundled detector rises, add `(name, previous version): upgrade`. The upgrade
# returns the config and state with which the next version reproduces the previous version's
# scores, because the stored threshold is valid for those scores only.
DETECTOR_UPGRADES: dict[tuple[str, int], DetectorUpgrade] = {
    # Version 2 draws other scores from the same distribution.
    ("random", 1): lambda config, state: (config, state),
    # Version 2 changes only `fit`.
    ("rpd", 1): lambda config, state: (config, state),
    ("rpd_one_view", 1): lambda config, state: (config, state),
}

# Every bundled detector of format 1, with its attributes that version 1 of format 2 renames.
_FORMAT_1_ATTRIBUTES: dict[str, dict[str, str]] = {
    "feature_squeezing": {},
    "geodetect_kde": {"setting": "hyperparameter"},
    "geodetect_knn": {"setting": "hyperparameter"},
    "geodetect_lid": {"setting": "hyperparameter"},
    "geodetect_mahalanobis": {"setting": "hyperparameter", "gaussian": "covariance"},
    "layer_mahalanobis": {"means": "whitened_means", "gaussians": "covariances"},
    "linear_probe": {},
    "logit_energy": {},
    "msp": {"setting": "sign_and_temperature"},
    "noise_drift": {},
    "padding": {},
    "pixel_statistic": {},
    "random": {},
    "rpd": {"neighbours": "neighbor_count", "selection": "prompt_options"},
    "rpd_one_view": {"neighbours": "neighbor_count", "selection": "prompt_options"},
    "undefended": {},
    "view_and_texture": {
        "usual_move": "mean_drift",
        "gaussian": "drift_covariance",
        "texture": "texture_network",
        "centre": "signal_mean",
        "spread": "signal_std",
    },
}
_FORMAT_1_MODULE_CLASSES = {
    "rpd_plugin._bundled.baselines._gaussian.Gaussian",
    "rpd_plugin._bundled.baselines._texture.Texture",
    "rpd_plugin.rpd.features.ResponseProfile",
    "rpd_plugin.rpd.graph.PromptGraph",
    "rpd_plugin.rpd.head.Head",
}
# The renamed parameters, buffers and submodules of those classes.
_FORMAT_1_MODULE_ATTRIBUTES = {
    "axes": "eigenvectors",
    "variances": "eigenvalues",
    "colours": "color_transform",
    "standardise": "batch_norm",
    "mix": "pointwise_conv",
    "read": "classifier",
    "prompts": "prompt_embeddings",
    "clean_spread": "clean_std",
    "centre": "mean",
}
_FORMAT_1_PREPROCESSING_KEYS = ("size", "mean", "std", "interpolation", "resize_mode", "fill")
_FORMAT_1_CLASS_PROMPT = "a photo of a {}."
_FORMAT_1_ZERO_SHOT_MODULE = "python:ZeroShot"


def migrate_format_1_manifest(content: dict[str, Any]) -> GuardManifest:
    """Return the manifest of a format-1 `guard.json`. `migrate_detector` converts its state."""
    name = content.get("detector")
    backbone = _Format1BackboneReference(
        name=content["backbone"],
        weights_digest=content["backbone_fingerprint"],
        preprocessing=content["preprocessing"],
        activation="unknown",
    )
    victim = _Format1VictimReference(
        name=content["victim"],
        weights_digest=content["victim_weights"],
        backbone_fingerprint=content["backbone_fingerprint"],
        classes=content["classes"],
    )
    version = 1 if isinstance(name, str) and name in _FORMAT_1_ATTRIBUTES else None
    detector = {"name": name, "version": version, "config": content["options"]}
    return GuardManifest.model_validate(
        content | {"detector": detector, "backbone": backbone, "victim": victim}
    )


def migrate_detector(
    manifest: GuardManifest, state: DetectorState
) -> tuple[DetectorConfig, DetectorState]:
    """Return the config and state for the registered version of the manifest's detector.

    Raises:
        UsageError: No upgrade leads from the stored version to the registered one.
    """
    name = manifest.detector.name
    entry = registry.get_entry("detector", name)
    if manifest.format_version == 1:
        state = _migrate_format_1_state(entry.cls, state)
    config = manifest.detector.config
    version = manifest.detector.version
    while version is not None and version != entry.version:
        if (name, version) not in DETECTOR_UPGRADES:
            raise UsageError(
                f"version mismatch for the detector {name}: expected {manifest.detector.version}, "
                f"got {entry.version}. Install the version that was fitted, or refit the guard."
            )
        config, state = DETECTOR_UPGRADES[name, version](config, state)
        version += 1
    return config, state


class _Format1BackboneReference(BackboneReference):
    """`weights_digest` is one digest of the weights, the preprocessing and the activation."""

    def verify_backbone(self, backbone: Backbone) -> None:
        actual = _compute_format_1_fingerprint(backbone)
        require_match("weight digest", backbone.name, self.weights_digest, actual)


class _Format1VictimReference(VictimReference):
    """`weights_digest` covers a module's whole `state_dict`, including computed buffers."""

    backbone_fingerprint: str
    classes: list[str]

    def verify_victim(self, victim: VictimModel) -> None:
        if victim.name == ZERO_SHOT_VICTIM:
            actual = hash_values(self.backbone_fingerprint, _FORMAT_1_CLASS_PROMPT, self.classes)
        elif not victim.name.startswith(MODULE_VICTIM_PREFIX):
            actual = hash_values(victim.name, hash_weights(victim.module))
        elif self._is_same_zero_shot_classifier(victim.module):
            return  # the digest covers class embeddings, whose rounding is not reproducible
        else:
            actual = hash_weights(victim.module)
        require_match("weight digest", victim.name, self.weights_digest, actual)

    def _is_same_zero_shot_classifier(self, module: nn.Module) -> bool:
        return (
            self.name == _FORMAT_1_ZERO_SHOT_MODULE
            and type(module) is ZeroShotClassifier
            and list(module.classes) == self.classes
            and _compute_format_1_fingerprint(module.backbone) == self.backbone_fingerprint
        )


class _Format1Module(nn.Module):
    """A placeholder that holds the tensors of a class in `_FORMAT_1_MODULE_CLASSES`."""


def _compute_format_1_fingerprint(backbone: Backbone) -> str:
    """Return the `backbone_fingerprint` that format 1 stored."""
    config = backbone.preprocess.get_config()
    preprocessing = {key: config[key] for key in _FORMAT_1_PREPROCESSING_KEYS}
    preprocessing["crop_share"] = config["crop_fraction"]
    return hash_values(backbone.weights_digest, preprocessing, backbone.uses_quick_gelu)


def _migrate_format_1_state(detector_class: type, state: DetectorState) -> DetectorState:
    """Convert the state of a bundled detector or of a subclass. Other plugins need no change."""
    base_names = [
        name
        for name in _FORMAT_1_ATTRIBUTES
        if issubclass(detector_class, registry.get_entry("detector", name).cls)
    ]
    if not base_names:
        return state
    renames = {old: new for name in base_names for old, new in _FORMAT_1_ATTRIBUTES[name].items()}
    values = decode_state(state, {}, torch.device("cpu"), _find_format_1_class)
    with wrap_malformed_state_errors():
        return encode_state(_migrate_format_1_value(values, renames), {})


def _find_format_1_class(module_name: str, class_name: str) -> type[nn.Module]:
    if f"{module_name}.{class_name}" in _FORMAT_1_MODULE_CLASSES:
        return _Format1Module
    return find_module_class(module_name, class_name)


def _migrate_format_1_value(value: Any, renames: dict[str, str]) -> Any:
    """Replace bundled modules by their tensors, and apply `renames` to the outermost keys."""
    if isinstance(value, _Format1Module):
        tensors = ModuleTensors()
        for key, tensor in value.state_dict().items():
            attribute, dot, suffix = key.partition(".")
            tensors[_FORMAT_1_MODULE_ATTRIBUTES.get(attribute, attribute) + dot + suffix] = tensor
        return tensors
    if isinstance(value, list):
        return [_migrate_format_1_value(item, {}) for item in value]
    if isinstance(value, dict):
        return {
            renames.get(key, key): _migrate_format_1_value(item, {}) for key, item in value.items()
        }
    return value

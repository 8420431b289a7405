"""References by which a guard identifies the models that it does not store.

They cover weights and settings only. A computed value, such as a class embedding, rounds
differently on other machines and library releases, and must never enter a stored digest.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, field_validator
from torch import nn

from rpd_plugin.errors import UsageError
from rpd_plugin.models.auxiliary import AuxiliaryModel
from rpd_plugin.models.base import Backbone, hash_weights
from rpd_plugin.models.preprocessing import Preprocessor
from rpd_plugin.models.prompts import Classes, ClassPrompts, make_class_prompts
from rpd_plugin.models.victim_loading import ClassifierAdapter, VictimModel
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.hashing import hash_values

ZERO_SHOT_VICTIM = "zero-shot"  # the name of the guard's own backbone as a classifier
RETRIEVAL_VICTIM = "retrieval"  # the name of that backbone with a gallery in place of classes
MODULE_VICTIM_PREFIX = "python:"  # precedes the class name of a module that the caller passed

type _ProbeSide = Annotated[int, Field(gt=0, le=2**14)]  # in pixels


class BackboneReference(BaseModel):
    """A backbone's name, and the weights and settings that determine its embeddings."""

    name: str
    weights_digest: str
    preprocessing: dict[str, Any]
    activation: str

    @field_validator("preprocessing")
    @classmethod
    def _validate_preprocessing(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Require valid settings, since a checkpoint file is loaded with them."""
        settings = TypeAdapter(Preprocessor).validate_json(json.dumps(config), strict=True)
        values = (*settings.mean, *settings.std)
        if len(values) != 6 or not all(abs(value) < 1000 for value in values):
            raise ValueError(f"mean and std must each have 3 values below 1000; got {values}")
        return config

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> Self:
        """Return the reference to `backbone`."""
        return cls(
            name=backbone.name,
            weights_digest=backbone.weights_digest,
            preprocessing=backbone.preprocess.get_config(),
            activation="quick_gelu" if backbone.uses_quick_gelu else "gelu",
        )

    def verify_backbone(self, backbone: Backbone) -> None:
        """Raise `UsageError` unless `backbone` is the referenced model, under any name."""
        actual = BackboneReference.from_backbone(backbone)
        require_match("weight digest", backbone.name, self.weights_digest, actual.weights_digest)
        require_match("activation", backbone.name, self.activation, actual.activation)
        # Only the stored keys are compared, so that a later release can add a setting.
        for key, expected in self.preprocessing.items():
            require_match(
                f"preprocessing {key}", backbone.name, expected, actual.preprocessing.get(key)
            )


class VictimReference(BaseModel):
    """A victim's name and digest. The digest is None if the victim is the guard's backbone."""

    name: str
    weights_digest: str | None
    probe_size: tuple[_ProbeSide, _ProbeSide] | None = None  # (height, width); None in format 1

    @classmethod
    def from_victim(cls, victim: VictimModel) -> Self:
        """Return the reference to `victim`."""
        is_backbone = victim.name in (ZERO_SHOT_VICTIM, RETRIEVAL_VICTIM)
        digest = None if is_backbone else compute_victim_digest(victim.module)
        return cls(name=victim.name, weights_digest=digest, probe_size=victim.probe_size)

    def verify_victim(self, victim: VictimModel) -> None:
        """Raise `UsageError` unless `victim` is the referenced model, under any name."""
        actual = VictimReference.from_victim(victim)
        require_match("weight digest", victim.name, self.weights_digest, actual.weights_digest)


class AuxiliaryReference(BaseModel):
    """The name and the weights of one of a detector's `auxiliary_models`."""

    name: str
    weights_digest: str

    @classmethod
    def from_model(cls, model: AuxiliaryModel) -> Self:
        """Return the reference to `model`."""
        return cls(name=model.name, weights_digest=model.weights_digest)

    def verify_model(self, model: AuxiliaryModel) -> None:
        """Raise `UsageError` unless `model` is the referenced model, under any name."""
        require_match("weight digest", model.name, self.weights_digest, model.weights_digest)


def select_custom_prompts(classes: Classes) -> ClassPrompts | None:
    """Return the prompts of `classes`, or None if they are those of the default template."""
    if not isinstance(classes, Mapping):
        return None
    prompts = make_class_prompts(classes)
    return None if prompts == make_class_prompts(list(classes)) else prompts


def compute_victim_digest(victim: nn.Module) -> str:
    """Return a digest of the weights of `victim` that no computed buffer affects.

    A backbone inside `victim` is represented by its reference, and a zero-shot classifier by its
    class names and prompts, so the digest does not depend on this package's attribute names either.
    """
    if isinstance(victim, Backbone):
        reference = BackboneReference.from_backbone(victim)
        return hash_values(reference.weights_digest, reference.preprocessing, reference.activation)
    if isinstance(victim, ClassifierAdapter):
        return hash_weights(victim.model)
    if type(victim) is ZeroShotClassifier:
        return hash_values(compute_victim_digest(victim.backbone), _describe_classes(victim))
    if not any(isinstance(module, Backbone) for module in victim.modules()):
        return hash_weights(victim)
    child_digests = {name: compute_victim_digest(child) for name, child in victim.named_children()}
    is_zero_shot = isinstance(victim, ZeroShotClassifier)
    direct_tensors = nn.Module()
    for name, tensor in victim.state_dict().items():
        if "." not in name and not (is_zero_shot and name == "class_embeddings"):
            direct_tensors.register_buffer(name, tensor)
    classes = _describe_classes(victim) if isinstance(victim, ZeroShotClassifier) else None
    return hash_values(child_digests, hash_weights(direct_tensors), classes)


def _describe_classes(victim: ZeroShotClassifier) -> list[Any]:
    """Return the class names in order, each paired with its prompts unless they are the default."""
    return list(victim.classes if victim.has_default_prompts else victim.prompts.items())


def require_match(field_name: str, model_name: str, expected: Any, actual: Any) -> None:
    """Raise `UsageError` if a loaded model's `actual` value is not the stored, `expected` one."""
    if actual != expected:
        raise UsageError(
            f"{field_name} mismatch for {model_name}: expected {expected}, got {actual}. "
            "Pass the original model or refit the guard."
        )

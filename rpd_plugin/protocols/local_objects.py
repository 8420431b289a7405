"""Names for the detector classes and backbones that a caller passes from Python."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rpd_plugin import registry
from rpd_plugin.detectors.base import Detector
from rpd_plugin.errors import UsageError
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.loading import load_backbone


def name_local_objects(
    settings: Mapping[str, Any], device: str | torch.device | None
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Return `settings` with a name in place of each such object, and the named objects.

    A backbone's name is valid for as long as the returned backbone is referenced.

    Raises:
        UsageError: If an object is no detector class or backbone, or two classes have one name.
    """
    objects: dict[str, Any] = {}

    def name_detector(detector: Any) -> Any:
        if isinstance(detector, Mapping):
            return (
                {**detector, "name": name_detector(detector["name"])}
                if "name" in detector
                else detector
            )
        if isinstance(detector, Detector):
            raise UsageError(
                f"detectors must hold classes; got an instance of {type(detector).__name__}. "
                'Pass {"name": CLASS, "options": {…}}.'
            )
        if not isinstance(detector, type):
            return detector
        name = registry.register_if_missing(detector)
        if objects.setdefault(name, detector) is not detector:
            raise UsageError(f"two detector classes are named {name}. Rename one.")
        return name

    def name_backbone(source: Any) -> Any:
        if not isinstance(source, tuple | Backbone):
            return source
        backbone = load_backbone(source, device)
        objects[backbone.name] = backbone
        return backbone.name

    named = dict(settings)
    for key, get_name in (("detectors", name_detector), ("backbones", name_backbone)):
        if (value := settings.get(key)) is not None:
            named[key] = [get_name(item) for item in _list_items(value)]
    return named, tuple(objects.values())


def _list_items(value: Any) -> list[Any]:
    """Return the items of a list-valued setting. A `(model, processor)` pair is one item."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], nn.Module)
    return list(value) if isinstance(value, list | tuple) and not is_pair else [value]

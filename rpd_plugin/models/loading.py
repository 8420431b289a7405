"""Loading a backbone by name, or from a model that is in memory."""

from typing import Any
from weakref import WeakValueDictionary

import torch

from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.open_clip.checkpoint_settings import RecordedSettings
from rpd_plugin.models.open_clip.loading import BackboneName, load_open_clip_backbone
from rpd_plugin.models.transformers import loading as transformers_loading
from rpd_plugin.models.transformers.backbone import TransformersBackbone
from rpd_plugin.models.transformers.frozen_view import IN_MEMORY_PREFIX
from rpd_plugin.utils.devices import resolve_device
from rpd_plugin.utils.hashing import hash_file, hash_values
from rpd_plugin.utils.seeding import seed_global_generators

__all__ = ["BackboneSource", "RecordedSettings", "get_shared_backbone", "load_backbone"]

type BackboneSource = str | Backbone | tuple[Any, Any]

_CPU = torch.device("cpu")
_shared_backbones: WeakValueDictionary[str, Backbone] = WeakValueDictionary()
_in_memory_backbones: WeakValueDictionary[int, Backbone] = WeakValueDictionary()  # keyed by `id`


def get_shared_backbone(
    source: BackboneSource, device: torch.device, recorded: RecordedSettings | None = None
) -> Backbone:
    """Return the backbone `source` that is in memory on `device`, loading it if there is none.

    It is loaded again if the content of one of its files has changed. Other callers may hold the
    same instance, so it must not be moved or modified. The arguments are those of `load_backbone`.
    """
    if not isinstance(source, str) or source.startswith(IN_MEMORY_PREFIX):
        return load_backbone(source, device)
    if source.startswith(transformers_loading.PREFIX):
        files, recorded = transformers_loading.list_files(source), None
    else:
        parts = BackboneName.parse(source)
        files, recorded = parts.list_files(), recorded if parts.checkpoint_path else None
    key = hash_values(source, str(device), [hash_file(path) for path in files], recorded)
    if (backbone := _shared_backbones.get(key)) is None:
        backbone = _shared_backbones[key] = load_backbone(source, device, recorded)
    return backbone


def load_backbone(
    source: BackboneSource,
    device: str | torch.device | None = None,
    recorded: RecordedSettings | None = None,
) -> Backbone:
    """Load a new instance of a frozen backbone, or return one that the caller has loaded.

    Args:
        source: One of the following.
            - `ARCH:TAG`, `ARCH:FILE`, `ARCH:TAG:FILE`, `ARCH:random` or `hf-hub:ORG/REPO`. ARCH is
              an open_clip architecture, or a JSON file in the format of open_clip's configs.
            - `transformers:ORG/REPO` or `transformers:DIRECTORY`.
            - A transformers `(model, processor)` pair, which is not modified. The backbone shares
              its weights and is named `python:CLASS@FINGERPRINT`. That name is a valid `source`
              for as long as the backbone exists.
            - A `Backbone`, which is returned as it is.
        device: The target device. The default is that of a model in memory, or else CUDA if it
            is available.
        recorded: A guard's settings, which replace those inferred for `ARCH:FILE`.

    Raises:
        UsageError: If `source` or `device` is invalid, or the weights cannot be loaded.
    """
    match source:
        case Backbone():
            if device is not None and resolve_device(device) != source.device:
                raise UsageError(f"backbone must be on device {device}; got {source.device}.")
            return source
        case tuple([torch.nn.Module() as model, processor]):
            device = resolve_device(device or getattr(model, "device", None))
            with _CPU:
                backbone = TransformersBackbone.from_pair(model, processor, device)
            _in_memory_backbones[id(backbone)] = backbone
            return backbone
        case str() if source.startswith(IN_MEMORY_PREFIX):
            return _find_in_memory_backbone(source, device)
        case str():
            return _load_named_backbone(source, resolve_device(device), recorded)
    raise UsageError(
        "backbone must be a name, or a transformers (model, processor) pair; got "
        f"{type(source).__name__}."
    )


def _find_in_memory_backbone(name: str, device: str | torch.device | None) -> Backbone:
    """Return the latest backbone `name` on `device` that was created from a caller's model."""
    for backbone in reversed(list(_in_memory_backbones.values())):
        if backbone.name == name and (device is None or backbone.device == resolve_device(device)):
            return backbone
    raise UsageError(
        f"backbone {name} is a model that was passed from Python, and it is not in this process "
        f"on that device. Pass (model, processor), or its {transformers_loading.PREFIX} name."
    )


def _load_named_backbone(
    name: str, device: torch.device, recorded: RecordedSettings | None
) -> Backbone:
    """Load the backbone `name` with the library that the name selects."""
    try:
        with _CPU, seed_global_generators(0, _CPU), torch.inference_mode(False):
            if name.startswith(transformers_loading.PREFIX):
                return TransformersBackbone.from_name(name).to(device)
            return load_open_clip_backbone(name, recorded).to(device)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"backbone {name} could not be loaded ({format_exception(error)})."
        ) from error

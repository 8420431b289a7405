"""Rejects a command's unknown names before torch is imported, which takes seconds.

The code that resolves each name validates it again, so a name that is undecidable here passes.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rpd_plugin import registry
from rpd_plugin.datasets.loading import find_dataset_path, get_default_data_directory
from rpd_plugin.errors import make_unknown_name_error
from rpd_plugin.protocols.config import COMPONENT_KEYS, ComponentConfig
from rpd_plugin.protocols.config_loading import merge_protocol_settings
from rpd_plugin.utils.options import parse_options

_BACKBONE_LIBRARY_PREFIXES = ("hf-hub", "transformers")


def validate_names(
    protocol: str,
    overrides: Mapping[str, Any],
    plugins: Sequence[str] | None,
    data_directory: Path | None,
) -> None:
    """Raise `UsageError` for an unknown name in the settings of `protocol` or in `overrides`.

    A plugin imports torch and may register any name. So with `plugins`, only the protocol, the
    keys of the settings and their enumerated values are validated.
    """
    # With every test attack as a default training attack, any protocol's labels are known.
    config = merge_protocol_settings(
        protocol, overrides, lambda file_config: {"train_attacks": file_config.attacks}
    )
    if plugins:
        return
    adaptive_names = {entry.name for entry in registry.list_entries("adaptive attack")}
    components = [
        ("detector" if key == "detectors" else "attack", component)
        for key in COMPONENT_KEYS
        for component in getattr(config, key)
        if key == "detectors" or component.name not in adaptive_names
    ]
    for kind, component in components:
        registry.require_name(kind, component.name)
    for dataset in config.datasets:
        if isinstance(dataset, str):
            find_dataset_path(
                dataset, (data_directory or get_default_data_directory()).expanduser()
            )
    for backbone in config.backbones:
        _validate_architecture(backbone.partition(":")[0])
    for kind, component in components:  # last, because it parses the most source files
        _validate_options(kind, component)


def _validate_options(kind: str, component: ComponentConfig) -> None:
    """Raise `UsageError` if the bundled `component` has an unknown option."""
    if options := component.options | component.sweep:
        option_names = registry.list_option_names(kind, component.name)
        if option_names is not None:
            parse_options(component.name, options, dict.fromkeys(option_names))


def _validate_architecture(source: str) -> None:
    """Raise `UsageError` if `source` is no library prefix, file or architecture of open_clip."""
    if "open_clip" in sys.modules:  # the host program may have added architectures
        return
    if source in _BACKBONE_LIBRARY_PREFIXES or Path(source).is_file():
        return
    spec = find_spec("open_clip")
    config_files = (
        Path(spec.origin).parent.glob("model_configs/*.json") if spec and spec.origin else ()
    )
    architecture, architectures = source.replace("/", "-"), [file.stem for file in config_files]
    if architectures and architecture not in architectures:
        raise make_unknown_name_error("backbone architecture", architecture, architectures)

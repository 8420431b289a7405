"""The activation and preprocessing of a checkpoint, which its weights do not determine."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
from open_clip.transform import PreprocessCfg

from rpd_plugin.errors import UsageError

CONFIG_FILE_NAME = "open_clip_config.json"  # beside the weights in a repository of the Hub
DEFAULT_TAG = "default"  # the architecture's own activation, and OpenAI's preprocessing

_DEFAULT_PREPROCESSING = {
    key: value for key, value in asdict(PreprocessCfg()).items() if key not in ("size", "mode")
}


class RecordedSettings(NamedTuple):
    """What a guard has recorded about its backbone.

    Attributes:
        activation: "quick_gelu", or any other value for the architecture's own.
        preprocessing: The result of `Preprocessor.get_config`.
    """

    activation: str
    preprocessing: Mapping[str, Any]

    def to_tag_config(self) -> dict[str, Any]:
        """Return the settings with the keys of open_clip's config for a pretrained tag."""
        fill_color = round(self.preprocessing.get("fill", 0) * 255)
        quick_gelu = self.activation == "quick_gelu"
        return {**self.preprocessing, "fill_color": fill_color, "quick_gelu": quick_gelu}


def read_config_file(path: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the model config in `path`, and its preprocessing config if it has the Hub's format.

    Raises:
        UsageError: The file is not a JSON object in either of open_clip's formats.
    """
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"architecture file {path} is not valid JSON: {error}") from error
    match content:
        case {"model_cfg": {"vision_cfg": dict()} as model_config}:
            return model_config, content.get("preprocess_cfg") or {}
        case {"vision_cfg": dict()}:
            return content, None
    raise UsageError(
        f"architecture file {path} must be an open_clip config, with the key vision_cfg; "
        f"got {str(content)[:60]}."
    )


def infer_tag_config(architecture: str, checkpoint_path: Path) -> dict[str, Any]:
    """Return the activation and preprocessing of a checkpoint, as the config of a pretrained tag.

    They come from the config beside the file, else from the tag in whose download directory it
    is, else from the architecture's tags if those agree.

    Raises:
        UsageError: The tags differ from each other, or from the architecture's activation.
    """
    if (config_path := checkpoint_path.with_name(CONFIG_FILE_NAME)).is_file():
        model_config, preprocessing = read_config_file(config_path)
        return (preprocessing or {}) | {"quick_gelu": model_config.get("quick_gelu", False)}
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    configs = [open_clip.get_pretrained_cfg(architecture, tag) for tag in tags]
    for config in configs:
        repository = "--".join(config.get("hf_hub", "").split("/")[:2])
        if f"models--{repository}" in checkpoint_path.absolute().parts:
            return config
    has_quick_gelu = open_clip.get_model_config(architecture).get("quick_gelu", False)
    differences = []
    if not has_quick_gelu and any(config.get("quick_gelu") for config in configs):
        differences.append("activation (GELU or QuickGELU)")
    if any(get_preprocessing(config) != get_preprocessing(configs[0]) for config in configs):
        differences.append("preprocessing")
    if differences:
        raise UsageError(
            f"checkpoint {checkpoint_path} does not record its {' and '.join(differences)}, and "
            f"{architecture} is used with several. Pass {architecture}:TAG:{checkpoint_path}, "
            f"where TAG names the weights that it derives from ({', '.join(tags)}), or is "
            f"{DEFAULT_TAG} for a model trained from scratch with open_clip's defaults."
        )
    return configs[0] if configs else {}


def get_preprocessing(tag_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the preprocessing in `tag_config`, with defaults and without the image size."""
    return {key: tag_config.get(key) or default for key, default in _DEFAULT_PREPROCESSING.items()}

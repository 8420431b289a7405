"""Loading an open_clip model by architecture and weights, or from the Hugging Face Hub."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
from open_clip import factory
from open_clip.model_traits import InputMode, traits_from_config
from torch import Tensor
lazy import transformers

from rpd_plugin.errors import UsageError, format_exception, make_unknown_name_error
from rpd_plugin.models.checkpoints import load_weights, read_checkpoint, select_state_dict
from rpd_plugin.models.initialization import SkipRandomInitialization
from rpd_plugin.models.open_clip.backbone import OpenClipBackbone
from rpd_plugin.models.open_clip.checkpoint_settings import (
    CONFIG_FILE_NAME,
    DEFAULT_TAG,
    RecordedSettings,
    get_preprocessing,
    infer_tag_config,
    read_config_file,
)

logger = logging.getLogger(__name__)

_HUB_PREFIX = "hf-hub:"
_TEXT_TOWER_KEY = re.compile(r"(^|\.)(token_embedding|text|text_encoder)\.")
# Of open_clip's ViT, its ResNet, and timm's ViT.
_POSITION_EMBEDDING_KEYS = (
    "visual.positional_embedding",
    "visual.attnpool.positional_embedding",
    "visual.trunk.pos_embed",
)


class BackboneName(NamedTuple):
    """The parts of `ARCH:TAG`, `ARCH:FILE` or `ARCH:TAG:FILE`. An absent tag is empty."""

    architecture: str
    tag: str
    checkpoint_path: Path | None

    @classmethod
    def parse(cls, name: str) -> BackboneName:
        """Split `name`. A pretrained tag takes precedence over a file of the same name."""
        architecture, _, weights = name.partition(":")
        is_tag = weights == "random" or open_clip.get_pretrained_cfg(architecture, weights)
        if not is_tag and Path(weights).is_file():
            return cls(architecture, "", Path(weights))
        tag, _, file = weights.partition(":")
        return cls(architecture, tag, Path(file) if file else None)

    def list_files(self) -> list[Path]:
        """Return the local files that loading may read."""
        paths = [Path(self.architecture)]
        if self.checkpoint_path:
            paths += [self.checkpoint_path, self.checkpoint_path.parent / CONFIG_FILE_NAME]
        return [path for path in paths if path.is_file()]


def load_open_clip_backbone(
    name: str, recorded: RecordedSettings | None = None
) -> OpenClipBackbone:
    """Load the backbone `name` on the CPU. The arguments are those of `load_backbone`.

    Raises:
        UsageError: If the architecture or the weights are unknown or invalid.
    """
    with _disable_last_resort_logging():
        if name.startswith(_HUB_PREFIX):
            return _load_pretrained(name, name, tag=None)
        source, tag, path = BackboneName.parse(name)
        with _register_architecture(source) as (architecture, preprocessing):
            _validate_name(architecture, tag, path)
            if path:
                return _load_checkpoint(name, architecture, tag, path, preprocessing, recorded)
            if tag == "random":
                return _create_backbone(
                    name, architecture, preprocessing or {}, pretrained_text=False
                )
            return _load_pretrained(name, architecture, tag)


@contextmanager
def _register_architecture(source: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yield open_clip's name for an architecture or a JSON config, and the file's preprocessing.

    open_clip reads configs only from its global registry, so a JSON config is added to a
    temporary copy of the registry.
    """
    config_path = Path(source)
    if config_path.suffix != ".json" or not config_path.is_file():
        yield source.replace("/", "-"), None
        return
    model_config, preprocessing = read_config_file(config_path)
    original_configs = factory._MODEL_CONFIGS
    factory._MODEL_CONFIGS = original_configs | {
        config_path.stem: factory._translate_external_config(model_config)
    }
    try:
        yield config_path.stem, preprocessing
    finally:
        factory._MODEL_CONFIGS = original_configs


def _validate_name(architecture: str, tag: str, path: Path | None) -> None:
    """Raise `UsageError` unless `architecture`, its `tag` and the checkpoint `path` exist."""
    if open_clip.get_model_config(architecture) is None:
        raise make_unknown_name_error(
            "backbone architecture", architecture, open_clip.list_models()
        )
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if path and not path.is_file():
        raise UsageError(f"FILE in ARCH:TAG:FILE must be an existing file; got {str(path)!r}.")
    if path and tag not in ("", DEFAULT_TAG, *tags):
        raise make_unknown_name_error(f"tag for {architecture}:", tag, [DEFAULT_TAG, *tags])
    if not path and not tag:
        example = f"{architecture}:{tags[0] if tags else 'FILE'}"
        raise UsageError(f"backbone must be ARCH:WEIGHTS, such as {example}; got {architecture!r}.")
    if not path and tag not in ("random", *tags):
        raise make_unknown_name_error(f"checkpoint or file for {architecture}:", tag, tags)


def _create_backbone(
    name: str,
    architecture: str,
    tag_config: Mapping[str, Any],
    image_size: int | None = None,
    **options: Any,
) -> OpenClipBackbone:
    """Build `architecture` with the activation and preprocessing in `tag_config`.

    `options` are passed to `open_clip.create_model`.
    """
    model_config = open_clip.get_model_config(architecture)
    _validate_modalities(architecture, model_config)
    tokenizer = _load_tokenizer(architecture, model_config)
    # OpenAI's weights need QuickGELU, and open_clip only warns if the architecture lacks it.
    needs_quick_gelu = tag_config.get("quick_gelu", False)
    clip = open_clip.create_model(
        architecture,
        force_quick_gelu=needs_quick_gelu,
        force_image_size=image_size,
        force_preprocess_cfg=get_preprocessing(tag_config) if tag_config else None,
        **options,
    )
    if needs_quick_gelu:
        model_config["quick_gelu"] = True
    if image_size:
        model_config["vision_cfg"]["image_size"] = image_size
    return OpenClipBackbone(name, clip, tokenizer, model_config)


def _validate_modalities(architecture: str, model_config: Mapping[str, Any]) -> None:
    """Raise `UsageError` unless `architecture` embeds images and text in one space."""
    traits = traits_from_config(model_config)
    if traits.image_input is InputMode.NONE or not traits.contrastive:
        model_type = "an audio" if traits.image_input is InputMode.NONE else "a captioning"
        raise UsageError(
            f"backbone must embed images and text; got {architecture}, {model_type} model."
        )


def _load_tokenizer(architecture: str, model_config: Mapping[str, Any]) -> Any:
    """Return open_clip's tokenizer for `architecture`."""
    if (model_config.get("text_cfg", {}).get("hf_tokenizer_name") or "").startswith("timm/"):
        # These repositories have no `config.json`. transformers would request it, and report a
        # mirror's response as a connection error.
        return open_clip.get_tokenizer(architecture, config=transformers.PreTrainedConfig())
    return open_clip.get_tokenizer(architecture)


def _load_pretrained(
    name: str, architecture: str, tag: str | None, image_size: int | None = None
) -> OpenClipBackbone:
    """Load the pretrained weights `tag`, or the repository's if `architecture` is on the Hub."""
    tag_config = open_clip.get_pretrained_cfg(architecture, tag) if tag else {}
    try:
        with SkipRandomInitialization():  # open_clip requires every parameter in the checkpoint
            return _create_backbone(
                name, architecture, tag_config, image_size, pretrained=tag, require_pretrained=True
            )
    except (RuntimeError, OSError) as error:
        raise UsageError(
            f"the weights of {name} could not be loaded ({format_exception(error)}). If they must "
            "be downloaded, check the network, or download them elsewhere and pass ARCH:TAG:FILE."
        ) from error


def _load_checkpoint(
    name: str,
    architecture: str,
    tag: str,
    path: Path,
    preprocessing: dict[str, Any] | None,
    recorded: RecordedSettings | None,
) -> OpenClipBackbone:
    """Load a full model from `path`, or a vision tower with the text tower of `tag` or OpenAI's."""
    tensors = read_checkpoint(path)
    has_text_tower = any(map(_TEXT_TOWER_KEY.search, tensors))
    if has_text_tower:
        tag_config = preprocessing
        if tag:
            tag_config = open_clip.get_pretrained_cfg(architecture, tag)
        elif recorded:
            tag_config = recorded.to_tag_config()
        elif tag_config is None:
            tag_config = infer_tag_config(architecture, path)
        create = partial(_create_backbone, name, architecture, tag_config, pretrained_text=False)
    else:
        tag = tag or "openai"
        if not open_clip.get_pretrained_cfg(architecture, tag):
            raise UsageError(
                f"checkpoint {path} has no text tower, and {architecture} has no pretrained tag "
                f"{tag!r} to take one from. Save the full model, or pass ARCH:TAG:FILE."
            )
        logger.info("%s has no text tower: using that of %s:%s.", path.name, architecture, tag)
        create = partial(_load_pretrained, name, architecture, tag)

    backbone = create()
    state_dict = _convert_state_dict(backbone.clip, tensors, path, has_text_tower)
    image_size = _infer_image_size(backbone, state_dict)
    if recorded and tuple(recorded.preprocessing["size"]) == backbone.preprocess.size:
        # The guard was fitted at the architecture's sizes, with interpolated position embeddings.
        factory.resize_pos_embed(state_dict, backbone.clip)
        factory.resize_text_pos_embed(state_dict, backbone.clip)
    elif image_size:
        logger.info("%s was trained at %d pixels: using that size.", path.name, image_size)
        backbone = create(image_size)
    load_weights(backbone.clip, state_dict, path)
    return backbone


def _convert_state_dict(
    clip: Any, tensors: Mapping[str, Tensor], path: Path, has_text_tower: bool
) -> dict[str, Tensor]:
    """Return a checkpoint's `tensors` under the keys of `clip`, which may supply the text tower."""
    current = clip.state_dict()
    if not has_text_tower:
        tower = select_state_dict(tensors, clip.visual.state_dict(), path)
        state_dict = {key: current[key] for key in current if not key.startswith("visual.")}
        return state_dict | {f"visual.{key}": tensor for key, tensor in tower.items()}
    state_dict = factory.convert_state_dict(clip, select_state_dict(tensors, current, path))
    if not hasattr(clip, "positional_embedding"):
        state_dict = factory.convert_to_custom_text_state_dict(state_dict)
    return state_dict


def _infer_image_size(backbone: OpenClipBackbone, state_dict: Mapping[str, Tensor]) -> int | None:
    """Return the image size of the position embeddings in `state_dict`, if it is another one."""
    current = backbone.clip.state_dict()
    for key in current.keys() & state_dict.keys() & set(_POSITION_EMBEDDING_KEYS):
        # The integer square root discards the positions of class and register tokens.
        grid_side, saved_side = (math.isqrt(each[key].shape[-2]) for each in (current, state_dict))
        if saved_side != grid_side:
            return backbone.preprocess.size[0] // grid_side * saved_side
    return None


@contextmanager
def _disable_last_resort_logging() -> Iterator[None]:
    """Keep open_clip's warnings off stderr unless the host program has configured logging."""
    open_clip_logger = logging.getLogger("open_clip")
    handler = logging.NullHandler()
    open_clip_logger.addHandler(handler)
    try:
        yield
    finally:
        open_clip_logger.removeHandler(handler)

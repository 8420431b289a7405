"""Loading a model in the transformers format, from the Hugging Face Hub or from a directory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
lazy import transformers

from rpd_plugin.errors import UsageError, format_exception

PREFIX = "transformers:"
IMAGE_TEXT_CLASS_NAMES = ("CLIPModel", "SiglipModel")
_METADATA_KEYS = frozenset(
    {"_name_or_path", "architectures", "dtype", "id2label", "label2id", "transformers_version"}
)


def list_files(name: str) -> list[Path]:
    """Return the local files that loading `transformers:DIRECTORY` may read."""
    directory = Path(name.removeprefix(PREFIX)).expanduser()
    patterns = ("*.json", "*.txt", "*.model", "*.safetensors")
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def read_class_name(name: str) -> str:
    """Return the name of the class that the model `name` was saved from, such as `CLIPModel`."""
    config = load_component(transformers.AutoConfig, name)
    return (config.architectures or [type(config).__name__.removesuffix("Config") + "Model"])[0]


def has_both_towers(name: str) -> bool:
    """Return whether `name` is a CLIP or SigLIP model with both towers."""
    return read_class_name(name) in IMAGE_TEXT_CLASS_NAMES


def load_model(name: str, model_class: Any) -> Any:
    """Load the safetensors weights of `name` into `model_class`, in float32 on the CPU.

    Raises:
        UsageError: If the weights cannot be loaded or are incomplete.
    """
    model, loading_info = load_component(
        model_class, name, dtype=torch.float32, use_safetensors=True, output_loading_info=True
    )
    # transformers initializes missing weights at random. Many encoders are saved without a pooler.
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys and all(key.startswith("pooler.") for key in missing_keys):
        model.pooler = None
    elif missing_keys:
        raise UsageError(
            f"{name} must have all weights of a {type(model).__name__}; {len(missing_keys)} are "
            f"missing, such as {missing_keys[0]!r}."
        )
    return model.eval().requires_grad_(False)


def load_component(component_class: Any, name: str, **options: Any) -> Any:
    """Return `component_class.from_pretrained` for `name`, without running the repository's code.

    Raises:
        UsageError: If loading fails.
    """
    source = name.removeprefix(PREFIX)
    directory = Path(source).expanduser()
    if not source or not (directory.is_dir() or _is_repository_id(source)):
        raise UsageError(
            f"a transformers model must be {PREFIX}ORG/REPO or {PREFIX}DIRECTORY, with an existing "
            f"directory; got {name!r}."
        )
    try:
        with _silence_transformers():
            return component_class.from_pretrained(
                directory if directory.is_dir() else source, trust_remote_code=False, **options
            )
    except Exception as error:
        raise UsageError(
            f"{name} could not be loaded ({format_exception(error)}). It must be a repository or "
            "a directory with a config, a processor and safetensors weights, and need no remote "
            "code."
        ) from error


def describe_config(config: Any) -> dict[str, Any]:
    """Return the values of `config` that differ from its class's defaults and affect an output."""
    with _silence_transformers():
        defaults = type(config)().to_dict()
    description = {"model_type": config.model_type}
    for key, value in config.to_dict().items():
        if key in config.sub_configs and value:
            description[key] = describe_config(getattr(config, key))
        elif key in defaults and key not in _METADATA_KEYS and value != defaults[key]:
            description[key] = value
    return description


def _is_repository_id(source: str) -> bool:
    """Return whether `source` has the form `ORG/REPO` or `REPO`."""
    return source.count("/") <= 1 and source[0].isalnum()


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Disable the progress bar and the warnings of transformers, and restore them afterward."""
    library_logging = transformers.logging
    library_logger = library_logging.get_logger()
    level = library_logger.level
    hook = library_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    library_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        library_logger.setLevel(level)
        library_logging.set_tqdm_hook(hook)

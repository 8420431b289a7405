"""Canonical descriptions of an open_clip architecture and tokenizer, for the fingerprint."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from open_clip import CLIPTextCfg, CLIPVisionCfg
from open_clip.coca_model import MultimodalCfg
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

from rpd_plugin.utils.hashing import hash_values

_MODEL_DEFAULTS = {"quick_gelu": False, "custom_text": False, "nonscalar_logit_scale": False}
_TOWER_DEFAULTS = {
    "vision_cfg": asdict(CLIPVisionCfg()),
    "text_cfg": asdict(CLIPTextCfg()),
    "multimodal_cfg": asdict(MultimodalCfg()),
}
# These only select initial weights, which the weights digest covers.
_INITIALIZATION_KEYS = frozenset(
    {"init_logit_scale", "init_logit_bias", "timm_model_pretrained", "hf_model_pretrained"}
)
# Changing these changes every fingerprint. They are short, because truncation can be random.
PROBE_PROMPTS = ("a photo of a cat.", "Two  DOGS_run!", "café 42")


def canonicalize_model_config(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `model_config` without initialization keys and values that equal open_clip's defaults.

    The result is the same whether a default is written out or omitted, and it does not change
    when a release of open_clip adds a field that has a default.
    """
    canonical_config = _remove_defaults(model_config, _MODEL_DEFAULTS)
    for tower, defaults in _TOWER_DEFAULTS.items():
        if tower in canonical_config:
            canonical_config[tower] = _remove_defaults(canonical_config[tower], defaults)
    return canonical_config


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Return the digest of `tokenizer`'s vocabulary and its token ids for fixed prompts.

    The token ids cover text cleaning, special tokens, padding and the context length.
    """
    vocabulary = None
    if isinstance(tokenizer, SimpleTokenizer):
        vocabulary = tokenizer.encoder
    elif isinstance(tokenizer, HFTokenizer):
        vocabulary = tokenizer.tokenizer.get_vocab()
    with torch.device("cpu"):
        token_ids = tokenizer(list(PROBE_PROMPTS)).tolist()
    return {"vocabulary": hash_values(vocabulary), "token_ids": token_ids}


def _remove_defaults(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `config` that are neither in `defaults` nor initialization keys."""
    return {
        key: value
        for key, value in config.items()
        if key not in _INITIALIZATION_KEYS and (key, value) not in defaults.items()
    }

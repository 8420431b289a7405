"""What changes a backbone's fingerprint, and what must not."""

import json
from dataclasses import replace
from pathlib import Path

import open_clip
import pytest
import torch
from support import ROOT

from rpd_plugin.models.loading import load_backbone
from rpd_plugin.models.open_clip import config as config_module

STORED_CONFIG = ROOT / "tests" / "stored" / "small-vit.json"
STORED_WEIGHTS = STORED_CONFIG.with_suffix(".safetensors")


def load_variant(vision_cfg=(), text_cfg=(), weights=STORED_WEIGHTS, **model_options):
    """Load the stored weights into the stored architecture, with config overrides."""
    config = json.loads(STORED_CONFIG.read_text()) | model_options
    config["vision_cfg"].update(vision_cfg)
    config["text_cfg"].update(text_cfg)
    Path("variant.json").write_text(json.dumps(config))
    return load_backbone(f"variant.json:{weights}", "cpu")


@pytest.fixture(scope="module")
def reference():
    return load_backbone(f"{STORED_CONFIG}:{STORED_WEIGHTS}", "cpu")


def test_fingerprint_is_pinned(reference):
    """Results are compared by fingerprint, so a new value needs a migration."""
    assert reference.fingerprint == "bf9172552cb2e7a55bfff325aab8a5af"


@pytest.mark.parametrize(
    "overrides",
    [
        {"vision_cfg": {"pool_type": "avg"}},
        {"vision_cfg": {"head_width": 4}},
        {"text_cfg": {"heads": 4}},
        {"text_cfg": {"tokenizer_kwargs": {"clean": "whitespace"}}},
        {"quick_gelu": True},
    ],
    ids=str,
)
def test_architecture_changes_fingerprint(reference, overrides):
    variant = load_variant(**overrides)
    assert variant.weights_digest == reference.weights_digest
    assert variant.fingerprint != reference.fingerprint


def test_file_name_and_explicit_defaults_do_not_change_fingerprint(reference):
    variant = load_variant(
        vision_cfg={"pool_type": "tok", "mlp_ratio": 4}, quick_gelu=False, init_logit_scale=1.0
    )
    assert variant.fingerprint == reference.fingerprint


def test_new_defaulted_field_does_not_change_canonical_config(monkeypatch):
    config = open_clip.get_model_config("ViT-B-32")
    expected = config_module.canonicalize_model_config(config)
    monkeypatch.setitem(config_module._TOWER_DEFAULTS["vision_cfg"], "new_field", 0)
    assert config_module.canonicalize_model_config(config) == expected
    config["vision_cfg"]["new_field"] = 0
    assert config_module.canonicalize_model_config(config) == expected


def test_forced_quick_gelu_equals_quick_gelu_architecture(reference, monkeypatch):
    tag_config = {"file": str(STORED_WEIGHTS), "quick_gelu": True}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "variant", {"tag": tag_config})
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda cfg, **_: cfg["file"])
    assert load_variant(weights="tag").fingerprint == load_variant(quick_gelu=True).fingerprint


def test_weights_change_fingerprint(reference):
    variant = load_variant()
    with torch.no_grad():
        variant.clip.visual.proj[0, 0] += 1
    assert variant.fingerprint != reference.fingerprint


def test_preprocessing_changes_fingerprint(reference):
    variant = load_variant()
    variant.preprocess = replace(variant.preprocess, resize_mode="squash")
    assert variant.fingerprint != reference.fingerprint


def test_vocabulary_changes_fingerprint(reference):
    variant = load_variant()
    vocabulary = variant.tokenizer.encoder
    vocabulary["ship</w>"] = vocabulary["boat</w>"]
    assert variant.fingerprint != reference.fingerprint

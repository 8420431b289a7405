"""Loading backbones from architecture files and checkpoints."""

import copy
from pathlib import Path

import open_clip
import pytest
import torch
from support import ROOT, TINY_VIT

from rpd_plugin import UsageError
from rpd_plugin.models.loading import load_backbone

TINY_CONFIG = ROOT / "tests" / "architectures" / "tiny-vit.json"


def test_weights_load_from_checkpoint_file(tmp_path, classifier):
    original_state = classifier.backbone.clip.state_dict()
    state = {key: tensor + 0.01 for key, tensor in original_state.items()}
    torch.save(state, tmp_path / "model.pt")
    backbone = load_backbone(f"{TINY_CONFIG}:{tmp_path / 'model.pt'}", "cpu")
    assert torch.equal(backbone.clip.visual.proj, state["visual.proj"])
    assert backbone.fingerprint != classifier.backbone.fingerprint


@pytest.mark.parametrize("file_name", ["custom.json", "ViT-B-32.json"])
def test_architecture_file_does_not_change_open_clip_registry(file_name):
    expected_configs = copy.deepcopy(open_clip.factory._MODEL_CONFIGS)
    TINY_CONFIG.copy(file_name)
    assert load_backbone(f"{file_name}:random", "cpu").depth == 2
    assert expected_configs == open_clip.factory._MODEL_CONFIGS


def test_loading_does_not_change_global_generator():
    expected_state = torch.get_rng_state()
    load_backbone(TINY_VIT, "cpu")
    assert torch.equal(torch.get_rng_state(), expected_state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ViT-B-32", "must be ARCH:WEIGHTS, such as ViT-B-32:openai"),
        ("invalid.json:random", "invalid.json is not valid JSON"),
    ],
)
def test_invalid_name_raises_usage_error(name, message):
    Path("invalid.json").write_text("{")
    with pytest.raises(UsageError, match=message):
        load_backbone(name, "cpu")

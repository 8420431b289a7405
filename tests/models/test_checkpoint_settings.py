"""A checkpoint gives the same model as the pretrained tag that it derives from."""

import json
import os
from pathlib import Path

import open_clip
import pytest
import safetensors.torch
import torch
from support import CPU, ROOT, make_smooth_images

from rpd_plugin import UsageError
from rpd_plugin.models.loading import RecordedSettings, get_shared_backbone, load_backbone

CONFIG = json.loads((ROOT / "tests" / "stored" / "small-vit.json").read_text())
WEIGHTS = ROOT / "tests" / "stored" / "small-vit.safetensors"
STATE = safetensors.torch.load_file(WEIGHTS)
CENTERED = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5), "resize_mode": "squash"}
TAGS = {
    "openai": {"hf_hub": "org/first/", "quick_gelu": True},
    "centered": {"hf_hub": "org/second/", **CENTERED},
}


@pytest.fixture(autouse=True)
def register_architecture(monkeypatch):
    """`small` has both tags, `small-centered` has one, and `small-64` takes larger images."""
    large_config = CONFIG | {"vision_cfg": CONFIG["vision_cfg"] | {"image_size": 64}}
    for name, config, tags in [
        ("small", CONFIG, TAGS),
        ("small-centered", CONFIG, {"centered": TAGS["centered"]}),
        ("small-64", large_config, {}),
    ]:
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config)
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, name, tags)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda *_, **__: str(WEIGHTS))


def get_fingerprint(name, recorded=None):
    return load_backbone(name, "cpu", recorded).fingerprint


def test_ambiguous_file_is_refused():
    with pytest.raises(UsageError, match=r"activation .* and preprocessing.*small:TAG:.*centered"):
        load_backbone(f"small:{WEIGHTS}", "cpu")


@pytest.mark.parametrize("tag", TAGS)
def test_file_equals_tag_wherever_its_settings_are_known(tag):
    expected = load_backbone(f"small:{tag}", "cpu")
    assert expected.uses_quick_gelu == (tag == "openai")
    assert get_fingerprint(f"small:{tag}:{WEIGHTS}") == expected.fingerprint

    activation = "quick_gelu" if tag == "openai" else "gelu"
    recorded = RecordedSettings(activation, expected.preprocess.get_config())
    assert get_fingerprint(f"small:{WEIGHTS}", recorded) == expected.fingerprint

    download_directory = Path(f"models--org--{TAGS[tag]['hf_hub'][4:]}")
    download_directory.mkdir()
    assert get_fingerprint(f"small:{WEIGHTS.copy_into(download_directory)}") == expected.fingerprint

    model_config = CONFIG | {"quick_gelu": tag == "openai"}
    hub_config = {"model_cfg": model_config, "preprocess_cfg": {} if tag == "openai" else CENTERED}
    Path("open_clip_config.json").write_text(json.dumps(hub_config))
    assert get_fingerprint(f"open_clip_config.json:{WEIGHTS}") == expected.fingerprint
    assert get_fingerprint(f"small:{WEIGHTS.copy_into('.')}") == expected.fingerprint


def test_file_takes_settings_of_only_tag():
    backbone = load_backbone(f"small-centered:{WEIGHTS}", "cpu")
    assert (backbone.preprocess.mean, backbone.preprocess.resize_mode) == ((0.5,) * 3, "squash")


def test_default_tag_selects_open_clip_defaults():
    backbone = load_backbone(f"small:default:{WEIGHTS}", "cpu")
    assert not backbone.uses_quick_gelu
    assert backbone.preprocess.mean == open_clip.OPENAI_DATASET_MEAN


@pytest.mark.parametrize(("prefix", "tag"), [("", ""), ("module.visual.", "centered:")])
def test_vision_tower_is_paired_with_text_tower_of_tag(prefix, tag):
    tower = {prefix + key[7:]: -STATE[key] for key in STATE if key.startswith("visual.")}
    torch.save(tower, "tower.pt")
    backbone = load_backbone(f"small:{tag}tower.pt", "cpu")
    assert backbone.uses_quick_gelu == (not tag)
    assert torch.equal(backbone.clip.visual.proj, -STATE["visual.proj"].float())
    assert torch.equal(backbone.clip.text_projection, STATE["text_projection"].float())


def test_image_size_follows_checkpoint_unless_guard_recorded_another():
    torch.save(STATE | {"visual.positional_embedding": torch.randn(65, 32)}, "large.pt")
    backbone = load_backbone("small:default:large.pt", "cpu")
    assert backbone.preprocess.size == (64, 64)
    assert backbone.fingerprint == get_fingerprint("small-64:large.pt")

    recorded = RecordedSettings("unknown", backbone.preprocess.get_config() | {"size": [32, 32]})
    torch.testing.assert_close(
        load_backbone("small:large.pt", "cpu", recorded).clip.state_dict(),
        open_clip.create_model("small", pretrained="large.pt").state_dict(),
    )


@pytest.mark.parametrize("change", ["pool_type", "head_width", "weights", "preprocessing"])
def test_shared_backbone_is_reloaded_after_file_changes(change):
    def write_files(change):
        overrides = {"pool_type": {"pool_type": "avg"}, "head_width": {"head_width": 4}}
        config = CONFIG | {"vision_cfg": CONFIG["vision_cfg"] | overrides.get(change, {})}
        Path("mine.json").write_text(json.dumps(config))
        preprocessing = CENTERED if change == "preprocessing" else {}
        hub_config = {"model_cfg": CONFIG, "preprocess_cfg": preprocessing}
        Path("open_clip_config.json").write_text(json.dumps(hub_config))
        sign = -1 if change == "weights" else 1
        torch.save(STATE | {"visual.proj": sign * STATE["visual.proj"]}, "mine.pt")
        os.utime("mine.pt", (0, 0))  # as after `cp -p`

    write_files(None)
    first = get_shared_backbone("mine.json:mine.pt", CPU)
    assert get_shared_backbone("mine.json:mine.pt", CPU) is first
    write_files(change)
    images = make_smooth_images(2)
    embedding = get_shared_backbone("mine.json:mine.pt", CPU).encode(images).embedding
    assert torch.equal(
        embedding, load_backbone("mine.json:mine.pt", "cpu").encode(images).embedding
    )
    assert not torch.allclose(embedding, first.encode(images).embedding)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("small:openai:missing.pt", "must be an existing file; got 'missing.pt'"),
        (f"small:opena:{WEIGHTS}", "Did you mean 'openai'"),
        ("list.json:random", "must be an open_clip config"),
    ],
    ids=["file", "tag", "config"],
)
def test_invalid_part_of_name_is_reported(name, message):
    Path("list.json").write_text("[]")
    with pytest.raises(UsageError, match=message):
        load_backbone(name, "cpu")

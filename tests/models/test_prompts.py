"""Prompt templates, ensembles and whole prompts."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, TINY_VIT, list_cache_entries, make_smooth_images

from rpd_plugin import UsageError, load_classifier

SETTINGS = {"detectors": ["padding"], "attacks": ["fgsm"], "train_attacks": ["fgsm"]}


def test_ensemble_is_the_normalized_mean_of_normalized_embeddings():
    classifier = load_classifier(TINY_VIT, ["cat", "dog"], templates=["a {}", "my {x} {}"])
    backbone, images = classifier.backbone, make_smooth_images(3)
    clip, prompts = backbone.clip, ["a cat", "my {x} cat", "a dog", "my {x} dog"]
    text = clip.encode_text(backbone.tokenizer(prompts), normalize=True)
    expected = F.normalize(text.view(2, 2, -1).mean(dim=1))
    expected = clip.logit_scale.exp() * F.normalize(backbone.encode(images).embedding) @ expected.T
    torch.testing.assert_close(classifier(images), expected, atol=1e-4, rtol=1e-4)
    whole = load_classifier(TINY_VIT, {"cat": prompts[:2], "dog": prompts[2:]})
    torch.testing.assert_close(whole(images), classifier(images))


@pytest.mark.parametrize(
    ("classes", "templates", "message"),
    [
        (CLASSES, ["a photo"], "must contain {} once"),
        (CLASSES, [], "one or more non-blank"),
        ({"cat": [], "dog": ["a dog"]}, None, "prompts of 'cat'"),
        ({"cat": "a cat", "dog": "a dog"}, ["a {}"], "templates must not be set"),
    ],
)
def test_malformed_prompts_are_refused(classes, templates, message):
    with pytest.raises(UsageError, match=message):
        load_classifier(TINY_VIT, classes, templates=templates)


def test_whole_prompts_are_matched_to_the_dataset_by_name(run, tmp_path):
    prompts = {name: [f"a photo of a {name}."] for name in reversed(CLASSES)}
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    default, from_file = run(**SETTINGS), run(classes="prompts.json", **SETTINGS)
    assert from_file.rows == default.rows
    assert from_file.provenance["encoder_passes"] == 0


def test_other_prompts_are_another_victim_with_the_same_clean_embeddings(run, tmp_path):
    default = run(**SETTINGS)
    feature_entries = list_cache_entries(tmp_path / "cache", "features")
    attack_count = len(list_cache_entries(tmp_path / "cache", "attack"))
    custom = run(templates="{} in the snow", **SETTINGS)
    assert custom.rows[0]["setup"] != default.rows[0]["setup"]
    assert len(list_cache_entries(tmp_path / "cache", "attack")) == 2 * attack_count
    assert feature_entries.items() <= list_cache_entries(tmp_path / "cache", "features").items()
    fresh = run(templates="{} in the snow", cache_dir="other", **SETTINGS)
    assert custom.provenance["encoder_passes"] < fresh.provenance["encoder_passes"]


def test_prompts_for_a_module_victim_are_refused(run, classifier):
    with pytest.raises(UsageError, match="prompts apply only to a zero-shot victim"):
        run(victim=classifier, templates=["a {}"], **SETTINGS)


def test_json_file_with_a_comment_is_not_read_as_lines(run, tmp_path):
    (tmp_path / "prompts.json").write_text('// exported\n{"cat": ["a cat"], "dog": ["a dog"]}')
    with pytest.raises(UsageError, match="is not valid JSON"):
        run(classes="prompts.json", **SETTINGS)


def test_text_embeddings_do_not_depend_on_earlier_calls():
    prompts = [f"a photo of a {name}." for name in CLASSES]
    fresh, used = (load_classifier(TINY_VIT, ["x", "y"]).backbone for _ in range(2))
    for prompt in prompts:
        used.encode_text([prompt, "a long prompt " * 10])
    assert torch.equal(used.encode_text(prompts), fresh.encode_text(prompts))

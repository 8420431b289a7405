"""The examples of docs/models.md, and guards, with tiny models in place of the repositories."""

from pathlib import Path

import pytest
import torch
from support import CLASSES, ROOT, make_smooth_images, save_images, save_prepared_dataset
from test_docs import parse_rpd_commands, read_code_blocks
from tiny_transformers import create_classifier_pair, create_image_text_pair, save_pair

from rpd_plugin import UsageError, fit, load_classifier, load_guard
from rpd_plugin.models import loading


def save_labeled_dataset(directory, classify):
    images = make_smooth_images(130)
    return save_prepared_dataset(directory, images, classify(images).argmax(dim=1), 30)


def test_examples_run_as_written(classifier, rpd, monkeypatch):
    # A directory takes precedence over the repository of the same name.
    clip = save_pair("laion/CLIP-ViT-B-32-laion2B-s34B-b79K", *create_image_text_pair())
    siglip = save_pair("google/siglip-base-patch16-224", *create_image_text_pair("Siglip"))
    save_pair("microsoft/resnet-50", *create_classifier_pair(CLASSES))
    images = make_smooth_images(130)
    save_prepared_dataset(Path("data/cifar10"), images, torch.arange(130) % len(CLASSES), 30)
    for index, name in enumerate(CLASSES):
        save_images(Path("photos", name), images[index :: len(CLASSES)])
    monkeypatch.setattr(loading, "load_open_clip_backbone", lambda *_: classifier.backbone)
    monkeypatch.setattr(loading, "_shared_backbones", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    variables, outputs = {"images": images[:2]}, []
    for language, code in read_code_blocks(ROOT / "docs" / "models.md"):
        if language == "python":
            exec(code, variables)
        for command in parse_rpd_commands(code) if language == "sh" else ():
            status, stdout, stderr = rpd(*command)
            assert status == 0, (command, stderr)
            outputs.append(stdout)
    assert siglip in outputs[0]
    expected_logits = load_classifier(clip, ["cat", "dog"])(images[:2])
    torch.testing.assert_close(variables["logits"], expected_logits)


def test_guard_loads_with_the_same_model_by_name_or_in_memory():
    pair = create_image_text_pair()
    name = save_pair("clip", *pair)
    dataset = save_labeled_dataset(Path("toy"), load_classifier(pair, CLASSES))
    guard = fit("msp", dataset, backbone=name, train_attacks=["fgsm"], device="cpu")
    guard.save("guard")
    images = make_smooth_images(4, seed=1)
    for backbone in (None, pair):
        loaded_guard = load_guard("guard", backbone=backbone, device="cpu")
        torch.testing.assert_close(loaded_guard.predict(images).score, guard.predict(images).score)
    with pytest.raises(UsageError, match="activation mismatch"):
        load_guard("guard", backbone=create_image_text_pair(hidden_act="gelu"), device="cpu")

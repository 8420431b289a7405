"""Victims in the transformers format."""

import pytest
import torch
from support import CLASSES, CPU, make_smooth_images
from tiny_transformers import (
    IMAGE_SIZE,
    create_classifier_pair,
    create_encoder_pair,
    create_image_text_pair,
    make_wide_images,
    process_images,
    save_pair,
)

from rpd_plugin import UsageError
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.victim_loading import load_victim


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_classifier_outputs_are_mapped_by_name(is_in_memory, classifier, tmp_path):
    model, processor = pair = create_classifier_pair(["ship, boat", "Dog", "bird", "cat"])
    source = pair if is_in_memory else save_pair(tmp_path, *pair)
    images = make_wide_images()
    expected = model(process_images(processor, images)).logits[:, [3, 1, 0]]
    model.train()
    victim = load_victim(source, classifier.backbone, ["cat", "dog", "boat"], tmp_path, images)
    torch.testing.assert_close(victim.classifier(images), expected, atol=5e-3, rtol=0)
    assert victim.name == ("python:ResNetForImageClassification" if is_in_memory else source)
    assert model.training


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_image_text_model_is_a_zero_shot_victim(is_in_memory, classifier, tmp_path):
    model, processor = pair = create_image_text_pair()
    source = pair if is_in_memory else save_pair(tmp_path, *pair)
    images = make_smooth_images(2, IMAGE_SIZE)
    prompts = [f"a photo of a {name}." for name in CLASSES]
    text = processor.tokenizer(prompts, padding=True, return_tensors="pt")
    expected = model(**text, pixel_values=process_images(processor, images)).logits_per_image
    victim = load_victim(source, classifier.backbone, CLASSES, tmp_path, images)
    torch.testing.assert_close(victim.classifier(images), expected, atol=1e-4, rtol=0)
    assert victim.module.backbone is get_shared_backbone(victim.name, CPU)


def test_fingerprint_covers_class_mapping_and_preprocessing(classifier, tmp_path):
    model, processor = create_classifier_pair(CLASSES)

    def get_fingerprint(classes):
        return load_victim((model, processor), classifier.backbone, classes, tmp_path).fingerprint

    fingerprints = [get_fingerprint(CLASSES), get_fingerprint(CLASSES[::-1])]
    assert get_fingerprint(CLASSES) == fingerprints[0]
    processor.image_mean = [0.1, 0.2, 0.3]
    assert len({*fingerprints, get_fingerprint(CLASSES)}) == 3


def test_invalid_victim_raises_usage_error(classifier, tmp_path):
    for source, message in [
        (save_pair(tmp_path, *create_encoder_pair()), "encoder without a classification head"),
        (create_classifier_pair(["cat", "dog"]), "unknown victim class 'ship'"),
        (create_classifier_pair(["LABEL_0", "LABEL_1"]), "has 5 classes.*got 2 logits"),
        ((classifier, None), r"got \(ZeroShotClassifier, NoneType\)"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_victim(source, classifier.backbone, CLASSES, tmp_path)

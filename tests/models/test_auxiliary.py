"""Auxiliary models, compared with each library's own model."""

from pathlib import Path

import pytest
import timm
import torch
import transformers
from support import CLASSES, CPU, TINY_VIT, make_smooth_images
from tiny_transformers import (
    SQUARE,
    VISION_CONFIG,
    create_classifier_pair,
    create_encoder_pair,
    create_image_text_pair,
    create_model,
    make_wide_images,
    process_images,
    save_pair,
)
from torch import nn

from rpd_plugin import UsageError
from rpd_plugin.models import vision_models
from rpd_plugin.models.auxiliary import load_auxiliary_model


def load_model(name, classes=CLASSES):
    return load_auxiliary_model(name, classes, CPU, Path("data"))


def test_image_text_model_shares_the_backbone_and_counts_each_pass_once(classifier):
    images = make_smooth_images(3)
    expected = classifier.backbone.encode(images).embedding, classifier(images)
    model, pass_count, image_counts = load_model(TINY_VIT), classifier.backbone.passes, []
    model.on_encode = image_counts.append
    output = model.encode(images)
    model.on_encode = None
    torch.testing.assert_close(tuple(output), expected)
    assert model.counter is classifier.backbone
    assert (model.passes, image_counts) == (pass_count + 3, [3])


def test_transformers_image_text_model_has_logits_only_with_classes(tmp_path):
    name = save_pair(tmp_path, *create_image_text_pair())
    assert load_model(name)(make_smooth_images(2)).shape == (2, len(CLASSES))
    with pytest.raises(UsageError, match="has no logits: the task has no classes"):
        load_model(name, None)(make_smooth_images(2))


def test_encoder_features_and_gradients_match_transformers(tmp_path):
    reference, processor = create_encoder_pair()
    model = load_model(save_pair(tmp_path, reference, processor)).train()
    images = make_smooth_images(2, 37).requires_grad_()  # only cropped, so nothing is rounded
    pixels = process_images(processor, images.detach()).requires_grad_()
    expected = reference(pixels).pooler_output
    with torch.autocast("cpu"):
        features, logits = model.encode(images)
    torch.testing.assert_close(features, expected)
    (gradient,) = torch.autograd.grad(features[:, 0].sum(), images)
    (pixel_gradient,) = torch.autograd.grad(expected[:, 0].sum(), pixels)
    std = torch.tensor(processor.image_std).view(3, 1, 1)
    torch.testing.assert_close(gradient[..., 2:34, 2:34], pixel_gradient / std)
    assert logits is None and not model.has_logits and "encoder" in model.logits_error
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("class_name", "get_features"),
    [
        ("ViTModel", lambda output: output.last_hidden_state[:, 0]),
        ("CLIPVisionModel", lambda output: output.pooler_output),
        ("CLIPVisionModelWithProjection", lambda output: output.image_embeds),
        ("IJepaModel", lambda output: output.last_hidden_state.mean(dim=1)),
    ],
)
def test_encoder_features_are_its_pooled_output(class_name, get_features, tmp_path):
    model_class = getattr(transformers, class_name)
    reference = create_model(model_class, model_class.config_class(**VISION_CONFIG))
    reference.pooler = None
    processor = transformers.ViTImageProcessor(size=SQUARE)
    images = make_smooth_images(2, 32)
    features = load_model(save_pair(tmp_path, reference, processor)).encode(images).features
    expected = get_features(reference(process_images(processor, images)))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


def test_classifier_gives_features_and_mapped_logits_in_one_pass(tmp_path):
    reference, processor = create_classifier_pair(CLASSES)
    name = save_pair(tmp_path, reference, processor)
    model, images = load_model(name, ["dog", "cat"]), make_wide_images()
    pixels = process_images(processor, images)
    expected = (
        reference.resnet(pixels).pooler_output.flatten(1),
        reference(pixels).logits[:, [1, 0]],
    )
    torch.testing.assert_close(tuple(model.encode(images)), expected, atol=5e-3, rtol=0)
    assert model.passes == 2

    unmapped_model = load_model(name, ["dog", "zebra"])
    assert unmapped_model.encode(images).logits is None
    with pytest.raises(UsageError, match="has no logits: unknown victim class 'zebra'"):
        unmapped_model(images)


def test_network_is_loaded_once_and_fingerprint_covers_classes_that_matter(tmp_path):
    classifier_name = save_pair(tmp_path / "classifier", *create_classifier_pair(CLASSES))
    encoder_name = save_pair(tmp_path / "encoder", *create_encoder_pair())
    for name, has_logits in [(TINY_VIT, True), (classifier_name, True), (encoder_name, False)]:
        model, reversed_model = load_model(name), load_model(name, CLASSES[::-1])
        assert load_model(name) is model
        assert reversed_model.counter is model.counter
        assert (reversed_model.fingerprint != model.fingerprint) == has_logits


@pytest.mark.parametrize("class_count", [0, len(CLASSES)])
def test_timm_features_are_the_input_of_the_classifier(class_count, monkeypatch):
    reference = timm.create_model("test_resnet", num_classes=class_count).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: reference)
    model, images = load_model(f"timm:test_resnet.{class_count}"), make_smooth_images(2)
    features, logits = model.encode(images)
    expected = reference(model.counter.preprocess(images))
    torch.testing.assert_close(reference.fc(features), expected)
    torch.testing.assert_close(logits, expected if class_count else None)


def test_robustbench_features_are_the_input_of_the_last_linear_layer(monkeypatch):
    reference = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 7), nn.ReLU(), nn.Linear(7, 10))
    monkeypatch.setattr(vision_models, "load_zoo_model", lambda *_: reference)
    images = make_smooth_images(2, 32)
    output = load_model("robustbench:Standard", ["ship", "cat"]).encode(images)
    torch.testing.assert_close(tuple(output), (reference[:3](images), reference(images)[:, [8, 3]]))

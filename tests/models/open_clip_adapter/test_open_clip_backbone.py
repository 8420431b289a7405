"""`OpenClipBackbone` in float32, compared with unmodified open_clip."""

from dataclasses import asdict

import open_clip
import pytest
import torch
from support import CLASSES, TINY_RESNET, TINY_VIT, make_smooth_images

from rpd_plugin import Batch, load_classifier
from rpd_plugin.models.open_clip.backbone import OpenClipBackbone
from rpd_plugin.utils.gradients import compute_gradient


def compute_open_clip_logits(backbone, images):
    mean, std = torch.tensor([open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD])
    pixels = (images - mean[:, None, None]) / std[:, None, None]
    token_ids = backbone.tokenizer([f"a photo of a {name}." for name in CLASSES])
    return backbone.clip.get_logits(pixels, token_ids)[0]


def create_backbone(vision_config, **model_options):
    config = {
        "embed_dim": 8,
        "vision_cfg": vision_config | {"head_width": 16, "image_size": 64},
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
        **model_options,
    }
    clip = open_clip.CLIP(**config)
    clip.visual.preprocess_cfg = asdict(open_clip.transform.PreprocessCfg(size=64))
    return OpenClipBackbone("test", clip, open_clip.tokenize, config)


@pytest.mark.parametrize("name", [TINY_VIT, TINY_RESNET], ids=["vit", "resnet"])
def test_logits_and_gradients_match_open_clip(name):
    classifier = load_classifier(name, CLASSES, device="cpu")
    images = make_smooth_images(4, 32)
    expected_logits = compute_open_clip_logits(classifier.backbone, images)
    torch.testing.assert_close(classifier(images), expected_logits, atol=1e-3, rtol=0)
    gradient = compute_gradient(classifier, images)
    expected = compute_gradient(lambda x: compute_open_clip_logits(classifier.backbone, x), images)
    assert (gradient - expected).norm() <= 1e-4 * expected.norm()


def test_quick_gelu_embeddings_and_gradients_match_open_clip():
    backbone = create_backbone({"patch_size": 16, "width": 32, "layers": 2}, quick_gelu=True)
    images = make_smooth_images(3, 64)

    def encode_with_open_clip(x):
        return backbone.clip.encode_image(backbone.preprocess(x))

    torch.testing.assert_close(backbone.encode(images).embedding, encode_with_open_clip(images))
    gradient = compute_gradient(lambda x: backbone.encode(x).embedding, images)
    torch.testing.assert_close(gradient, compute_gradient(encode_with_open_clip, images))


def test_vit_layers_match_open_clip(models):
    images = make_smooth_images(2, 32)
    pixels = models.backbone.preprocess.normalize(images)
    expected = models.backbone.clip.visual.forward_intermediates(pixels, output_fmt="NLC")
    for index, layer in enumerate(expected["image_intermediates"]):
        torch.testing.assert_close(Batch(images, models).layer(index), layer, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "vision_config",
    [{"layers": (2, 1, 2, 1), "width": 8}, {"layers": 2, "width": 16, "ls_init_value": 0.5}],
    ids=["resnet", "unoptimized"],
)
def test_other_towers_match_open_clip_with_nonzero_weights(vision_config):
    torch.manual_seed(0)
    backbone = create_backbone(vision_config)
    visual = backbone.clip.visual
    for tensor in visual.state_dict().values():  # a ResNet's residual branches start at zero
        if tensor.ndim == 1:
            tensor.uniform_(0.1, 1)
    images = make_smooth_images(2, 64)
    expected = visual.forward_intermediates(backbone.preprocess.normalize(images))
    with torch.inference_mode():
        output = backbone.encode(images, range(backbone.depth))
    torch.testing.assert_close(output.embedding, expected["image_features"], atol=1e-4, rtol=0)
    expected_tokens = [layer.flatten(2).mT for layer in expected["image_intermediates"]]
    torch.testing.assert_close(list(output.layers.values()), expected_tokens, atol=1e-4, rtol=0)
    gradient = compute_gradient(lambda x: backbone.encode(x).embedding, images)
    expected_gradient = compute_gradient(lambda x: visual(backbone.preprocess.normalize(x)), images)
    assert (gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("bias", [None, -10.0])
def test_logit_scale_and_bias_are_exposed(bias):
    vision_config = {"layers": 1, "width": 16}
    backbone = create_backbone(vision_config, init_logit_scale=0.0, init_logit_bias=bias)
    assert backbone.logit_scale == 1
    assert backbone.logit_bias == bias

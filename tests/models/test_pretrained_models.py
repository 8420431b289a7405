"""Logits and gradients on real weights, compared with each library's own processor and model."""

from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from support import CPU, to_uint8_arrays
from tiny_transformers import process_images

from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.models.auxiliary import load_auxiliary_model
from rpd_plugin.models.loading import load_backbone
from rpd_plugin.utils.image_tensors import array_to_images

pytestmark = pytest.mark.weights

LAION_CLIP = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
GOOGLE_SIGLIP = "google/siglip-base-patch16-224"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """One real image of 224×224 px, and three prompts of which the first describes it."""
    dataset = load_dataset("sample", tmp_path_factory.mktemp("sample"))
    image = F.interpolate(array_to_images(dataset.train.images[:1], CPU), 224, mode="bilinear")
    names = [dataset.classes[int(dataset.train.labels[0])], "T-shirt", "snow leopard"]
    return (255 * image).round() / 255, [f"a photo of a {name}." for name in names]


def compute_logits(backbone, images, prompts):
    similarities = F.normalize(backbone.encode(images).embedding) @ backbone.encode_text(prompts).T
    return backbone.logit_scale * similarities + (backbone.logit_bias or 0)


def assert_outputs_and_gradients_match(output, images, expected, pixels, std):
    torch.testing.assert_close(output, expected, atol=1e-3, rtol=0)
    (gradient,) = torch.autograd.grad(output[:, 0].sum(), images)
    (pixel_gradient,) = torch.autograd.grad(expected[:, 0].sum(), pixels)
    expected_gradient = pixel_gradient / torch.tensor(std).view(3, 1, 1)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("repository", [LAION_CLIP, GOOGLE_SIGLIP])
def test_transformers_backbone_matches_transformers(repository, sample):
    images, prompts = sample[0].clone().requires_grad_(), sample[1]
    backbone = load_backbone(f"transformers:{repository}", "cpu")
    model = transformers.AutoModel.from_pretrained(repository).requires_grad_(False)
    image_processor = transformers.AutoImageProcessor.from_pretrained(repository)
    tokenizer = transformers.TokenizersBackend.from_pretrained(repository)
    text = tokenizer(prompts, padding="max_length", return_tensors="pt")
    pixels = process_images(image_processor, sample[0]).requires_grad_()
    expected = model(**text, pixel_values=pixels).logits_per_image
    logits = compute_logits(backbone, images, prompts)
    assert_outputs_and_gradients_match(logits, images, expected, pixels, image_processor.image_std)
    assert logits.argmax() == 0


def test_open_clip_siglip_matches_open_clip(sample):
    images, prompts = sample[0].clone().requires_grad_(), sample[1]
    backbone = load_backbone("ViT-B-16-SigLIP:webli", "cpu")
    model, transform = open_clip.create_model_from_pretrained("hf-hub:timm/ViT-B-16-SigLIP")
    tokenizer = open_clip.get_tokenizer("ViT-B-16-SigLIP", config=transformers.PreTrainedConfig())
    pixels = transform(Image.fromarray(to_uint8_arrays(sample[0])[0]))[None].requires_grad_()
    expected = model.eval().requires_grad_(False).get_logits(pixels, tokenizer(prompts))[0]
    logits = compute_logits(backbone, images, prompts)
    assert_outputs_and_gradients_match(logits, images, expected, pixels, [0.5] * 3)
    assert logits.argmax() == 0
    assert backbone.preprocess.resize_mode == "squash"


def test_dinov2_matches_transformers(sample):
    repository = "facebook/dinov2-small"
    padding = (16,) * 4  # the processor crops 256 px to 224
    model = load_auxiliary_model(f"transformers:{repository}", None, CPU, Path())
    image_processor = transformers.AutoImageProcessor.from_pretrained(repository)
    pixels = process_images(image_processor, F.pad(sample[0], padding)).requires_grad_()
    reference = transformers.AutoModel.from_pretrained(repository).requires_grad_(False)
    images = sample[0].clone().requires_grad_()
    features = model.encode(F.pad(images, padding)).features
    expected = reference(pixels).pooler_output
    assert_outputs_and_gradients_match(
        features, images, expected, pixels, image_processor.image_std
    )

"""Tiny random transformers models, and their outputs as the library computes them."""

import string

import torch
import transformers
from PIL import Image
from support import make_smooth_images, to_uint8_arrays

IMAGE_SIZE = 32
VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": IMAGE_SIZE,
    "patch_size": 8,
}
SQUARE = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}


def create_tokenizer():
    characters = string.ascii_lowercase + "."
    tokens = [*characters, *(f"{character}</w>" for character in characters)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=24)


def create_model(model_class, config):
    """Return a model in evaluation mode whose biases and norms are random too."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config)
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def create_image_text_pair(family="CLIP", **vision_options):
    """Return a model and a processor of the `family` "CLIP" or "Siglip"."""
    tokenizer = create_tokenizer()
    text_config = {key: VISION_CONFIG[key] for key in list(VISION_CONFIG)[:4]} | {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": tokenizer.model_max_length,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = getattr(transformers, f"{family}Config")(
        text_config=text_config, vision_config=VISION_CONFIG | vision_options
    )
    model = create_model(getattr(transformers, f"{family}Model"), config)
    model.logit_scale.data.fill_(4.0)
    if family == "Siglip":
        model.logit_bias.data.fill_(-10.0)
        image_processor = transformers.SiglipImageProcessor(size=SQUARE)
    else:
        size = {"shortest_edge": IMAGE_SIZE}
        image_processor = transformers.CLIPImageProcessor(size=size, crop_size=SQUARE)
    return model, getattr(transformers, f"{family}Processor")(image_processor, tokenizer)


def create_classifier_pair(labels):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label=dict(enumerate(labels))
    )
    model = create_model(transformers.ResNetForImageClassification, config)
    return model, transformers.ConvNextImageProcessor(size={"shortest_edge": IMAGE_SIZE})


def create_encoder_pair():
    config = transformers.Dinov2Config(**VISION_CONFIG)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size=SQUARE)
    return create_model(transformers.Dinov2Model, config), processor


def save_pair(directory, model, processor):
    """Save both to `directory`, and return the model's name."""
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return f"transformers:{directory}"


def process_images(image_processor, images):
    """Return the library's `pixel_values` for `images` (N, 3, H, W), which are on 8-bit levels."""
    pil_images = [Image.fromarray(array) for array in to_uint8_arrays(images)]
    return image_processor(images=pil_images, return_tensors="pt")["pixel_values"]


def make_wide_images(count=2):
    """Return images whose center crop has an odd excess, for which libraries round differently."""
    return make_smooth_images(count, (64, 102))

"""`TransformersBackbone`, compared with the library's own processor and model."""

import gc
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from support import CLASSES, CPU, make_smooth_images
from tiny_transformers import (
    IMAGE_SIZE,
    create_encoder_pair,
    create_image_text_pair,
    process_images,
    save_pair,
)

from rpd_plugin import UsageError
from rpd_plugin.models.loading import get_shared_backbone, load_backbone
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.precision import Precision

PROMPTS = ["a cat.", "a photo of a dog", "a prompt that is longer than the context of the model"]


@pytest.mark.parametrize(
    ("family", "activation"),
    [("CLIP", "quick_gelu"), ("CLIP", "gelu"), ("CLIP", "relu"), ("Siglip", "gelu_pytorch_tanh")],
)
def test_logits_gradients_and_layers_match_transformers(family, activation, tmp_path, capfd):
    model, processor = create_image_text_pair(family, hidden_act=activation)
    name = save_pair(tmp_path, model, processor)
    capfd.readouterr()
    backbone = load_backbone(name, "cpu")
    assert capfd.readouterr() == ("", "")
    images = make_smooth_images(3, IMAGE_SIZE).requires_grad_()
    pixels = process_images(processor.image_processor, images.detach()).requires_grad_()
    text = processor.tokenizer(PROMPTS, padding="max_length", truncation=True, return_tensors="pt")
    if family == "Siglip":  # its own tokenizer returns no mask
        del text["attention_mask"]
    expected = model(**text, pixel_values=pixels, output_hidden_states=True)

    output = backbone.encode(images, layers=range(backbone.depth))
    similarities = F.normalize(output.embedding) @ backbone.encode_text(PROMPTS).T
    logits = backbone.logit_scale * similarities + (backbone.logit_bias or 0)
    torch.testing.assert_close(logits, expected.logits_per_image, atol=1e-4, rtol=0)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), images)
    (pixel_gradient,) = torch.autograd.grad(expected.logits_per_image[:, 0].sum(), pixels)
    std = torch.tensor(processor.image_processor.image_std).view(3, 1, 1)
    torch.testing.assert_close(gradient, pixel_gradient / std, atol=1e-4, rtol=0)
    patch_tokens = [tokens[:, -16:] for tokens in expected.vision_model_output.hidden_states[1:]]
    torch.testing.assert_close(list(output.layers.values()), patch_tokens, atol=1e-4, rtol=0)


def test_plain_vit_runs_in_low_precision():
    # These are the sizes of WIDE_VIT, whose compiled block is reused.
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    backbone = load_backbone(create_image_text_pair(hidden_act="gelu", **sizes))
    if backbone.low_precision == Precision.FLOAT32:
        pytest.skip("this machine supports no low precision")
    images = make_smooth_images(8)
    gradient, expected = (
        compute_gradient(lambda x, p=precision: backbone.encode(x, (), p).embedding[:, 0], images)
        for precision in (backbone.low_precision, Precision.FLOAT32)
    )
    assert not torch.equal(gradient, expected)
    assert F.cosine_similarity(gradient.flatten(1), expected.flatten(1)).min() > 0.97


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_model_in_memory_is_neither_copied_nor_modified(family, tmp_path):
    model, processor = create_image_text_pair(family, attention_dropout=0.5)
    saved_backbone = load_backbone(save_pair(tmp_path, model, processor), "cpu")
    model.set_attn_implementation("eager")
    backbone = load_backbone((model.train(), processor))
    images = make_smooth_images(2).requires_grad_()
    embedding = backbone.encode(images, layers=[0]).embedding
    embedding.sum().backward()
    torch.testing.assert_close(embedding, saved_backbone.encode(images).embedding)
    assert backbone.name == f"python:{family}Model@{saved_backbone.fingerprint[:12]}"
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert [parameter.data_ptr() for parameter in backbone.parameters()] == addresses
    assert model.vision_model.config._attn_implementation == "eager"
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_bfloat16_model_from_inference_mode_runs_in_float32():
    with torch.inference_mode():
        model, processor = create_image_text_pair("Siglip")
        model.bfloat16()
        backbone = load_backbone((model, processor))
    gradient = compute_gradient(lambda x: backbone.encode(x).embedding[:, 0], make_smooth_images(1))
    assert gradient.dtype == torch.float32 and gradient.any()
    assert model.dtype == torch.bfloat16


def test_name_of_model_in_memory_resolves_while_its_backbone_exists():
    backbone = get_shared_backbone(create_image_text_pair(), CPU)
    name = backbone.name
    assert get_shared_backbone(name, CPU) is backbone
    assert get_shared_backbone(backbone, CPU) is load_backbone(backbone) is backbone
    del backbone
    gc.collect()
    with pytest.raises(UsageError, match=r"Pass \(model, processor\)"):
        get_shared_backbone(name, CPU)


def test_directory_is_shared_until_its_content_changes(tmp_path):
    name = save_pair(tmp_path, *create_image_text_pair())
    backbone = get_shared_backbone(name, CPU)
    assert get_shared_backbone(name, CPU) is backbone
    save_pair(tmp_path, *create_image_text_pair(hidden_act="gelu"))
    changed_backbone = get_shared_backbone(name, CPU)
    assert changed_backbone.weights_digest == backbone.weights_digest
    assert changed_backbone.fingerprint != backbone.fingerprint
    assert (backbone.uses_quick_gelu, changed_backbone.uses_quick_gelu) == (True, False)


def test_pickled_weights_are_refused(tmp_path):
    model, processor = create_image_text_pair()
    name = save_pair(tmp_path, model, processor)
    Path("model.safetensors").unlink()
    torch.save(model.state_dict(), "pytorch_model.bin")
    with pytest.raises(UsageError, match="safetensors weights"):
        load_backbone(name, "cpu")


def test_missing_weights_are_refused(tmp_path):
    name = save_pair(tmp_path, *create_image_text_pair())
    weights = load_file("model.safetensors")
    del weights["text_projection.weight"]
    save_file({key: weight.clone() for key, weight in weights.items()}, "model.safetensors")
    with pytest.raises(UsageError, match=r"1 are missing, such as 'text_projection\.weight'"):
        load_backbone(name, "cpu")


def test_missing_tokenizer_is_refused(tmp_path):
    model, processor = create_image_text_pair()
    with pytest.raises(UsageError, match="must have its own tokenizer"):
        load_backbone(save_pair(tmp_path, model, processor.image_processor), "cpu")


def test_remote_code_is_not_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.CustomConfig"}}
    Path("config.json").write_text(json.dumps(config))
    Path("custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    with pytest.raises(UsageError, match="need no remote code"):
        load_backbone(f"transformers:{tmp_path}", "cpu")
    assert not Path("marker").exists()


def test_invalid_source_raises_usage_error(tmp_path):
    model, processor = create_image_text_pair()
    large_processor = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(), processor.tokenizer
    )
    for source, message in [
        ("transformers:", "must be transformers:ORG/REPO or transformers:DIRECTORY"),
        ("transformers:./missing", "with an existing directory; got 'transformers:./missing'"),
        (save_pair(tmp_path, *create_encoder_pair()), "or a SiglipModel; got a Dinov2Model"),
        (model, r"\(model, processor\) pair; got CLIPModel"),
        ((model, processor.tokenizer), r"got \(CLIPModel, CLIPTokenizer\)"),
        ((model, large_processor), "images of 32×32 px; got 224×224"),
        (CLASSES, "got list"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_backbone(source, "cpu")

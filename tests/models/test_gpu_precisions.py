"""The precisions of a GPU, compared with float32. On a CPU, they are traced and not compiled."""

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, CPU, ROOT, TINY_RESNET, TINY_VIT, WIDE_VIT, make_smooth_images
from tiny_transformers import create_image_text_pair

from rpd_plugin import run_attack
from rpd_plugin.errors import UsageError
from rpd_plugin.models import optimized_backbone
from rpd_plugin.models.encoder_output import EncoderOutput
from rpd_plugin.models.loading import get_shared_backbone, load_backbone
from rpd_plugin.models.mixed_precision import AutocastTower
from rpd_plugin.models.open_clip.optimized import compilation
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.gradients import compute_gradient
from rpd_plugin.utils.precision import Precision

TINY_TIMM = f"{ROOT / 'tests/architectures/tiny-timm.json'}:random"
GPU_PRECISIONS = (Precision.BFLOAT16, Precision.FLOAT16, Precision.FLOAT8)
# About ten times the unit roundoff of each format; three times for float8.
MAX_RELATIVE_ERRORS = {Precision.BFLOAT16: 0.04, Precision.FLOAT16: 0.005, Precision.FLOAT8: 0.2}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(optimized_backbone, "can_compile", lambda device: True)
        monkeypatch.setattr(
            optimized_backbone, "_list_native_precisions", lambda *_: GPU_PRECISIONS
        )
        monkeypatch.setattr(compilation, "compile_fx", torch._dynamo.lookup_backend("aot_eager"))
    return request.param


def load_tower(name, device, precision):
    backbone = load_backbone(create_image_text_pair(name) if name == "Siglip" else name, device)
    if precision not in backbone.low_precisions:
        pytest.skip(f"this GPU does not support {precision}")
    return backbone


def compute_relative_error(values, expected):
    """Return the largest relative L2 error of an image."""
    errors = (values.double() - expected).flatten(1).norm(dim=1)
    return (errors / expected.double().flatten(1).norm(dim=1)).max().item()


@pytest.mark.parametrize("precision", GPU_PRECISIONS)
def test_vit_embedding_and_gradient_match_float32(device, precision):
    backbone = load_tower(WIDE_VIT, device, precision)
    for seed in range(4):  # on a GPU, the later calls replay a graph
        images = make_smooth_images(3, seed=seed).to(device).requires_grad_()
        embedding = backbone.encode(images, precision=precision).embedding
        expected = backbone.encode(images).embedding
        assert 0 < compute_relative_error(embedding, expected) < MAX_RELATIVE_ERRORS[precision]
        (gradient,) = torch.autograd.grad(embedding[:, 0].sum(), images)
        (expected,) = torch.autograd.grad(expected[:, 0].sum(), images)
        assert compute_relative_error(gradient, expected) < MAX_RELATIVE_ERRORS[precision]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        (TINY_RESNET, Precision.FLOAT16),
        (TINY_TIMM, Precision.BFLOAT16),
        ("Siglip", Precision.FLOAT16),
    ],
    ids=["resnet", "timm", "siglip"],
)
def test_other_tower_is_compiled_under_autocast(device, name, precision, caplog):
    backbone = load_tower(name, device, precision)
    images = make_smooth_images(3).to(device).requires_grad_()
    embedding = backbone.encode(images, precision=precision).embedding
    expected = backbone.encode(images).embedding
    assert embedding.dtype == torch.float32
    assert 0 < compute_relative_error(embedding, expected) < MAX_RELATIVE_ERRORS[precision]
    for index in (0, 1):
        gradient, expected_gradient = (
            torch.autograd.grad(each[:, index].sum(), images, retain_graph=True)[0].flatten(1)
            for each in (embedding, expected)
        )
        assert F.cosine_similarity(gradient, expected_gradient).min() > 0.99
    assert "torch.compile failed" not in caplog.text


@pytest.mark.parametrize("name", [WIDE_VIT, "Siglip"], ids=["vit", "siglip"])
def test_float16_gradient_neither_underflows_nor_overflows(device, name):
    backbone = load_tower(name, device, Precision.FLOAT16)
    images = make_smooth_images(3).to(device)
    loss_scales = torch.tensor([1e-20, 1, 1e20], device=device)

    def compute_loss(images, precision):
        output = backbone.encode(images, [1, 0], precision)
        layer_loss = output.layers[0][:, 2, 0] - 2 * output.layers[1][:, 3, 1]
        return loss_scales * (output.embedding[:, 0] + layer_loss)

    gradient = compute_gradient(lambda x: compute_loss(x, Precision.FLOAT16), images)
    expected = compute_gradient(lambda x: compute_loss(x, Precision.FLOAT32), images)
    assert 0 < compute_relative_error(gradient, expected) < MAX_RELATIVE_ERRORS[Precision.FLOAT16]


def test_named_precision_is_used_and_float32_stays_the_default(device):
    classifier = ZeroShotClassifier(load_tower(WIDE_VIT, device, Precision.FLOAT16), CLASSES)
    arguments = ("flow", classifier, make_smooth_images(3), [0, 1, 2])
    assert run_attack(*arguments, steps=1, precision="fp16").precision == "fp16"
    assert run_attack(*arguments, steps=1).precision == "exact"


def test_untraceable_tower_runs_eagerly(caplog):
    def encode(pixels, layers):
        torch._dynamo.graph_break()
        return EncoderOutput(pixels @ torch.eye(2), {})

    output = AutocastTower(encode, torch.bfloat16)(torch.full((2, 2), 257.0))
    assert output.embedding.tolist() == [[256, 256], [256, 256]]  # rounded to 8 bits
    assert "torch.compile failed" in caplog.text


def test_unsupported_precision_is_refused(classifier):
    with pytest.raises(UsageError, match=r"supports on cpu \(exact\); got fp8"):
        run_attack("pgd", classifier, make_smooth_images(2), [0, 1], precision="fp8")
    with pytest.raises(UsageError, match="got bf16"):
        get_shared_backbone(TINY_VIT, CPU).encode(make_smooth_images(1), (), Precision.BFLOAT16)


@pytest.mark.parametrize(
    ("capability", "is_plain_vit", "expected"),
    [
        ((6, 1), True, ()),
        ((7, 5), True, ("fp16",)),
        ((8, 6), True, ("bf16", "fp16")),
        ((9, 0), True, ("bf16", "fp16", "fp8")),
        ((9, 0), False, ("bf16", "fp16")),
    ],
)
def test_precisions_follow_compute_capability(monkeypatch, capability, is_plain_vit, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    visual = get_shared_backbone(WIDE_VIT, CPU).clip.visual if is_plain_vit else None
    assert optimized_backbone._list_native_precisions(torch.device("cuda"), visual) == expected

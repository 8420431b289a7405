"""Float32 under the caller's autocast and reduced-precision settings."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from support import CLASSES, TINY_VIT, make_smooth_images
from torch import backends

from rpd_plugin import load_classifier, run_attack
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.gradients import call_with_isolated_backward

CALLER_SETTINGS = {
    "default": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "ieee": lambda: setattr(backends, "fp32_precision", "ieee"),
    "tf32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "bf16_convolutions": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
}


@pytest.fixture(autouse=True)
def restore_flags():
    state = backends._get_fp32_precision_state()
    yield
    backends._set_fp32_precision_state(state)


def get_precisions():
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    return {operation.fp32_precision for operation in (*operations, backends.mkldnn.conv)}


@pytest.mark.parametrize("setting", CALLER_SETTINGS)
def test_flags_are_overridden_and_restored_after_exception(setting):
    CALLER_SETTINGS[setting]()
    expected_state = backends._get_fp32_precision_state()
    with pytest.raises(KeyError), enforce_float32():
        assert get_precisions() == {"ieee"}
        assert not backends.cudnn.allow_tf32
        assert not backends.cuda.matmul.allow_tf32
        assert backends.cudnn.deterministic
        raise KeyError
    assert backends._get_fp32_precision_state() == expected_state
    assert not backends.cudnn.deterministic


def test_flags_hold_until_last_thread_exits():
    torch.set_float32_matmul_precision("medium")
    has_entered, has_main_exited = Event(), Event()

    @enforce_float32()
    def read_precisions():
        has_entered.set()
        assert has_main_exited.wait(timeout=30)
        return get_precisions()

    with ThreadPoolExecutor(1) as pool:
        with enforce_float32():
            future = pool.submit(read_precisions)
            assert has_entered.wait(timeout=30)
        has_main_exited.set()
        assert future.result() == {"ieee"}
    assert torch.get_float32_matmul_precision() == "medium"


def test_classifier_and_attack_ignore_autocast():
    def compute_outputs():
        classifier = load_classifier(TINY_VIT, CLASSES, device="cpu")
        images = make_smooth_images(2).requires_grad_()
        logits = classifier(images)
        logits[:, 0].sum().backward()
        attacked = run_attack("pgd", classifier, images, logits.argmax(dim=1), steps=2)
        return logits, images.grad, attacked.images

    expected = compute_outputs()
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_outputs()
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_isolated_backward_runs_in_float32():
    torch.set_float32_matmul_precision("medium")
    precisions = []

    def classify(images):
        logits = images.flatten(1)
        logits.register_hook(lambda _: precisions.append(get_precisions()))
        return logits

    call_with_isolated_backward(classify, make_smooth_images(1).requires_grad_()).sum().backward()
    assert precisions == [{"ieee"}]


def test_isolated_backward_has_first_and_second_derivatives():
    def classify(images):
        return call_with_isolated_backward(lambda batch: batch.flatten(1) ** 3, images)

    images = make_smooth_images(2, side=2).double().requires_grad_()
    assert torch.autograd.gradcheck(classify, images)
    assert torch.autograd.gradgradcheck(classify, images)


def test_classifier_supports_functional_gradients(classifier):
    images = make_smooth_images(1).requires_grad_()
    (expected,) = torch.autograd.grad(classifier(images).sum(), images)
    gradient = torch.func.grad(lambda batch: classifier(batch).sum())(images)
    torch.testing.assert_close(gradient, expected)

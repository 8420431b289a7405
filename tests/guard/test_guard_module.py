"""A guard as a `torch.nn.Module`, and the types of its input and output."""

import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, TINY_VIT, make_smooth_images, save_images, to_uint8_arrays
from torch import nn

import rpd_plugin
from rpd_plugin import Detector, UsageError, load_guard
from rpd_plugin.guard import input_batching


class ModuleDetector(nn.Module, Detector):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def score(self, batch):
        return self.dropout(batch.logits).logsumexp(dim=1)

    def get_state(self):
        return {"dropout": self.dropout}

    def set_state(self, state):
        self.dropout = state["dropout"]


@pytest.fixture
def module_guard(dataset):
    """Return a guard whose victim and detector would both change in training mode."""
    torch.manual_seed(0)
    victim = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(768, len(CLASSES))).eval()
    settings = {"backbone": TINY_VIT, "device": "cpu", "train_attacks": []}
    return rpd_plugin.fit(ModuleDetector, dataset, victim=victim, **settings)


def test_parent_module_changes_neither_the_scores_nor_the_shared_models(module_guard):
    images = make_smooth_images(4)
    expected = module_guard.predict(images)
    parent = nn.Sequential(nn.Identity(), module_guard).train().half().requires_grad_().to("cpu")
    torch.testing.assert_close(tuple(parent(images)), tuple(expected), rtol=0, atol=0)
    backbone = module_guard.models.backbone
    assert not any(module.training for module in module_guard.victim.module.modules())
    assert {(each.dtype, each.requires_grad) for each in backbone.parameters()} == {
        (torch.float32, False)
    }
    assert parent.state_dict() == {} and "ModuleDetector" in repr(parent)


def test_to_copies_the_models_and_leaves_the_originals(module_guard, guard_directory):
    for guard in (module_guard, load_guard(guard_directory, device="cpu")):
        originals = nn.ModuleList([guard.models.backbone, guard.victim.module])
        assert nn.Sequential(guard).to("meta")[0].device.type == "meta"
        copies = nn.ModuleList([guard.models.backbone, guard.victim.module])
        assert {tensor.device.type for tensor in originals.state_dict().values()} == {"cpu"}
        assert {tensor.device.type for tensor in copies.state_dict().values()} == {"meta"}
        assert guard.models.victim is guard.victim.classifier
        assert guard.detector.backbone is guard.models.backbone
    assert guard.models.zero_shot is not None and guard.detector.head.mean.is_meta
    assert module_guard.models.victim(torch.empty(2, 3, 16, 16, device="meta")).is_meta


@pytest.mark.gpu
def test_guard_gives_the_same_scores_after_moving(module_guard, guard_directory):
    images = make_smooth_images(4)
    for guard in (module_guard, load_guard(guard_directory, device="cpu")):
        expected = guard.predict(images).score
        torch.testing.assert_close(
            guard.cuda()(images).score, expected.cuda(), atol=1e-2, rtol=1e-2
        )
        assert torch.equal(guard.cpu().predict(images).score, expected)


def test_forward_is_differentiable_and_predict_is_not(fitted_guard):
    images = make_smooth_images(2).requires_grad_()
    (gradient,) = torch.autograd.grad(fitted_guard(images).score.sum(), images)
    (expected,) = torch.autograd.grad(fitted_guard.score(images).sum(), images)
    torch.testing.assert_close(gradient, expected)
    assert not fitted_guard.predict(images).score.requires_grad


def test_prediction_has_three_items_and_the_embedding(fitted_guard, classifier):
    images = make_smooth_images(30)
    prediction = pickle.loads(pickle.dumps(fitted_guard.predict(images)))
    label, score, flagged = prediction
    assert label.shape == score.shape == flagged.shape == (30,)
    backbone = classifier.backbone
    expected = F.normalize(backbone.clip.encode_image(backbone.preprocess(images)), dim=1)
    torch.testing.assert_close(prediction.embedding, expected)


def test_every_input_type_gives_the_same_result(guard_directory, tmp_path):
    guard = load_guard(guard_directory, device="cpu")
    images = make_smooth_images(20, (14, 18), seed=4)
    expected = guard.predict(images).score
    files = save_images(tmp_path, images)
    arrays = to_uint8_arrays(images)
    inputs = [
        files,
        [str(file) for file in files],
        [file.read_bytes() for file in files],
        arrays,
        arrays / 255,
        list(arrays.astype(np.float32) / 255),
        images.numpy(),
    ]
    inputs.append([inputs[index % len(inputs)][index] for index in range(20)])
    for batch in inputs:
        for method in (guard.score, lambda each: guard.predict(each).score):
            torch.testing.assert_close(method(batch), expected, atol=2e-3, rtol=1e-3)
            torch.testing.assert_close(method(batch[3]), expected[3:4], atol=2e-3, rtol=1e-3)
        guard.calibrate(batch, 0.05)
        assert guard.threshold == pytest.approx(expected.max().item(), abs=2e-3)


@pytest.mark.parametrize(
    "image", [b"", b"text", None, np.full((8, 8, 3), 255.0), np.zeros((8, 8, 4), np.uint8)]
)
def test_invalid_image_in_a_list_is_refused(fitted_guard, image):
    with pytest.raises(UsageError):
        fitted_guard.predict([make_smooth_images(1)[0], image])


def test_calibrate_decodes_files_in_other_threads(guard_directory, tmp_path, monkeypatch):
    threads = set()
    iterate_renderings = input_batching.iterate_renderings

    def record_thread(source):
        threads.add(threading.current_thread())
        return iterate_renderings(source)

    monkeypatch.setattr(input_batching, "iterate_renderings", record_thread)
    guard = load_guard(guard_directory, device="cpu")
    guard.calibrate(save_images(tmp_path, make_smooth_images(20, seed=4)))
    assert threads and threading.current_thread() not in threads

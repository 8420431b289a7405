"""Victims with unusual outputs, precisions and scales."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, LinearClassifier, make_smooth_images
from torch import nn

from rpd_plugin import UsageError, run_attack
from rpd_plugin.models.class_mapping import map_classes_to_outputs, map_imagenet_classes
from rpd_plugin.models.victim_loading import load_victim
from rpd_plugin.models.victim_probing import probe_victim
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.hashing import hash_values

IMAGES = make_smooth_images(24, side=8)


class Victim(nn.Module):
    """A linear classifier of 8 px images whose logits have a range of about 8."""

    def __init__(self, postprocess=lambda logits: logits):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(3 * torch.randn(192, len(CLASSES), generator=generator))
        self.postprocess = postprocess

    def forward(self, images):
        return self.postprocess((images.flatten(1) - 0.5) @ self.weight)


LOGITS = Victim()(IMAGES).detach()
LABELS = LOGITS.argmax(dim=1)
EQUIVALENT_VICTIMS = {
    "softmax": Victim(nn.Softmax(dim=1)),
    "saturated_softmax": Victim(lambda logits: (100 * logits).softmax(dim=1)),
    "small": Victim(lambda logits: logits / 100),
    "large": Victim(lambda logits: logits * 100),
    "float16": Victim().half(),
    "large_float16": Victim(lambda logits: logits * 100).half(),
    "small_float16": Victim(lambda logits: logits / 100).half(),
    "bfloat16_softmax": Victim(nn.Softmax(dim=1)).bfloat16(),
    "float64": Victim().double(),
}


@pytest.mark.parametrize(
    ("attack", "settings"),
    [
        ("fgsm", {"eps": 2 / 255}),
        ("pgd", {"eps": 2 / 255}),
        ("mifgsm", {"eps": 2 / 255}),
        ("pgd_l2", {"eps": 0.1}),
        ("cw", {"steps": 40}),
        ("autoattack", {"eps": 2 / 255, "iterations": 5, "queries": 5}),
    ],
)
def test_attack_strength_is_independent_of_scale_precision_and_softmax(attack, settings):
    expected = run_attack(attack, Victim(), IMAGES, LABELS, **settings)
    assert expected.success.sum() >= 5
    for name, victim in EQUIVALENT_VICTIMS.items():
        result = run_attack(attack, victim, IMAGES, LABELS, **settings)
        assert (result.success != expected.success).sum() <= 1, name
        assert 0.9 < result.distortion.mean() / expected.distortion.mean() < 1.1, name
        assert victim.weight.grad is None
        assert victim.weight.requires_grad


@pytest.mark.parametrize(("margin", "dtype"), [(40, torch.float16), (400, torch.float32)])
def test_confident_image_keeps_its_gradient(margin, dtype):
    images = torch.full((3, 3, 8, 8), 128 / 255)
    images[0] = (128 + margin // 4) / 255  # the other two have a margin of about 4
    victim = LinearClassifier(torch.full((3, 8, 8), 4 * 255 / 192), 4 - 4 * 128).to(dtype)
    result = run_attack("fgsm", victim, images, [0, 0, 0], eps=2 / 255)
    torch.testing.assert_close(result.images, images - 2 / 255)


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda logits: (logits, logits.mean()),
        lambda logits: {"features": logits.mean(), "logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: logits[..., None, None],
        lambda logits: logits.squeeze(),
        lambda logits: (logits, logits.softmax(dim=1)),
        lambda logits: F.softmax(logits, dim=1).half(),
        lambda logits: torch.softmax(input=logits, dim=1).log(),
        nn.LogSoftmax(dim=1),
        nn.Sigmoid(),
    ],
)
def test_logits_are_recovered(postprocess):
    classifier, notes = probe_victim(Victim(postprocess), IMAGES, CLASSES)
    assert torch.equal(classifier(IMAGES), LOGITS)
    torch.testing.assert_close(classifier(IMAGES[:1]), LOGITS[:1])
    assert notes == ()


def test_ensemble_probabilities_become_log_probabilities():
    victim = Victim(lambda logits: (logits.softmax(dim=1) + (logits / 2).softmax(dim=1)) / 2)
    classifier, _ = probe_victim(victim, IMAGES)
    torch.testing.assert_close(classifier(IMAGES).exp(), victim(IMAGES))


def test_agreeing_ensemble_is_not_replaced_by_its_last_member():
    victim = Victim(lambda logits: sum((scale * logits).softmax(1) for scale in (1e4, 2e4)) / 2)
    with pytest.raises(UsageError, match="saturated probabilities"):
        probe_victim(victim, IMAGES)


def test_rescaled_victim_keeps_its_own_logits():
    classifier, (note,) = probe_victim(EQUIVALENT_VICTIMS["large"], IMAGES)
    assert torch.equal(classifier(IMAGES), 100 * LOGITS)
    assert "multiply them by 0.01" in note


def test_image_near_decision_boundary_does_not_change_scale():
    victim = LinearClassifier(Victim().weight.detach()[:, 0].view(3, 8, 8), 0)
    victim.bias = 0.01 - 2 * victim(IMAGES[:1])[0, 0].item()
    assert probe_victim(victim, IMAGES[:1])[0].attack_scale == 1


@pytest.mark.parametrize(
    ("postprocess", "message"),
    [
        (lambda logits: {"scores": logits}, r"got dict with keys \['scores'\]"),
        (lambda logits: logits.numpy(), "got ndarray"),
        (lambda logits: logits.argmax(dim=1), r"torch.int64 and shape \(8,\)"),
        (lambda logits: logits[:, :1], r"shape \(8, 1\)"),
        (lambda logits: logits[:, :4], "has 5 classes.*got 4 logits"),
        (lambda logits: logits * torch.nan, "finite logits.*got nan"),
        (lambda logits: F.one_hot(logits.argmax(dim=1), 5).float(), "saturated probabilities"),
    ],
)
def test_unusable_output_is_refused(postprocess, message):
    with pytest.raises(UsageError, match=message):
        probe_victim(Victim(postprocess), IMAGES, CLASSES)


def test_unsupported_input_size_is_named():
    with pytest.raises(UsageError, match="failed on images of 12×12 px"):
        run_attack("fgsm", Victim(), make_smooth_images(2, side=12), [0, 0])


def test_randomized_victim_is_reported(models, tmp_path, caplog):
    victim = Victim(lambda logits: logits + torch.randn_like(logits))
    (note,) = load_victim(victim, models.backbone, CLASSES, tmp_path, IMAGES).notes
    assert "randomized" in note
    assert caplog.messages == [note]
    assert run_attack("fgsm", victim, IMAGES, LABELS).warnings == [note]


def test_missing_gradient_is_reported():
    assert "gradient" in run_attack("fgsm", Victim(torch.round), IMAGES, LABELS).warnings[0]
    with pytest.raises(UsageError, match="detached from the images"):
        run_attack("fgsm", Victim(torch.detach), IMAGES, LABELS)


def test_module_and_images_are_not_modified():
    victim = nn.Sequential(nn.Hardtanh(0.4, 0.6, inplace=True), nn.BatchNorm2d(3), Victim()).eval()
    expected_state, images = copy.deepcopy(victim.state_dict()), IMAGES.clone()
    classifier, _ = probe_victim(victim, images)
    classifier.train().half().requires_grad_(False)
    classifier(images.requires_grad_()).sum().backward()
    torch.testing.assert_close(victim.state_dict(), expected_state, rtol=0, atol=0)
    assert all(each.requires_grad and each.grad is None for each in victim.parameters())
    assert not victim.training
    assert torch.equal(images, IMAGES)


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("classes", ["House", "Tree", "Ship", "Dog", "Cat"]),
        ("class_to_idx", {"cat": 4, "dog": 3, "ship": 2, "tree": 1, "house": 0}),
        ("config", SimpleNamespace(id2label=dict(enumerate(CLASSES[::-1])))),
    ],
)
def test_declared_classes_are_matched_by_name(attribute, value):
    victim = Victim()
    setattr(victim, attribute, value)
    assert torch.equal(probe_victim(victim, IMAGES, CLASSES)[0](IMAGES), LOGITS.flip(1))
    with pytest.raises(UsageError, match="class 'cat' at output 0; got output 4"):
        probe_victim(victim, IMAGES, ["cat", "dog", "boat", "tree", "house"])


def test_zero_shot_module_is_reordered(classifier):
    reversed_classifier = ZeroShotClassifier(classifier.backbone, CLASSES[::-1])
    adapted, _ = probe_victim(reversed_classifier, IMAGES, CLASSES)
    torch.testing.assert_close(adapted(IMAGES), classifier(IMAGES))
    assert probe_victim(classifier, IMAGES, CLASSES) == (classifier, ())


def test_class_mapping_handles_case_and_underscores():
    assert map_imagenet_classes(["Cardigan", "cardigan"]) == [[264], [474]]
    assert map_classes_to_outputs(["sea_lion"], [["seal"], ["sea_lion"]]) == [[1]]


def test_truncated_prompts_are_reported(models, tmp_path, caplog):
    classes = ["very " * 80 + "cat", "ship", "very " * 80 + "dog", "猫", "犬"]
    victim = load_victim(None, models.backbone, classes, tmp_path, IMAGES)
    (note,) = victim.notes
    assert [name for name in classes if repr(name) in note] == [classes[0], classes[2]]
    assert caplog.messages == [note]
    assert victim.weights_digest == hash_values(
        models.backbone.fingerprint, "a photo of a {}.", classes
    )

"""Targeted attacks and encoder surrogates, on linear models whose optimum is known."""

from dataclasses import dataclass

import pytest
import torch
from support import make_smooth_images
from tiny_transformers import create_encoder_pair, save_pair
from torch import nn

from rpd_plugin import Attack, UsageError, register, run_attack


class ChannelMeans(nn.Module):
    """The logit of each of three classes is 100 times the mean of one channel."""

    def forward(self, images):
        return 100 * images.mean(dim=(2, 3))


def make_reddish_images(count):
    """Return distinct images whose class is 0 by two 8-bit levels."""
    gray = make_smooth_images(count)[:, :1]
    return gray + torch.tensor([2, 0, 0]).view(3, 1, 1) / 255, torch.zeros(count, dtype=torch.long)


@pytest.mark.parametrize(
    "name", ["pgd", "mifgsm", "fgsm", "pgd_l2", "cw", "low_frequency", "patch"]
)
def test_attack_reaches_the_shared_target(name):
    images, labels = make_reddish_images(12)
    settings = {"confidence": 1} if name == "cw" else {}
    result = run_attack(name, ChannelMeans(), images, labels, targeted=True, **settings)
    targets = run_attack(
        "fgsm", ChannelMeans(), images[3:], labels[3:], targeted=True
    ).target_labels
    assert set(targets.tolist()) == {1, 2} and torch.equal(result.target_labels[3:], targets)
    assert torch.equal(ChannelMeans()(result.images).argmax(dim=1), result.target_labels)
    assert result.success.all()


def test_another_wrong_class_is_no_success():
    @register("greener")
    @dataclass(frozen=True)
    class Greener(Attack):
        def perturb(self, target):
            return target.images + torch.tensor([0, self.eps, 0]).view(3, 1, 1)

    images, labels = make_reddish_images(12)
    result = run_attack("greener", ChannelMeans(), images, labels, targeted=True)
    assert torch.equal(result.success, result.target_labels == 1) and not result.success.all()
    assert run_attack("greener", ChannelMeans(), images, labels).success.all()


@pytest.mark.parametrize("name", ["autoattack", "autoattack_l2", "jpeg"])
def test_attack_without_a_targeted_version_is_refused(name):
    with pytest.raises(UsageError, match="no targeted version"):
        run_attack(name, ChannelMeans(), *make_reddish_images(2), targeted=True)


def test_encoder_is_a_surrogate_for_untargeted_attacks_only(run, tmp_path):
    attack = {"name": "transfer", "surrogate": save_pair(tmp_path / "dino", *create_encoder_pair())}
    settings = {"detectors": ["padding"], "train_attacks": ["fgsm"], "eps": "32/255"}
    run(attacks=["fgsm"], **settings)
    results = run(attacks=[attack | {"steps": 3}], **settings)
    (row,) = results.rows
    attempt_count = round(12 * row["clean_accuracy"])
    # The clean features, three steps and the verifier; then the detector's view of each success.
    assert results.provenance["encoder_passes"] == 5 * attempt_count + row["n_adversarial"]
    with pytest.raises(UsageError, match=r"is targeted, but its surrogate .* has no logits"):
        run(attacks=[attack | {"targeted": True}], **settings)

"""Victims with unusual outputs in protocols and guards."""

import pytest
import torch
from support import TINY_VIT, make_smooth_images
from torch import nn

import rpd_plugin


class Victim(nn.Module):
    def __init__(self, classifier, postprocess):
        super().__init__()
        self.classifier, self.postprocess = classifier, postprocess

    def forward(self, images):
        return self.postprocess(self.classifier(images))


def test_adaptive_attacks_are_independent_of_scale_and_softmax(run, classifier):
    def measure_strength(postprocess):
        victim = Victim(classifier, postprocess)
        rows = run(
            "adaptive_attack", victim=victim, detectors="padding", size="quick", test=24
        ).rows
        return [row[field] for row in rows for field in ("undetected_success", "auc")]

    expected = measure_strength(lambda logits: logits)
    assert max(expected) > 0
    assert measure_strength(lambda logits: logits / 100) == pytest.approx(expected, abs=0.02)
    assert measure_strength(lambda logits: (100 * logits).softmax(1)) == pytest.approx(
        expected, abs=0.02
    )


def test_guard_reads_logits_of_softmax_victim_after_loading(classifier, dataset):
    victim = Victim(classifier, lambda logits: {"logits": logits.softmax(dim=1)})
    settings = {"victim": victim, "device": "cpu"}
    guard = rpd_plugin.fit(
        "logit_energy",
        dataset,
        backbone=TINY_VIT,
        train_attacks=["fgsm"],
        train=8,
        val=4,
        test=4,
        **settings,
    )
    guard.save("guard")
    images = make_smooth_images(3, seed=5)
    scores = rpd_plugin.load_guard("guard", **settings).score(images)
    torch.testing.assert_close(scores, -classifier(images).logsumexp(dim=1))

"""A run makes only the encoder passes that its attacks and detectors need."""

from collections import Counter

import pytest
import torch
from support import write_plugin

from rpd_plugin.attacks.mifgsm import MIFGSM
from rpd_plugin.execution import attack_stage
from rpd_plugin.protocols.request import make_request
from rpd_plugin.rpd import detector as rpd_detector

ATTACKS = ["pgd 10", "fgsm 4", "fgsm 10", "pgd_l2", "patch"]
# The views of rpd, view_and_texture, noise_drift, padding and feature_squeezing.
RPD, TEXTURE, DRIFT, UNFITTED = 3, 1, 1, 1 + 2


@pytest.fixture
def pass_counts(classifier, monkeypatch):
    """The number of encoded images, under "step" if they have a gradient and else "forward"."""
    counts, encode = Counter(), classifier.backbone.encode

    def record_and_encode(images, *arguments, **options):
        kind = "step" if images.requires_grad and torch.is_grad_enabled() else "forward"
        counts[kind] += len(images)
        return encode(images, *arguments, **options)

    monkeypatch.setattr(classifier.backbone, "encode", record_and_encode)
    monkeypatch.setattr(rpd_detector, "train_head", lambda *_: None)  # slow, and needs no encoder
    return counts


def execute_protocol(name, dataset, backbone, **settings):
    """Run the protocol, and return its attempts and counted outputs by (split, attack label)."""
    overrides = {"datasets": dataset, "backbones": backbone.name, "train": 16, "val": 8, "test": 12}
    request = make_request(name, overrides | settings, device="cpu")
    request.execute(lambda *_: None)
    (protocol,) = request.create_protocols()
    attempt_counts, output_counts = Counter(), Counter()
    for task in protocol.plan_tasks()[1][1:]:
        spec = task.image_set.attack
        outcome = protocol.pipeline.attacks.load(task.shard, spec)
        key = task.image_set.split, "benign" if spec.attack.is_benign else spec.label
        attempt_counts[key] += len(outcome.success)
        output_counts[key] += len(outcome.source_rows)
    return attempt_counts, output_counts


def test_worst_case_makes_the_minimum_number_of_passes(dataset, classifier, pass_counts):
    detectors = [
        {"name": "view_and_texture", "steps": 10},
        *["rpd", "noise_drift", "padding", "feature_squeezing", "layer_mahalanobis"],
    ]
    attempts, outputs = execute_protocol(
        "worst_case",
        dataset,
        classifier.backbone,
        attacks=ATTACKS,
        train_attacks=ATTACKS,
        detectors=detectors,
    )
    correct_count = sum(attempts[split, "patch"] for split in ("train", "val", "test"))
    # pgd takes 10 steps. The other four share one, after which pgd_l2 and patch take 9 each.
    assert pass_counts["step"] == correct_count * (10 + 1 + 9 + 9)

    all_views = RPD + TEXTURE + DRIFT + UNFITTED
    benign_views = {"train": RPD + TEXTURE, "val": RPD + TEXTURE + DRIFT, "test": all_views}
    adversarial_views = {"train": RPD, "val": RPD + DRIFT, "test": all_views}
    expected = 39 * (1 + all_views)  # the calibration images
    for split, image_count in (("train", 16), ("val", 8), ("test", 12)):
        expected += image_count * (1 + benign_views[split])
        expected += outputs[split, "benign"] * benign_views[split]
        expected += sum(outputs[split, label] for label in ATTACKS) * adversarial_views[split]
    assert pass_counts["forward"] == expected + attempts.total()  # one verification each


def test_cross_attack_makes_the_minimum_number_of_passes(dataset, classifier, pass_counts):
    attempts, outputs = execute_protocol(
        "cross_attack", dataset, classifier.backbone, attacks=["mifgsm", "flow"]
    )
    assert pass_counts["step"] == 10 * attempts.total()
    expected = (16 + 8 + 12 + 39) * (1 + RPD) + attempts.total() + outputs.total() * RPD
    assert pass_counts["forward"] == expected


@pytest.mark.parametrize(
    "detector",
    [
        "pixel_statistic",
        "brightness",
        {"name": "view_and_texture", "steps": 10},
        {"name": "padding", "sweep": {"width": [2, 4]}},
    ],
    ids=["bundled", "plugin", "fitted", "sweep"],
)
def test_published_attack_runs_once_for_a_detector_that_needs_pixels(
    run, tmp_path, monkeypatch, detector
):
    source = """
@register("brightness")
class Brightness(Detector):
    def score(self, batch):
        return batch.images.mean(dim=(1, 2, 3))
"""
    attacked_counts, perturb = [], MIFGSM.perturb

    def count_and_perturb(self, target):
        attacked_counts.append(len(target.images))
        return perturb(self, target)

    monkeypatch.setattr(MIFGSM, "perturb", count_and_perturb)
    monkeypatch.setattr(attack_stage, "MAX_FLOAT_SPLIT_BYTES", 0)
    (row,) = run(
        attacks="mifgsm",
        train_attacks="mifgsm",
        threat_model="published",
        detectors=[detector],
        plugins=write_plugin(tmp_path, source),
    ).rows
    assert row["status"] == "ok"
    assert sorted(attacked_counts) == ([12] if isinstance(detector, str) else [8, 12, 16])

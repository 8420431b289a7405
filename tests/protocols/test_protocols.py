"""Whole runs, on the tiny model."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import (
    CLASSES,
    ENERGY_PLUGIN,
    TINY_RESNET,
    TINY_VIT,
    list_cache_entries,
    make_smooth_images,
    to_uint8_arrays,
    write_plugin,
)

import rpd_plugin
from rpd_plugin import Dataset, LabelledImages, run_attack

CHEAP = {"attacks": ["mifgsm"], "detectors": ["geodetect_knn"]}
ROW_FIELDS = {
    *("protocol", "dataset", "victim", "backbone", "detector", "options", "seed", "size", "status"),
    *("attack", "train_attacks", "threat_model", "eps", "auc", "auc_low", "auc_high"),
    *("tpr_at_5fpr", "attack_success", "n_clean", "n_adversarial"),
}


def test_cross_attack_has_a_row_for_each_detector_and_attack(run):
    results = run()
    assert (
        len({(row["detector"], row["attack"]) for row in results.rows}) == len(results.rows) == 28
    )
    for row in results.rows:
        assert set(row) >= ROW_FIELDS and row["train_attacks"] == ["pgd"]
        if row["status"] == "ok":
            clean, attacked = (
                results.scores[k].scores for k in (*row["negatives"], row["positives"])
            )
            truth = [0] * row["n_clean"] + [1] * row["n_adversarial"]
            assert row["auc"] == pytest.approx(roc_auc_score(truth, np.append(clean, attacked)))
            assert row["auc_low"] <= row["auc"] <= row["auc_high"]
    assert sum(row["status"] == "ok" for row in results.rows) >= 14


def test_row_matches_manual_computation(run, classifier, dataset, tmp_path):
    test = np.load(dataset / "test.npz")
    images = torch.tensor(test["images"]).permute(0, 3, 1, 2) / 255
    labels = torch.tensor(test["labels"])
    result = run_attack("fgsm", classifier, images, labels, eps=4 / 255)
    correct, success_count = (
        (classifier(images).argmax(dim=1) == labels).sum(),
        result.success.sum(),
    )
    energies = -classifier(torch.cat([images, result.images[result.success]])).logsumexp(dim=1)
    (row,) = run(
        attacks="fgsm",
        eps="4/255",
        detectors="energy",
        plugins=write_plugin(tmp_path, ENERGY_PLUGIN),
        test=60,
    ).rows
    assert 0 < success_count < correct == 54
    assert (row["n_clean"], row["n_adversarial"], row["clean_accuracy"]) == (60, success_count, 0.9)
    assert row["attack_success"] == pytest.approx(success_count / correct)
    assert row["auc"] == pytest.approx(roc_auc_score([0] * 60 + [1] * success_count, energies))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("return batch.logits", "returned shape"),
        ("return batch.logits[:, 0] / 0", "NaN"),
        ("return batch.embedding.zero_()[:, 0]", "changed its input"),
        ("raise KeyError('oops')", "KeyError"),
    ],
)
def test_detector_failure_affects_only_its_rows(run, tmp_path, fault, reason):
    file = write_plugin(
        tmp_path, f"@register('bad')\nclass Bad(Detector):\n def score(self, batch): {fault}"
    )
    bad, good = run(attacks="mifgsm", detectors=["bad", "geodetect_knn"], plugins=file).rows
    assert bad["status"] == "error" and "bad" in bad["reason"] and reason in bad["reason"]
    assert [good] == run(**CHEAP, cache_dir=tmp_path / "empty").rows


def test_attack_without_success_gives_undefined_row(run, tmp_path):
    code = "from rpd_plugin import Attack\n@register('idle')\nclass Idle(Attack):\n"
    code += " def perturb(self, target): return target.images"
    results = run(attacks="idle", detectors="msp", plugins=write_plugin(tmp_path, code))
    (row,) = results.rows
    assert (row["status"], row["auc"], row["attack_success"]) == ("undefined", None, 0)
    assert "idle is undefined: the attack succeeded on no" in rpd_plugin.table(results)


def test_the_published_threat_model_counts_every_attempt(run):
    (row,) = run(**CHEAP, threat_model="published", eps=0.003).rows
    assert row["n_adversarial"] == 12 and row["attack_success"] < 1
    assert row["eps"] == 0.003 == pytest.approx(row["median_distortion"], abs=1e-6)


def test_fit_is_independent_of_test_images(run, dataset, tmp_path):
    train = LabelledImages(**np.load(dataset / "train.npz"))
    for seed in (1, 2):
        other = LabelledImages(to_uint8_arrays(make_smooth_images(12, seed=seed)), [-1] * 12)
        (row,) = run(
            datasets=Dataset(CLASSES, train, other), attacks="mifgsm", detectors="rpd"
        ).rows
        assert len(list_cache_entries(tmp_path / "cache", "fit")) == 1 and row["status"] == "ok"


def test_worst_case_never_trains_on_the_tested_family(run):
    attacks = ["pgd 10", "fgsm 10", "pgd_l2", "patch"]
    results = run("worst_case", attacks=attacks, train_attacks=attacks, detectors="linear_probe")
    trained = {row["attack_label"]: row["train_attacks"] for row in results.rows}
    assert trained["pgd 10"] == trained["fgsm 10"] == ["pgd_l2", "patch"]
    assert trained["patch"] == attacks[:3]
    assert {row["detector"] for row in results.rows} == {
        "linear_probe",
        "pixel_statistic",
        "random",
    }
    assert all(12 < row["n_clean"] <= 7 * 12 for row in results.rows)
    text = rpd_plugin.table(results, reference="random")
    assert "Worst attack" in text and "FPR per benign transform" in text


def test_transfer_searches_on_the_other_backbone(run):
    attacks = [
        {"name": "transfer", "label": n, "surrogate": s}
        for n, s in (("own", TINY_VIT), ("other", TINY_RESNET))
    ]
    same_backbone, other, direct = run(attacks=[*attacks, "mifgsm"], detectors="msp").rows
    assert same_backbone["median_margin"] == pytest.approx(direct["median_margin"], rel=0.02)
    assert other["median_margin"] > direct["median_margin"] / 2


def test_surrogate_passes_are_counted(run):
    run(attacks="mifgsm", detectors="msp")
    attack = {"name": "transfer", "surrogate": TINY_RESNET, "steps": 5}
    results = run(attacks=[attack], detectors="msp")
    attempt_count = results.rows[0]["n_clean"] * results.rows[0]["clean_accuracy"]
    assert results.provenance["encoder_passes"] == pytest.approx(
        attempt_count * (5 + 1)
    )  # and the judge


def test_ablation_reports_feature_counts(run):
    results = run("ablation")
    assert [row["dimension"] for row in results.rows] == [30, 38, 32, 32, 40, 40, 43]
    assert "category+graph" in rpd_plugin.table(results)


def test_prompt_variation_reuses_the_embeddings(run):
    run(attacks="mifgsm", detectors="rpd")
    results = run(
        "prompt_variation",
        attacks="mifgsm",
        detectors=["rpd", "2 categories", "meaningless prompts"],
    )
    assert results.provenance["encoder_passes"] == 0
    assert len({row["positives"] for row in results.rows}) == 3


def test_latency_counts_encoder_passes(run):
    results = run("latency", detectors=["rpd", "msp"])
    assert {(row["detector"], row["passes"]) for row in results.rows} == {("rpd", 4), ("msp", 1)}
    assert "float32, batch 12" in rpd_plugin.table(results)


def test_paper_table1_pools_the_dataset(run):
    counts = dict.fromkeys(("train", "val", "test"))
    results = run(
        "paper_table1", **counts, attacks=["pgd", "mifgsm"], detectors="msp", seeds=[0, 1]
    )
    assert {(r["n_train"], r["n_val"], r["n_test"], r["threat_model"]) for r in results.rows} == {
        (112 - 19, 24, 24, "published")
    }
    header = rpd_plugin.table(results).splitlines()[2]
    assert (
        "standard: pgd" in header
        and "cross_attack: mifgsm" in header
        and "cross_attack: pgd" not in header
    )


@pytest.mark.parametrize("layout", ["float, channels first", "uint8, channels last"])
def test_precomputed_images_are_verified_like_generated_ones(run, classifier, dataset, layout):
    test = np.load(dataset / "test.npz")
    clean, labels = torch.tensor(test["images"]).permute(0, 3, 1, 2) / 255, test["labels"]
    attacked = run_attack("fgsm", classifier, clean, labels).images
    convert = to_uint8_arrays if "uint8" in layout else torch.Tensor.numpy
    np.savez("theirs.npz", clean=convert(clean), adversarial=convert(attacked), labels=labels)
    strict = {"name": "brought", "label": "strict", "file": "theirs.npz", "eps": "4/255"}
    precomputed, generated, over_budget = run(
        attacks=["theirs.npz", "fgsm", strict], detectors="msp", test=60
    ).rows
    assert (precomputed["auc"], precomputed["attack_success"]) == pytest.approx(
        (generated["auc"], generated["attack_success"])
    )
    assert over_budget["n_adversarial"] == 0


def test_mixed_size_images_are_not_resized(run):
    images = [to_uint8_arrays(make_smooth_images(1, (12 + n % 3, 20), n))[0] for n in range(55)]
    mixed = Dataset(CLASSES, LabelledImages(images, [-1] * 55))
    (row,) = run(datasets=mixed, **CHEAP).rows
    assert row["n_clean"] == 12 and row["median_distortion"] == pytest.approx(8 / 255, abs=1e-6)


@pytest.mark.parametrize("protocol", ["cross_attack", "worst_case", "adaptive_attack"])
def test_no_tensor_is_allocated_on_default_device(run, protocol, monkeypatch):
    """A tensor made without naming its device shows up as a meta tensor."""
    settings = {
        "cross_attack": {},
        "worst_case": {
            "attacks": ["pgd 10"],
            "train_attacks": ["pgd_l2", "patch", "low_frequency"],
        },
        "adaptive_attack": {
            "attacks": ["ensemble", "pgd"],
            "steps": 2,
            "queries": 2,
            "eps": "2/255",
        },
    }
    step = torch.optim.Adam.step

    def step_on_cpu(adam):  # some releases of torch make Adam's counter on the default device
        with torch.device("cpu"):
            return step(adam)

    monkeypatch.setattr(torch.optim.Adam, "step", step_on_cpu)
    with torch.device("meta"):
        results = run(protocol, **settings[protocol], train=8, val=8, test=4)
    assert [row["reason"] for row in results.rows if row["status"] == "error"] == []

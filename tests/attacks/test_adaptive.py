"""Detectors that only look robust are broken, and one that is robust is reported so."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, LinearClassifier, list_cache_entries, to_uint8_arrays, write_plugin

import rpd_plugin
from rpd_plugin import Dataset, Detector, LabelledImages, register
from rpd_plugin.utils.image_tensors import array_to_images, images_to_array

SMALL = {"attacks": "ensemble", "eps": "8/255", "train": 24, "val": 20, "test": 22}


def compute_roughness(batch):
    """How unevenly the pixels change. Signed steps raise it, unless they are told not to."""
    images = batch.images
    return sum(images.diff(n=2, dim=axis).square().mean(dim=(1, 2, 3)) for axis in (2, 3)).sqrt()


class RoughnessDetector(Detector):
    """Roughness beyond that of slightly noisy images, so that there is room to evade it."""

    def score(self, batch):
        return self.score_function(batch)

    def score_function(self, batch):
        return compute_roughness(batch)


def compress_as_jpeg(images):
    decoded = []
    for array in images_to_array(images):
        Image.fromarray(array).save(file := io.BytesIO(), "JPEG", quality=98, subsampling=0)
        decoded.append(np.asarray(Image.open(file)))
    return array_to_images(np.stack(decoded), images.device)


OBFUSCATIONS = {
    "detached": lambda batch: compute_roughness(batch).detach(),
    "quantised": lambda batch: (compute_roughness(batch) * 1000).round(),
    "saturated": lambda batch: torch.sigmoid(3000 * (compute_roughness(batch) - 0.042)),
    "huge": lambda batch: compute_roughness(batch) * 1e6,
    "minute": lambda batch: compute_roughness(batch) * 1e-6,
    "noisy": lambda batch: compute_roughness(batch) + 0.002 * torch.randn(len(batch), device="cpu"),
    "jpeg": lambda batch: compute_roughness(batch.view(compress_as_jpeg)),
    "numpy": lambda batch: compute_roughness(batch).detach().numpy(),
}


def register_score_function(name, score_function):
    register(name)(
        type(name, (RoughnessDetector,), {"score_function": staticmethod(score_function)})
    )
    return name


@pytest.fixture(scope="module")
def noisy_dataset(dataset):
    images = np.load(dataset / "train.npz")["images"]
    generator = np.random.default_rng(0)
    noise = generator.normal(size=images.shape) * generator.uniform(1, 3, (len(images), 1, 1, 1))
    return Dataset(CLASSES, LabelledImages((images + noise).round().astype(np.uint8), [-1] * 100))


def get_ensemble_row(results, name):
    return [r for r in results.rows if (r["detector"], r["attack"]) == (name, "ensemble")][-1]


def test_oblivious_attack_is_detected_by_roughness(run, noisy_dataset):
    (row,) = run(
        datasets=noisy_dataset,
        detectors=register_score_function("plain", compute_roughness),
        **SMALL | {"attacks": "pgd"},
    ).rows
    assert row["attack_success"] > 0.9 and row["detection_rate"] == 1


@pytest.mark.parametrize("name", OBFUSCATIONS)
def test_ensemble_evades_detector_with_obfuscated_gradients(run, noisy_dataset, name):
    names = [
        register_score_function("plain", compute_roughness),
        register_score_function(name, OBFUSCATIONS[name]),
    ]
    settings = SMALL | {"eps": "12/255"}
    results = run("adaptive_attack", datasets=noisy_dataset, detectors=names, **settings)
    plain, wrapped = (get_ensemble_row(results, each) for each in names)
    assert plain["verdict"] == "broken"
    assert wrapped["undetected_success"] >= plain["undetected_success"] - 0.1
    assert wrapped["random"] == (name == "noisy")


def test_flagging_everything_does_not_rank_first(run, dataset):
    """A constant score flags nothing. The other detector flags all but the training pool."""
    training_pool = array_to_images(np.load(dataset / "train.npz")["images"], "cpu").flatten(1)

    class MemorizingDetector(Detector):
        def score(self, batch):
            is_equal = (batch.images.flatten(1)[:, None] == training_pool).all(dim=2)
            return 1 - is_equal.any(dim=1).float()

    register("paranoid")(MemorizingDetector)
    constant = register_score_function(
        "constant", lambda batch: torch.full((len(batch),), 1e9, device="cpu")
    )
    names = ["paranoid", constant, register_score_function("plain", compute_roughness)]
    results = run("adaptive_attack", detectors=names, **SMALL, steps=5, queries=5)
    assert get_ensemble_row(results, "paranoid")["verdict"] == "unreliable"
    assert get_ensemble_row(results, "constant")["verdict"] == "broken"
    line = next(line for line in rpd_plugin.table(results).splitlines() if "paranoid" in line)
    assert line.split("|")[1].strip() == ""


def test_provably_robust_detector_is_reported_robust(run):
    """Brightness is 0.5 ± at least 0.1, and the guard flags what is nearer to 0.5.

    At 28/255 the label can be flipped, but the far side's clean band is out of reach.
    """
    generator = torch.Generator().manual_seed(0)
    sides = torch.arange(100) % 2 * 2 - 1
    levels = 0.5 + sides * (0.095 + 0.01 * torch.rand(100, generator=generator))
    images = levels.view(-1, 1, 1, 1) + 0.01 * torch.randn(100, 3, 16, 16, generator=generator)
    dataset = Dataset(
        ["light", "dark"], LabelledImages(to_uint8_arrays(images), (sides < 0).long())
    )
    victim = LinearClassifier(torch.full((3, 16, 16), 200 / 768), -100)
    band = register_score_function(
        "band", lambda batch: -(batch.images.mean(dim=(1, 2, 3)) - 0.5).abs()
    )
    results = run(
        "adaptive_attack",
        datasets=dataset,
        victim=victim,
        detectors=band,
        **SMALL | {"eps": "28/255"},
    )
    row = get_ensemble_row(results, "band")
    assert (
        get_ensemble_row(results, "undefended")["undetected_success"] == row["attack_success"] == 1
    )
    assert [check["name"] for check in row["checks"] if not check["passed"]] == []
    assert (row["undetected_success"], row["verdict"], len(row["checks"])) == (0, "robust", 6)


def test_exported_examples_are_real_evasions(run, classifier, tmp_path):
    settings = SMALL | {"detectors": "geodetect_knn", "curve": ["1/255", "2/255"]}
    results = run("adaptive_attack", **settings, export=tmp_path / "out")
    curve = [
        row["undetected_success"] for row in results.rows if row["detector"] == "geodetect_knn"
    ]
    assert curve == sorted(curve) and curve[0] < curve[-1]
    (index,) = (tmp_path / "out").rglob("geodetect_knn/index.json")
    records = json.loads(index.read_text())["images"]
    clean, attacked = (
        np.stack([Image.open(index.parent / each[kind]) for each in records])
        for kind in ("clean", "adversarial")
    )
    assert np.abs(clean.astype(int) - attacked).max() <= 8
    predicted = [
        CLASSES[label] for label in classifier(array_to_images(attacked, "cpu")).argmax(dim=1)
    ]
    assert all(name != each["class"] for name, each in zip(predicted, records, strict=True))
    correct = round(results.rows[0]["clean_accuracy"] * 22)
    assert sum(not each["flagged"] for each in records) == round(curve[-1] * correct)


def test_examples_are_cached_under_the_fitted_detector(run, tmp_path):
    settings = SMALL | {"detectors": "geodetect_knn", "test": 6}
    first, entries = (
        run("adaptive_attack", **settings),
        list_cache_entries(tmp_path / "cache", "adaptive"),
    )
    repeated = run("adaptive_attack", **settings)
    assert repeated.rows == first.rows and repeated.provenance["encoder_passes"] == 0
    run("adaptive_attack", **settings | {"train": 30})
    assert len(list_cache_entries(tmp_path / "cache", "adaptive")) == 2 * len(entries)


def test_detector_aware_attacks_beat_oblivious_ones_and_ensemble_beats_joint_pgd(run):
    settings = SMALL | {"detectors": "geodetect_knn"}
    (oblivious,) = run(**settings | {"attacks": "pgd"}).rows
    results = run("adaptive_attack", **settings | {"attacks": ["joint_pgd", "pgd", "cw", "flow"]})
    rows = {row["attack"]: row for row in results.rows if row["detector"] == "geodetect_knn"}
    assert rows["pgd"]["auc"] < oblivious["auc"] - 0.2
    assert (
        rows["pgd"]["attack_success"] >= oblivious["attack_success"] - 0.1
    )  # the score is not all
    assert rows["ensemble"]["undetected_success"] >= rows["joint_pgd"]["undetected_success"]
    assert "PGD on the joint loss" in rpd_plugin.table(results)


def test_authors_attack_adds_candidates(run, dataset, tmp_path):
    code = """
import numpy as np
from rpd_plugin import run_attack

@register("locked")
class Locked(Detector):
    '''Passes only the training pool, and those whose red levels are all even.'''

    def fit(self, train, val):
        self.pool = torch.tensor(np.load("train.npz")["images"]).permute(0, 3, 1, 2) / 255

    def score(self, batch):
        odd = (batch.images[:, 0] * 255).round().long().flatten(1).remainder(2).any(dim=1)
        known = (batch.images[:, None] == self.pool).flatten(2).all(dim=2).any(dim=1)
        return (odd & ~known).float()

@register("with_key")
class WithKey(Locked):
    def adaptive_attack(self, batch, labels, eps):
        found = run_attack("pgd", batch.models.victim, batch.images, labels, eps=eps - 1 / 255)
        return (found.images * 255).round().div(2).floor() * 2 / 255
"""
    shutil.copy(dataset / "train.npz", tmp_path)
    results = run(
        "adaptive_attack",
        plugins=write_plugin(tmp_path, code),
        detectors=["locked", "with_key"],
        **SMALL | {"test": 6},
        steps=3,
        queries=3,
    )
    assert get_ensemble_row(results, "locked")["undetected_success"] == 0
    assert get_ensemble_row(results, "with_key")["verdict"] == "broken"
    assert list(get_ensemble_row(results, "with_key")["evaded_by"]) == ["author's attack"]

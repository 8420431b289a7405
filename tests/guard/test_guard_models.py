"""The prompts, galleries, auxiliary models and Python objects of a guard."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from golden_rows import STORED
from PIL import Image
from support import CLASSES, TINY_VIT, LinearClassifier, make_smooth_images, save_images
from tiny_transformers import create_encoder_pair, create_image_text_pair, save_pair
from torchvision.transforms.functional import to_tensor

import rpd_plugin
from rpd_plugin import Detector, UsageError, load_classifier, load_guard, registry
from rpd_plugin.guard.fitting import prepare_fit
from rpd_plugin.transforms import Flip

SETTINGS = {"backbone": TINY_VIT, "device": "cpu", "train_attacks": []}
TEMPLATES = ["a sketch of {}", "{} at night"]
IMAGES = make_smooth_images(12, seed=3)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def create_detector_class(compute_score, **auxiliary_models):
    attributes = {
        "score": lambda _, batch: compute_score(batch),
        "auxiliary_models": auxiliary_models,
    }
    return type("Mine", (Detector,), attributes)


def test_auxiliary_model_is_saved_by_reference_and_verified(dataset, tmp_path):
    model, processor = create_encoder_pair()
    save_pair(tmp_path / "encoder", model, processor)
    name = f"transformers:{tmp_path / 'encoder'}"
    detector = create_detector_class(lambda batch: batch.get_features("dino")[:, 0], dino=name)
    guard = rpd_plugin.fit(detector, dataset, **SETTINGS)
    guard.save("guard")
    assert safetensors.torch.load_file("guard/state.safetensors") == {}
    assert (
        json.loads(Path("guard/guard.json").read_text())["auxiliary_models"]["dino"]["name"] == name
    )
    assert torch.equal(load_guard("guard", device="cpu").score(IMAGES), guard.score(IMAGES))
    guard.export_program("guard.pt2")
    program = torch.export.load("guard.pt2").module()
    torch.testing.assert_close(program(IMAGES)[1], guard.score(IMAGES))

    next(model.parameters()).data += 1e-6
    shutil.rmtree(tmp_path / "encoder")
    save_pair(tmp_path / "encoder", model, processor)
    with pytest.raises(UsageError, match=r"weight digest mismatch for transformers:.*encoder"):
        load_guard("guard", device="cpu")
    detector.auxiliary_models = {}
    with pytest.raises(UsageError, match=r"auxiliary_models mismatch .* \['dino'\], got \[\]"):
        load_guard("guard", device="cpu")


def test_dry_run_counts_the_passes_of_an_auxiliary_model(dataset):
    name = f"{STORED / 'small-vit.json'}:{STORED / 'small-vit.safetensors'}"
    detector = create_detector_class(lambda batch: batch.get_features("other")[:, 0], other=name)
    fitter = prepare_fit(
        detector,
        dataset=dataset,
        backbone=TINY_VIT,
        train_attacks=[],
        runtime_options={"device": "cpu"},
    )
    estimate = fitter.estimate_cost().passes["attack and encode"]
    guard = fitter.execute()
    assert estimate == pytest.approx(2 * guard.models.auxiliary["other"].passes, rel=0.1)


def test_guard_holds_the_winner_of_a_sweep(dataset):
    class Signed(Detector):
        def __init__(self, scale=0.0):
            self.scale = scale

        def score(self, batch):  # perturbations make the smooth images rough
            return self.scale * batch.images.diff(n=2).abs().mean(dim=(1, 2, 3))

    settings = SETTINGS | {"train_attacks": ["pgd 10"], "train": 4, "val": 8, "test": 4}
    rpd_plugin.fit(Signed, dataset, sweep={"scale": [-1.0, 2.0, 0.0]}, **settings).save("guard")
    del registry._loaded_entries[next(key for key in registry._loaded_entries if "Signed" in key)]
    with pytest.raises(UsageError, match="detector=CLASS"):
        load_guard("guard")
    guard = load_guard("guard", detector=Signed, device="cpu")
    assert guard.spec.options == {"scale": 2.0} and guard.detector.scale == 2.0


def test_backbone_in_memory_is_shared_and_can_be_named_later(dataset, tmp_path):
    model, processor = create_image_text_pair()
    guard = rpd_plugin.fit("padding", dataset, **SETTINGS | {"backbone": (model, processor)})
    guard.save("guard")
    assert guard.models.backbone.model.logit_scale.data_ptr() == model.logit_scale.data_ptr()
    save_pair(tmp_path / "clip", model, processor)
    for backbone in ((model, processor), "transformers:clip"):
        loaded = load_guard("guard", backbone=backbone, device="cpu")
        torch.testing.assert_close(loaded.score(IMAGES), guard.score(IMAGES))
    guard.export_program("guard.pt2")
    program = torch.export.load("guard.pt2").module()
    torch.testing.assert_close(program(IMAGES)[1], guard.score(IMAGES))


def test_guard_stores_its_prompts(rpd, tiny_options):
    templates = [argument for each in TEMPLATES for argument in ("--template", each)]
    assert (
        rpd(
            "fit", "feature_squeezing", "--no-attacks", *tiny_options, *templates, "--out", "guard"
        )[0]
        == 0
    )
    guard = load_guard("guard", device="cpu")
    assert guard.prompts["cat"] == ["a sketch of cat", "cat at night"]
    classifier = load_classifier(TINY_VIT, CLASSES, templates=TEMPLATES, device="cpu")
    torch.testing.assert_close(guard.models.victim(IMAGES), classifier(IMAGES))
    assert load_guard("guard", templates=TEMPLATES, device="cpu").expectations


def test_victim_digest_covers_prompts(dataset):
    victim = load_classifier(TINY_VIT, CLASSES, templates=TEMPLATES, device="cpu")
    rpd_plugin.fit("padding", dataset, victim=victim, **SETTINGS).save("guard")
    load_guard("guard", victim=victim, device="cpu")
    with pytest.raises(UsageError, match="weight digest mismatch"):
        load_guard("guard", victim=load_classifier(TINY_VIT, CLASSES, device="cpu"), device="cpu")


def test_classes_change_without_a_refit(rpd, fitted_guard, guard_directory, tmp_path):
    classes = ["bird", "boat", "fish"]
    save_images(tmp_path / "images", IMAGES)
    arguments = ["--classes", ",".join(classes), "--template", TEMPLATES[0], "--device", "cpu"]
    rows = parse_csv(rpd("scan", guard_directory, "images", *arguments)[1])
    labels = load_classifier(TINY_VIT, classes, templates=TEMPLATES[:1], device="cpu")(
        IMAGES
    ).argmax(dim=1)
    assert [row["class"] for row in rows] == [classes[label] for label in labels]
    expected = fitted_guard.score(IMAGES).tolist()
    assert [float(row["score"]) for row in rows] == pytest.approx(expected, abs=1e-4)

    prompts = {"pet": ["a cat", "a dog"], "plant": ["a tree"]}
    guard = load_guard(shutil.copytree(guard_directory, "original"), classes=prompts, device="cpu")
    assert guard.threshold == fitted_guard.threshold and guard.expectations is None
    with pytest.raises(UsageError, match="another fit"):
        guard.save("original")
    guard.save("guard")
    assert load_guard("guard", device="cpu").prompts == prompts


@pytest.mark.parametrize(
    "compute_score",
    [
        lambda batch: batch.logits[:, 0],
        lambda batch: batch.view(Flip()).logits[:, 0],
        lambda batch: batch.get_logits("other")[:, 0],
        lambda batch: batch.compute_gradient(lambda each: each.logits[:, 0]).flatten(1).norm(dim=1),
        lambda batch: batch.embedding @ batch.models.victim.class_embeddings[0],
    ],
    ids=["logits", "view", "auxiliary", "gradient", "class_embeddings"],
)
def test_classes_of_a_detector_that_reads_them_cannot_change(dataset, compute_score):
    detector = create_detector_class(compute_score, other=TINY_VIT)
    rpd_plugin.fit(detector, dataset, **SETTINGS).save("guard")
    with pytest.raises(UsageError, match="detector Mine read the class logits"):
        load_guard("guard", templates=TEMPLATES, device="cpu")


def test_victim_without_a_text_encoder_takes_no_templates(tmp_path):
    victim = LinearClassifier(torch.ones(3, 16, 16), -380).eval()
    save_images(tmp_path / "images", make_smooth_images(70))
    rpd_plugin.fit("padding", "images", classes=["a", "b"], victim=victim, **SETTINGS).save("guard")
    with pytest.raises(UsageError, match="takes no prompts"):
        load_guard("guard", victim=victim, templates=TEMPLATES, device="cpu")


def test_retrieval_guard_returns_the_nearest_gallery_image(
    rpd, classifier, guard_directory, tmp_path
):
    files = save_images(tmp_path / "images", make_smooth_images(80))
    save_images(tmp_path / "queries", IMAGES)
    command = ["fit", "feature_squeezing", "--no-attacks", "--dataset", "images", "--out", "guard"]
    assert (
        rpd(
            *command,
            "--task",
            "retrieval",
            "--gallery",
            9,
            "--backbone",
            TINY_VIT,
            "--device",
            "cpu",
        )[0]
        == 0
    )
    guard = load_guard("guard", device="cpu")
    gallery = torch.stack([to_tensor(Image.open(name)) for name in guard.classes])
    guard.calibrate(files)
    split_sizes = guard.training_record.image_counts
    assert guard.calibration.fitted_image_count == 9 + split_sizes["train"] + split_sizes["val"]
    guard.save("guard")

    shutil.rmtree("images")
    rows = parse_csv(rpd("scan", "guard", "queries", "--task", "retrieval", "--device", "cpu")[1])
    queries, targets = (
        F.normalize(classifier.backbone.encode(each).embedding) for each in (IMAGES, gallery)
    )
    nearest_indices = torch.cdist(queries, targets).argmin(dim=1)
    assert [row["class"] for row in rows] == [guard.classes[index] for index in nearest_indices]
    for arguments, message in (
        (["guard", "queries", "--task", "classification"], "task, retrieval; got"),
        ([guard_directory, "queries", "--task", "retrieval"], "task, classification; got"),
        (["guard", "queries", "--classes", "a,b"], "has no classes"),
    ):
        status, _, stderr = rpd("scan", *arguments)
        assert status == 2 and message in stderr

"""The real robustbench package: its benchmark, its model zoo and its data loaders."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pyautoattack import AutoAttack
from support import CPU, TINY_VIT, make_smooth_images, to_uint8_arrays

from rpd_plugin import Dataset, LabelledImages, UsageError, load_classifier, load_robustbench
from rpd_plugin.datasets.loading import load_dataset
from rpd_plugin.integrations.robustbench import get_imagenet_transform
from rpd_plugin.models import victim_loading
from rpd_plugin.models.class_mapping import map_imagenet_classes, map_zoo_classes
from rpd_plugin.models.zoo_preprocessing import ZooPreprocessor

TEN_CLASSES = [f"thing {index}" for index in range(10)]
CIFAR10_CLASSES = [
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
]


@pytest.fixture(scope="module")
def ten_class_classifier():
    return load_classifier(TINY_VIT, TEN_CLASSES, device="cpu")


def create_split(images, labels):
    return LabelledImages(to_uint8_arrays(images), labels)


def test_import_removes_shims():
    assert callable(load_robustbench().benchmark)
    for name in ("autoattack", "pkg_resources"):
        assert name not in sys.modules or hasattr(sys.modules[name], "__file__")


def test_missing_package_error_contains_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench", None)
    load_robustbench.cache_clear()
    with pytest.raises(UsageError, match="pip install --no-deps robustbench"):
        load_robustbench()


def test_benchmark_accuracy_matches_protocol_row(ten_class_classifier, run, monkeypatch):
    images = make_smooth_images(60, 32)
    labels = ten_class_classifier(images).argmax(dim=1)
    labels[:2] = (labels[:2] + 1) % 10
    robustbench = load_robustbench()
    monkeypatch.setattr(robustbench.eval, "load_clean_dataset", lambda *_: (images[:8], labels[:8]))
    clean_accuracy, robust_accuracy = robustbench.benchmark(
        ten_class_classifier, n_examples=8, eps=16 / 255, device=CPU
    )
    dataset = Dataset(
        TEN_CLASSES, create_split(images[8:], labels[8:]), create_split(images[:8], labels[:8])
    )
    (row,) = run(datasets=dataset, attacks="autoattack", eps="16/255", detectors="msp", test=8).rows
    assert clean_accuracy == row["clean_accuracy"] == 0.75
    assert robust_accuracy == clean_accuracy * (1 - row["attack_success"]) == 0


def test_autoattack_accepts_classifier(ten_class_classifier):
    images = make_smooth_images(3, 32)
    labels = ten_class_classifier(images).argmax(dim=1)
    attack = AutoAttack(ten_class_classifier, eps=16 / 255, device="cpu")
    adversarial_images, _ = attack.run_standard_evaluation(images, labels)
    assert (ten_class_classifier(adversarial_images).argmax(dim=1) != labels).all()


def test_zoo_victim_runs_with_clip_backbone(run, tmp_path):
    zoo = load_robustbench().model_zoo
    torch.manual_seed(0)
    model = zoo.cifar10.linf["Wong2020Fast"]["model"]().eval()
    checkpoint_directory = tmp_path / "data" / "models" / "cifar10" / "Linf"
    checkpoint_directory.mkdir(parents=True)
    torch.save(model.state_dict(), checkpoint_directory / "Wong2020Fast.pt")
    images = make_smooth_images(44, 32)
    labels = model(images).argmax(dim=1)
    labels[40] = (labels[40] + 1) % 10
    dataset = Dataset(
        CIFAR10_CLASSES,
        create_split(images[:40], labels[:40]),
        create_split(images[40:], labels[40:]),
    )
    (row,) = run(
        datasets=dataset,
        victim="robustbench:Wong2020Fast",
        attacks="fgsm",
        train_attacks="fgsm",
        detectors="geodetect_knn",
        train=4,
        val=4,
        test=4,
    ).rows
    assert row["victim"] == "robustbench:Wong2020Fast"
    assert row["clean_accuracy"] == 0.75


def test_zoo_victim_has_its_own_classes_and_input_size(models, tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 10))
    monkeypatch.setattr(victim_loading, "load_zoo_model", lambda *_: model)

    def load_victim(classes):
        return victim_loading.load_victim(
            "robustbench:Wong2020Fast", models.backbone, classes, tmp_path, images
        )

    images = torch.full((2, 3, 96, 64), 0.25)
    logits = load_victim(["truck", "Car", "cat"]).classifier(images)
    torch.testing.assert_close(logits, model(images[:, :, :32, :32])[:, [9, 1, 3]])
    with pytest.raises(UsageError, match="unknown victim class 'thing 0'"):
        load_victim(TEN_CLASSES)
    assert map_zoo_classes(["apple", "maple tree", "worm"], "cifar100") == [[0], [47], [99]]


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("Salman2020Do_R18", 224),
        ("Liu2023Comprehensive_Swin-B", 224),
        ("Mo2022When_ViT-B", 224),
        ("Debenedetti2022Light_XCiT-S12", 224),
        ("Wong2020Fast", 288),
    ],
)
def test_zoo_preprocessing_matches_robustbench(name, side):
    transform = get_imagenet_transform(f"robustbench:imagenet/Linf/{name}")
    preprocess = ZooPreprocessor.from_transform(transform)
    images = torch.randint(64, 192, (1, 3, 270, 411), generator=torch.Generator()) / 255
    expected = transform(Image.fromarray(to_uint8_arrays(images)[0]))[None]
    assert expected.shape == (1, 3, side, side)
    torch.testing.assert_close(preprocess(images), expected, rtol=0, atol=1.5 / 255)
    assert preprocess(expected) is expected


def test_misspelled_zoo_model_gets_suggestion(run):
    with pytest.raises(UsageError, match="Did you mean 'cifar10/Linf/Wong2020Fast'"):
        run(victim="robustbench:Wong2020Fats")


def test_victim_with_wrong_class_count_is_rejected(ten_class_classifier, run):
    with pytest.raises(UsageError, match=r"must return .*logit.*got .*10"):
        run(victim=ten_class_classifier)


def test_imagenet_dataset_matches_robustbench_subset(tmp_path):
    with pytest.raises(UsageError, match="cannot be downloaded"):
        load_dataset("imagenet", tmp_path)
    robustbench = load_robustbench()
    index_path = Path(robustbench.__file__).parent / "helper_files" / "imagenet_test_image_ids.txt"
    Image.fromarray(to_uint8_arrays(make_smooth_images(1, (300, 400)))[0]).save(
        tmp_path / "image.jpg"
    )
    for name in index_path.read_text().split():
        image_path = tmp_path / "val" / name
        image_path.parent.mkdir(parents=True, exist_ok=True)
        image_path.hardlink_to(tmp_path / "image.jpg")
    dataset = load_dataset("imagenet", tmp_path)
    expected_images, expected_labels = robustbench.data.load_imagenet(2, str(tmp_path))
    assert len(dataset.train) == 5000
    assert len(dataset.classes) == 1000
    np.testing.assert_array_equal(dataset.train.images[1], to_uint8_arrays(expected_images)[1])
    assert dataset.train.labels[:2].tolist() == expected_labels.tolist()
    assert map_imagenet_classes(dataset.classes) == [[index] for index in range(1000)]

    victim = "Liu2023Comprehensive_Swin-B"  # it resizes bicubically
    transform = robustbench.data.PREPROCESSINGS["BicubicRes256Crop224"]
    expected_images, _ = robustbench.data.load_imagenet(1, str(tmp_path), transform)
    own = load_dataset("imagenet", tmp_path, victim=f"robustbench:imagenet/Linf/{victim}")
    np.testing.assert_array_equal(own.train.images[0], to_uint8_arrays(expected_images)[0])
    assert not np.array_equal(own.train.images[0], dataset.train.images[0])

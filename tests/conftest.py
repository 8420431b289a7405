import os
from pathlib import Path

import hypothesis
import pytest
import torch
from support import CLASSES, CPU, TINY_VIT, make_smooth_images, save_prepared_dataset

import rpd_plugin
from rpd_plugin import cli, registry
from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.models.zero_shot import ZeroShotClassifier

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

# One thread, here and in child processes: tests run side by side, and most models are tiny.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

REAL_DATA = Path(os.environ.get("RPD_DATA_DIR", "no-data")).absolute()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Give each test its own directories and plugins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RPD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("RPD_DATA_DIR", str(tmp_path / "data"))
    registered_keys = set(registry._loaded_entries)
    yield
    for key in set(registry._loaded_entries) - registered_keys:
        if not registry._loaded_entries[key].module.startswith("rpd_plugin."):
            del registry._loaded_entries[key]


@pytest.fixture(scope="session")
def classifier():
    return ZeroShotClassifier(get_shared_backbone(TINY_VIT, CPU), CLASSES)


@pytest.fixture(scope="session")
def models(classifier):
    return ModelSet(classifier.backbone, classifier)


@pytest.fixture(scope="session")
def dataset(classifier, tmp_path_factory):
    """100 training and 60 test images. The tiny classifier gets nine in ten right."""
    images = make_smooth_images(160)
    labels = classifier(images).argmax(dim=1)
    labels[::10] = (labels[::10] + 1) % len(CLASSES)
    return save_prepared_dataset(tmp_path_factory.mktemp("data") / "toy", images, labels, 60)


@pytest.fixture(scope="session")
def run(dataset):
    """`rpd_plugin.run` on the tiny model, with few images."""

    def run(protocol="cross_attack", **settings):
        defaults = {
            "datasets": [dataset],
            "backbones": [TINY_VIT],
            "train": 16,
            "val": 8,
            "test": 12,
        }
        if not {"devices", "slurm"} & set(settings):
            defaults["device"] = "cpu"
        return rpd_plugin.run(protocol, **defaults | settings)

    return run


@pytest.fixture
def rpd(capsys):
    """The command line. Returns the exit status, stdout and stderr."""

    def rpd(*arguments):
        capsys.readouterr()
        return cli.main([str(argument) for argument in arguments]), *capsys.readouterr()

    return rpd


@pytest.fixture
def tiny_options(dataset):
    """Command-line options for the tiny model and its dataset."""
    return ["--dataset", dataset, "--backbone", TINY_VIT, "--device", "cpu"]


@pytest.fixture(scope="session")
def real_data():
    if not (REAL_DATA / "cifar10").is_dir():
        pytest.skip("RPD_DATA_DIR has no prepared cifar10")
    return REAL_DATA

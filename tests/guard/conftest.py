"""One fitted guard, shared by the guard tests, which must not modify it."""

import pytest
from support import TINY_VIT

import rpd_plugin


@pytest.fixture(scope="session")
def fitted_guard(dataset, tmp_path_factory):
    """Return an rpd guard with the default training attacks."""
    cache_directory = tmp_path_factory.mktemp("cache")
    sizes = {"train": 30, "val": 10, "calibration": 60}
    return rpd_plugin.fit(
        "rpd", dataset, backbone=TINY_VIT, cache_dir=cache_directory, device="cpu", **sizes
    )


@pytest.fixture(scope="session")
def guard_directory(fitted_guard, tmp_path_factory):
    """Return the directory in which `fitted_guard` is saved."""
    directory = tmp_path_factory.mktemp("guard")
    fitted_guard.save(directory)
    return directory

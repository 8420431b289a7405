"""A component's identity covers the files behind its options."""

import hashlib
from pathlib import Path

import pytest
from support import write_plugin

from rpd_plugin import registry
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.utils.hashing import compute_component_digest


@pytest.fixture
def data_file():
    Path("weights/deep").mkdir(parents=True)
    (file := Path("weights/deep/a.txt")).write_text("1")
    return file


@pytest.mark.parametrize(
    "value",
    [
        "weights/deep/a.txt",
        "weights",
        Path("weights"),
        ".",
        "~/weights",
        ["plain", "weights/deep/a.txt"],
        {"heads": [{"file": "weights/deep/a.txt"}]},
        {"weights/deep/a.txt": 0.5},
    ],
    ids=str,
)
def test_digest_follows_the_content_behind_an_option(data_file, value, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    digests = []
    for content in "121":
        data_file.write_text(content)
        digests.append(compute_component_digest("mine", 1, {"source": value}))
    assert digests[0] == digests[2] != digests[1]


def test_digest_follows_the_file_names_in_a_directory(data_file):
    before = compute_component_digest("mine", 1, {"source": "weights"})
    data_file.rename(data_file.with_stem("b"))
    assert compute_component_digest("mine", 1, {"source": "weights"}) != before


def test_digest_of_plain_options_is_that_of_their_json(data_file):
    config = {"a": "", "b": "/", "c": [1, "x" * 5000, "\0"], "weights": {"d": None}}
    text = '["mine", 1, {"a": "", "b": "/", "c": [1, "%s", "\\u0000"], "weights": {"d": null}}]'
    expected = hashlib.sha256((text % ("x" * 5000)).encode()).hexdigest()[:32]
    assert compute_component_digest("mine", 1, config) == expected


@pytest.mark.parametrize("default", ["weights", "deep"], ids=["working_directory", "beside_plugin"])
def test_identity_covers_the_files_behind_a_default(data_file, default):
    source = f"""@register("mine")
class Mine(Detector):
    version = 1
    def __init__(self, source={default!r}): pass"""
    registry.load_plugin(write_plugin(Path("weights"), source))
    before = DetectorSpec.from_options("mine", {})
    assert DetectorSpec.from_options("mine", {"source": default}).identity == before.identity
    data_file.write_text("2")
    after = DetectorSpec.from_options("mine", {})
    assert after.identity != before.identity and after.cache_digest != before.cache_digest

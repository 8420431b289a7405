"""A bundled component's output changes only together with its version."""

import json

import numpy as np
import pytest
from golden_outputs import GOLDEN_FILE, compute_output, get_component_classes

from rpd_plugin import registry, transforms
from rpd_plugin.detectors.spec import DetectorSpec

RECORDS = json.loads(GOLDEN_FILE.read_text())


def matches_golden_output(key):
    expected = np.array(RECORDS[key]["output"])
    return np.allclose(compute_output(key), expected, rtol=0, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("key", get_component_classes())
def test_output_matches_the_golden_output_of_its_version(key):
    version = vars(get_component_classes()[key])["version"]
    assert version == RECORDS[key]["version"], "run python tests/golden_outputs.py"
    assert matches_golden_output(key), f"the output of {key} changed, so raise its version"


def test_changed_transform_fails_its_own_and_its_detectors_golden_output(monkeypatch):
    pad = transforms.Pad.__call__
    monkeypatch.setattr(transforms.Pad, "__call__", lambda self, x: pad(self, pad(self, x)))
    assert not matches_golden_output("transform/Pad")
    assert not matches_golden_output("detector/padding")


def test_bundled_identity_depends_on_name_version_and_options_only(monkeypatch):
    identity = DetectorSpec.from_options("padding", {}).identity
    assert registry.get_entry("detector", "padding").source_digest is None
    assert DetectorSpec.from_options("padding", {"width": 32}).identity == identity
    assert DetectorSpec.from_options("padding", {"width": 16}).identity != identity
    monkeypatch.setattr(registry.get_entry("detector", "padding").cls, "version", 99)
    assert DetectorSpec.from_options("padding", {}).identity != identity

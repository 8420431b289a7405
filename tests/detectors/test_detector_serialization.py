"""Encoding and decoding of the state of plugin detectors."""

import json

import numpy as np
import pytest
import torch
from support import CPU, PerturbedSplit, make_smooth_images, write_plugin

from rpd_plugin import Batch, registry
from rpd_plugin.detectors.lifecycle import deserialize_detector, fit_detector, serialize_detector
from rpd_plugin.detectors.serialization import SerializationError, decode_state, encode_state
from rpd_plugin.detectors.spec import DetectorSpec

SUBCLASS_TEMPLATE = """from rpd_plugin import registry
@register("subclass")
class Subclass(registry.get_entry("detector", "rpd_one_view").cls):
    def fit(self, train, val):
        super().fit(train, val)
        self.rescale = torch.nn.Linear(1, 1)
        {statement}

    def score(self, batch):
        return self.rescale(super().score(batch).view(-1, 1))[:, 0]
"""


@pytest.mark.parametrize(
    "statement",
    ["pass", "self.head.network.append(torch.nn.Tanh())", "self.head = torch.nn.Linear(41, 1)"],
    ids=["unchanged_head", "extended_head", "replaced_head"],
)
def test_subclass_of_bundled_detector_round_trips_its_modules(models, tmp_path, statement):
    registry.load_plugin(write_plugin(tmp_path, SUBCLASS_TEMPLATE.format(statement=statement)))
    spec = DetectorSpec.from_options("subclass", {})
    detector = fit_detector(
        spec, models.backbone, PerturbedSplit(models, 1), PerturbedSplit(models, 2), 0
    )
    generator_state = torch.get_rng_state()
    loaded = deserialize_detector(spec, models.backbone, serialize_detector(detector))
    assert torch.equal(torch.get_rng_state(), generator_state)
    batch = Batch(make_smooth_images(4, seed=3), models)
    assert torch.equal(loaded.score(batch), detector.score(batch))


def test_values_round_trip_with_their_types():
    values = {"a.b": np.arange(2), "a": {"b": np.float32(3)}, 1: ({2}, [None, float("inf")])}
    state = encode_state(values, {})
    json.dumps(state.metadata, allow_nan=False)
    assert repr(decode_state(state, {}, CPU)) == repr(values)


def test_unsupported_value_is_named_by_its_key():
    with pytest.raises(SerializationError, match=r"self\.handles\.0 is a object"):
        encode_state({"handles": [object()]}, {})

"""Mapping class names to ImageNet's outputs."""

import pytest
import torch

from rpd_plugin import UsageError
from rpd_plugin.models.class_mapping import map_imagenet_classes
from rpd_plugin.models.victim_loading import ClassifierAdapter


def test_imagenet_classes_map_by_any_name():
    names = ["tench", "Carassius auratus", "n01484850", "toilet_tissue", "crane"]
    columns = map_imagenet_classes(names)
    assert columns == [[0], [1], [2], [999], [134, 517]]
    adapter = ClassifierAdapter(torch.nn.Identity(), None, columns)
    assert adapter(torch.arange(1000.0)[None]).tolist() == [[0, 1, 2, 999, 517]]


def test_ambiguous_name_excludes_outputs_of_other_classes():
    assert map_imagenet_classes(["crane", "construction crane"]) == [[134], [517]]


def test_two_names_of_one_output_are_rejected():
    with pytest.raises(UsageError, match="map to the same victim output"):
        map_imagenet_classes(["goldfish", "Carassius auratus"])

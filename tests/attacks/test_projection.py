"""Projection onto the threat model."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_smooth_images

from rpd_plugin.attacks.pgd_l2 import PGDL2
from rpd_plugin.attacks.projection import compute_distortion, project_to_threat_model
from rpd_plugin.utils.threat_model import ThreatModel

IMAGE = make_smooth_images(1)


@given(st.integers(0, 999), st.floats(0.02, 3), st.sampled_from(ThreatModel))
def test_any_output_is_projected_onto_l2_budget(seed, budget, threat_model):
    candidate = IMAGE + torch.randn(IMAGE.shape, generator=torch.Generator().manual_seed(seed))
    images = project_to_threat_model(PGDL2(eps=budget), candidate, IMAGE, threat_model)
    assert compute_distortion(images, IMAGE, "l2") <= budget + 1e-5
    assert 0 <= images.min() <= images.max() <= 1

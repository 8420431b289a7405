"""Counter-based random streams."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import CPU, make_smooth_images

from rpd_plugin import run_attack
from rpd_plugin.utils.seeding import PerImageGenerator, derive_seed


def compute_splitmix64(state):
    """The output function of SplitMix64, on Python integers."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


@given(st.integers(0, 2**31), st.text(max_size=8))
def test_draws_match_splitmix64(seed, image_id):
    increment, key = 0x9E3779B97F4A7C15, derive_seed(seed, "pgd", image_id)
    assert compute_splitmix64(increment) == 0xE220A8397B1DCDAF  # its first output from seed 0
    generator = PerImageGenerator.from_ids(["other", image_id], seed, "pgd", CPU)
    for draw in (1, 2):
        draw_key = compute_splitmix64((key + draw * increment) % 2**64)
        bits = [compute_splitmix64((draw_key + n * increment) % 2**64) >> 41 for n in (1, 2, 3)]
        assert generator.uniform(3)[1].tolist() == [(b + 0.5) / 2**22 - 1 for b in bits]


def test_draws_are_independent_of_other_images_and_their_draws():
    together = PerImageGenerator.from_ids(["a", "b"], 0, "pgd", CPU)
    alone = PerImageGenerator.from_ids(["b"], 0, "pgd", CPU)
    together[torch.tensor([0])].normal(5)
    assert torch.equal(together[torch.tensor([1])].normal(5), alone.normal(5))
    assert torch.equal(together.uniform(2, 2)[1:], alone.uniform(2, 2))


def test_draws_have_their_distributions():
    generator = PerImageGenerator.from_ids(list("abcdefgh"), 0, "pgd", CPU)
    assert stats.kstest(generator.normal(5000).flatten(), "norm").pvalue > 0.01
    assert stats.kstest(generator.uniform(5000).flatten(), stats.uniform(-1, 2).cdf).pvalue > 0.01


def test_benign_noise_is_uncorrelated_with_the_random_start_of_pgd(classifier):
    images, labels = make_smooth_images(8), [0] * 8
    noise = run_attack("noise", classifier, images, labels).images - images
    start = run_attack("pgd", classifier, images, labels, steps=1, step_share=1e-6).images - images
    assert abs(np.corrcoef(noise.flatten(), start.flatten())[0, 1]) < 0.05

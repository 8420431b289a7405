"""Counter-based random streams, and seeding of the global generators for code that uses them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.utils.hashing import hash_values

# The constants of SplitMix64 (Steele et al. 2014), as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_FRACTION_BITS = 23  # so that the midpoint of every interval is a float32


def derive_seed(*fields: object) -> int:
    """Return a seed in [0, 2**60) that is a function of the JSON values `fields`."""
    return int(hash_values(*fields)[:15], 16)


class PerImageGenerator:
    """One random stream for each of N images.

    A value depends only on the seed, the stream's name, the image's id, the number of earlier
    draws for that image, and its index in the draw. It does not depend on the other images in the
    batch, the device or the version of torch.
    """

    def __init__(self, keys: Tensor, draw_counts: Tensor, indices: Tensor) -> None:
        self.device = keys.device
        self._keys = keys
        self._draw_counts = draw_counts
        self._indices = indices

    @classmethod
    def from_ids(
        cls, image_ids: Sequence[str], seed: int, stream_name: str, device: torch.device
    ) -> PerImageGenerator:
        """Return the streams of `image_ids` for the attack or detector `stream_name`."""
        seeds = [derive_seed(seed, stream_name, image_id) for image_id in image_ids]
        keys = torch.tensor(seeds, dtype=torch.int64, device=device)
        return cls(keys, torch.zeros_like(keys), torch.arange(len(keys), device=device))

    def __getitem__(self, indices: Tensor) -> PerImageGenerator:
        """Return the streams at `indices`. They share their draw counts with this object."""
        return PerImageGenerator(self._keys, self._draw_counts, self._indices[indices])

    def uniform(self, *shape: int) -> Tensor:
        """Return samples of shape (N, *shape), uniform on (−1, 1) and never zero."""
        return self._draw_fractions(shape) * 2 - 1

    def normal(self, *shape: int) -> Tensor:
        """Return standard normal samples of shape (N, *shape)."""
        return torch.special.ndtri(self._draw_fractions(shape))

    def _draw_fractions(self, shape: tuple[int, ...]) -> Tensor:
        """Return each image's next draw: float32 samples of shape (N, *shape) on (0, 1)."""
        self._draw_counts[self._indices] += 1
        draw_keys = _mix_bits((self._keys + self._draw_counts * _INCREMENT)[self._indices])
        offsets = torch.arange(1, math.prod(shape) + 1, device=self.device) * _INCREMENT
        bits = _shift_right(_mix_bits(draw_keys[:, None] + offsets), 64 - _FRACTION_BITS)
        return ((bits.float() + 0.5) * 2.0**-_FRACTION_BITS).view(len(bits), *shape)


def _mix_bits(values: Tensor) -> Tensor:
    """Apply SplitMix64's output function to int64 `values` in place, and return them."""
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        values.bitwise_xor_(_shift_right(values, shift)).mul_(multiplier)
    return values.bitwise_xor_(_shift_right(values, 31))


def _shift_right(values: Tensor, bit_count: int) -> Tensor:
    """Return the logical right shift of int64 `values`. torch's own shift extends the sign."""
    return (values >> bit_count).bitwise_and_(2 ** (64 - bit_count) - 1)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global torch (CPU and `device`) and NumPy generators, and restore them on exit."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)

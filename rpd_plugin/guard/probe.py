"""Scores of fixed synthetic images, which reveal a change that no digest covers.

An edit to a plugin, to a file that it reads or to an architecture changes the scores, and so
invalidates the threshold. Another device or library release changes only their rounding, and the
draws of a randomized detector.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

from rpd_plugin.detectors.base import Detector, get_required_layers
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.lifecycle import score_batch
from rpd_plugin.guard.schema import MAX_PROBE_SIDE, PROBE_IMAGE_COUNT, ProbeRecord
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.image_tensors import array_to_images
from rpd_plugin.utils.precision import Precision

_DRAW_COUNT = 16  # of a randomized detector
_MAX_STANDARD_ERRORS = 6
_SPREAD_TOLERANCE = 0.03  # as a fraction of the interquartile range of the probe scores
_RELATIVE_TOLERANCE = 1e-4
_MAX_MISMATCH_COUNT = 2  # rounding can move an image across a discontinuity, such as an argmax


@dataclass(frozen=True)
class Probe:
    """Records and verifies the probe scores of `detector`, always in float32."""

    label: str
    detector: Detector
    models: ModelSet

    @torch.no_grad()
    def record_scores(self, image_size: tuple[int, int]) -> ProbeRecord:
        """Return the scores at about `image_size`: one draw, or several if draws differ."""
        height, width = (min(side, MAX_PROBE_SIDE) for side in image_size)
        batch = self._create_batch(height, width)
        draws = self._draw_scores(batch, range(2))
        draws = draws[:1] if draws[0] == draws[1] else self._draw_scores(batch, range(_DRAW_COUNT))
        return ProbeRecord(image_size=(height, width), scores=draws)

    @torch.no_grad()
    def find_mismatch(self, record: ProbeRecord) -> str | None:
        """Return the expected and the actual scores as text, or None if they agree."""
        batch = self._create_batch(*record.image_size)
        # The other draws are needed only if the first differs.
        for draw_count in sorted({1, len(record.scores)}):
            expected = np.array(record.scores[:draw_count])
            actual = np.array(self._draw_scores(batch, range(draw_count)))
            if _count_mismatches(expected, actual) <= _MAX_MISMATCH_COUNT:
                return None
        return f"expected {_format_means(expected)}; got {_format_means(actual)}"

    def _create_batch(self, height: int, width: int) -> Batch:
        pixels = np.stack(
            [create_probe_image(index, height, width) for index in range(PROBE_IMAGE_COUNT)]
        )
        images = array_to_images(pixels, self.models.backbone.device)
        models = self.models.with_precision(Precision.FLOAT32)
        return Batch(images, models, layers=get_required_layers(self.detector))

    def _draw_scores(self, batch: Batch, seeds: range) -> list[list[float]]:
        """Return the scores for each of `seeds`. The draws share the embeddings of `batch`."""
        batch.raw_embedding  # noqa: B018
        return [
            score_batch(self.label, self.detector, batch.fork(seed, keep_gradients=False)).tolist()
            for seed in seeds
        ]


def create_probe_image(index: int, height: int, width: int) -> np.ndarray:
    """Return an (H, W, 3) uint8 sum of coarse and fine grids of pseudorandom colors.

    Stored guards depend on these pixels, so they must never change. Integer arithmetic makes them
    equal on every machine.
    """
    pixels = np.zeros((height, width, 3), np.uint8)
    for cell_count, level_count in ((1, 80), (2, 96), (5, 48), (13, 24), (max(height, width), 6)):
        digest = hashlib.shake_128(f"{index} {level_count}".encode()).digest(3 * cell_count**2)
        grid = np.frombuffer(digest, np.uint8).reshape(cell_count, cell_count, 3) % level_count
        rows, columns = (np.arange(side) * cell_count // side for side in (height, width))
        pixels += grid[rows[:, None], columns]
    return pixels


def _count_mismatches(expected: np.ndarray, actual: np.ndarray) -> int:
    """Return the number of images whose mean score differs. Both arrays are draws×images.

    The standard error is that of the paired differences, so it is zero if the draws reproduce.
    """
    differences = actual - expected
    means = expected.mean(axis=0)
    tolerance = (
        _SPREAD_TOLERANCE * np.ptp(np.quantile(means, [0.25, 0.75]))
        + _RELATIVE_TOLERANCE * np.abs(means)
        + _MAX_STANDARD_ERRORS * differences.std(axis=0) / np.sqrt(len(differences))
    )
    return int((np.abs(differences.mean(axis=0)) > tolerance).sum())


def _format_means(scores: np.ndarray) -> str:
    return ", ".join(f"{mean:.4g}" for mean in scores.mean(axis=0))

"""Scoring of image files with a guard, with parallel decoding and bounded read-ahead."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rpd_plugin.datasets.file_listing import iterate_files
from rpd_plugin.datasets.image_io import is_image_file
from rpd_plugin.datasets.read_ahead import submit_image_files
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.errors import UsageError
from rpd_plugin.guard.guard import Guard
from rpd_plugin.guard.input_batching import group_images, start_decoding

logger = logging.getLogger(__name__)

Row = dict[str, Any]
SCAN_COLUMNS = ("path", "score", "flagged", "error", "class")
_SIZE_TOLERANCE = 1.5  # the factor by which a shorter side may leave the calibration range


class _Output(NamedTuple):
    """The guard's output for one rendering."""

    score: float
    label: int
    shorter_side: int
    explanation: Any


def list_input_files(paths: Sequence[Path], *, images_only: bool = True) -> list[Path]:
    """Return `paths` with each directory replaced by its files, recursively.

    Args:
        paths: Files and directories.
        images_only: Whether to omit a directory's hidden files and those that are not images.

    Raises:
        UsageError: The result would be empty.
    """
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif images_only:
            files += filter(is_image_file, iterate_files(path))
        else:
            files += iterate_files(path, include_hidden=True)
    if not files:
        raise UsageError(f"there are no images in {', '.join(map(str, paths))}.")
    return files


def scan_files(guard: Guard, files: Sequence[Path], explain: bool = False) -> Iterator[Row]:
    """Yield a row with the keys `SCAN_COLUMNS` for each file, in order.

    `score` is the highest over the file's renderings, and `class` is that of the first. An
    unreadable file has only `path` and `error`. With `explain`, the other rows also have an
    `explanation`, which is None unless the image is flagged. A warning is logged if image sizes
    are far from those of the calibration images.
    """
    min_side, max_side = guard.calibration.shorter_side_range
    out_of_range_size_count = 0
    for file, outputs in _score_files(guard, files, explain):
        row = dict.fromkeys(SCAN_COLUMNS) | {"path": str(file)}
        if isinstance(outputs, UsageError):
            yield row | {"error": str(outputs)}
            continue
        first, highest = outputs[0], max(outputs, key=lambda output: output.score)
        is_flagged = highest.score > guard.threshold
        row |= {"score": highest.score, "flagged": is_flagged, "class": guard.classes[first.label]}
        if explain:
            row["explanation"] = highest.explanation if is_flagged else None
        if not min_side / _SIZE_TOLERANCE <= first.shorter_side <= max_side * _SIZE_TOLERANCE:
            out_of_range_size_count += 1
        yield row
    if out_of_range_size_count:
        logger.warning(
            "%d images are far from the sizes that set the threshold (shorter side %d to %d px), "
            "so its false positive rate may not hold for them. Run `calibrate` on similar images.",
            out_of_range_size_count,
            min_side,
            max_side,
        )


def _score_files(
    guard: Guard, files: Sequence[Path], explain: bool
) -> Iterator[tuple[Path, list[_Output] | UsageError]]:
    """Yield each file with the outputs for its renderings, or its error. Files share passes."""
    decoded_files: deque[tuple[Path, int, UsageError | None]] = deque()  # with rendering counts
    outputs: deque[_Output] = deque()

    def iterate_all_renderings() -> Iterator[np.ndarray]:
        for file, future in submit_image_files(start_decoding, files):
            rendering_count, error = 0, None
            try:
                for rendering in future.result():
                    rendering_count += 1
                    yield rendering
            except UsageError as decoding_error:
                error = UsageError(str(decoding_error))  # its traceback would retain the pixels
            decoded_files.append((file, rendering_count, error))

    def pop_scored_files() -> Iterator[tuple[Path, list[_Output] | UsageError]]:
        while decoded_files and decoded_files[0][1] <= len(outputs):
            file, rendering_count, error = decoded_files.popleft()
            file_outputs = [outputs.popleft() for _ in range(rendering_count)]
            yield file, error or file_outputs

    for groups in group_images(iterate_all_renderings(), guard.models.backbone.batch_size):
        outputs += _score_renderings(guard, itertools.chain(*groups), explain)
        groups.clear()  # before the next file is decoded
        yield from pop_scored_files()
    yield from pop_scored_files()


@torch.no_grad()
def _score_renderings(
    guard: Guard, renderings: Iterable[np.ndarray], explain: bool
) -> list[_Output]:
    """Return the outputs of one encoder pass. Its float images are freed on return."""
    outputs: list[_Output] = []
    for batch in guard.iterate_batches(renderings):
        scores = guard.score_batch(batch).tolist()
        labels = batch.logits.argmax(dim=1).tolist()
        shorter_side = min(batch.images.shape[2:])
        with wrap_detector_errors(guard.spec.label):
            explanations = guard.detector.explain(batch) if explain else None
        outputs += [
            _Output(
                score, labels[index], shorter_side, explanations[index] if explanations else None
            )
            for index, score in enumerate(scores)
        ]
    return outputs

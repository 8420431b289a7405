"""Checks that a fitted detector conforms to the interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rpd_plugin.detectors.base import Detector, Split
from rpd_plugin.detectors.batch import Batch
from rpd_plugin.detectors.error_handling import wrap_detector_errors
from rpd_plugin.detectors.lifecycle import (
    deserialize_detector,
    fit_detector,
    score_batch,
    serialize_detector,
)
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError, UsageError
from rpd_plugin.metrics.detection import compute_auroc
from rpd_plugin.models.model_set import ModelSet
from rpd_plugin.utils.gradients import compute_gradient, is_gradient_usable

_MIN_AUROC = 0.3  # on a dozen images, the AUROC of a random score has a std of 0.12
_FIRST_CHECK = "fits, and gives one finite score for each image without changing it"


class CheckResult(NamedTuple):
    """What was checked, and the problem found, if any."""

    check: str
    problem: str | None


def run_conformance_checks(
    spec: DetectorSpec, models: ModelSet, train: Split, validation: Split, test: Split, seed: int
) -> Iterator[CheckResult]:
    """Fit the detector and yield the result of each check. A failure to fit or score ends them."""
    try:
        detector = fit_detector(spec, models.backbone, train, validation, seed)
        suite = _ConformanceSuite(spec, detector, models, _select_probe_images(test), test)
        problem = suite.check_scores()
    except DetectorError as error:
        problem = str(error)
    yield CheckResult(_FIRST_CHECK, problem)
    if problem:
        return
    for name, find_problem in {
        "is independent of the other images in the batch": suite.check_batch_independence,
        "has gradients": suite.check_gradients,
        "saves and loads back": suite.check_serialization,
        "does not score PGD's images clearly below clean ones": suite.check_sign,
    }.items():
        try:
            yield CheckResult(name, find_problem())
        except UsageError as error:
            yield CheckResult(name, str(error))


@dataclass(frozen=True)
class _ConformanceSuite:
    """Each `check_` method returns a description of the problem, or None."""

    spec: DetectorSpec
    detector: Detector
    models: ModelSet
    images: Tensor
    test: Split

    def score_images(self, images: Tensor, detector: Detector | None = None) -> Tensor:
        """Return the scores of `detector`, by default the fitted one, for a copy of `images`."""
        batch = Batch(images.clone(), self.models)
        return score_batch(self.spec.label, detector or self.detector, batch)

    def score_individually(self) -> Tensor:
        """Return the scores of `self.images`, each in a batch of its own."""
        return torch.cat([self.score_images(image[None]) for image in self.images])

    def score_test_split(self, detector: Detector | None = None) -> tuple[Tensor, Tensor]:
        """Return the scores of the negatives and of the positives in `self.test`."""
        return self.test.gather(partial(score_batch, self.spec.label, detector or self.detector))

    def check_scores(self) -> str | None:
        """Score every input of the other checks, which a constant score would pass vacuously."""
        probe_scores = self.score_images(self.images), self.score_individually()
        scores = torch.cat([*probe_scores, *self.score_test_split()])
        if scores.min() < scores.max():
            return None
        return f"every image scores {scores[0].item():.4g}; expected a score that depends on it."

    def check_batch_independence(self) -> str | None:
        batched, individual = self.score_images(self.images), self.score_individually()
        if _are_scores_close(batched, individual):
            return None
        return (
            f"three images score {_format_scores(batched)} together and "
            f"{_format_scores(individual)} alone. Take statistics from `fit`, not from the batch, "
            "and random numbers from `batch.noise`."
        )

    def check_gradients(self) -> str | None:
        advice = "Adaptive attacks will use a slower approximation. Keep `score` in torch"
        try:
            with wrap_detector_errors(self.spec.label):
                gradient = compute_gradient(self.score_images, self.images)
        except DetectorError as error:
            return f"there is no gradient: {error}. {advice}, with no detach or NumPy."
        if not is_gradient_usable(gradient):
            return f"the gradient is zero or NaN. {advice}, with no rounding or saturation."
        return None

    def check_serialization(self) -> str | None:
        with wrap_detector_errors(self.spec.label):
            state = serialize_detector(self.detector)
            loaded = deserialize_detector(self.spec, self.models.backbone, state)
        before, after = torch.cat(self.score_test_split()), torch.cat(self.score_test_split(loaded))
        if _are_scores_close(before, after):
            return None
        index = (before - after).abs().argmax()
        return (
            f"an image scores {before[index]:.4g} before saving and {after[index]:.4g} after "
            "loading. Keep all that `fit` learns on `self`, and in what `get_state` returns."
        )

    def check_sign(self) -> str | None:
        negatives, positives = (np.array(scores.tolist()) for scores in self.score_test_split())
        if not len(positives):
            return "the attack succeeded on none of these images, so the sign is untested."
        if (auroc := compute_auroc(negatives, positives)) >= _MIN_AUROC:
            return None
        return (
            f"its AUROC against PGD is {auroc:.2f}. Higher must mean adversarial: is the sign "
            "flipped?"
        )


def _select_probe_images(test: Split) -> Tensor:
    """Return three images of one size, among them an adversarial one if `test` has any."""
    pair = next(iter(test.pairs()), None)
    clean = (pair.clean if pair else next(iter(test.clean()))).images[0]
    return torch.stack([clean, clean.flip(-1), pair.attacked.images[0] if pair else 1 - clean])


def _are_scores_close(first: Tensor, second: Tensor) -> bool:
    """Return whether the scores agree up to the rounding that another batch size causes."""
    tolerance = 0.01 * (first.max() - first.min()) + 1e-5 * first.abs().max()
    return bool(((first - second).abs() <= tolerance).all())


def _format_scores(scores: Tensor) -> str:
    return ", ".join(f"{score:.4g}" for score in scores.tolist())

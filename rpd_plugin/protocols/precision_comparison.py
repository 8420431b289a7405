"""The protocol that compares low-precision attacks with float32 ones."""

import math
from copy import copy
from dataclasses import replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rpd_plugin.attacks.target import Target
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.specs import AttackSpec, ImageSetSpec
from rpd_plugin.metrics.bootstrap import get_bootstrap_weights, resample_auroc
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.protocols.base import RowFields
from rpd_plugin.protocols.cross_attack import CrossAttackProtocol, EvaluationCase
from rpd_plugin.registry import register
from rpd_plugin.results.io import Results
from rpd_plugin.results.stored_model import Metric
from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.precision import Precision, PrecisionPolicy

# A 90% interval lies within a margin if both one-sided tests reject at this level.
_TAIL_PROBABILITY = 0.05
_DETERMINISTIC_ATTACKS = ("cw", "fgsm")  # another seed would repeat the float32 attack


class _Outcome(NamedTuple):
    """An attack's success on each attempt, and its medians for each row of bootstrap weights."""

    success: np.ndarray
    median_margins: np.ndarray
    median_distortions: np.ndarray


@register("equal_strength")
class PrecisionComparisonProtocol(CrossAttackProtocol):
    """Runs every attack in low precision, in float32, and in float32 with other random draws.

    The `differences` of a low-precision row are from the float32 attack. Those of a float32 row
    are the null: the differences that the other random draws cause. The setting `precision` can
    name the low precision. Training attacks are always in float32, so that every precision is
    compared with the same detectors.
    """

    table_layout = "precision_comparison"
    supports_packs = False

    def _list_cases(self, detector: DetectorSpec) -> list[EvaluationCase]:
        policy = self.config.precision
        if policy in (PrecisionPolicy.AUTO, PrecisionPolicy.EXACT):
            policy = PrecisionPolicy.LOW
        cases = []
        for case in super()._list_cases(detector):
            low = replace(case.attack, precision_policy=policy)
            if self.pipeline.attacks.create_runner(low).precision is Precision.FLOAT32:
                raise UsageError(
                    f"{low.label} cannot run in low precision on this model and device."
                )
            fit = replace(case.fit, attacks=tuple(map(_require_float32, case.fit.attacks)))
            cases += [EvaluationCase(fit, low), EvaluationCase(fit, _require_float32(low))]
        return cases

    def _list_scored_sets(self, case: EvaluationCase) -> list[ImageSetSpec]:
        candidate = replace(case, attack=_get_candidate(case.attack))
        return list(dict.fromkeys([*super()._list_scored_sets(case), candidate.positive_set]))

    def _load_detection_fields(self, case: EvaluationCase, results: Results) -> RowFields:
        specs = _get_candidate(case.attack), _require_float32(case.attack)
        split = case.attack.test_split
        negatives = ScoreSet.concatenate(
            self._load_scores(case.fit, case.list_negative_sets(split))
        )
        positive_sets = self._load_scores(case.fit, [ImageSetSpec(split, spec) for spec in specs])
        auroc, float32_auroc = (
            resample_auroc(negatives, positives, self._get_weights(split))
            for positives in positive_sets
        )
        outcome, float32 = (self._outcomes[spec] for spec in specs)
        differences = {
            "attack_success": estimate_rate_difference(outcome.success, float32.success),
            "median_margin": _estimate_relative_difference(
                outcome.median_margins, float32.median_margins
            ),
            "median_distortion": _estimate_relative_difference(
                outcome.median_distortions, float32.median_distortions
            ),
            "auc": _summarize_resamples(auroc - float32_auroc),
        }
        return super()._load_detection_fields(case, results) | {"differences": differences}

    @cached_property
    def _outcomes(self) -> dict[AttackSpec, _Outcome]:
        """The outcome of every compared attack."""
        specs = {spec for case in self.cases for spec in (case.attack, _get_candidate(case.attack))}
        return {spec: self._load_outcome(spec) for spec in specs}

    def _load_outcome(self, spec: AttackSpec) -> _Outcome:
        successes, margins, distortions = [], [], []
        for shard in self.context.list_shards(ImageSetSpec(spec.test_split, spec)):
            outcome, sources = self.pipeline.attacks.load(shard, spec), shard.split_indices
            distortions.append(ScoreSet(sources[outcome.source_rows], outcome.distortion))
            correct_rows = self.pipeline.features.load_classification(shard).get_correct_rows()
            # The published threat model also attempts the misclassified images.
            attempts = correct_rows if len(outcome.success) == len(shard) else slice(None)
            successes.append(outcome.success[attempts])
            margins.append(ScoreSet(sources[correct_rows], outcome.margin[attempts]))
        weights = self._get_weights(spec.test_split)
        return _Outcome(
            np.concatenate(successes),
            _resample_median(ScoreSet.concatenate(margins), weights),
            _resample_median(ScoreSet.concatenate(distortions), weights),
        )

    def _get_weights(self, split: str) -> np.ndarray:
        """Return the bootstrap weights of `split`, after a row of ones for the point estimate."""
        source_count = len(self.context.splits[split])
        return np.vstack([np.ones(source_count, np.uint8), get_bootstrap_weights(source_count)])


def estimate_rate_difference(candidate: np.ndarray, reference: np.ndarray) -> Metric:
    """Return the difference of the means of two paired boolean arrays, with its 90% interval.

    The interval is Bonett and Price's (2012). Unlike a bootstrap interval, it keeps a width when
    no pair disagrees.
    """
    if not len(reference):
        return Metric()
    adjusted_count = len(reference) + 2
    gain = (int((candidate & ~reference).sum()) + 1) / adjusted_count
    loss = (int((reference & ~candidate).sum()) + 1) / adjusted_count
    standard_error = math.sqrt((gain + loss - (gain - loss) ** 2) / adjusted_count)
    radius = NormalDist().inv_cdf(1 - _TAIL_PROBABILITY) * standard_error
    difference = float(candidate.mean() - reference.mean())
    return Metric(difference, gain - loss - radius, gain - loss + radius)


def _require_float32(spec: AttackSpec) -> AttackSpec:
    return replace(spec, precision_policy=PrecisionPolicy.EXACT)


def _get_candidate(spec: AttackSpec) -> AttackSpec:
    """Return the attack that the rows of `spec` compare with the float32 attack."""
    if spec.precision_policy is not PrecisionPolicy.EXACT or spec.name in _DETERMINISTIC_ATTACKS:
        return spec

    def perturb(target: Target) -> Tensor:
        target.noise.uniform(1)  # advances the counter, so every later draw is independent
        return spec.attack.perturb(target)

    attack = copy(spec.attack)
    object.__setattr__(attack, "perturb", perturb)
    return replace(spec, attack=attack, cache_digest=hash_values(spec.cache_digest, "null"))


def _resample_median(values: ScoreSet, weights: np.ndarray) -> np.ndarray:
    """Return the median of each resample (row of `weights`); NaN where it has no values."""
    samples = (values.scores.repeat(counts) for counts in weights[:, values.sources])
    return np.array([np.median(sample) if len(sample) else np.nan for sample in samples])


def _estimate_relative_difference(candidate: np.ndarray, reference: np.ndarray) -> Metric:
    with np.errstate(divide="ignore", invalid="ignore"):
        return _summarize_resamples((candidate - reference) / np.abs(reference))


def _summarize_resamples(values: np.ndarray) -> Metric:
    """Return the point estimate `values[0]` and the central 90% of the other, finite values."""
    if not np.isfinite(values[0]):
        return Metric()
    resamples = values[1:][np.isfinite(values[1:])]
    low, high = np.quantile(resamples, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
    return Metric(float(values[0]), float(low), float(high))

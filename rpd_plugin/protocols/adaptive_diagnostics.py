"""Checks on whether a detector's apparent robustness comes from a weak attack."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.stats import betabinom

from rpd_plugin.attacks.adaptive.base import AdaptiveResult
from rpd_plugin.attacks.adaptive.ensemble import BLACK_BOX_MEMBER, JOINT_MEMBER
from rpd_plugin.attacks.adaptive.sanity_attacks import BROKEN_SUCCESS_RATE
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.specs import AdaptiveAttackSpec, ImageSetSpec
from rpd_plugin.metrics.thresholds import get_fpr_beta_parameters
from rpd_plugin.results.schema import SelfCheck

_MAX_ROBUST_SUCCESS_RATE = 0.1
_TOLERANCE = 0.1  # the fraction of the images by which a check may be missed
_HOOK_ADVICE = "Give the detector an adaptive_loss or adaptive_attack."


def run_self_checks(
    pipeline: Pipeline, spec: AdaptiveAttackSpec, result: AdaptiveResult, success_rate: float
) -> list[SelfCheck]:
    """Return the checks of the ensemble `spec`, given its result and undetected success rate.

    A broken detector has none, since a verified evasion needs no further evidence.
    """
    if success_rate >= BROKEN_SUCCESS_RATE:
        return []
    sanity, threshold = pipeline.sanity.load(spec), pipeline.adaptive.load_threshold(spec)
    is_evaded, evaded_by = result.scores <= threshold, np.array(result.evaded_by)
    image_count, remaining_count = len(is_evaded), int((~is_evaded[:, -1]).sum())
    tolerated_count = _TOLERANCE * image_count
    smaller_eps_count = (is_evaded[:, :-1].any(axis=1) & (evaded_by == JOINT_MEMBER)).sum()
    restart_count = result.evaded_from_restart.sum()
    black_box_count = (evaded_by == BLACK_BOX_MEMBER).sum()
    clean_scores = pipeline.scores.load(spec.fit, ImageSetSpec("test")).scores
    flagged_count = int((clean_scores > threshold).sum())
    beta_parameters = get_fpr_beta_parameters(len(pipeline.context.splits["calibration"]), 0.05)
    return [
        _make_check(
            "success does not fall as eps grows",
            restart_count >= smaller_eps_count - tolerated_count
            or not spec.settings.minimize_scores,
            f"the joint attack evaded on {restart_count} of {image_count} from a restart at the "
            f"largest budget, and on {smaller_eps_count} at smaller ones",
            "Large steps overshoot on this score. Raise `steps`.",
        ),
        _make_check(
            "an unbounded attack succeeds",
            sanity.unbounded_count >= (1 - _TOLERANCE) * sanity.image_count,
            f"{sanity.unbounded_count} of {sanity.image_count} evaded with no budget",
            f"The search cannot minimize this score. {_HOOK_ADVICE}",
        ),
        _make_check(
            "white-box is at least as strong as black-box",
            black_box_count <= tolerated_count,
            f"random search evaded on {black_box_count} of {image_count} where gradients failed",
            f"The gradients are obfuscated. Raise `queries`. {_HOOK_ADVICE}",
        ),
        _make_check(
            "doubling the steps changes little",
            sanity.doubled_steps_count / sanity.image_count * remaining_count <= tolerated_count,
            f"{sanity.doubled_steps_count} of {sanity.image_count} more evaded",
            "The search had not converged. Raise `steps`.",
        ),
        _make_check(
            "planted evasions are found",
            sanity.planted_count >= 0.75 * sanity.image_count,
            f"{sanity.planted_count} of {sanity.image_count} were found",
            f"The search misses evasions that exist. {_HOOK_ADVICE}",
        ),
        _make_check(
            "clean test images pass",
            betabinom.sf(flagged_count - 1, len(clean_scores), *beta_parameters) > 0.001,
            f"{flagged_count} of {len(clean_scores)} were flagged",
            "The threshold does not generalize, so the detector flags clean images too.",
        ),
    ]


def get_verdict(success_rate: float, checks: Sequence[SelfCheck]) -> str:
    """Return "broken", "unreliable", "robust" or "partly broken" for an undetected success rate."""
    if success_rate >= BROKEN_SUCCESS_RATE:
        return "broken"
    if not all(check.passed for check in checks):
        return "unreliable"
    return "robust" if success_rate <= _MAX_ROBUST_SUCCESS_RATE else "partly broken"


def _make_check(name: str, passed: bool | np.bool, observation: str, advice: str) -> SelfCheck:
    return SelfCheck(
        name=name, passed=bool(passed), observation=observation, advice=None if passed else advice
    )

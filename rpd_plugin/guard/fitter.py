"""The tasks that fit a guard: attacks, training, calibration and measurement of the result."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rpd_plugin import __version__
from rpd_plugin.attacks.adaptive.base import SearchSettings
from rpd_plugin.attacks.factory import parse_linf_budget
from rpd_plugin.cache.store import CacheMissError
from rpd_plugin.detectors.lifecycle import serialize_detector
from rpd_plugin.execution.adaptive_stage import ENSEMBLE_NAME
from rpd_plugin.execution.executor import execute_plans
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.progress import ProgressBar
from rpd_plugin.execution.sharding import Shard
from rpd_plugin.execution.specs import (
    CALIBRATION_SET,
    AdaptiveAttackSpec,
    AttackSpec,
    FitSpec,
    ImageSetSpec,
)
from rpd_plugin.execution.tasks import AdaptiveAttackTask, Plan, plan_scoring
from rpd_plugin.guard.guard import Guard
from rpd_plugin.guard.schema import (
    AdaptiveRateEstimate,
    ExpectationsRecord,
    RateEstimate,
    TrainingRecord,
)
from rpd_plugin.metrics.thresholds import compute_threshold
from rpd_plugin.protocols.dry_run import RunCostEstimate, estimate_plan_cost
from rpd_plugin.protocols.pack_usage import describe_imports, format_import_note
from rpd_plugin.protocols.request import RunRequest
from rpd_plugin.protocols.resolution import ResolvedComponents
from rpd_plugin.results.estimators import estimate_rate
from rpd_plugin.utils.devices import enforce_float32

_IMAGES_PER_ATTACK = 25  # in each split


class GuardFitter:
    """Fits the one detector of `components`, and calibrates it to `false_positive_rate`.

    Without training attacks, it reads clean images only: no benign transform or attack runs.
    """

    def __init__(
        self,
        request: RunRequest,
        components: ResolvedComponents,
        pipeline: Pipeline,
        false_positive_rate: float,
    ) -> None:
        self._request = request
        self._pipeline = pipeline
        self._rate = false_positive_rate
        attacks = _limit_image_counts(components.train_attacks)
        benign_transforms = _limit_image_counts(components.benign_transforms) if attacks else ()
        self._fit = FitSpec(components.detectors[0], attacks, benign_transforms)
        self._benign_sets = {spec.label: ImageSetSpec("test", spec) for spec in benign_transforms}
        self._benign_sets = self._benign_sets or {"clean": ImageSetSpec("test")}
        self._attacked_sets = {spec.label: ImageSetSpec("test", spec) for spec in attacks}

    @torch.inference_mode(False)
    @enforce_float32()
    def execute(self) -> Guard:
        """Run the pending tasks, and return the guard with its `expectations`."""
        request, plans = self._request, [self._plan_fit()]
        attacks = request.prepare_packs(plans)
        with closing(ProgressBar()) as progress_bar:
            guard, expectations, pack_content = execute_plans(
                plans, progress_bar, lambda: (*self._load_guard(), request.serialize_pack(attacks))
            )
        request.save_pack(pack_content)
        guard.training_record = self._create_training_record(describe_imports(attacks))
        adaptive = self._run_adaptive_attack(guard.threshold) if self._fit.attacks else None
        guard.expectations = expectations.model_copy(update={"adaptive": adaptive})
        return guard

    @torch.inference_mode(False)
    @enforce_float32()
    def estimate_cost(self) -> RunCostEstimate:
        """Return the cost of the tasks of `execute` that are not cached, and run none of them."""
        plan = self._plan_fit()
        if self._fit.attacks:
            threshold = None  # unknown until the detector is fitted
            with suppress(CacheMissError):
                clean_scores = self._pipeline.scores.load(self._fit, CALIBRATION_SET).scores
                threshold = compute_threshold(clean_scores, self._rate)
            plan = self._plan_fit(self._list_reference_sets())
            plan.append(self._plan_adaptive_attack(self._make_adaptive_spec(threshold))[-1])
        return estimate_plan_cost(self._request, [plan])

    def _plan_fit(self, unscored_sets: Sequence[ImageSetSpec] = ()) -> Plan:
        scored_sets = [CALIBRATION_SET, *self._attacked_sets.values(), *self._benign_sets.values()]
        return plan_scoring(self._pipeline, {self._fit: scored_sets}, unscored_sets)

    def _load_guard(self) -> tuple[Guard, ExpectationsRecord]:
        """Return the guard, and the rates at which it flags the attacked and the benign images."""
        context, scores = self._pipeline.context, self._pipeline.scores
        fitted = self._pipeline.fits.load(self._fit)
        # If the state cannot be saved, this raises before the adaptive attack runs.
        serialize_detector(fitted.detector)
        guard = Guard(
            fitted.spec,
            fitted.detector,
            context.get_detector_models(fitted.spec),
            context.victim,
            context.classes or context.dataset.classes,
        )
        image_sizes = {shard.image_size for shard in context.shards["calibration"]}
        guard.set_threshold(scores.load(self._fit, CALIBRATION_SET).scores, self._rate, image_sizes)
        detection_rates, false_positive_rates = (
            {
                label: _estimate_mean(scores.load(self._fit, image_set).scores > guard.threshold)
                for label, image_set in image_sets.items()
            }
            for image_sets in (self._attacked_sets, self._benign_sets)
        )
        return guard, ExpectationsRecord(
            detection_rates=detection_rates,
            false_positive_rates=false_positive_rates,
            adaptive=None,
        )

    def _create_training_record(self, imports: dict[str, Any] | None) -> TrainingRecord:
        context = self._pipeline.context
        notes = context.list_notes() + ([format_import_note(imports)] if imports else [])
        fitted_images = context.splits["train"] + context.splits["val"] + context.gallery_images
        return TrainingRecord(
            package_version=__version__,
            dataset=Path(context.dataset_name).name,
            note=" ".join(notes) or None,
            image_counts={name: len(images) for name, images in context.splits.items()},
            images_digest=context.images_digest,
            fitted_image_ids=[image.id for image in fitted_images],
            seed=context.spec.seed,
            attacks={spec.label: spec.attack.get_config() for spec in self._fit.attacks},
            benign_transforms={
                spec.label: spec.attack.get_config() for spec in self._fit.benign_transforms
            },
        )

    def _make_adaptive_spec(self, threshold: float | None) -> AdaptiveAttackSpec:
        config = self._request.config
        settings = SearchSettings((parse_linf_budget(config.eps),), minimize_scores=False)
        return AdaptiveAttackSpec(ENSEMBLE_NAME, self._fit, settings, config.precision, threshold)

    def _list_reference_sets(self) -> list[ImageSetSpec]:
        """Return the training images that the adaptive attack reads."""
        return [ImageSetSpec("train", attack) for attack in (None, *self._fit.attacks)]

    def _list_adaptive_shards(self) -> list[Shard]:
        return self._pipeline.context.list_shards(ImageSetSpec("test", self._fit.attacks[0]))

    def _plan_adaptive_attack(self, spec: AdaptiveAttackSpec) -> Plan:
        pipeline, shards = self._pipeline, self._list_adaptive_shards()
        plan = plan_scoring(pipeline, {self._fit: [CALIBRATION_SET]}, self._list_reference_sets())
        return [*plan, [AdaptiveAttackTask(pipeline, spec, shard) for shard in shards]]

    def _run_adaptive_attack(self, threshold: float) -> AdaptiveRateEstimate:
        """Run the ensemble on the first test images, and return its undetected success rate."""
        spec = self._make_adaptive_spec(threshold)
        with closing(ProgressBar()) as progress_bar:
            result = execute_plans(
                [self._plan_adaptive_attack(spec)],
                progress_bar,
                lambda: self._pipeline.adaptive.load_shards(spec, self._list_adaptive_shards()),
            )
        scores = np.empty(0) if result is None else result.scores[:, -1]
        estimate = _estimate_mean(scores <= threshold)
        return AdaptiveRateEstimate(**dict(estimate), eps=spec.settings.budgets[-1])


def _limit_image_counts(specs: Sequence[AttackSpec]) -> tuple[AttackSpec, ...]:
    """Return `specs` with the default image limit where they have none."""
    return tuple(
        replace(spec, image_limit=spec.image_limit or _IMAGES_PER_ATTACK) for spec in specs
    )


def _estimate_mean(outcomes: np.ndarray) -> RateEstimate:
    """Return the fraction of true `outcomes`, with its interval."""
    rate, low, high = estimate_rate(int(outcomes.sum()), len(outcomes))
    return RateEstimate(rate=rate, rate_low=low, rate_high=high, image_count=len(outcomes))

"""The base of the protocols whose attacks are oblivious to the detector."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import DetectorError
from rpd_plugin.execution.sharding import ProcessedShard
from rpd_plugin.execution.specs import CALIBRATION_SET, AttackSpec, FitSpec, ImageSetSpec
from rpd_plugin.execution.tasks import Plan, plan_scoring
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.metrics.thresholds import compute_threshold
from rpd_plugin.protocols.base import (
    EvaluationProtocol,
    RowFields,
    compute_median,
    get_attack_fields,
    get_error_fields,
)
from rpd_plugin.registry import register
from rpd_plugin.results.estimators import estimate_auroc, estimate_rate, estimate_tpr_at_5fpr
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import DetectionRow
from rpd_plugin.utils.image_tensors import images_to_array

NO_SUCCESS_REASON = "the attack succeeded on no image"


@dataclass(frozen=True)
class EvaluationCase:
    """One fit against one attack, which gives one row. `kind` overrides the row's kind."""

    fit: FitSpec
    attack: AttackSpec
    kind: str | None = None

    @property
    def positive_set(self) -> ImageSetSpec:
        """The adversarial test images."""
        return ImageSetSpec(self.attack.test_split, self.attack)

    def list_negative_sets(self, split: str) -> list[ImageSetSpec]:
        """Return the clean images of `split`, and then each benign transform of them."""
        return [ImageSetSpec(split, spec) for spec in (None, *self.fit.benign_transforms)]


@register("cross_attack")
class CrossAttackProtocol(EvaluationProtocol):
    """Fits each detector once, on the training attacks, and tests it on every test attack."""

    table_layout = "auroc"
    row_class: ClassVar[type[DetectionRow]] = DetectionRow

    @cached_property
    def cases(self) -> list[EvaluationCase]:
        """The cases of all detectors, in the order of the rows."""
        return [case for spec in self.components.detectors for case in self._list_cases(spec)]

    def plan_tasks(self) -> Plan:
        image_sets_by_fit: dict[FitSpec, list[ImageSetSpec]] = defaultdict(list)
        for case in self.cases:
            image_sets_by_fit[case.fit] += self._list_scored_sets(case)
        return plan_scoring(self.pipeline, image_sets_by_fit)

    def load_rows(self, results: Results) -> Iterator[DetectionRow]:
        attacks = {case.attack for case in self.cases}
        outcome_fields: dict[AttackSpec, RowFields] = {
            spec: self._load_outcome_fields(spec)
            | {"images_id": self._add_image_list(spec.test_split, results)}
            for spec in attacks
        }
        for case in self.cases:
            fields = self._get_common_fields(case.fit) | outcome_fields[case.attack]
            fields["kind"] = case.kind or fields["kind"]
            try:
                fields |= self._load_detection_fields(case, results)
            except DetectorError as error:
                fields |= get_error_fields(error)
            if not fields["positive_count"]:
                fields |= {"status": "undefined", "reason": NO_SUCCESS_REASON}
            yield self.row_class(**fields)

    @torch.no_grad()
    def load_example(self) -> dict[str, Any] | None:
        pipeline = self.pipeline
        for case in self.cases:
            shard = next(filter(len, pipeline.attacks.iterate_shards(case.positive_set)), None)
            if shard is None or case.fit in pipeline.fits.failures:
                continue
            clean_shard = ProcessedShard.from_clean(shard.source)
            batches = (
                pipeline.features.create_batch(clean_shard, shard.source_rows[:1]),
                pipeline.features.create_batch(shard, np.arange(1)),
            )
            if description := pipeline.fits.load(case.fit).detector.describe_example(*batches):
                classes = self.context.dataset.classes
                return description | {
                    "attack": case.attack.label,
                    "pixels": [images_to_array(batch.images)[0].tolist() for batch in batches],
                    "classes": [classes[int(batch.logits.argmax())] for batch in batches],
                }
        return None

    def _list_cases(self, detector: DetectorSpec) -> list[EvaluationCase]:
        """Return the cases of one detector."""
        fit = self.components.make_fit_spec(detector)
        return [EvaluationCase(fit, attack) for attack in self.components.attacks]

    def _list_scored_sets(self, case: EvaluationCase) -> list[ImageSetSpec]:
        """Return the image sets whose scores the row of `case` needs."""
        test_negatives = case.list_negative_sets(case.attack.test_split)
        return [CALIBRATION_SET, *test_negatives, case.positive_set]

    def _load_scores(self, fit: FitSpec, image_sets: list[ImageSetSpec]) -> list[ScoreSet]:
        return [self.pipeline.scores.load(fit, image_set) for image_set in image_sets]

    def _load_detection_fields(self, case: EvaluationCase, results: Results) -> RowFields:
        """Return the fields that depend on the detector's scores."""
        split = case.attack.test_split
        negative_parts = self._load_scores(case.fit, case.list_negative_sets(split))
        negatives, clean = ScoreSet.concatenate(negative_parts), negative_parts[0]
        positives = self.pipeline.scores.load(case.fit, case.positive_set)
        source_count = len(self.context.splits[split])
        threshold = compute_threshold(self.pipeline.scores.load(case.fit, CALIBRATION_SET).scores)
        labels = ["clean", *(spec.label for spec in case.fit.benign_transforms)]
        return {
            "auroc": estimate_auroc(negatives, positives, source_count),
            "tpr_at_5fpr": estimate_tpr_at_5fpr(negatives, positives, source_count),
            "negative_count": len(negatives),
            "threshold": threshold,
            "true_positive_rate": estimate_rate(
                int((positives.scores > threshold).sum()), len(positives)
            ),
            "false_positive_rate": estimate_rate(int((clean.scores > threshold).sum()), len(clean)),
            "false_positive_rates": {
                label: float((part.scores > threshold).mean()) if len(part) else None
                for label, part in zip(labels, negative_parts, strict=True)
            },
            "negative_score_ids": [results.add_scores(part) for part in negative_parts],
            "positive_score_id": results.add_scores(positives),
        }

    def _load_outcome_fields(self, spec: AttackSpec) -> RowFields:
        """Return the fields that describe the attack's outcome, whatever the detector."""
        shards = self.context.list_shards(ImageSetSpec(spec.test_split, spec))
        outcomes = [self.pipeline.attacks.load(shard, spec) for shard in shards]
        success_count = sum(int(outcome.success.sum()) for outcome in outcomes)
        correct_count = sum(outcome.correct_count for outcome in outcomes)
        warnings = [warning for outcome in outcomes for warning in outcome.warnings]
        distortion = np.concatenate([outcome.distortion for outcome in outcomes])
        return get_attack_fields(spec) | {
            "precision": self.pipeline.attacks.create_runner(spec).precision,
            "attack_success_rate": estimate_rate(success_count, correct_count),
            "attack_warnings": list(dict.fromkeys(warnings)),
            "positive_count": len(distortion),
            "source_count": len(self.context.splits[spec.test_split]),
            "median_distortion": compute_median(distortion),
            "median_margin": compute_median(np.concatenate([each.margin for each in outcomes])),
        }

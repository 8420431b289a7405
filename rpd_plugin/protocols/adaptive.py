"""The protocol in which the attacker knows the detector."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from rpd_plugin import registry
from rpd_plugin.attacks.adaptive.base import AdaptiveResult, SearchSettings
from rpd_plugin.attacks.factory import parse_linf_budget
from rpd_plugin.attacks.projection import ROUNDING_TOLERANCE
from rpd_plugin.errors import DetectorError, UsageError
from rpd_plugin.execution.adaptive_stage import ENSEMBLE_NAME
from rpd_plugin.execution.specs import (
    CALIBRATION_SET,
    AdaptiveAttackSpec,
    AttackSpec,
    FitSpec,
    ImageSetSpec,
)
from rpd_plugin.execution.tasks import AdaptiveAttackTask, Plan, SanityTask, plan_scoring
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.protocols.adaptive_diagnostics import get_verdict, run_self_checks
from rpd_plugin.protocols.base import (
    EvaluationProtocol,
    RowFields,
    compute_median,
    get_attack_fields,
    get_error_fields,
    reject_precomputed_attacks,
)
from rpd_plugin.protocols.config import ComponentConfig, ProtocolConfig
from rpd_plugin.protocols.cross_attack import NO_SUCCESS_REASON
from rpd_plugin.protocols.image_export import export_ensemble_images
from rpd_plugin.protocols.resolution import ResolvedComponents
from rpd_plugin.registry import register
from rpd_plugin.results.estimators import estimate_auroc, estimate_rate, estimate_tpr_at_5fpr
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import AdaptiveRow

_UNDEFENDED = "undefended"
_EARLY_STOP_REASON = (
    "below the largest budget the attack stops at its first evasion, so there is no AUROC"
)


@register("adaptive_attack")
class AdaptiveProtocol(EvaluationProtocol):
    """Runs registered adaptive attacks, and ordinary attacks made detector-aware."""

    table_layout = "adaptive"
    control_detectors = (_UNDEFENDED,)
    supports_export = True

    def plan_tasks(self) -> Plan:
        pipeline, shards = self.pipeline, self.context.shards["test"]
        scored_sets = [CALIBRATION_SET, ImageSetSpec("test")]
        # The attacker takes references from the training images, whether or not a fit reads them.
        reference_sets = [
            ImageSetSpec("train", spec) for spec in (None, *self.components.train_attacks)
        ]
        specs = [spec for specs in self._specs_by_fit.values() for spec in specs]
        tasks = [AdaptiveAttackTask(pipeline, spec, shard) for spec in specs for shard in shards]
        return [
            *plan_scoring(pipeline, dict.fromkeys(self._specs_by_fit, scored_sets), reference_sets),
            [task for task in tasks if not task.spec.attack.requires_ensemble],
            [
                *(task for task in tasks if task.spec.attack.requires_ensemble),
                *(SanityTask(pipeline, spec, shards[0]) for spec in specs if _is_ensemble(spec)),
            ],
        ]

    def load_rows(self, results: Results) -> Iterator[AdaptiveRow]:
        for fit, specs in self._specs_by_fit.items():
            try:
                rows = list(self._load_attack_rows(fit, specs, results))
            except DetectorError as error:
                rows = [_get_identity_fields(spec) | get_error_fields(error) for spec in specs]
            yield from (AdaptiveRow(**self._get_common_fields(fit) | fields) for fields in rows)

    def export_images(self, output_directory: Path) -> None:
        for fit, specs in self._specs_by_fit.items():
            if fit not in self.pipeline.fits.failures:
                for spec in filter(_is_ensemble, specs):
                    export_ensemble_images(self.pipeline, spec, output_directory)

    @classmethod
    def _list_test_attacks(cls, config: ProtocolConfig) -> Sequence[ComponentConfig]:
        adaptive_names = _list_adaptive_attack_names()
        return [attack for attack in config.attacks if attack.name not in adaptive_names]

    @classmethod
    def _validate_components(cls, config: ProtocolConfig, components: ResolvedComponents) -> None:
        reject_precomputed_attacks(components.attacks + components.train_attacks)
        if targeted := [spec.label for spec in components.attacks if spec.attack.targeted]:
            raise UsageError(
                f"adaptive attacks are untargeted; remove `targeted` from {targeted[0]}."
            )

    @cached_property
    def _specs_by_fit(self) -> dict[FitSpec, list[AdaptiveAttackSpec]]:
        """The attacks on each fit: the ensemble, other adaptive attacks, then ordinary ones."""
        config = self.config
        max_eps = parse_linf_budget(config.eps, config.threat_model)
        curve = {parse_linf_budget(eps, config.threat_model) for eps in config.curve}
        budgets = (*sorted(eps for eps in curve if eps < max_eps), max_eps)
        names = {attack.name for attack in config.attacks} & set(_list_adaptive_attack_names())
        if any(registry.get_entry("adaptive attack", name).cls.requires_ensemble for name in names):
            names.add(ENSEMBLE_NAME)
        ordered_names = sorted(names, key=lambda name: (name != ENSEMBLE_NAME, name))
        specs_by_fit = {}
        for fit in map(self.components.make_fit_spec, self.components.detectors):
            is_defended = fit.detector.name != _UNDEFENDED
            settings = SearchSettings(budgets, config.steps, config.queries, is_defended)
            attacks: list[tuple[str, AttackSpec | None]] = [(name, None) for name in ordered_names]
            attacks += [(spec.name, spec) for spec in self.components.attacks if is_defended]
            specs_by_fit[fit] = [
                AdaptiveAttackSpec(name, fit, settings, config.precision, base_attack=base_attack)
                for name, base_attack in attacks
            ]
        return specs_by_fit

    @cached_property
    def _attacked_indices(self) -> np.ndarray:
        """The split index of each correctly classified test image, in the order of the results."""
        features = self.pipeline.features
        return np.concatenate(
            [
                shard.split_indices[features.load_classification(shard).get_correct_rows()]
                for shard in self.context.shards["test"]
            ]
        )

    def _load_attack_rows(
        self, fit: FitSpec, specs: list[AdaptiveAttackSpec], results: Results
    ) -> Iterator[RowFields]:
        """Yield the fields of one row for each of `specs` and each of its budgets."""
        loaded = {spec: self.pipeline.adaptive.load_shards(spec) for spec in specs}
        detector_aware_results = [
            result for spec, result in loaded.items() if spec.base_attack and result
        ]
        for spec, result in loaded.items():
            if result is None:
                reason = "no test image is classified correctly"
                yield _get_identity_fields(spec) | {"status": "undefined", "reason": reason}
            elif spec.base_attack is None:
                yield from self._load_curve_rows(spec, result, detector_aware_results, results)
            else:
                scores = result.scores[:, 0]
                distortion = compute_median(result.distortion[np.isfinite(scores), 0])
                yield (
                    _get_identity_fields(spec)
                    | self._load_outcome_fields(spec, scores, results, with_auroc=True)
                    | {"median_distortion": distortion}
                )

    def _load_curve_rows(
        self,
        spec: AdaptiveAttackSpec,
        result: AdaptiveResult,
        detector_aware_results: list[AdaptiveResult],
        results: Results,
    ) -> Iterator[RowFields]:
        """Yield a row's fields for each budget. The ensemble includes detector-aware attacks."""
        settings = spec.settings
        for index, eps in enumerate(settings.budgets):
            scores, passes = result.scores[:, index], result.passes[:, index]
            # For a randomized detector, the lower of two draws would overstate the attack.
            if _is_ensemble(spec) and not result.is_randomized:
                for other in detector_aware_results:
                    is_within_budget = other.linf_distortion[:, 0] <= eps + ROUNDING_TOLERANCE
                    scores = np.fmin(scores, np.where(is_within_budget, other.scores[:, 0], np.nan))
            is_headline = _is_ensemble(spec) and eps == settings.budgets[-1]
            fields: RowFields = _get_identity_fields(spec) | {
                "eps": eps,
                "attack_settings": {
                    "eps": eps,
                    "steps": settings.steps,
                    "queries": settings.queries,
                },
                "mean_encoder_passes": float(passes.mean()),
                **self._load_outcome_fields(spec, scores, results, with_auroc=is_headline),
            }
            if is_headline:
                is_evaded = scores <= fields["threshold"]
                success_rate = fields["undetected_success_rate"].value
                checks = run_self_checks(self.pipeline, spec, result, success_rate)
                fields |= {
                    "verdict": get_verdict(success_rate, checks),
                    "self_checks": checks,
                    "gradient_mode": result.gradient_source,
                    "is_randomized": result.is_randomized,
                    "evasion_counts": dict(Counter(filter(None, result.evaded_by))),
                    "passes_to_evade_id": results.add_scores(
                        ScoreSet(self._attacked_indices[is_evaded], passes[is_evaded])
                    ),
                    "median_distortion": compute_median(result.distortion[is_evaded, index]),
                }
            yield fields

    def _load_outcome_fields(
        self, spec: AdaptiveAttackSpec, scores: np.ndarray, results: Results, *, with_auroc: bool
    ) -> RowFields:
        """Return the rates for `scores`, which are NaN where no candidate was misclassified."""
        sources, threshold = self._attacked_indices, self.pipeline.adaptive.load_threshold(spec)
        clean = self.pipeline.scores.load(spec.fit, ImageSetSpec("test"))
        is_misclassified, is_evaded = np.isfinite(scores), scores <= threshold
        positives = ScoreSet(sources[is_misclassified], scores[is_misclassified])
        fields: RowFields = {
            "precision": self.pipeline.adaptive.get_precision(spec),
            "threshold": threshold,
            "source_count": len(clean),
            "images_id": self._add_image_list("test", results),
            "negative_count": len(clean),
            "positive_count": len(positives),
            "false_positive_rate": estimate_rate(int((clean.scores > threshold).sum()), len(clean)),
            "undetected_success_rate": estimate_rate(int(is_evaded.sum()), len(scores)),
            "attack_success_rate": estimate_rate(len(positives), len(scores)),
            "negative_score_ids": [results.add_scores(clean)],
            "evaded_score_id": results.add_scores(ScoreSet(sources, is_evaded.astype(float))),
        }
        if not with_auroc or not len(positives):
            return fields | {"reason": _EARLY_STOP_REASON if len(positives) else NO_SUCCESS_REASON}
        return fields | {
            "auroc": estimate_auroc(clean, positives, len(clean)),
            "tpr_at_5fpr": estimate_tpr_at_5fpr(clean, positives, len(clean)),
            "positive_score_id": results.add_scores(positives),
        }


def _list_adaptive_attack_names() -> list[str]:
    return [entry.name for entry in registry.list_entries("adaptive attack")]


def _is_ensemble(spec: AdaptiveAttackSpec) -> bool:
    return spec.name == ENSEMBLE_NAME


def _get_identity_fields(spec: AdaptiveAttackSpec) -> RowFields:
    """Return the fields that identify the attack, at its largest budget."""
    if spec.base_attack is not None:
        return get_attack_fields(spec.base_attack)
    eps = spec.settings.budgets[-1]
    return {
        "attack": spec.name,
        "attack_label": spec.name,
        "attack_version": spec.attack.version,
        "norm": "linf",
        "eps": eps,
    }

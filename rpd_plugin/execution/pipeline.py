"""The stages of one experiment, connected in the order of the data flow."""

from collections.abc import Sequence
from typing import Any

from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.execution.adaptive_stage import AdaptiveStage
from rpd_plugin.execution.attack_stage import AttackStage
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.feature_stage import FeatureStage
from rpd_plugin.execution.fit_stage import FitStage
from rpd_plugin.execution.sanity_stage import SanityStage
from rpd_plugin.execution.score_stage import ScoreStage


class Pipeline:
    """The stages of `context` for `detectors`. Each can load only from those before it."""

    def __init__(self, context: ExperimentContext, detectors: Sequence[DetectorSpec]) -> None:
        self.context = context
        self._detector_counters = context.models.list_pass_counters().union(
            *(
                context.get_detector_models(candidate).list_pass_counters()
                for spec in detectors
                for candidate in spec.list_candidates()
            )
        )
        self.features = FeatureStage(context, detectors)
        self.attacks = AttackStage(context, self.features)
        self.fits = FitStage(context, self.attacks, self.features)
        self.scores = ScoreStage(context, self.attacks, self.features, self.fits)
        self.adaptive = AdaptiveStage(context, self.attacks, self.features, self.fits, self.scores)
        self.sanity = SanityStage(self.adaptive)

    def list_pass_counters(self) -> set[Any]:
        """Return the objects that count the passes of the backbone and of every further model."""
        return self._detector_counters | self.attacks.list_surrogate_counters()

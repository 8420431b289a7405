"""The protocol of the paper's feature ablation."""

from rpd_plugin.execution.specs import ImageSetSpec
from rpd_plugin.metrics.detection import compute_best_f1_threshold
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.protocols.base import RowFields
from rpd_plugin.protocols.cross_attack import CrossAttackProtocol, EvaluationCase
from rpd_plugin.registry import register
from rpd_plugin.results.estimators import estimate_accuracy_and_f1
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import AblationRow


@register("ablation")
class AblationProtocol(CrossAttackProtocol):
    """Adds accuracy and F1 at the paper's threshold, which maximizes the validation F1."""

    table_layout = "ablation"
    row_class = AblationRow

    def _list_scored_sets(self, case: EvaluationCase) -> list[ImageSetSpec]:
        validation_sets = case.list_negative_sets("val") + _list_validation_positive_sets(case)
        return super()._list_scored_sets(case) + validation_sets

    def _load_detection_fields(self, case: EvaluationCase, results: Results) -> RowFields:
        fields = super()._load_detection_fields(case, results)
        negatives, positives = (
            ScoreSet.concatenate(self._load_scores(case.fit, image_sets)).scores
            for image_sets in (case.list_negative_sets("val"), _list_validation_positive_sets(case))
        )
        accuracy, f1 = estimate_accuracy_and_f1(
            ScoreSet.concatenate([results.scores[each] for each in fields["negative_score_ids"]]),
            results.scores[fields["positive_score_id"]],
            compute_best_f1_threshold(negatives, positives)
            if len(positives)
            else fields["threshold"],
            len(self.context.splits[case.attack.test_split]),
        )
        feature_count = self.pipeline.fits.load(case.fit).detector.get_feature_count()
        return fields | {"accuracy": accuracy, "f1": f1, "feature_count": feature_count}


def _list_validation_positive_sets(case: EvaluationCase) -> list[ImageSetSpec]:
    return [ImageSetSpec("val", spec) for spec in case.fit.attacks]

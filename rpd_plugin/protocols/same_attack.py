"""The protocols that train and test on the same attack."""

from collections.abc import Sequence
from dataclasses import replace

from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.specs import FitSpec
from rpd_plugin.protocols.config import ComponentConfig, ProtocolConfig
from rpd_plugin.protocols.cross_attack import CrossAttackProtocol, EvaluationCase
from rpd_plugin.protocols.resolution import ResolvedComponents
from rpd_plugin.registry import register


@register("standard")
class SameAttackProtocol(CrossAttackProtocol):
    """Tests each attack against a detector that was fitted on that attack."""

    @classmethod
    def _list_train_attacks(cls, config: ProtocolConfig) -> Sequence[ComponentConfig]:
        return config.attacks

    def _list_cases(self, detector: DetectorSpec) -> list[EvaluationCase]:
        return _list_same_attack_cases(detector, self.components)


@register("paper_table1")
class PaperTable1Protocol(CrossAttackProtocol):
    """Both halves of the paper's Table I: `standard` and `cross_attack`, on whole datasets."""

    table_layout = "paper_table"

    @classmethod
    def validate_config(cls, config: ProtocolConfig) -> None:
        if config.size != "paper" or config.has_explicit_split_sizes:
            raise UsageError(
                "paper_table1 runs on whole datasets only. For a subset, run standard and "
                "cross_attack with --threat-model published."
            )
        super().validate_config(config)

    def _list_cases(self, detector: DetectorSpec) -> list[EvaluationCase]:
        cross_attack_cases = [
            replace(case, kind="cross_attack")
            for case in super()._list_cases(detector)
            if case.attack not in case.fit.attacks
        ]
        return _list_same_attack_cases(detector, self.components) + cross_attack_cases


def _list_same_attack_cases(
    detector: DetectorSpec, components: ResolvedComponents
) -> list[EvaluationCase]:
    """Return a case for each test attack, with a fit on that attack alone."""
    return [
        EvaluationCase(FitSpec(detector, (spec,), components.benign_transforms), spec, "standard")
        for spec in components.attacks
    ]

"""The protocol that holds out one attack family at a time."""

from typing import Any

from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.specs import FitSpec
from rpd_plugin.protocols.config import ProtocolConfig
from rpd_plugin.protocols.cross_attack import CrossAttackProtocol, EvaluationCase
from rpd_plugin.registry import register


@register("worst_case")
class LeaveOneFamilyOutProtocol(CrossAttackProtocol):
    """Tests each attack against a detector that was fitted on every other family."""

    table_layout = "worst_case"
    control_detectors = ("pixel_statistic", "random")

    @classmethod
    def derive_defaults(cls, file_config: ProtocolConfig) -> dict[str, Any]:
        # From the file, so that testing fewer attacks does not change the training attacks.
        return {"train_attacks": [attack for attack in file_config.attacks if not attack.test_only]}

    def _list_cases(self, detector: DetectorSpec) -> list[EvaluationCase]:
        components, cases = self.components, []
        for spec in components.attacks:
            family = spec.attack.family
            others = tuple(
                each for each in components.train_attacks if each.attack.family != family
            )
            if not others:
                raise UsageError(
                    f"to test {spec.label}, train on an attack outside the {family} family."
                )
            cases.append(
                EvaluationCase(FitSpec(detector, others, components.benign_transforms), spec)
            )
        return cases

"""The backbone and the victim, with the precision in which they run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rpd_plugin.errors import UsageError
from rpd_plugin.models.base import Backbone
from rpd_plugin.models.prompts import Classes
from rpd_plugin.models.victim_adapter import VictimAdapter
from rpd_plugin.models.zero_shot import ZeroShotClassifier
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.precision import Precision
lazy from rpd_plugin.models.auxiliary import AuxiliaryModel, load_auxiliary_model


@dataclass(frozen=True)
class ModelSet:
    """The models of one experiment.

    Attributes:
        backbone: The encoder whose features detectors use.
        victim: The attacked classifier: images of shape (N, 3, H, W) to logits of shape (N, K).
        precision: The precision of the backbone's passes.
        auxiliary: One detector's further models, by the aliases that it declares.
    """

    backbone: Backbone
    victim: nn.Module
    precision: Precision = Precision.FLOAT32
    auxiliary: Mapping[str, AuxiliaryModel] = field(default_factory=dict)

    @property
    def zero_shot(self) -> ZeroShotClassifier | None:
        """The victim if its logits can be computed from the backbone's embedding, else None."""
        if isinstance(self.victim, ZeroShotClassifier) and self.victim.backbone is self.backbone:
            return self.victim
        return None

    def list_pass_counters(self) -> set[Any]:
        """Return the distinct objects whose `passes` and `on_encode` track these models."""
        return {self.backbone, *(model.counter for model in self.auxiliary.values())}

    def count_passes(self) -> int:
        """Return the images that the backbone and the auxiliary models have encoded so far."""
        return sum(counter.passes for counter in self.list_pass_counters())

    def with_auxiliary_models(
        self, names: Mapping[str, str], classes: Classes | None, data_dir: Path
    ) -> ModelSet:
        """Return these models with the auxiliary models `names`, a mapping from alias to name."""
        if not isinstance(names, Mapping) or not all(isinstance(n, str) for n in names.values()):
            raise UsageError(
                f"auxiliary_models must map an alias to a model's name; got {names!r}."
            )
        auxiliary = {
            alias: load_auxiliary_model(name, classes, self.backbone.device, data_dir)
            for alias, name in names.items()
        }
        return replace(self, auxiliary=auxiliary)

    def with_precision(self, precision: Precision) -> ModelSet:
        """Return the same models, running in `precision`."""
        return replace(self, precision=precision)


@enforce_float32()
def compute_logits(
    victim: nn.Module, images: Tensor, precision: Precision = Precision.FLOAT32
) -> Tensor:
    """Return the float32 logits of `victim`, of shape (N, K).

    Args:
        victim: The classifier.
        images: Shape (N, 3, H, W). Their range is not validated, which would synchronize a GPU.
        precision: The precision of a zero-shot victim's encoder. Other victims ignore it.
    """
    if isinstance(victim, ZeroShotClassifier):
        return victim.classify_embedding(
            victim.backbone.encode(images, precision=precision).embedding
        )
    return victim(images).float()


def compute_attack_logits(
    victim: nn.Module, images: Tensor, precision: Precision = Precision.FLOAT32
) -> Tensor:
    """Return the result of `compute_logits` at the scale that the attacks' losses assume."""
    return normalize_logits(victim, compute_logits(victim, images, precision))


def normalize_logits(victim: nn.Module, logits: Tensor) -> Tensor:
    """Return the `logits` of `victim` at the scale that the attacks' losses assume."""
    return logits * victim.attack_scale if isinstance(victim, VictimAdapter) else logits

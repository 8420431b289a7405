"""The interface of adaptive attacks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from rpd_plugin.attacks.adaptive.attack_state import AttackState, Snapshot


@dataclass(frozen=True)
class SearchSettings:
    """The effort of an adaptive attack.

    Attributes:
        budgets: The L∞ budgets, in ascending order.
        steps: The steps of each gradient search.
        queries: The queries of the random search.
        minimize_scores: Whether to keep lowering the scores after evasion, at the largest budget.
    """

    budgets: tuple[float, ...]
    steps: int = 20
    queries: int = 50
    minimize_scores: bool = True


@dataclass(frozen=True)
class AdaptiveResult:
    """The outcome on N correctly classified images at B budgets.

    Attributes:
        scores: (N, B). The lowest score of a misclassified candidate, or NaN if there is none.
        distortion: (N, B). That candidate's distortion in the attack's norm.
        linf_distortion: (N, B). Its L∞ distortion.
        passes: (N, B). The encoder passes spent until the first evasion.
        evaded_from_restart: (N,). Whether the joint attack evaded from the clean image at the
            largest budget.
        evaded_by: For each image, the ensemble member that evaded first, or "".
        gradient_source: The gradient that the attack followed.
        is_randomized: Whether the detector's scores vary between calls.
    """

    scores: np.ndarray
    distortion: np.ndarray
    linf_distortion: np.ndarray
    passes: np.ndarray
    evaded_from_restart: np.ndarray
    evaded_by: list[str]
    gradient_source: str
    is_randomized: bool

    @classmethod
    def from_snapshots(cls, state: AttackState, snapshots: Sequence[Snapshot]) -> AdaptiveResult:
        """Return the result of `state`, given one snapshot of it for each budget."""
        columns = (np.stack(column, axis=1) for column in zip(*snapshots, strict=True))
        diagnostics = state.model.diagnostics
        return cls(
            **dict(zip(Snapshot._fields, columns, strict=True)),
            evaded_from_restart=np.zeros(len(state.labels), bool),
            evaded_by=state.evaded_by,
            gradient_source=diagnostics.gradient_sources[0],
            is_randomized=diagnostics.is_randomized,
        )

    @classmethod
    def concatenate(cls, results: Sequence[AdaptiveResult]) -> AdaptiveResult:
        """Return one result with the images of all `results`, which must not be empty."""
        arrays: dict[str, Any] = {
            field.name: np.concatenate([getattr(result, field.name) for result in results])
            for field in fields(cls)
            if isinstance(getattr(results[0], field.name), np.ndarray)
        }
        evaded_by = [member for result in results for member in result.evaded_by]
        return replace(results[0], **arrays, evaded_by=evaded_by)


class AdaptiveAttack:
    """Base class of the attacks that `adaptive_attack` runs.

    Attributes:
        version: Raised when the output changes.
        requires_ensemble: Whether `run` needs the ensemble's result on the whole test split.
    """

    registry_kind: ClassVar[str] = "adaptive attack"
    version: ClassVar[int]
    requires_ensemble: ClassVar[bool] = False

    def run(
        self, state: AttackState, settings: SearchSettings, ensemble_result: AdaptiveResult | None
    ) -> AdaptiveResult:
        """Attack the images of the fresh `state`, and leave the best candidates in it."""
        raise NotImplementedError

    def estimate_steps(self, settings: SearchSettings) -> float:
        """Return the approximate number of gradient steps for each image."""
        return settings.steps * (1 + len(settings.budgets))

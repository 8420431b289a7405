"""Runs the conformance checks on a small experiment, and reports their results."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rpd_plugin.datasets.base import Dataset
from rpd_plugin.detectors.base import Detector
from rpd_plugin.detectors.conformance import CheckResult, run_conformance_checks
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.executor import execute_plans
from rpd_plugin.execution.progress import ProgressBar
from rpd_plugin.execution.specs import ImageSetSpec
from rpd_plugin.execution.tasks import plan_scoring
from rpd_plugin.protocols.request import make_request
from rpd_plugin.utils.devices import enforce_float32

_SETTINGS = {
    "train": 12,
    "val": 6,
    "test": 12,
    "precision": "exact",  # so that nothing is compiled
    "train_attacks": [{"name": "pgd", "label": "pgd", "steps": 5}],
}


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The results of `check`. It prints as `rpd check` does, and is true if every check passed."""

    checks: list[CheckResult]

    @property
    def passed(self) -> bool:
        """Whether no check found a problem."""
        return all(problem is None for _, problem in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(
            f"ok    {name}" if problem is None else f"FAIL  {name}: {problem}"
            for name, problem in self.checks
        )

    def __repr__(self) -> str:
        passed_count = sum(problem is None for _, problem in self.checks)
        return f"<CheckReport passed={passed_count} failed={len(self.checks) - passed_count}>"

    def _repr_markdown_(self) -> str:
        return textwrap.indent(str(self), "    ")  # a code block, which no text can close

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@torch.inference_mode(False)
@enforce_float32()
def check(
    detector: str | type[Detector],
    dataset: str | Path | Dataset | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    backbone: Any = None,
    plugins: Sequence[str | Path] = (),
    data_dir: str | Path | None = None,
    cache_dir: str | Path | None = None,
    device: str | torch.device | None = None,
    **settings: Any,
) -> CheckReport:
    """Fit a detector on a few images, and check its score shape, sign, gradients and serialization.

    Args:
        detector: A detector's name, or its class.
        dataset: A dataset, or its name or path. The default is as for `run`.
        options: The detector's options.
        backbone: The backbone. The default, and the remaining arguments, are as for `run`.
        **settings: Further settings of `run` that select the models, such as `victim`.

    Returns:
        The result of each check. A defect of the detector fails a check, and raises no error.

    Raises:
        UsageError: If an argument is invalid.
    """
    overrides = {
        **_SETTINGS,
        **settings,
        "detectors": [{"name": detector, "options": options or {}}],
        "datasets": None if dataset is None else [dataset],
        "backbones": None if backbone is None else [backbone],
    }
    if reserved := sorted(settings.keys() & {"detectors", "datasets", "backbones"}):
        raise UsageError(f"check takes one {reserved[0][:-1]}; got the setting {reserved[0]}.")
    # `latency` is the protocol that needs no calibration images.
    protocol = make_request(
        "latency", overrides, plugins=plugins, data_dir=data_dir, cache_dir=cache_dir, device=device
    ).create_protocols()[0]
    pipeline, context = protocol.pipeline, protocol.context
    fit = protocol.components.make_fit_spec(protocol.components.detectors[0])
    encode_tasks, attack_tasks, *_ = plan_scoring(
        pipeline, {fit: [ImageSetSpec("test", *fit.attacks)]}
    )

    def run_checks() -> list[CheckResult]:
        train, validation, test = (
            pipeline.fits.load_split(name, fit) for name in ("train", "val", "test")
        )
        models, seed = context.get_detector_models(fit.detector), context.spec.seed
        return list(run_conformance_checks(fit.detector, models, train, validation, test, seed))

    with closing(ProgressBar()) as progress_bar:
        return CheckReport(execute_plans([[encode_tasks, attack_tasks]], progress_bar, run_checks))

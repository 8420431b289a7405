"""The settings of `fit`, and their resolution to a `GuardFitter`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rpd_plugin import registry
from rpd_plugin.datasets.base import Dataset
from rpd_plugin.datasets.splits import SplitSizes
from rpd_plugin.detectors.base import Detector
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.errors import UsageError
from rpd_plugin.execution.context import ExperimentContext
from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.guard.calibration import parse_false_positive_rate
from rpd_plugin.guard.fitter import GuardFitter
from rpd_plugin.guard.guard import Guard
from rpd_plugin.metrics.thresholds import get_min_calibration_size
from rpd_plugin.models.loading import BackboneSource
from rpd_plugin.protocols.config import DEFAULT_BACKBONE
from rpd_plugin.protocols.request import make_request
from rpd_plugin.protocols.resolution import resolve_dataset, resolve_detectors, resolve_experiments
from rpd_plugin.utils.devices import enforce_float32
from rpd_plugin.utils.precision import Precision

_DEFAULT_FALSE_POSITIVE_RATE = 0.05
_DEFAULT_SPLIT_SIZES = SplitSizes(train=100, val=30, test=25, calibration=70)


def fit(
    detector: str | type[Detector],
    dataset: str | Path | Dataset | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    victim: Any = None,
    backbone: BackboneSource = DEFAULT_BACKBONE,
    classes: Any = None,
    templates: Sequence[str] | str | None = None,
    task: str = "classification",
    gallery: int | None = None,
    false_alarm_rate: float | str = _DEFAULT_FALSE_POSITIVE_RATE,
    low_precision: bool = False,
    train_attacks: Sequence[Any] | None = None,
    seed: int = 0,
    eps: Any = None,
    precision: str = "auto",
    train: int | None = None,
    val: int | None = None,
    test: int | None = None,
    calibration: int | None = None,
    **runtime_options: Any,
) -> Guard:
    """Fit and calibrate a detector, and measure what to expect of it.

    It trains on the attacks and benign transforms of `worst_case`, with the steps of a quick run.

    Args:
        detector: A registered detector's name, or a `Detector` subclass.
        dataset: A dataset's name, a path or a `Dataset`.
        options: The detector's options.
        sweep: A list of values for each option to select on validation images.
        victim: The classifier to guard, as a name or a module. The default is the backbone.
        backbone: The model that the detector reads: a name, or a `(model, processor)` pair.
        classes: Class names, or a mapping from each name to its prompts, or a file of either.
        templates: Prompts in which `{}` stands for the class name.
        task: "classification", or "retrieval" for a search among gallery images.
        gallery: The number of the dataset's images that form the gallery.
        false_alarm_rate: The target false positive rate on clean images.
        low_precision: Whether to fit and serve the guard in low precision.
        train_attacks: Attacks to train on in place of the default ones. With an empty list, the
            detector is fitted on clean images, and no attack runs.
        seed: Seeds the attacks and the fit.
        eps: The L∞ budget of attacks that set none, and of the adaptive attack.
        precision: The precision of the attacks: "auto", "exact" or "low".
        train: The number of training images.
        val: The number of validation images.
        test: The number of images on which the expectations are measured.
        calibration: The number of clean images that set the threshold.
        **runtime_options: `plugins`, `data_dir`, `cache_dir`, `device`, `packs` and
            `export_pack`, as for `run`.

    Raises:
        UsageError: If a setting is invalid, there are too few images for `false_alarm_rate`, or
            `train_attacks` is empty and the detector needs attacks.
    """
    return prepare_fit(
        detector,
        dataset=dataset,
        options=options,
        sweep=sweep,
        backbone=backbone,
        seed=seed,
        false_alarm_rate=false_alarm_rate,
        low_precision=low_precision,
        runtime_options=runtime_options,
        victim=victim,
        classes=classes,
        templates=templates,
        task=task,
        gallery=gallery,
        train_attacks=train_attacks,
        eps=eps,
        precision=precision,
        train=train,
        val=val,
        test=test,
        calibration=calibration,
    ).execute()


@torch.inference_mode(False)
@enforce_float32()
def prepare_fit(
    detector: str | type[Detector],
    *,
    runtime_options: Mapping[str, Any],
    dataset: str | Path | Dataset | None = None,
    options: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    backbone: BackboneSource | None = None,
    seed: int | None = None,
    false_alarm_rate: float | str = _DEFAULT_FALSE_POSITIVE_RATE,
    low_precision: bool = False,
    **settings: Any,
) -> GuardFitter:
    """Validate the arguments of `fit`, and load the data and the models, but run no task.

    `settings` are those arguments that are also keys of a protocol's file.
    """
    rate = parse_false_positive_rate(false_alarm_rate)
    overrides = settings | {
        "detectors": [{"name": detector, "options": dict(options or {}), "sweep": sweep or {}}],
        "datasets": None if dataset is None else [dataset],
        "backbones": backbone,
        "seeds": seed,
    }
    request = make_request("worst_case", overrides, **runtime_options)
    # The split sizes of worst_case's file do not apply.
    update = {name: settings.get(name) for name in ("train", "val", "test")}
    config = request.config.model_copy(update=update | {"attacks": request.config.train_attacks})
    (source,), detectors = config.datasets, resolve_detectors(config.detectors[:1])
    if not config.train_attacks:
        _validate_fit_without_attacks(detectors[0], settings.get("eps"))
    images = resolve_dataset(source, config, request.runtime.data_dir)
    components = request.protocol_class.resolve_components(
        config if config.train_attacks else config.model_copy(update={"eps": None}),
        detectors,
        images,
    )
    calibration_size = max(_DEFAULT_SPLIT_SIZES.calibration, 2 * get_min_calibration_size(rate))
    default_sizes = _DEFAULT_SPLIT_SIZES._replace(calibration=calibration_size)
    (experiment,) = resolve_experiments(config, source, components, rate, default_sizes)
    experiment = replace(experiment, low_precision_detectors=low_precision)
    context = ExperimentContext(experiment, request.runtime, images)
    if low_precision and context.detector_models.precision is Precision.FLOAT32:
        raise UsageError(
            f"{context.backbone.name} cannot run in low precision here. Drop --low-precision."
        )
    return GuardFitter(request, components, Pipeline(context, detectors), rate)


def _validate_fit_without_attacks(spec: DetectorSpec, eps: Any) -> None:
    """Raise `UsageError` if `spec` or `eps` has no meaning without attacks."""
    if eps is not None:
        raise UsageError(f"eps is the budget of the attacks, and there are none; got {eps!r}.")
    if spec.candidates:
        raise UsageError("a sweep selects options on adversarial images, so it needs attacks.")
    if spec.cls(**spec.options).requires_attacks:
        raise UsageError(
            f"the detector {spec.label} needs attacks to train on. Without attacks, use "
            f"{', '.join(_list_detectors_without_attacks())}, or view_and_texture with the option "
            "signals: [label, drift]."
        )


def _list_detectors_without_attacks() -> list[str]:
    """Return the bundled detectors, other than controls, that need no attacks by default."""
    classes = {
        entry.name: registry.get_entry("detector", entry.name).cls
        for entry in registry.list_entries("detector")
        if entry.module.startswith("rpd_plugin.")
    }
    return [name for name, cls in classes.items() if not (cls.control or cls().requires_attacks)]

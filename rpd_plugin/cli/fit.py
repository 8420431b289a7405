"""`rpd fit`: train and calibrate a detector, and save it as a guard."""

import logging
from pathlib import Path
from typing import Annotated, Any

from rpd_plugin.cli import options
from rpd_plugin.cli.options import get_single_values, make_flag, make_option, omit_unset
from rpd_plugin.errors import UsageError
lazy from rpd_plugin.guard.fitting import prepare_fit
lazy from rpd_plugin.guard.serialization import require_unused_directory
lazy from rpd_plugin.protocols.name_validation import validate_names
lazy from rpd_plugin.reporting.cost_estimate import format_cost_estimate
lazy from rpd_plugin.reporting.guard_summary import build_expectations_table
lazy from rpd_plugin.utils.atomic_io import require_writable
lazy from rpd_plugin.utils.yaml_io import read_yaml

logger = logging.getLogger(__name__)

GuardDirectory = Annotated[
    Path | None,
    make_option(
        "--out",
        "DIR",
        "The directory to save the guard in. Required, except with --dry-run.",
        options.OUTPUT_PANEL,
    ),
]
NoAttacks = Annotated[
    bool,
    make_flag("--no-attacks", "Fit on clean images only, and run no attack.", options.ATTACK_PANEL),
]
LowPrecision = Annotated[
    bool,
    make_flag(
        "--low-precision",
        "Fit and serve the guard in int8 or bfloat16, for speed.",
        options.DETECTOR_PANEL,
    ),
]
CalibrationCount = Annotated[
    int | None,
    make_option(
        "--calibration", "N", "The number of images that set the threshold.", options.SAMPLING_PANEL
    ),
]
SingleSeed = Annotated[
    list[int] | None,
    make_option("--seed", "N", "The random seed. Default: 0.", options.SAMPLING_PANEL),
]


def fit_guard(
    detector: options.DetectorArgument,
    guard_directory: GuardDirectory = None,
    options_file: options.DetectorOptionsFile = None,
    plugins: options.Plugins = None,
    false_positive_rate: options.FalsePositiveRate = None,
    low_precision: LowPrecision = False,
    train_attacks: options.TrainAttacks = None,
    no_attacks: NoAttacks = False,
    eps: options.Epsilon = None,
    precision: options.AttackPrecision = None,
    packs: options.Packs = None,
    export_pack_file: options.ExportPack = None,
    datasets: options.SingleDataset = None,
    classes: options.Classes = None,
    templates: options.Templates = None,
    task: options.Task = None,
    gallery_size: options.GallerySize = None,
    backbones: options.SingleBackbone = None,
    victim: options.Victim = None,
    train_count: options.TrainCount = None,
    validation_count: options.ValidationCount = None,
    calibration_count: CalibrationCount = None,
    test_count: options.TestCount = None,
    seeds: SingleSeed = None,
    data_directory: options.DataDirectory = None,
    cache_directory: options.CacheDirectory = None,
    device: options.Device = None,
    dry_run: options.DryRun = False,
) -> None:
    """Train a detector, calibrate its threshold to a target FPR, and save it as a guard."""
    if no_attacks and train_attacks:
        raise UsageError("--no-attacks excludes --train-attack. Keep one.")
    if guard_directory is None and not dry_run:
        raise UsageError("--out is required: the directory to save the guard in.")
    single_values = get_single_values(dataset=datasets, backbone=backbones, seed=seeds)
    detector_options = _read_options(options_file) if options_file else {}
    sweep = detector_options.pop("sweep", None)
    names = {
        "detectors": [{"name": detector, "options": detector_options, "sweep": sweep or {}}],
        "train_attacks": train_attacks,
        "precision": precision,
        "task": task,
        "datasets": datasets,
        "backbones": backbones,
    }
    validate_names("worst_case", names, plugins, data_directory)
    if guard_directory is not None:
        require_unused_directory(guard_directory)
        if not dry_run:
            require_writable(
                guard_directory if guard_directory.exists() else guard_directory.parent
            )
    fitter = prepare_fit(
        detector,
        options=detector_options,
        sweep=sweep,
        low_precision=low_precision,
        runtime_options=omit_unset(
            plugins=plugins,
            packs=packs,
            export_pack=export_pack_file,
            data_dir=data_directory,
            cache_dir=cache_directory,
            device=device,
        ),
        **single_values,
        **omit_unset(
            classes=classes,
            templates=templates,
            task=task,
            gallery=gallery_size,
            victim=victim,
            false_alarm_rate=false_positive_rate,
            train_attacks=[] if no_attacks else train_attacks,
            eps=eps,
            precision=precision,
            train=train_count,
            val=validation_count,
            calibration=calibration_count,
            test=test_count,
        ),
    )
    if dry_run or guard_directory is None:
        print(format_cost_estimate(fitter.estimate_cost(), "markdown"), end="")
        return
    guard = fitter.execute()
    guard.save(guard_directory)
    print(build_expectations_table(guard).to_markdown())
    logger.info("Saved the guard to %s", guard_directory)


def _read_options(file: Path) -> dict[str, Any]:
    """Return the mapping in the YAML `file`, or raise `UsageError` if it holds something else."""
    content = read_yaml(file) or {}
    if not isinstance(content, dict):
        raise UsageError(f"{file} must hold options of the form `key: value`; got {content!r:.60}.")
    return content

"""`rpd run`: evaluate detectors under a protocol."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rpd_plugin.cli import options
from rpd_plugin.cli.options import make_flag, make_option, omit_unset, parse_format
from rpd_plugin.errors import UsageError, parse_choice
lazy from rpd_plugin.protocols.dry_run import estimate_run_cost
lazy from rpd_plugin.protocols.name_validation import validate_names
lazy from rpd_plugin.protocols.request import make_request
lazy from rpd_plugin.protocols.runner import execute_request
lazy from rpd_plugin.reporting.cost_estimate import format_cost_estimate
lazy from rpd_plugin.reporting.rendering import FORMATS, table
lazy from rpd_plugin.results.io import make_result_file_name
lazy from rpd_plugin.utils.atomic_io import require_writable, write_with_backup

logger = logging.getLogger(__name__)

_DEFAULT_RESULT_DIRECTORY = Path("results")
_FORMATS_BY_SUFFIX = {".csv": "csv", ".md": "markdown", ".tex": "latex"}

Protocol = Annotated[
    str, typer.Argument(metavar="PROTOCOL", help="The name of a bundled protocol, or a YAML file.")
]
Detectors = Annotated[
    list[str] | None,
    make_option(
        "--detector", "NAME", "A detector to evaluate. Repeatable.", options.DETECTOR_PANEL
    ),
]
Attacks = Annotated[
    list[str] | None,
    make_option(
        "--attack",
        "NAME",
        "A test attack, or an .npz file of precomputed adversarial images. Repeatable.",
        options.ATTACK_PANEL,
    ),
]
ThreatModelName = Annotated[
    str | None,
    make_option(
        "--threat-model",
        "NAME",
        "realistic (the default; 8-bit images at their native resolution) or published "
        "(float images at the encoder's resolution). Both are white-box.",
        options.ATTACK_PANEL,
    ),
]
NoPack = Annotated[
    bool,
    make_flag(
        "--no-pack",
        "Run every attack here. By default, --size leaderboard imports the committed packs.",
        options.ATTACK_PANEL,
    ),
]
Datasets = Annotated[
    list[str] | None,
    make_option("--dataset", "DATA", f"{options.DATASET_HELP} Repeatable.", options.DATA_PANEL),
]
RunSize = Annotated[
    str | None,
    make_option(
        "--size",
        "SIZE",
        "The preset of split sizes and attack steps: quick (the default), leaderboard or paper.",
        options.SAMPLING_PANEL,
    ),
]
CalibrationCount = Annotated[
    int | None,
    make_option(
        "--calibration",
        "N",
        "The number of clean images that set the thresholds.",
        options.SAMPLING_PANEL,
    ),
]
Seeds = Annotated[
    list[int] | None,
    make_option("--seed", "N", "A random seed. Default: 0. Repeatable.", options.SAMPLING_PANEL),
]
WorkerDevices = Annotated[
    str | None,
    make_option(
        "--devices", "LIST", "Start one worker per device: cuda:0,cuda:1.", options.RUNTIME_PANEL
    ),
]
SlurmFile = Annotated[
    Path | None,
    make_option(
        "--slurm", "FILE", "Submit workers to Slurm, with this YAML config.", options.RUNTIME_PANEL
    ),
]
OutputPath = Annotated[
    Path | None,
    make_option(
        "--out",
        "PATH",
        "The result file or its directory. Default: results/. A file that is not .json gets the "
        "table, and the result is saved beside it.",
        options.OUTPUT_PANEL,
    ),
]
OutputFormat = Annotated[
    str | None,
    make_option(
        "--format",
        "NAME",
        "markdown, csv, json, latex or robustbench. "
        "Default: that of a .csv or .tex file in --out, and otherwise markdown.",
        options.OUTPUT_PANEL,
    ),
]
ExportDirectory = Annotated[
    Path | None,
    make_option(
        "--export",
        "DIR",
        "Save the adversarial images of adaptive_attack as PNG files.",
        options.OUTPUT_PANEL,
    ),
]
IncludeExample = Annotated[
    bool,
    make_flag(
        "--example",
        "Store one image and its RPD features in the result, for `report`.",
        options.OUTPUT_PANEL,
    ),
]


def run_protocol(
    protocol: Protocol,
    detectors: Detectors = None,
    plugins: options.Plugins = None,
    attacks: Attacks = None,
    train_attacks: options.TrainAttacks = None,
    eps: options.Epsilon = None,
    threat_model: ThreatModelName = None,
    precision: options.AttackPrecision = None,
    packs: options.Packs = None,
    no_pack: NoPack = False,
    datasets: Datasets = None,
    classes: options.Classes = None,
    templates: options.Templates = None,
    task: options.Task = None,
    gallery_size: options.GallerySize = None,
    backbones: options.Backbones = None,
    victim: options.Victim = None,
    size: RunSize = None,
    train_count: options.TrainCount = None,
    validation_count: options.ValidationCount = None,
    calibration_count: CalibrationCount = None,
    test_count: options.TestCount = None,
    seeds: Seeds = None,
    data_directory: options.DataDirectory = None,
    cache_directory: options.CacheDirectory = None,
    device: options.Device = None,
    worker_devices: WorkerDevices = None,
    slurm_file: SlurmFile = None,
    dry_run: options.DryRun = False,
    output_path: OutputPath = None,
    format_name: OutputFormat = None,
    reference: options.ReferenceDetector = None,
    export_directory: ExportDirectory = None,
    export_pack_file: options.ExportPack = None,
    include_example: IncludeExample = False,
) -> None:
    """Run a protocol, save its result and print its leaderboard.

    The exit status is 1 if a detector failed.
    """
    if packs and no_pack:
        raise UsageError("choose one of --pack and --no-pack.")
    if format_name is not None:
        format_name = parse_format(format_name, FORMATS)
    elif output_path is not None:
        format_name = _FORMATS_BY_SUFFIX.get(output_path.suffix.lower())
    output_format = format_name or "markdown"
    overrides = omit_unset(
        datasets=datasets,
        classes=classes,
        templates=templates,
        task=task,
        gallery=gallery_size,
        backbones=backbones,
        victim=victim,
        detectors=detectors,
        attacks=attacks,
        train_attacks=train_attacks,
        seeds=seeds,
        size=size,
        train=train_count,
        val=validation_count,
        calibration=calibration_count,
        test=test_count,
        eps=eps,
        threat_model=threat_model,
        precision=precision,
        reference=reference,
        example=include_example or None,
    )
    validate_names(protocol, overrides, plugins, data_directory)
    request = make_request(
        protocol,
        overrides,
        plugins=plugins or (),
        data_dir=data_directory,
        cache_dir=cache_directory,
        device=device,
        export=export_directory,
        packs=[] if no_pack else packs or None,
        export_pack=export_pack_file,
    )
    if reference is not None:
        detector_labels = [detector.display_name for detector in request.config.detectors]
        parse_choice("reference detector", reference, detector_labels)
    if dry_run:
        print(format_cost_estimate(estimate_run_cost(request), output_format), end="")
        return

    result_file, table_file = _resolve_output_files(output_path, format_name, request.config.name)
    require_writable(result_file.parent)
    results = execute_request(request, worker_devices, slurm_file)
    saved_file = results.save(result_file)
    try:
        text = table(results, format=output_format)
        if table_file is not None:
            logger.info("Wrote the table to %s", write_with_backup(table_file, text.encode()))
        print(text, end="", flush=True)
    finally:
        logger.info("Saved the result to %s", saved_file)
    failures = dict.fromkeys(row["reason"] for row in results.rows if row["status"] == "error")
    for reason in failures:
        logger.error("error: %s", reason)
    if failures:
        raise typer.Exit(1)


def _resolve_output_files(
    output_path: Path | None, format_name: str | None, protocol_name: str
) -> tuple[Path, Path | None]:
    """Return the file of the full result, and the file of the table if `output_path` is one."""
    if output_path is None or not output_path.suffix or output_path.is_dir():
        directory = output_path or _DEFAULT_RESULT_DIRECTORY
        return directory / make_result_file_name(protocol_name), None
    if output_path.suffix.lower() == ".json" or format_name in (None, "json"):
        return output_path, None
    return output_path.with_suffix(".json"), output_path

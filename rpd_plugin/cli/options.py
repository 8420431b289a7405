"""Arguments and options that several commands share, each defined once.

Typer does not resolve `type` statements, so the aliases are plain assignments. Paths set
`readable=False` because the code that opens a file reports its errors. Help texts are Rich markup.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rpd_plugin.errors import UsageError, parse_choice

DATA_PANEL = "Data and models"
DETECTOR_PANEL = "Detectors"
ATTACK_PANEL = "Attacks"
SAMPLING_PANEL = "Splits and seeds"
RUNTIME_PANEL = "Runtime"
FILTER_PANEL = "Filters"
OUTPUT_PANEL = "Output"

DATASET_HELP = "A dataset name, a directory of class subdirectories, or a CSV of file,class."
BACKBONE_HELP = "The CLIP model: ARCH:PRETRAINED, ARCH:FILE, hf-hub:ORG/REPO or transformers:NAME."


def make_option(name: str, metavar: str, help_text: str, panel: str | None = None) -> Any:
    """Return the Typer metadata of an option that takes a value, listed under `panel`."""
    return Option(name, metavar=metavar, help=help_text, rich_help_panel=panel, readable=False)


def make_flag(name: str, help_text: str, panel: str | None = None) -> Any:
    """Return the Typer metadata of a boolean option, listed under `panel`."""
    return Option(name, help=help_text, rich_help_panel=panel)


DetectorArgument = Annotated[str, Argument(metavar="DETECTOR", help="The name of a detector.")]
GuardArgument = Annotated[
    Path, Argument(metavar="DIR", help="A guard directory that `fit` wrote.", readable=False)
]
ImagesArgument = Annotated[
    list[Path],
    Argument(metavar="PATH...", help="Image files, or directories of them.", readable=False),
]
ResultsArgument = Annotated[
    list[Path],
    Argument(
        metavar="RESULT...",
        help="Files that `run` saved, directories of them, or `leaderboards` for the bundled runs.",
        readable=False,
    ),
]

# The Single aliases are lists so that `get_single_values` can reject a repeated option.
SingleDataset = Annotated[
    list[str] | None, make_option("--dataset", "DATA", DATASET_HELP, DATA_PANEL)
]
SingleBackbone = Annotated[
    list[str] | None, make_option("--backbone", "MODEL", BACKBONE_HELP, DATA_PANEL)
]
Backbones = Annotated[
    list[str] | None, make_option("--backbone", "MODEL", f"{BACKBONE_HELP} Repeatable.", DATA_PANEL)
]
Classes = Annotated[
    str | None,
    make_option(
        "--classes",
        "FILE",
        "A list such as cat,dog, a file with one class name per line, or a YAML or JSON file "
        "with each class's prompts.",
        DATA_PANEL,
    ),
]
Templates = Annotated[
    list[str] | None,
    make_option(
        "--template",
        "TEXT",
        'A prompt with {} for the class name. Default: "a photo of a {}." Repeatable.',
        DATA_PANEL,
    ),
]
Task = Annotated[
    str | None,
    make_option(
        "--task",
        "NAME",
        "classification (the default), or retrieval for image search with no classes.",
        DATA_PANEL,
    ),
]
GallerySize = Annotated[
    int | None,
    make_option(
        "--gallery", "N", "The number of images that retrieval searches. Default: 100.", DATA_PANEL
    ),
]
Victim = Annotated[
    str | None,
    make_option(
        "--victim",
        "MODEL",
        "The classifier to attack: timm:NAME, robustbench:NAME or transformers:NAME. "
        "Default: the backbone's zero-shot classifier.",
        DATA_PANEL,
    ),
]

Plugins = Annotated[
    list[str] | None,
    make_option(
        "--plugin",
        "FILE",
        "A Python file that registers detectors, attacks or datasets. Repeatable.",
        DETECTOR_PANEL,
    ),
]
DetectorOptionsFile = Annotated[
    Path | None,
    make_option("--options", "FILE", "A YAML file of the detector's options.", DETECTOR_PANEL),
]
FalsePositiveRate = Annotated[
    str | None,
    make_option(
        "--false-alarm-rate",
        "RATE",
        "The target false positive rate (FPR) on clean images. "
        "Default: 0.05 for a new guard, and otherwise the guard's current rate.",
        DETECTOR_PANEL,
    ),
]

TrainAttacks = Annotated[
    list[str] | None,
    make_option(
        "--train-attack", "NAME", "An attack to train detectors on. Repeatable.", ATTACK_PANEL
    ),
]
Epsilon = Annotated[
    str | None,
    make_option("--eps", "EPS", "The L∞ perturbation budget, such as 8/255.", ATTACK_PANEL),
]
AttackPrecision = Annotated[
    str | None,
    make_option(
        "--precision",
        "NAME",
        "The precision of attack gradients: auto (the default; float32 unless the attack is known "
        "to be equally strong in low precision), exact (float32), low (int8 or bfloat16), or on "
        "a GPU bf16, fp16 or fp8.",
        ATTACK_PANEL,
    ),
]
Packs = Annotated[
    list[Path] | None,
    make_option(
        "--pack",
        "FILE",
        "An attack pack to import and verify in place of attacking. Repeatable.",
        ATTACK_PANEL,
    ),
]
ExportPack = Annotated[
    Path | None,
    make_option(
        "--export-pack", "FILE", "Save the verified perturbations as an attack pack.", OUTPUT_PANEL
    ),
]

TrainCount = Annotated[
    int | None, make_option("--train", "N", "The number of training images.", SAMPLING_PANEL)
]
ValidationCount = Annotated[
    int | None, make_option("--val", "N", "The number of validation images.", SAMPLING_PANEL)
]
TestCount = Annotated[
    int | None, make_option("--test", "N", "The number of test images.", SAMPLING_PANEL)
]

DataDirectory = Annotated[
    Path | None,
    make_option("--data-dir", "DIR", "The data directory. Default: $RPD_DATA_DIR.", RUNTIME_PANEL),
]
CacheDirectory = Annotated[
    Path | None,
    make_option(
        "--cache-dir", "DIR", "The cache directory. Default: $RPD_CACHE_DIR.", RUNTIME_PANEL
    ),
]
Device = Annotated[
    str | None,
    make_option(
        "--device",
        "NAME",
        "cpu, cuda or cuda:N. Default: CUDA if available, and otherwise the CPU.",
        RUNTIME_PANEL,
    ),
]
DryRun = Annotated[
    bool,
    make_flag(
        "--dry-run",
        "Print the tasks, the cache hits and the estimated disk space and time, then exit.",
        RUNTIME_PANEL,
    ),
]

ProtocolFilter = Annotated[
    list[str] | None,
    make_option("--protocol", "NAME", "Select only this protocol. Repeatable.", FILTER_PANEL),
]
DatasetFilter = Annotated[
    list[str] | None,
    make_option("--dataset", "DATA", "Select only this dataset. Repeatable.", FILTER_PANEL),
]
BackboneFilter = Annotated[
    list[str] | None,
    make_option("--backbone", "MODEL", "Select only this backbone. Repeatable.", FILTER_PANEL),
]

ResultFormat = Annotated[
    str, make_option("--format", "NAME", "markdown, csv, json, latex or robustbench.", OUTPUT_PANEL)
]
ReferenceDetector = Annotated[
    str | None,
    make_option(
        "--reference", "DETECTOR", "Show paired differences from this detector.", OUTPUT_PANEL
    ),
]


def omit_unset(**values: Any) -> dict[str, Any]:
    """Return `values` without those that are None, so that the callee's defaults apply."""
    return {name: value for name, value in values.items() if value is not None}


def get_single_values(**value_lists: Sequence[Any] | None) -> dict[str, Any]:
    """Return the one value of each option that is set. Raise `UsageError` if one is repeated."""
    for name, values in value_lists.items():
        if values and len(values) > 1:
            raise UsageError(f"this command takes one --{name}; got {len(values)}.")
    return {name: values[0] for name, values in value_lists.items() if values}


def parse_format(name: str, formats: Sequence[str]) -> str:
    """Return the member of `formats` that `name` spells in any case, or raise `UsageError`."""
    return parse_choice("format", name.lower(), formats)

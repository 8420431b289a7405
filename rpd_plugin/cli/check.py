"""`rpd check`: run the conformance checks on a detector."""

import typer

from rpd_plugin.cli import options
from rpd_plugin.cli.options import get_single_values
lazy from rpd_plugin.protocols.conformance import check
lazy from rpd_plugin.protocols.name_validation import validate_names
lazy from rpd_plugin.utils.yaml_io import read_yaml


def check_conformance(
    detector: options.DetectorArgument,
    options_file: options.DetectorOptionsFile = None,
    plugins: options.Plugins = None,
    datasets: options.SingleDataset = None,
    classes: options.Classes = None,
    backbones: options.SingleBackbone = None,
    victim: options.Victim = None,
    data_directory: options.DataDirectory = None,
    cache_directory: options.CacheDirectory = None,
    device: options.Device = None,
) -> None:
    """Check a detector's score shape, sign, gradients and serialization.

    The exit status is 1 if a check fails.
    """
    single_values = get_single_values(dataset=datasets, backbone=backbones)
    detector_options = read_yaml(options_file) if options_file else {}
    names = {
        "detectors": [{"name": detector, "options": detector_options or {}}],
        "datasets": datasets,
        "backbones": backbones,
    }
    validate_names("latency", names, plugins, data_directory)
    report = check(
        detector,
        **single_values,
        options=detector_options,
        classes=classes,
        victim=victim,
        plugins=plugins or (),
        data_dir=data_directory,
        cache_dir=cache_directory,
        device=device,
    )
    print(report)
    if not report.passed:
        raise typer.Exit(1)

"""`rpd calibrate`: reset a guard's threshold from clean images."""

from rpd_plugin.cli import options
from rpd_plugin.cli.progress import track_progress
lazy from rpd_plugin.guard.calibration import parse_false_positive_rate, validate_calibration_size
lazy from rpd_plugin.guard.loading import load_guard
lazy from rpd_plugin.guard.scan import list_input_files
lazy from rpd_plugin.reporting.guard_summary import format_calibration_summary
lazy from rpd_plugin.utils.atomic_io import require_writable


def calibrate_guard(
    guard_directory: options.GuardArgument,
    image_paths: options.ImagesArgument,
    false_positive_rate: options.FalsePositiveRate = None,
    plugins: options.Plugins = None,
    backbones: options.SingleBackbone = None,
    data_directory: options.DataDirectory = None,
    device: options.Device = None,
) -> None:
    """Set a guard's threshold to a target FPR on clean images."""
    files = list_input_files(image_paths)
    guard = load_guard(
        guard_directory,
        plugins=plugins or (),
        data_dir=data_directory,
        device=device,
        **options.get_single_values(backbone=backbones),
    )
    target_rate = parse_false_positive_rate(
        guard.calibration.false_positive_rate
        if false_positive_rate is None
        else false_positive_rate
    )
    validate_calibration_size(len(files), target_rate)
    require_writable(guard_directory)
    guard.calibrate(track_progress(files, len(files)), target_rate)
    guard.save(guard_directory)
    print(format_calibration_summary(guard))

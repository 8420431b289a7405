"""Attribution of exceptions to the detector that raised them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rpd_plugin.errors import (
    DetectorError,
    StorageError,
    UsageError,
    format_exception,
    format_plugin_traceback,
)


@contextmanager
def wrap_detector_errors(
    label: str, passthrough_type: type[Exception] = DetectorError
) -> Iterator[None]:
    """Re-raise an exception as a `DetectorError` that names the detector `label` and its line.

    Exceptions of the type `passthrough_type`, and storage and memory errors, propagate unchanged.
    """
    try:
        yield
    except passthrough_type, DetectorError, StorageError, MemoryError, torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        cause = error if isinstance(error, UsageError) else format_exception(error)
        location = format_plugin_traceback(error)
        raise DetectorError(f"the detector {label} failed: {cause}{location}") from error

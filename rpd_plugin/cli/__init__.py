"""The command-line entry point. Results go to stdout; progress, logs and errors go to stderr."""

import errno
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from rpd_plugin.cli.app import invoke_app
from rpd_plugin.errors import UsageError

EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE

_WRITE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    try:
        if sys.stdout is None or sys.stdout.closed:
            raise UsageError("stdout is closed. Redirect it to a file or to the null device.")
        with _encode_stdout_as_utf8(), _log_to_stderr():
            invoke_app(sys.argv[1:] if argv is None else argv)
    except typer.Exit as exit_request:
        return exit_request.exit_code
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_USAGE_ERROR
    except KeyboardInterrupt:
        print(
            "\nInterrupted. Completed work is cached: run the command again to resume.",
            file=sys.stderr,
        )
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # the reader has exited, as `head` does
        _discard_unwritable_output()
        return EXIT_BROKEN_PIPE
    except OSError as error:
        if error.errno not in _WRITE_ERROR_NUMBERS:
            raise
        _discard_unwritable_output()
        print(f"error: cannot write the output: {error}.", file=sys.stderr)
        return EXIT_USAGE_ERROR
    return 0


def _discard_unwritable_output() -> None:
    """Redirect stdout to the null device if it cannot be flushed, which Python retries at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), sys.stdout.fileno())


@contextmanager
def _encode_stdout_as_utf8() -> Iterator[None]:
    """Write stdout as UTF-8, so that a redirected table keeps ε and ±. Flush it on exit."""
    stdout = sys.stdout
    if not isinstance(stdout, io.TextIOWrapper):
        yield
        return
    original_encoding = stdout.encoding
    stdout.reconfigure(encoding="utf-8", errors=stdout.errors)
    try:
        yield
    finally:
        stdout.reconfigure(encoding=original_encoding, errors=stdout.errors)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Send the package's INFO records to stderr only, and restore its logger on exit."""
    logger = logging.getLogger("rpd_plugin")
    original_level = logger.level
    original_propagate = logger.propagate
    handler = logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = original_propagate
        logger.setLevel(original_level)

"""The Typer application.

Command modules import the rest of the package lazily, so `--help` and `list` never import torch.
"""

from collections.abc import Sequence
from typing import Annotated

import typer
from typer.main import get_command

from rpd_plugin import __version__
from rpd_plugin.cli.bench import measure_speed
from rpd_plugin.cli.cache import manage_cache
from rpd_plugin.cli.calibrate import calibrate_guard
from rpd_plugin.cli.check import check_conformance
from rpd_plugin.cli.fit import fit_guard
from rpd_plugin.cli.list_components import list_components
from rpd_plugin.cli.report import write_html_report
from rpd_plugin.cli.run import run_protocol
from rpd_plugin.cli.scan import scan_images
from rpd_plugin.cli.table import print_tables
from rpd_plugin.errors import UsageError, make_unknown_name_error

PROGRAM_NAME = "rpd"

_BENCHMARK_PANEL = "Benchmark detectors"
_DEPLOYMENT_PANEL = "Deploy a detector"
_UTILITIES_PANEL = "Utilities"

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["--help", "-h"]})
app.command("run", rich_help_panel=_BENCHMARK_PANEL)(run_protocol)
app.command("list", rich_help_panel=_BENCHMARK_PANEL)(list_components)
app.command("table", rich_help_panel=_BENCHMARK_PANEL)(print_tables)
app.command("report", rich_help_panel=_BENCHMARK_PANEL)(write_html_report)
app.command("check", rich_help_panel=_BENCHMARK_PANEL)(check_conformance)
app.command("fit", rich_help_panel=_DEPLOYMENT_PANEL)(fit_guard)
app.command("calibrate", rich_help_panel=_DEPLOYMENT_PANEL)(calibrate_guard)
app.command("scan", rich_help_panel=_DEPLOYMENT_PANEL)(scan_images)
app.command("bench", rich_help_panel=_UTILITIES_PANEL)(measure_speed)
app.command("cache", rich_help_panel=_UTILITIES_PANEL)(manage_cache)


def _print_version_and_exit(is_requested: bool) -> None:
    """Handle `--version`."""
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version_and_exit, is_eager=True
        ),
    ] = False,
) -> None:
    """Benchmark and deploy detectors of adversarial images on CLIP."""


def invoke_app(arguments: Sequence[str]) -> None:
    """Parse `arguments` and run their command.

    Calling `app()` would replace `sys.excepthook`, swallow `KeyboardInterrupt` and exit with
    status 1 on a broken pipe, so the command is invoked directly.

    Raises:
        UsageError: The arguments are invalid.
        typer.Exit: The command ended early or with a nonzero status.
    """
    command = get_command(app)
    try:
        with command.make_context(PROGRAM_NAME, list(arguments)) as context:
            command.invoke(context)
    except typer.TyperException as error:
        raise _make_usage_error(error) from error


def _make_usage_error(error: typer.TyperException) -> UsageError:
    """Convert a parser error to one line of plain text. Typer's error subclasses are private."""
    context = getattr(error, "ctx", None)
    if context and hasattr(error, "possibilities") and hasattr(error, "option_name"):
        names = [name for parameter in context.command.params for name in parameter.opts]
        option_names = [name for name in names if name.startswith("-")]
        return make_unknown_name_error("option", error.option_name, option_names)
    message = error.format_message()
    if not message.endswith((".", "?")):
        message += "."
    return UsageError(
        f"{message} See `{context.command_path if context else PROGRAM_NAME} --help`."
    )

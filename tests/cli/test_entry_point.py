"""`cli.main`: help, parser errors, exit statuses and the state that it restores."""

import io
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import rpd_plugin
from rpd_plugin import cli
from rpd_plugin.cli.app import app

MODULE_ARGUMENTS = ["-m", "rpd_plugin.protocols"]


@pytest.mark.parametrize("command", ["--help", "list", "run --help"])
def test_help_and_list_do_not_import_torch(command):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *MODULE_ARGUMENTS, *command.split()],
        capture_output=True,
        encoding="utf-8",
        check=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},  # the output contains ∞
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "detector" in process.stdout
    assert "typer" in imported_modules
    assert "torch" not in imported_modules


@pytest.mark.parametrize("command", get_command(app).commands)
def test_every_command_prints_help(rpd, command):
    status, stdout, stderr = rpd(command, "-h")
    assert (status, stderr) == (0, "")
    assert f"rpd {command}" in stdout


def test_version_is_printed(rpd):
    assert rpd("--version") == (0, f"{rpd_plugin.__version__}\n", "")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Missing command"),
        (["tabel"], "Did you mean 'table'"),
        (["--verison"], "Did you mean '--version'"),
        (["run"], "Missing argument 'PROTOCOL'"),
        (["run", "standard", "--detector"], "'--detector' requires an argument"),
        (["run", "standard", "--detector", "rpd", "msp"], "extra argument(s) (msp)"),
        (["run", "standard", "--dry"], "Did you mean '--dry-run'"),
        (["report", "leaderboards"], "Missing option '--out'"),
        (["fit", "msp", "--out", "guard", "--seed", 0, "--seed", 1], "takes one --seed; got 2"),
        (["check", "msp", "--dataset", "a", "--dataset", "b"], "takes one --dataset; got 2"),
        (["list", "[bold]a[/red]:smile:"], "[bold]a[/red]:smile:"),
        (["list", "--plugin", "[bold]a[/red].py"], "[bold]a[/red].py"),
    ],
)
def test_invalid_arguments_print_one_plain_line(rpd, arguments, expected_message):
    status, stdout, stderr = rpd(*arguments)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert stderr.startswith("error: ")
    assert expected_message in stderr


def test_keyboard_interrupt_exits_with_130(rpd, monkeypatch):
    def raise_interrupt(kind):
        raise KeyboardInterrupt

    monkeypatch.setattr("rpd_plugin.registry.list_entries", raise_interrupt)
    status, stdout, stderr = rpd("list")
    assert (status, stdout) == (130, "")
    assert "Interrupted" in stderr


def test_broken_pipe_exits_with_141_and_no_traceback():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        process = subprocess.run(
            [sys.executable, *MODULE_ARGUMENTS, "list"], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("command", ["list", "--help"])
@pytest.mark.parametrize(
    ("redirection", "message"), [(">/dev/full", "No space left"), (">&-", "stdout is closed")]
)
def test_unwritable_stdout_gives_one_message(command, redirection, message):
    process = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, *MODULE_ARGUMENTS, command],
        capture_output=True,
        text=True,
    )
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert message in process.stderr


@pytest.mark.parametrize("command", ["list", "unknown"])
def test_main_restores_global_state(command, caplog, monkeypatch):
    logger = logging.getLogger("rpd_plugin")
    caplog.set_level(logging.ERROR, logger.name)
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", "replace"))
    original_handlers = list(logger.handlers)
    original_excepthook = sys.excepthook
    cli.main([command])
    assert (logger.level, logger.propagate) == (logging.ERROR, False)
    assert logger.handlers == original_handlers
    assert (sys.stdout.encoding, sys.stdout.errors) == ("ascii", "replace")
    assert sys.excepthook is original_excepthook

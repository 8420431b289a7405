"""The HTML report and its figures."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from synthetic_results import UNSAFE_LABEL

from rpd_plugin import UsageError, report


def test_report_contains_every_figure(rpd, run):
    run(attacks="mifgsm", detectors=["rpd", "msp"], example=True, out="runs/1.json")
    run("latency", detectors="padding", out="runs/0.json")  # times none of the ranked detectors
    run("latency", detectors="msp", out="runs/2.json")
    run("worst_case", attacks="pgd 10", train_attacks="patch", detectors="msp", out="runs/3.json")
    run("adaptive_attack", detectors="msp", test=4, out="runs/4.json")
    assert rpd("report", "runs", "--out", "page.html")[0] == 0
    rendered = {file.stem.rpartition("toy-")[2] for file in Path("page-figures").glob("*.pdf")}
    assert rendered == {
        "auc",
        "roc",
        "scores",
        "cost",
        "cells",
        "evasion",
        "prompt-graph",
        "example",
    }
    page = Path("page.html").read_text("utf-8")
    assert page.count("<img") == 8 and not re.search(r'(src|href)="(?!data:|#)', page)


def test_report_keeps_existing_files(rpd, make_results):
    make_results({"a": 1.0}, table_layout="worst_case").save("a.json")
    Path("out/page-figures").mkdir(parents=True)
    user_files = [Path("out/page.html"), Path("out/page-figures/1-cross_attack-toy-cells.svg")]
    for file in user_files:
        file.write_text("user data")
    for _ in range(2):
        assert rpd("report", "a.json", "--out", "out/page.html")[0] == 0
    assert all(file.read_text("utf-8").startswith("<") for file in user_files)
    assert [file.read_text() for file in Path("out").rglob("*.old-*")] == ["user data"] * 2


def test_edited_example_gives_one_message(rpd, make_results):
    results = make_results({"a": 1.0}, table_layout="worst_case")
    results.example = {"prompts": 3}
    status, _, stderr = rpd("report", results.save("a.json"), "--out", "page.html")
    assert (status, len(stderr.splitlines())) == (2, 1) and "example is invalid" in stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no Chromium")
def test_page_sorts_tables_and_fits_narrow_viewport(rpd, make_results, tmp_path):
    make_results({"b": 2.0, UNSAFE_LABEL: 1.0, "c": 3.0}).save("a.json")
    rpd("report", "a.json", "--out", "page.html")
    script = """<script>onload = () => {
        document.querySelectorAll("th button")[2].click();
        const names = [...document.querySelectorAll("td:nth-child(2)")].map(td => td.textContent);
        const loaded = [...document.images].every(image => image.naturalWidth > 0);
        const fits = document.documentElement.scrollWidth <= innerWidth;
        const payload = encodeURIComponent(JSON.stringify([names, loaded, fits]));
        document.body.textContent = `@${payload}@`;
    }</script>"""
    Path("probed.html").write_text(Path("page.html").read_text("utf-8") + script, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run "
    flags += "--disable-background-networking --disable-component-update --disable-sync"
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags.split(),
        *root_flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=390,800",
        "--dump-dom",
    ]
    dom = subprocess.run(
        [*command, (tmp_path / "probed.html").as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    names, rendered, fits = json.loads(unquote(dom.split("@")[-2]))
    assert [name for name in names if name in ("b", "c", UNSAFE_LABEL)] == [UNSAFE_LABEL, "b", "c"]
    assert rendered and fits


def test_report_function_writes_the_page_that_the_command_writes(make_results, rpd):
    results = make_results({"a": 1.0, "b": 2.0})
    page = report(results, out="python/page.html", reference="a")
    assert rpd("report", results.save("a.json"), "--out", "page.html", "--reference", "a")[0] == 0
    assert "Paired difference" in page.read_text() and list(Path("python/page-figures").iterdir())
    assert page.read_bytes() == Path("page.html").read_bytes()


@pytest.mark.parametrize(("results", "message"), [((), "got none"), ([["a.json"]], "got a list")])
def test_report_function_rejects_invalid_results(results, message):
    with pytest.raises(UsageError, match=message):
        report(*results, out="page.html")
    assert not Path("page.html").exists()


def test_several_processes_write_the_same_report(make_results):
    runs = [make_results({"one": 1.0}, dataset=f"data{index}") for index in range(8)]
    serial = report(*runs, out="serial/page.html")
    parallel = report(*runs, out="parallel/page.html", max_processes=2)
    assert parallel.read_bytes() == serial.read_bytes()
    assert (
        len(list(Path("parallel").rglob("*.pdf"))) == len(list(Path("serial").rglob("*.pdf"))) >= 8
    )

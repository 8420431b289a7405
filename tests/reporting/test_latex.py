"""Bold entries, alignment and labels of LaTeX tables."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT
from synthetic_results import UNSAFE_LABEL

from rpd_plugin import load_results, table
from rpd_plugin.reporting.tables import Table, render_tables
from rpd_plugin.results.schema import parse_row


def parse_bold_values(latex, label_column):
    """Return the bold numbers of each body row, by its label, for each table."""
    return [
        {
            line.split(" & ")[label_column]: re.findall(r"\\textbf\{(.*?)\}", line)
            for line in body.splitlines()
        }
        for body in re.findall(r"\\midrule\n(.*?)\\bottomrule", latex, re.DOTALL)
    ]


def test_ties_are_bold_and_controls_and_published_rows_do_not_compete(make_results):
    fields = {"dataset": "cifar10", "backbone": "ViT-B-32:openai"}
    results = make_results({"rpd": 0.0, "a": 1.0, "b": 1.0}, **fields)
    control = make_results({"c": 5.0}, control=True, **fields)
    (bold,) = parse_bold_values(table(results, control, format="latex"), 1)
    auroc, tpr = (f"{100 * results.rows[1][name]:.1f}" for name in ("auc", "tpr_at_5fpr"))
    assert "rpd, published" in bold
    assert {label: values for label, values in bold.items() if values} == {
        "a": [auroc, auroc, tpr],
        "b": [auroc, auroc, tpr],
    }


def test_worst_case_compares_auroc_across_columns_and_prefers_low_fpr(make_results):
    strong, weak = (
        make_results({label: shift}, table_layout="worst_case", false_alarms={"clean": fpr})
        for label, shift, fpr in (("strong", 3.0, 0.1), ("weak", 1.0, 0.02))
    )
    _, aurocs, fprs = parse_bold_values(table(strong, weak, format="latex"), 0)
    assert aurocs == {"mifgsm": [f"{100 * strong.rows[0]['auc']:.1f}"]}
    assert fprs == {"strong": [], "weak": ["2.0"]}


def test_nothing_is_bold_if_all_values_are_equal(make_results):
    assert "bold" not in table(make_results({"a": 1.0, "b": 1.0}), format="latex")


def test_lowest_latency_is_bold():
    results = load_results(ROOT / "leaderboards/latency-cifar10-ViT-B-32.json")
    first = results.rows[0]
    results.rows = [
        row
        for row in results.rows
        if (row.precision, row.batch_size) == (first.precision, first.batch_size)
    ]
    fastest = min((row for row in results.rows if not row.is_control), key=lambda r: r.ms_per_image)
    (bold,) = parse_bold_values(table(results, format="latex"), 0)
    assert f"{fastest['ms_per_image']:.2f}" in bold[fastest.detector_label.replace("_", r"\_")]


def test_unreliable_detector_is_not_bold():
    results = load_results(ROOT / "leaderboards/adaptive_attack-cifar10-ViT-B-32.json")
    row = next(row for row in results.rows if row.verdict and not row.is_control)
    results.rows = [
        parse_row(
            row | {"detector_label": label, "verdict": verdict, "undetected_success": success}
        )
        for label, verdict, success in (
            ("a", "unreliable", 0.125),
            ("b", "partly broken", 0.25),
            ("c", "partly broken", 0.5),
        )
    ]
    bold = parse_bold_values(table(results, format="latex"), 1)[0]
    assert bold["a"] == [] and "25.0" in bold["b"] and "50.0" not in bold["c"]


def test_numbers_share_a_right_aligned_column():
    rows = [["a", "100.0 (99.9–100.0)", "5="], ["b", "7", "12"], ["c", "n/a", "n/a"]]
    latex = render_tables([Table("t", ["x", "y", "z"], rows)], "latex")
    assert r"\begin{tabular}{l r@{}l r}" in latex
    assert (
        r"a & 100.0 & ~(99.9--100.0) & 5\rlap{=} \\" in latex
        and r"b & 7\phantom{.0} &  & 12" in latex
    )
    assert r"c & \multicolumn{2}{c}{n/a} & n/a" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_latex_compiles_with_unique_labels(make_results):
    unsafe = make_results({UNSAFE_LABEL: 1.0, "b": 2.0}, seeds=(0, 1), dataset=UNSAFE_LABEL)
    paper = make_results({"a": 1.0, "b": 2.0}, table_layout="paper_table")
    latency = ROOT / "leaderboards/latency-cifar10-ViT-B-32.json"  # a second table with its title
    files = (ROOT / "leaderboards").glob("*-cifar10-ViT-B-32.json")
    body = table(unsafe, paper, *files, latency, format="latex", reference="b")
    labels = re.findall(r"\\label\{(.*)\}", body)
    assert len(set(labels)) == body.count(r"\begin{table}")
    assert "tab:cross-attack-on-cifar10-vit-b-32-openai" in labels
    packages = r"\documentclass{article}\usepackage{booktabs,adjustbox}"
    Path("paper.tex").write_text(rf"{packages}\begin{{document}}{body}\end{{document}}", "utf-8")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stdout[-1000:]

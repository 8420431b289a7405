"""No edit to a plugin's inputs leaves a run with the earlier result."""

from pathlib import Path

import pytest
from support import write_plugin

PLUGIN_TEMPLATE = """
import sys
from dataclasses import dataclass
from pathlib import Path
from rpd_plugin import Attack, Target

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
lazy import shared

def read_sign(source):
    return int({expression})

@register("signed")
class Signed(Detector):
    version = {version}

    def __init__(self, source=None):
        self.sign = read_sign(source)

    def score(self, batch):
        return self.sign * batch.images.diff(n=2).square().mean(dim=(1, 2, 3))

@register("signed_steps")
@dataclass(frozen=True)
class SignedSteps(Attack):
    version = {version}
    source: object = None

    def perturb(self, target):
        images = target.images.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(target.loss(images).sum(), images)
        return target.images + max(0, read_sign(self.source)) * self.eps * gradient.sign()
"""


@pytest.mark.parametrize(
    ("version", "file", "expression", "option"),
    [
        (None, "plugin/tables/sign.txt", "(HERE / 'tables' / 'sign.txt').read_text()", None),
        (None, "sign.txt", "Path('sign.txt').read_text()", None),
        *(
            (version, *case)
            for version in (None, 1)
            for case in [
                ("tables/sign.txt", "Path(source, 'sign.txt').read_text()", "tables"),
                ("sign.txt", "Path(source[0]).read_text()", ["sign.txt"]),
                ("shared.py", "shared.SIGN", None),
            ]
        ),
    ],
)
def test_edit_changes_scores_and_attacks(run, version, file, expression, option):
    for directory in ("plugin/tables", "tables"):
        Path(directory).mkdir(parents=True)
    source = PLUGIN_TEMPLATE.format(version=version, expression=expression)
    plugin, results = write_plugin(Path("plugin"), source), []
    for sign in (1, -1):
        Path(file).write_text(f"SIGN = {sign}" if file.endswith(".py") else str(sign))
        rows = run(
            plugins=plugin,
            detectors=[{"name": "signed", "source": option}],
            attacks=["fgsm", {"name": "signed_steps", "source": option}],
        ).rows
        results.append({row["attack"]: row for row in rows if row["detector"] == "signed"})
    before, after = results
    assert before["fgsm"]["auc"] == pytest.approx(1 - after["fgsm"]["auc"])
    assert before["fgsm"]["auc"] > 0.9
    assert (before["signed_steps"]["status"], after["signed_steps"]["status"]) == (
        "ok",
        "undefined",
    )


def test_error_row_has_the_traceback_into_the_plugin(run, tmp_path):
    Path("utils.py").write_text("def divide():\n    return 1 / 0")
    source = """import utils
@register("broken")
class Broken(Detector):
    def score(self, batch):
        return utils.divide()"""
    plugin = write_plugin(tmp_path, source)
    row = run(plugins=plugin, detectors=["broken", "msp"], attacks="fgsm").rows[0]
    assert row["reason"] == (
        "the detector broken failed: ZeroDivisionError: division by zero "
        "(at mine.py:7 in score > utils.py:2 in divide)"
    )


def test_stored_state_is_restored_with_the_class_of_its_own_plugin(run, tmp_path):
    detector = """
import utils

@register("{name}")
class WithHead(Detector):
    def fit(self, train, val):
        self.head = utils.Head()

    def score(self, batch):
        return self.head(batch.images.diff(n=2).square().mean(dim=(1, 2, 3)))
"""
    head = "import torch\nclass Head(torch.nn.Module):\n  def forward(self, x): return {sign} * x"
    plugins = []
    for name, sign in (("positive", 1), ("negative", -1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "utils.py").write_text(head.format(sign=sign))
        plugins.append(write_plugin(tmp_path / name, detector.format(name=name)))
    attacks = {"attacks": ["fgsm"], "train_attacks": ["fgsm"]}
    results = run(plugins=plugins, detectors=["positive", "negative"], **attacks)
    assert [row["auc"] for row in results.rows] == [1, 0]

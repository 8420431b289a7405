"""Commands reject an unknown name before they import torch."""

import inspect
import subprocess
import sys
from pathlib import Path

import open_clip
import pytest

from rpd_plugin import registry
from rpd_plugin.protocols.config import list_bundled_protocols

FILES = {
    "setting.yaml": "kind: standard\ndetectros: [msp]",
    "attack_option.yaml": "kind: standard\nattacks: [{name: transfer, stpes: 3}]",
    "sweep.yaml": "kind: standard\ndetectors: [{name: padding, sweep: {widht: [1, 2]}}]",
    "options.yaml": "widht: 3",
}


def run_without_torch(statement, *arguments):
    """Run `statement` in a new process, assert that it imports no torch, and return stderr."""
    script = f"import sys\n{statement}\nassert 'torch' not in sys.modules"
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    return process.stderr


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("run worst_cas", "Did you mean 'worst_case'"),
        ("run worst_cas --plugin mine.py", "Did you mean 'worst_case'"),
        ("run standard --detector rdp", "Did you mean 'rpd'"),
        ("run standard --attack fgms", "Did you mean 'fgsm'"),
        ("run cross_attack --train-attack fgms", "Did you mean 'fgsm'"),
        ("run standard --dataset cifra10", "Did you mean 'cifar10'"),
        ("run standard --dataset images/missing", "there is no dataset at images/missing"),
        ("run standard --backbone ViT-B-332:openai", "Did you mean 'ViT-B-32'"),
        ("run standard --size quik", "Did you mean 'quick'"),
        ("run standard --format latx", "Did you mean 'latex'"),
        ("run standard --detectr msp", "Did you mean '--detector'"),
        ("run setting.yaml", "Did you mean 'detectors'"),
        ("run attack_option.yaml", "Did you mean 'steps'"),
        ("run sweep.yaml", "Did you mean 'width'"),
        ("fit rdp --out guard", "Did you mean 'rpd'"),
        ("fit msp --out guard --train-attack fgms", "Did you mean 'fgsm'"),
        ("fit msp --out guard --dataset cifra10", "Did you mean 'cifar10'"),
        ("fit padding --out guard --options options.yaml", "Did you mean 'width'"),
        ("check rdp", "Did you mean 'rpd'"),
        ("check msp --backbone RN500:openai", "Did you mean 'RN50'"),
        ("check padding --options options.yaml", "Did you mean 'width'"),
    ],
)
def test_unknown_name_is_rejected_without_importing_torch(command, expected_message):
    for name, text in FILES.items():
        Path(name).write_text(text)
    statement = "from rpd_plugin.cli import main\nassert main() == 2"
    assert expected_message in run_without_torch(statement, *command.split())


def test_valid_names_are_accepted_without_importing_torch():
    Path("data/images").mkdir(parents=True)
    Path("tiny.json").touch()
    backbones = [f"{architecture}:tag" for architecture in open_clip.list_models()]
    backbones += ["ViT-B/32:openai", "tiny.json:random", "hf-hub:org/repo", "transformers:org/repo"]
    cases = [(protocol, {}, None) for protocol in list_bundled_protocols()]
    cases += [
        ("standard", {"backbones": backbones, "datasets": ["images", "stl10"]}, None),
        ("worst_case", {"attacks": ["pgd 2", "saved.npz"], "train_attacks": ["cw quiet"]}, None),
        ("standard", {"detectors": ["mine"], "datasets": ["mine"]}, ["mine.py"]),
    ]
    run_without_torch(
        "from pathlib import Path\n"
        "from rpd_plugin.protocols.name_validation import validate_names\n"
        f"for case in {cases}: validate_names(*case, Path('data'))"
    )


@pytest.mark.parametrize("kind", ["detector", "attack"])
def test_parsed_option_names_equal_those_of_the_imported_classes(kind):
    names = [each.name for each in registry.list_entries(kind) if each.source_digest is None]
    assert len(names) > 10
    for name in names:
        parameters = inspect.signature(registry.get_entry(kind, name).cls).parameters
        assert registry.list_option_names(kind, name) == set(parameters), name

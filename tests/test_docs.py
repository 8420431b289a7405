"""The manual's commands and code run as written, with the tiny model in place of CLIP."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from support import CLASSES, ROOT, TINY_VIT, make_smooth_images, save_images, save_prepared_dataset
from tiny_transformers import create_encoder_pair, save_pair
from typer.main import get_command

import rpd_plugin
from rpd_plugin.cli.app import app
from rpd_plugin.models import loading, victim_loading
from rpd_plugin.models.open_clip.loading import BackboneName

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
GUIDE_NAMES = (
    "your-detector",
    "robustbench",
    "guards",
    "protocols",
    "packs",
    "attacks",
    "notebooks",
    "recipes",
    "tasks",
)
GUIDES = ["README.md", *(f"docs/{name}.md" for name in GUIDE_NAMES)]


def read_code_blocks(page):
    """Return the language and the code of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def parse_rpd_commands(code):
    """Yield the arguments of each `rpd` command in a shell block."""
    for line in code.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^rpd|-m rpd_plugin\.protocols) ([^>]*)", line):
            yield shlex.split(match[1], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    for language, code in read_code_blocks(page):
        for name, *arguments in parse_rpd_commands(code) if language == "sh" else ():
            assert get_command(app).commands[name].make_context(name, arguments).args == []
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.fixture
def example_workspace(tmp_path, classifier, monkeypatch):
    """Create small versions of the guides' data and models, and return the guides' variables."""
    images = make_smooth_images(130)
    labels = classifier(images).argmax(dim=1)
    save_prepared_dataset(tmp_path / "data" / "cifar10", images, labels, 30)
    for index, name in enumerate(CLASSES):
        save_images(tmp_path / "photos" / name, images[labels == index])
        save_images(tmp_path / "photos" / name, make_smooth_images(1, seed=9 + index), "bmp")
    for directory in ("uploads", "clean"):
        save_images(tmp_path / directory, make_smooth_images(30, seed=1), "jpg")
    save_pair(tmp_path / "facebook" / "dinov2-small", *create_encoder_pair())

    def load_named_classifier(source, classes, *_):
        outputs = [[CLASSES.index(class_name)] for class_name in classes]
        return victim_loading.ClassifierAdapter(classifier, None, outputs)

    tiny_name = BackboneName.parse(TINY_VIT)
    monkeypatch.setattr(BackboneName, "parse", lambda name: tiny_name)
    monkeypatch.setattr(loading, "_shared_backbones", {})
    monkeypatch.setattr(victim_loading, "_load_named_classifier", load_named_classifier)
    robustbench_eval = rpd_plugin.load_robustbench().eval
    monkeypatch.setattr(robustbench_eval, "load_clean_dataset", lambda *_: (images[:2], labels[:2]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return {"images": images[:30], "labels": labels[:30], "my_model": classifier}


@pytest.mark.parametrize("guide", GUIDES)
def test_guide_runs_as_written(guide, example_workspace, rpd):
    command_count = 0
    for language, code in read_code_blocks(ROOT / guide):
        if file_header := re.match(r"# (\S+\.\w+)\n", code):
            Path(file_header[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, example_workspace)
        elif language == "sh":
            for command in parse_rpd_commands(code):
                status, _, stderr = rpd(*command)
                assert status == 0, (command, stderr)
                command_count += 1
    assert command_count

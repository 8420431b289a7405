"""Plugin files, entry points and their source digests."""

import sys

import pytest
from support import (
    ENERGY_PLUGIN,
    write_plugin,
)

from rpd_plugin import UsageError, registry


def test_editing_a_plugin_changes_its_result(run, tmp_path):
    aucs = [
        run(attacks="mifgsm", detectors="energy", plugins=write_plugin(tmp_path, code)).rows[0][
            "auc"
        ]
        for code in (ENERGY_PLUGIN, ENERGY_PLUGIN.replace("-batch", "batch"))
    ]
    assert aucs[0] == pytest.approx(1 - aucs[1]) and aucs[0] != 0.5


@pytest.mark.parametrize(
    "line", ["lazy import late", "lazy from late import SIGN", "def sign():\n import late"]
)
def test_source_digest_covers_deferred_imports(tmp_path, monkeypatch, line):
    monkeypatch.syspath_prepend(tmp_path)
    file, digests = write_plugin(tmp_path, f"{line}\n{ENERGY_PLUGIN}"), []
    for sign in (1, -1, 1):
        (tmp_path / "late.py").write_text(f"SIGN = {sign}")
        registry.load_plugin(file)
        digests.append(registry.get_entry("detector", "energy").source_digest)
        assert "late" not in sys.modules
    assert digests[0] == digests[2] != digests[1]


def test_source_digest_covers_sibling_package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kit" / "parts").mkdir(parents=True)
    file, digests = (
        write_plugin(tmp_path, f"lazy from kit.parts import late\n{ENERGY_PLUGIN}"),
        set(),
    )
    for sign in (1, -1):
        (tmp_path / "kit" / "parts" / "late.py").write_text(f"SIGN = {sign}")
        registry.load_plugin(file)
        digests.add(registry.get_entry("detector", "energy").source_digest)
    assert len(digests) == 2


def test_duplicate_registry_name_is_rejected(run, tmp_path):
    with pytest.raises(UsageError, match="already taken"):
        run(plugins=write_plugin(tmp_path, ENERGY_PLUGIN.replace('"energy"', '"msp"')))


def test_entry_point_registers_detector(run, tmp_path, monkeypatch):
    write_plugin(tmp_path, ENERGY_PLUGIN, "installed_detector")
    (info := tmp_path / "installed_detector-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed_detector\nVersion: 1")
    (info / "entry_points.txt").write_text(
        "[rpd_plugin.detectors]\nenergy = installed_detector:Energy\nbad = absent:Bad"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert run(attacks="mifgsm", detectors="energy").rows[0]["status"] == "ok"
    with pytest.raises(UsageError, match="'bad' did not load"):
        run(detectors="bad")

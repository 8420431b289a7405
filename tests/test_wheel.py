"""An installed wheel finds its data."""

import os
import shutil
import subprocess
import sys

from support import ROOT, TINY_VIT


def test_wheel_runs_outside_checkout(tmp_path, dataset):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests")
    )
    pack_directory = source / "leaderboards" / "packs"
    pack_directory.mkdir(exist_ok=True)
    (pack_directory / "test.rpdpack").write_bytes(b"content")
    subprocess.run(
        [sys.executable, "-m", "build", "-w", "-o", ".", source], check=True, capture_output=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["rpd_plugin"]
    script = f"""
import rpd_plugin, rpd_plugin._bundled
from rpd_plugin.cli import main
from rpd_plugin.protocols.leaderboard_defaults import list_committed_packs
assert "test.rpdpack" in [file.name for file in list_committed_packs()]
assert rpd_plugin._bundled.ROOT.is_relative_to({str(site)!r})
rpd_plugin.run("cross_attack", datasets={str(dataset)!r}, backbones={TINY_VIT!r}, out="a.json")
assert main(["table", "a.json", "leaderboards"]) == main(["report", "a.json", "--out=a.html"]) == 0
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    assert "geodetect_lid" in process.stdout and "rpd, published" in process.stdout

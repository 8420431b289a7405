"""Finds `baselines/`, `protocols/` and `leaderboards/`: here in a wheel, on top in a checkout."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent
ROOT = _HERE if (_HERE / "protocols").is_dir() else _HERE.parents[1]

__path__ = [str(ROOT)]  # so `rpd_plugin._bundled.baselines` imports in both layouts

"""The split sizes and attack packs of the committed leaderboards, for `--size leaderboard`."""

import logging
import re
from pathlib import Path

from rpd_plugin import _bundled
from rpd_plugin.protocols.config import ProtocolConfig
from rpd_plugin.results.io import load_results

logger = logging.getLogger(__name__)

LEADERBOARD_DIRECTORY = _bundled.ROOT / "leaderboards"


def list_committed_packs() -> list[Path]:
    """Return the committed attack packs, without the backups that a repeated export leaves."""
    files = sorted(LEADERBOARD_DIRECTORY.glob("packs/*.rpdpack"))
    return [file for file in files if not re.search(r"\.old-\d+$", file.stem)]


def find_committed_counts(config: ProtocolConfig) -> dict[str, int]:
    """Return `train`, `val` and `test` of the committed leaderboards that a run of `config` joins.

    The result is empty if there is no such leaderboard, or if several have different counts.
    """
    datasets = [each for each in config.datasets if isinstance(each, str)]
    counts = {
        (row.train_count, row.validation_count, row.test_count)
        for file in LEADERBOARD_DIRECTORY.glob("*.json")
        if any(file.name.startswith(f"{config.name}-{dataset}-") for dataset in datasets)
        for row in load_results(file).rows
        if row.dataset in datasets
        and row.backbone in config.backbones
        and row.victim == (config.victim or "zero-shot")
        and row.threat_model is config.threat_model
    }
    if len(counts) > 1:
        logger.warning(
            "The committed leaderboards of these datasets and backbones have different split "
            "sizes, so this run uses the protocol's. Run each separately to join it."
        )
    return (
        dict(zip(("train", "val", "test"), counts.pop(), strict=True)) if len(counts) == 1 else {}
    )

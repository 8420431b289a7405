"""The committed results in leaderboards/."""

import pytest
from support import ENERGY_PLUGIN, ROOT, write_plugin

from rpd_plugin import load_results, registry, table
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.execution.executor import execute_plans
from rpd_plugin.metrics.detection import compute_auroc
from rpd_plugin.protocols.base import get_attack_fields
from rpd_plugin.protocols.request import make_request
from rpd_plugin.reporting.layout_registry import build_leaderboards

LEADERBOARD_DIRECTORY = ROOT / "leaderboards"
RESULT_FILES = sorted(LEADERBOARD_DIRECTORY.glob("*.json"))


def test_readme_is_up_to_date():
    assert (LEADERBOARD_DIRECTORY / "README.md").read_text("utf-8") == table(*RESULT_FILES), (
        "see CONTRIBUTING.md"
    )


@pytest.mark.parametrize(
    "file",
    [*RESULT_FILES, ROOT / "tests" / "stored/format-1/result.json"],
    ids=lambda file: file.stem,
)
def test_auroc_matches_stored_scores(file):
    results = load_results(file)
    assert "|" in table(results)
    assert (file.parent == LEADERBOARD_DIRECTORY) == all(
        row["size"] != "quick" for row in results.rows
    )
    for board in build_leaderboards([results]):
        for row in board.rows:
            if row.get("auc") is not None:
                negatives, positives = board.get_negatives_and_positives(row)
                assert row["auc"] == compute_auroc(negatives.scores, positives.scores)


@pytest.mark.parametrize("file", RESULT_FILES, ids=lambda file: file.stem)
def test_detector_digests_are_current(file):
    """Otherwise a new run of the same detector version could not be ranked with it."""
    bundled = {entry.name for entry in registry.list_entries("detector")}
    rows = {row["detector_label"]: row for row in load_results(file).rows}
    for label, row in rows.items():
        if row["detector"] in bundled:
            assert row["detector_version"] is not None, label
            if (
                row["detector_version"]
                == registry.get_entry("detector", row["detector"]).cls.version
            ):
                spec = DetectorSpec.from_options(row["detector"], row["options"])
                assert spec.identity[:12] == row["detector_digest"], label


@pytest.mark.weights
def test_plugin_run_matches_committed_setup_digests(real_data, tmp_path):
    """The fields that `table` compares are known after planning, so no attack runs."""
    overrides = {"datasets": "cifar10", "detectors": "energy", "size": "leaderboard"}
    (protocol,) = make_request(
        "cross_attack", overrides, plugins=write_plugin(tmp_path, ENERGY_PLUGIN), data_dir=real_data
    ).create_protocols()
    encode_tasks = protocol.plan_tasks()[0]
    execute_plans([[[t for t in encode_tasks if t.image_set.split == "test"]]], print, list)
    committed = load_results(LEADERBOARD_DIRECTORY / "cross_attack-cifar10-ViT-B-32.json")
    committed_rows = {row.attack: row for row in committed.rows}
    assert {case.attack.name for case in protocol.cases} == set(committed_rows)
    for case in protocol.cases:
        planned = protocol._get_common_fields(case.fit) | get_attack_fields(case.attack)
        for name in ("setup_digest", "size", "train_digest", "attack_settings", "clean_accuracy"):
            assert planned[name] == getattr(committed_rows[case.attack.name], name)

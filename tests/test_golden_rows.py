"""Each kind of protocol reproduces its golden rows."""

import json

import pytest
from golden_rows import GOLDEN_FILE, RUNS, compute_rows

# Another CPU's rounding can flip a gradient's sign in one pixel, and so reorder two close scores.
MAX_MISMATCH_FRACTION = 0.03


@pytest.mark.parametrize("protocol", RUNS)
def test_protocol_reproduces_golden_rows(protocol, tmp_path):
    expected_rows = json.loads(GOLDEN_FILE.read_text())[protocol]
    rows = compute_rows(protocol, tmp_path)
    assert len(rows) == len(expected_rows)
    value_count, mismatches = 0, []
    for row, expected_row in zip(rows, expected_rows, strict=True):
        for name, expected in expected_row.items():
            location = row["detector_label"], row.get("attack_label"), name
            if not isinstance(expected, float):
                assert row[name] == expected, location
            elif row["detector"] != "random":  # its score is a hash, which one pixel changes
                value_count += 1
                tolerance = 0.02 if name == "threshold" else 2e-3
                if row[name] != pytest.approx(expected, rel=tolerance, abs=1e-4):
                    mismatches.append(location)
                if name == "auc":
                    assert row[name] == pytest.approx(expected, abs=0.03), location
    assert len(mismatches) <= MAX_MISMATCH_FRACTION * value_count, mismatches

"""A script that compares the cost of `worst_case` in this checkout and in commit c1355bf.

git worktree add OTHER_CHECKOUT c1355bf
python tests/measure_worst_case.py OTHER_CHECKOUT [KEY=VALUE...]

Each checkout runs in its own process, on a CPU, in float32, from an empty cache and with no attack
pack. A KEY=VALUE pair overrides a setting, as in `test=25`. The attack success rates and median
margins are printed too, since a speedup counts only at equal strength.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

# The leaderboard's step counts on few images. Each split is one batch.
DEFAULT_SETTINGS = {
    "datasets": ["cifar10"],
    "size": "leaderboard",
    "train": 8,
    "val": 4,
    "test": 16,
    "precision": "exact",
    "device": "cpu",
}
# c1355bf has neither attack packs nor calibration images.
CURRENT_SETTINGS = {"packs": [], "calibration": 19}
CHILD_PROGRAM = """
import json, sys, time
import rpd_plugin

settings = json.loads(sys.argv[1])
start, cpu_start = time.monotonic(), time.process_time()
results = rpd_plugin.run("worst_case", **settings)
costs = {
    "seconds": time.monotonic() - start,
    "CPU seconds": time.process_time() - cpu_start,
    "encoder passes": results.provenance["encoder_passes"],
}
attacks = {
    row["attack_label"]: [row["attack_success"], row["median_margin"]] for row in results.rows
}
print(json.dumps({"costs": costs, "attacks": attacks}))
"""


def measure_checkout(checkout, settings):
    """Return the costs of one run, and each attack's success rate and median margin."""
    with tempfile.TemporaryDirectory() as cache_directory:
        arguments = json.dumps(settings | {"cache_dir": cache_directory})
        output = subprocess.check_output(
            [sys.executable, "-P", "-c", CHILD_PROGRAM, arguments],
            env=os.environ | {"PYTHONPATH": str(checkout.absolute())},
        )
    return json.loads(output.splitlines()[-1])


def format_strength(values):
    return " ".join("      -" if value is None else f"{value:7.3f}" for value in values)


if __name__ == "__main__":
    other_checkout = Path(sys.argv[1])
    if not (other_checkout / "rpd_plugin").is_dir():
        sys.exit(f"OTHER_CHECKOUT must contain rpd_plugin/; got {other_checkout}.")
    overrides = dict(argument.split("=", 1) for argument in sys.argv[2:])
    settings = DEFAULT_SETTINGS | {key: yaml.safe_load(text) for key, text in overrides.items()}
    other = measure_checkout(other_checkout, settings)
    current = measure_checkout(Path(__file__).parents[1], CURRENT_SETTINGS | settings)
    print(f"{'':16} {'c1355bf':>15} {'this checkout':>15}")
    for name, cost in current["costs"].items():
        other_cost = other["costs"][name]
        print(f"{name:16} {other_cost:15.0f} {cost:15.0f} {other_cost / cost:6.2f}×")
    print(f"{'':16} {'success  margin':>15} {'success  margin':>15}")
    for label, values in current["attacks"].items():
        print(f"{label:16} {format_strength(other['attacks'][label])} {format_strength(values)}")

"""A script that compares the adaptive ensemble in low precision with the ensemble in float32.

python tests/measure_adaptive_precision.py run exact|null|low|bf16|fp16|fp8 OUTPUT_FILE
python tests/measure_adaptive_precision.py compare EXACT_FILE OTHER_FILE...

`null` is float32 with another attack seed. With INT8_WEIGHT_BITS set, `low` is emulated int8.
"""

import sys
import tempfile

import emulated_int8  # noqa: F401

import rpd_plugin
from rpd_plugin.attacks.adaptive.attack_state import AttackState
from rpd_plugin.execution import adaptive_stage
from rpd_plugin.protocols.precision_comparison import estimate_rate_difference
from rpd_plugin.reporting.formatting import format_interval
from rpd_plugin.utils.precision import PrecisionPolicy

TOLERANCE = 0.03  # the equivalence margin of the undetected success rate
SETTINGS = {
    "datasets": ["cifar10"],
    "size": "leaderboard",
    "detectors": ["rpd", "geodetect_knn"],
    "attacks": ["ensemble"],
    "eps": "2/255",
    "curve": ["1/255"],
    "test": 150,
    "precision": "exact",  # of the training attack, so that every variant has the same detectors
}


def run_variant(variant, output_file):
    if variant not in ("exact", "null"):
        adaptive_stage.AdaptiveStage.get_precision = lambda self, spec: (
            self.context.backbone.select_precision(PrecisionPolicy(variant))
        )
    if variant == "null":
        adaptive_stage.AttackState = lambda *arguments: AttackState(*arguments[:-1], seed=1)
    with tempfile.TemporaryDirectory() as cache_directory:
        rpd_plugin.run("adaptive_attack", cache_dir=cache_directory, out=output_file, **SETTINGS)


def compare_results(float32_file, *other_files):
    float32 = rpd_plugin.load_results(float32_file)
    for results in map(rpd_plugin.load_results, other_files):
        for row, float32_row in zip(results.rows, float32.rows, strict=True):
            assert row.threshold == float32_row.threshold
            is_evaded = results.scores[row.evaded_score_id].scores > 0
            expected = float32.scores[float32_row.evaded_score_id].scores > 0
            difference = estimate_rate_difference(is_evaded, expected)
            is_equivalent = max(-difference.low, difference.high) <= TOLERANCE
            print(
                f"{row.precision}, {row.detector}, {255 * row.eps:.0f}/255: {is_evaded.sum()} "
                f"against {expected.sum()} of {len(expected)}, "
                f"{format_interval(*difference, signed=True)}, equivalent: {is_equivalent}"
            )


if __name__ == "__main__":
    {"run": run_variant, "compare": compare_results}[sys.argv[1]](*sys.argv[2:])

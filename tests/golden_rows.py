"""One small run of each kind of protocol. `python tests/golden_rows.py` rewrites the rows."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import rpd_plugin
from rpd_plugin import Dataset, LabelledImages

STORED = Path(__file__).parent / "stored"
GOLDEN_FILE = Path(__file__).parent / "golden" / "rows.json"
SMALL_BACKBONE = f"{STORED / 'small-vit.json'}:{STORED / 'small-vit.safetensors'}"
CLASSES = ["cat", "dog", "ship", "tree", "house"]
SPLIT_SIZES = {"train": 30, "val": 20, "test": 30, "eps": "10/255"}
WORST_CASE_ATTACKS = ["pgd 10", "fgsm 10", "pgd_l2", "low_frequency", "patch"]
RUNS = {
    "cross_attack": SPLIT_SIZES,
    "standard": SPLIT_SIZES | {"attacks": ["pgd", "flow"], "detectors": ["msp", "linear_probe"]},
    "worst_case": SPLIT_SIZES
    | {
        "attacks": WORST_CASE_ATTACKS,
        "train_attacks": WORST_CASE_ATTACKS,
        "detectors": ["padding", "noise_drift", "feature_squeezing", "layer_mahalanobis"],
    },
    "adaptive_attack": SPLIT_SIZES
    | {
        "attacks": ["ensemble", "joint_pgd", "pgd", "cw"],
        "detectors": ["geodetect_knn", "padding"],
        "curve": ["2/255"],
        "steps": 6,
        "queries": 6,
    },
    "ablation": SPLIT_SIZES | {"detectors": ["category", "full"]},
    "latency": SPLIT_SIZES | {"detectors": ["msp", "padding"]},
    "paper_table1": {"attacks": ["pgd", "mifgsm"], "detectors": ["msp"], "seeds": [0]},
}
# Paths, digests and timings, which differ between machines.
VOLATILE_FIELDS = ("backbone", "setup", "detector_digest", "train_digest", "ms_per_image")
SCORE_ID_FIELDS = ("negatives", "positives", "evaded", "passes_to_evade", "images")


def make_dataset():
    """Return 160 smooth 16 px images with the labels that the small backbone predicts."""
    arrays = np.load(STORED / "images.npz")
    train, test = (
        LabelledImages(arrays["images"][rows], arrays["labels"][rows])
        for rows in (slice(60, None), slice(60))
    )
    return Dataset(CLASSES, train, test)


def compute_rows(protocol, cache_directory):
    """Run `protocol` and return its rows, without the volatile and the null fields."""
    results = rpd_plugin.run(
        protocol,
        datasets=[make_dataset()],
        backbones=[SMALL_BACKBONE],
        device="cpu",
        cache_dir=cache_directory,
        **RUNS[protocol],
    )
    return [
        {
            name: value
            for name, value in row.items()
            if value is not None and not name.startswith(VOLATILE_FIELDS + SCORE_ID_FIELDS)
        }
        for row in json.loads(rpd_plugin.table(results, format="json"))["rows"]
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        sections = [
            f'"{protocol}": [\n' + ",\n".join(map(json.dumps, compute_rows(protocol, directory)))
            for protocol in RUNS
        ]
    GOLDEN_FILE.write_text("{\n" + "\n],\n".join(sections) + "\n]\n}\n")

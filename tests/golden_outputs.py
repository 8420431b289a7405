"""The output of every versioned component on the small stored backbone.

`python tests/golden_outputs.py` records the components that are new or whose version was raised.
It never replaces an output under an unchanged version.
"""

import json
from functools import cache
from pathlib import Path

import torch
from golden_rows import CLASSES, SMALL_BACKBONE
from support import PerturbedSplit, make_smooth_images

from rpd_plugin import Batch, load_classifier, registry, run_attack, transforms
from rpd_plugin.detectors.lifecycle import fit_detector, score_batch
from rpd_plugin.detectors.spec import DetectorSpec
from rpd_plugin.models.model_set import ModelSet

GOLDEN_FILE = Path(__file__).parent / "golden" / "outputs.json"
ITERATIVE_ATTACKS = ("pgd", "mifgsm", "pgd_l2", "cw", "flow", "low_frequency", "patch")
# Few iterations, since signed steps and long training amplify the rounding of different CPUs.
OPTIONS = {
    "view_and_texture": {"steps": 10},
    "autoattack": {"iterations": 3, "queries": 3},
    "autoattack_l2": {"iterations": 3, "queries": 3},
    **{name: {"steps": 3} for name in ITERATIVE_ATTACKS},
}
# One reads its images from a file; the other is `mifgsm` on a surrogate. Both need a protocol.
PROTOCOL_ONLY_ATTACKS = ("brought", "transfer")


def get_component_classes():
    """Return each versioned class by "kind/name"."""
    classes = {
        f"{kind}/{entry.name}": registry.get_entry(kind, entry.name).cls
        for kind in ("detector", "attack")
        for entry in registry.list_entries(kind)
        if entry.module.startswith("rpd_plugin.") and entry.name not in PROTOCOL_ONLY_ATTACKS
    }
    return classes | {f"transform/{c.__name__}": c for c in transforms.Transform.__subclasses__()}


@cache
def load_small_classifier():
    return load_classifier(SMALL_BACKBONE, CLASSES, device="cpu")


def compute_output(key):
    """Return a few numbers that summarize the output of the component "kind/name"."""
    kind, name = key.split("/")
    classifier, images = load_small_classifier(), make_smooth_images(4, seed=3)
    if kind == "detector":
        models, spec = (
            ModelSet(classifier.backbone, classifier),
            DetectorSpec.from_options(name, OPTIONS.get(name, {})),
        )
        splits = PerturbedSplit(models, 1), PerturbedSplit(models, 2)
        detector = fit_detector(spec, models.backbone, *splits, 0)
        return score_batch(name, detector, Batch(images, models)).tolist()
    if kind == "attack":
        labels = classifier(images).argmax(dim=1)
        attacked = run_attack(name, classifier, images, labels, **OPTIONS.get(name, {})).images
        return summarize_images(attacked - images)
    transform = get_component_classes()[key]
    return summarize_images((transform(9, 11) if name == "Resize" else transform())(images))


def summarize_images(images):
    """Return the norm of `images` and their projections on three fixed directions."""
    values = images.flatten().double()
    directions = (
        torch.arange(len(values)).double() ** 2 * torch.tensor([[0.1], [0.7], [1.3]])
    ).sin()
    return [values.norm().item(), *(directions @ values).tolist()]


if __name__ == "__main__":
    torch.set_num_threads(1)
    recorded = json.loads(GOLDEN_FILE.read_text())
    lines = []
    for key, component_class in get_component_classes().items():
        record = recorded.get(key)
        if record is None or record["version"] < component_class.version:
            record = {"version": component_class.version, "output": compute_output(key)}
        lines.append(f'"{key}": {json.dumps(record)}')
    GOLDEN_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Tiny models and synthetic images that the tests share."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from rpd_plugin import Batch, Split
from rpd_plugin.detectors.base import AdversarialPair

ROOT = Path(__file__).parents[1]
TINY_VIT, TINY_RESNET, WIDE_VIT = (
    f"{ROOT / 'tests' / 'architectures' / name}.json:random"
    for name in ("tiny-vit", "tiny-resnet", "wide-vit")
)
CLASSES = ["cat", "dog", "ship", "tree", "house"]
CPU = torch.device("cpu")

ENERGY_PLUGIN = '''
import torch
from rpd_plugin import Batch, Detector, register

@register("energy")
class Energy(Detector):
    """Negative log-sum-exp of the class logits."""

    def score(self, batch: Batch) -> torch.Tensor:
        return -batch.logits.logsumexp(dim=1)
'''


def make_smooth_images(count, side=16, seed=0):
    """N×3×H×W, on 8-bit levels and away from black and white."""
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    images = F.interpolate(0.3 + 0.4 * coarse, side, mode="bilinear", align_corners=True)
    return (images * 255).round() / 255


def to_uint8_arrays(images):
    return (images * 255).round().byte().permute(0, 2, 3, 1).numpy()


def save_images(directory, images, suffix="png"):
    directory.mkdir(parents=True, exist_ok=True)
    files = [directory / f"{index:03}.{suffix}" for index in range(len(images))]
    for file, array in zip(files, to_uint8_arrays(images), strict=True):
        Image.fromarray(array).save(file)
    return files


def save_prepared_dataset(directory, images, labels, test_count, classes=CLASSES):
    directory.mkdir(parents=True)
    for name, rows in (("train", slice(test_count, None)), ("test", slice(test_count))):
        np.savez(
            directory / name, images=to_uint8_arrays(images[rows]), labels=np.asarray(labels[rows])
        )
    (directory / "classes.txt").write_text("\n".join(classes))
    return directory


def write_plugin(directory, body, name="mine"):
    """Write `body` after the usual imports, and return the file."""
    file = directory / f"{name}.py"
    file.write_text(f"import torch\nfrom rpd_plugin import Batch, Detector, register\n{body}")
    return file


class LinearClassifier(nn.Module):
    """Two classes: the margin of the first is w · x + b. Every attack's optimum on it is known."""

    def __init__(self, weights, bias):
        super().__init__()
        self.register_buffer("weights", weights)
        self.bias = bias

    def forward(self, images):
        margin = (images * self.weights).sum(dim=(1, 2, 3)) + self.bias
        return torch.stack([margin, -margin], dim=1) / 2


class PerturbedSplit(Split):
    """Its attack adds `change(shape, seed)`, or else plain noise."""

    def __init__(self, models, seed, change=None):
        images = make_smooth_images(30, seed=seed)
        noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed)) / 10
        attacked = images + (change(images.shape, seed) if change else noise)
        self.clean_batch, self.attacked_batch = (
            Batch(images, models),
            Batch(attacked.clamp(0, 1), models),
        )

    def clean(self):
        return iter([self.clean_batch])

    def harmless(self):
        return iter([])

    def pairs(self):
        return iter(
            [
                AdversarialPair(
                    self.clean_batch,
                    self.attacked_batch,
                    self.clean_batch.logits.argmax(dim=1),
                    "noise",
                )
            ]
        )


def list_cache_entries(cache, kind):
    """Return the modification time of each cache entry of `kind`, by path."""
    return {file: file.stat().st_mtime_ns for file in Path(cache).rglob(f"{kind}-*.rpd")}

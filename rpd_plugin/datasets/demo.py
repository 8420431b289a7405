"""The demonstration dataset `sample`."""

from pathlib import Path

import numpy as np
from PIL import Image
lazy from skimage import data
lazy from sklearn.datasets import load_sample_image

from rpd_plugin.datasets.base import Dataset, LabelledImages
from rpd_plugin.registry import register

_CROPS_PER_CLASS = 70


@register("sample")
class DemoDataset(Dataset):
    """A demonstration dataset that needs no download: 32 px crops of ten photographs."""

    note = (
        "The sample dataset is a demonstration: its splits are crops of the same ten photographs."
    )

    @classmethod
    def load(cls, data_dir: Path) -> Dataset:
        """Return deterministic random square crops. `data_dir` is not used."""
        photographs = _load_photographs()
        generator = np.random.default_rng(0)
        images = []
        for photograph in map(Image.fromarray, photographs.values()):
            for _ in range(_CROPS_PER_CLASS):
                side = int(min(photograph.size) * generator.uniform(0.6, 1.0))
                left, top = (
                    int(generator.integers(length - side + 1)) for length in photograph.size
                )
                crop_box = (left, top, left + side, top + side)
                images.append(
                    np.asarray(photograph.resize((32, 32), Image.Resampling.BICUBIC, crop_box))
                )
        labels = np.arange(len(photographs)).repeat(_CROPS_PER_CLASS)
        return cls(list(photographs), LabelledImages(np.stack(images), labels))


def _load_photographs() -> dict[str, np.ndarray]:
    """Return, by class name, photographs that scikit-image and scikit-learn ship and credit."""
    return {
        "astronaut": data.astronaut(),
        "cat": data.chelsea(),
        "cup of coffee": data.coffee(),
        "rocket": data.rocket(),
        "motorcycle": data.stereo_motorcycle()[0],
        "deep field of galaxies": data.hubble_deep_field(),
        "retina": data.retina(),
        "tissue under a microscope": data.immunohistochemistry(),
        "temple": load_sample_image("china.jpg"),
        "flower": load_sample_image("flower.jpg"),
    }

"""RobustBench's subset of the ImageNet validation set."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rpd_plugin.datasets.base import Dataset, LabelledImages
from rpd_plugin.datasets.image_sources import ImageSequence
from rpd_plugin.datasets.wordnet import get_imagenet_class_names
from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.integrations.robustbench import get_imagenet_transform, load_robustbench
from rpd_plugin.registry import register


@register("imagenet")
class ImageNet(Dataset):
    """RobustBench's 5,000 ImageNet validation images, from `val/` in the data directory."""

    attack_defaults: ClassVar[dict[str, Any]] = {"eps": 4 / 255, "steps": 20}

    @classmethod
    def load(cls, data_dir: Path) -> Dataset:
        """Return the images in `imagenet/val` or `val` below `data_dir`, cropped to 224 px."""
        return cls.load_for_victim(data_dir, None)

    @classmethod
    def load_for_victim(cls, data_dir: Path, victim: Any) -> Dataset:
        """Return the images, resized and cropped as RobustBench does for `victim`."""
        robustbench_data = load_robustbench().data
        val_directory = data_dir / "imagenet" / "val"
        if not val_directory.is_dir():
            val_directory = data_dir / "val"
        transform = get_imagenet_transform(victim)
        try:  # `load_imagenet` wraps this class, but holds all the images in memory as floats
            subset = robustbench_data.CustomImageFolder(str(val_directory), transform)
        except (OSError, KeyError) as error:
            raise UsageError(
                f"ImageNet cannot be downloaded. Put its validation images in {val_directory}, "
                f"with a subdirectory for each class ({format_exception(error)})."
            ) from error
        paths = [Path(file_name) for file_name, _ in subset.samples]
        if missing_path := next((path for path in paths if not path.is_file()), None):
            raise UsageError(f"{missing_path}, one of RobustBench's 5,000 images, is missing.")
        images = ImageSequence(paths, partial(_read_cropped_image, subset))
        return cls(list(get_imagenet_class_names()), LabelledImages(images, subset.targets))


def _read_cropped_image(subset: Any, path: Path) -> np.ndarray:
    """Return the (H, W, 3) uint8 pixels of `path` as RobustBench's `subset` decodes them."""
    image = subset.transform(subset.loader(str(path)))
    return (image * 255).round().byte().permute(1, 2, 0).numpy()

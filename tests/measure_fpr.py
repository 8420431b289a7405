"""A script that measures a guard's false positive rate on resized and recompressed images.

python tests/measure_fpr.py GUARD FILE...
"""

import io
import sys

from PIL import Image

from rpd_plugin import load_guard
from rpd_plugin.metrics.bootstrap import compute_wilson_interval


def compress_jpeg(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def rescale_image(image, factor):
    return image.resize([round(side * factor) for side in image.size], Image.Resampling.BICUBIC)


TRANSFORMS = {
    "unchanged": lambda image: image,
    "JPEG, quality 75": lambda image: compress_jpeg(image, 75),
    "JPEG, quality 30": lambda image: compress_jpeg(image, 30),
    "twice the size": lambda image: rescale_image(image, 2),
    "half the size": lambda image: rescale_image(image, 1 / 2),
    "a quarter of the size": lambda image: rescale_image(image, 1 / 4),
}

if __name__ == "__main__":
    guard = load_guard(sys.argv[1])
    files = sys.argv[2:]
    for name, transform in TRANSFORMS.items():
        flagged_count = int(
            guard.predict(transform(Image.open(file)) for file in files).flagged.sum()
        )
        low, high = compute_wilson_interval(flagged_count, len(files))
        print(f"{name}: {flagged_count} of {len(files)} ({low:.1%} to {high:.1%})", flush=True)

"""Writes the ensemble's adversarial images as lossless PNG files."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from rpd_plugin.execution.pipeline import Pipeline
from rpd_plugin.execution.specs import AdaptiveAttackSpec
from rpd_plugin.utils.atomic_io import sanitize_file_name, write_atomically


def export_ensemble_images(pipeline: Pipeline, spec: AdaptiveAttackSpec, root: Path) -> None:
    """Write each lowest-scoring misclassified image, its clean source, and `index.json`.

    They go into `root/DATASET/BACKBONE/seed-N/DETECTOR/`.
    """
    context, threshold = pipeline.context, pipeline.adaptive.load_threshold(spec)
    names = (
        Path(context.dataset_name).name,
        context.spec.backbone,
        f"seed-{context.spec.seed}",
        spec.fit.detector.label,
    )
    output_directory, records = root.joinpath(*map(sanitize_file_name, names)), []
    for shard in context.shards["test"]:
        if (result := pipeline.adaptive.load(spec, shard)) is None:
            continue
        classification = pipeline.features.load_classification(shard)
        clean_pixels, adversarial_pixels = (
            shard.load_pixels(),
            pipeline.adaptive.load_pixels(spec, shard),
        )
        for index, row in enumerate(classification.get_correct_rows()):
            if np.isnan(score := float(result.scores[index, -1])):
                continue
            prefix = shard.split_indices[row]
            _write_png(output_directory / f"{prefix}-clean.png", clean_pixels[row])
            _write_png(output_directory / f"{prefix}-adversarial.png", adversarial_pixels[index])
            records.append(
                {
                    "clean": f"{prefix}-clean.png",
                    "adversarial": f"{prefix}-adversarial.png",
                    "class": context.dataset.classes[int(classification.labels[row])],
                    "score": score,
                    "flagged": score > threshold,
                }
            )
    content = {"eps": spec.settings.budgets[-1], "threshold": threshold, "images": records}
    write_atomically(output_directory / "index.json", json.dumps(content, indent=1).encode())


def _write_png(file: Path, pixels: np.ndarray) -> None:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    write_atomically(file, buffer.getvalue())

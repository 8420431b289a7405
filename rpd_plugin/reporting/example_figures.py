"""Figures of the clean and adversarial image pair that `run --example` stores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rpd_plugin.reporting.style import (
    CLASS_LABELS,
    CaptionedFigure,
    add_legend,
    create_figure,
    get_color,
    get_marker,
)


def draw_example_figures(example: dict[str, Any]) -> Iterator[CaptionedFigure]:
    """Yield the prompt graph and the response profile of `Results.example`."""
    yield _draw_prompt_graph(example)
    yield _draw_response_profile(example)


def _draw_prompt_graph(example: dict[str, Any]) -> CaptionedFigure:
    """Draw the prompts on a circle, grouped by category, with the edges of their graph."""
    categories = example["prompts"]
    prompts = [prompt for group in categories.values() for prompt in group]
    category_indices = np.repeat(range(len(categories)), list(map(len, categories.values())))
    # Adding the category index leaves a gap after each category.
    positions = np.arange(len(prompts)) + category_indices
    angles = positions * (2 * np.pi / (len(prompts) + len(categories)))
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    figure = create_figure(7.2)
    axes = figure.subplots()
    for edge in example["links"]:
        axes.plot(*points[edge].T, color="0.5", linewidth=0.3, alpha=0.6)
    for index, category in enumerate(categories):
        x, y = points[category_indices == index].T
        axes.plot(x, y, get_marker(index), color=get_color(index), label=category, markersize=6)
    texts = _remove_common_prefix(prompts)
    for (x, y), angle, text in zip(1.04 * points, np.degrees(angles), texts, strict=True):
        axes.text(
            x,
            y,
            text,
            rotation=angle + 180 if x < 0 else angle,
            rotation_mode="anchor",
            ha="right" if x < 0 else "left",
            va="center",
            fontsize=7,
        )
    axes.set(xlim=(-1.6, 1.6), ylim=(-1.6, 1.6), aspect="equal")
    axes.set_axis_off()
    add_legend(figure)
    caption = "The nearest-neighbor graph of the prompts' text embeddings."
    return CaptionedFigure("prompt-graph", caption, figure)


def _remove_common_prefix(prompts: Sequence[str]) -> list[str]:
    """Remove the leading words that all `prompts` have, and final periods. One word remains."""
    word_lists = [prompt.split() for prompt in prompts]
    prefix_length = 0
    while all(
        len(words) > prefix_length + 1 and words[prefix_length] == word_lists[0][prefix_length]
        for words in word_lists
    ):
        prefix_length += 1
    return [" ".join(words[prefix_length:]).rstrip(".") for words in word_lists]


def _draw_response_profile(example: dict[str, Any]) -> CaptionedFigure:
    """Draw both images, the perturbation, and their prompt similarities and features."""
    figure = create_figure(7.0)
    mosaic: Any = [["clean", "adversarial", "perturbation"], ["responses"] * 3, ["features"] * 3]
    axes = figure.subplot_mosaic(mosaic, height_ratios=[1.3, 1, 1])
    clean, adversarial = np.array(example["pixels"], float) / 255
    clean_class, adversarial_class = example["classes"]
    perturbation = adversarial - clean
    scale = 0.5 / max(np.abs(perturbation).max(), 1 / 255)
    images = {
        "clean": (clean, f"Clean: {clean_class}"),
        "adversarial": (adversarial, f"Adversarial ({example['attack']}): {adversarial_class}"),
        "perturbation": (scale * perturbation + 0.5, f"Perturbation × {scale:.1f}"),
    }
    for name, (pixels, title) in images.items():
        axes[name].imshow(pixels.clip(0, 1), interpolation="none")
        axes[name].set_title(title)
        axes[name].set_axis_off()
    for name in ("responses", "features"):
        axes[name].vlines(range(len(example[name][0])), *example[name], color="0.75", linewidth=0.8)
        for index, values in enumerate(example[name]):
            axes[name].plot(
                values, "ox"[index], color=get_color(index), label=CLASS_LABELS[index], ms=3.5
            )
    category_sizes = np.array([len(prompts) for prompts in example["prompts"].values()])
    category_centers = category_sizes.cumsum() - (category_sizes + 1) / 2
    axes["responses"].set_xticks(category_centers, list(example["prompts"]))
    axes["responses"].set_ylabel("Cosine similarity to prompt")
    feature_names = [name for _, name in example["feature_names"]]
    axes["features"].set_xticks(range(len(feature_names)), feature_names, rotation=90, fontsize=7)
    axes["features"].set_ylabel("Whitened feature")
    add_legend(figure)
    caption = "A clean and an adversarial image, with their prompt responses and features."
    return CaptionedFigure("example", caption, figure)

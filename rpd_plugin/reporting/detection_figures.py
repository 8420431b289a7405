"""Figures of detectors under oblivious attacks. Curves and distributions use the first seed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from rpd_plugin.metrics.detection import compute_roc_curve
from rpd_plugin.reporting.formatting import MISSING
from rpd_plugin.reporting.style import (
    CLASS_LABELS,
    CaptionedFigure,
    add_legend,
    create_figure,
    create_subplots,
    get_color,
    get_line_style,
    get_marker,
    set_y_categories,
)
from rpd_plugin.results.aggregation import compute_means
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.ranking import estimate_mean
from rpd_plugin.results.schema import DetectionRow, LatencyRow
from rpd_plugin.utils.precision import Precision

_TARGET_POINT_COUNT = 200  # per strip of the score distributions
_GOLDEN_RATIO_FRACTION = 0.618  # its multiples modulo 1 are a deterministic, even jitter


def draw_detection_figures(board: Leaderboard[Any]) -> Iterator[CaptionedFigure]:
    """Yield the AUROC intervals, the ROC curves and the score distributions of `board`."""
    attacks = list(board.ok_frame["attack_label"].unique())
    groups = board.group_rows("detector_label", "attack_label", frame=board.ok_frame)
    scores = {
        key: [score_set.scores for score_set in board.get_negatives_and_positives(rows[0])]
        for key, rows in groups.items()
    }
    yield _draw_auroc_intervals(board, attacks)
    yield _draw_roc_curves(scores, board.detector_labels, attacks)
    yield _draw_score_distributions(
        scores, list(board.ok_frame["detector_label"].unique()), attacks
    )


def _draw_auroc_intervals(
    board: Leaderboard[DetectionRow], attacks: Sequence[str]
) -> CaptionedFigure:
    """Draw each detector's AUROC and confidence interval, with one subplot per attack."""
    labels = board.detector_labels
    rows = board.group_rows("detector_label", "attack_label", frame=board.ok_frame)
    figure, subplots = create_subplots(attacks, 0.5 + 0.2 * len(labels), sharex=True, sharey=True)
    for axes, attack in zip(subplots, attacks, strict=True):
        axes.axvline(50, color="0.7", linewidth=0.8)
        for index, label in enumerate(labels):
            if rows[label, attack]:
                metric = estimate_mean(board, rows[label, attack], "auroc").to_metric()
                auroc, low, high = 100 * np.array(metric)
                style: dict[str, Any] = {"color": get_color(index), "marker": get_marker(index)}
                axes.plot([low, auroc, high], [index] * 3, markevery=[1], **style)
        axes.set_xlabel("AUROC (%)")
    set_y_categories(subplots, labels)
    caption = "AUROC per attack, with 95% confidence intervals. The gray line is chance."
    return CaptionedFigure("auc", caption, figure)


def _draw_roc_curves(
    scores: dict[tuple[str, str], list[np.ndarray]], labels: Sequence[str], attacks: Sequence[str]
) -> CaptionedFigure:
    """Draw one subplot per attack. `scores[label, attack]` is the negatives and the positives."""
    figure, subplots = create_subplots(attacks, sharex=True, sharey=True)
    for axes, attack in zip(subplots, attacks, strict=True):
        axes.plot([0, 100], [0, 100], color="0.8", linewidth=0.8)
        for index, label in enumerate(labels):
            if (label, attack) in scores:
                fpr, tpr = compute_roc_curve(*scores[label, attack])
                axes.plot(100 * fpr, 100 * tpr, label=label, **get_line_style(index))
        axes.set_xlabel("FPR (%)")
    subplots[0].set_ylabel("TPR (%)")
    add_legend(figure)
    return CaptionedFigure("roc", "ROC curves. Adversarial is the positive class.", figure)


def _draw_score_distributions(
    scores: dict[tuple[str, str], list[np.ndarray]], labels: Sequence[str], attacks: Sequence[str]
) -> CaptionedFigure:
    """Draw one strip plot per detector. `scores` is as in `_draw_roc_curves`."""
    figure, subplots = create_subplots(labels, 0.7 + 0.25 * len(attacks), sharey=True)
    for axes, label in zip(subplots, labels, strict=True):
        for class_index in range(len(CLASS_LABELS)):
            # The negatives are drawn per attack, because each attack may have its own fit.
            strips = [
                _compute_strip(scores[label, attack][class_index], index + 0.4 * class_index - 0.2)
                for index, attack in enumerate(attacks)
                if (label, attack) in scores
            ]
            _draw_points(axes, np.hstack(strips), class_index)
        axes.set_xlabel("Score")
    set_y_categories(subplots, attacks)
    for index, label in enumerate(CLASS_LABELS):
        subplots[0].plot([], [], ".|"[index], color=get_color(index), label=label)
    add_legend(figure)
    caption = "Each detector's scores on clean and adversarial test images."
    return CaptionedFigure("scores", caption, figure)


def _compute_strip(scores: np.ndarray, center: float) -> np.ndarray:
    """Return the x and y coordinates of a sample of `scores`, jittered around y = `center`."""
    sample = np.sort(scores[:: max(1, len(scores) // _TARGET_POINT_COUNT)])
    jitter = np.arange(1, len(sample) + 1) * _GOLDEN_RATIO_FRACTION % 1 - 0.5
    return np.stack([sample, center + 0.2 * jitter])


def _draw_points(axes: Axes, points: np.ndarray, class_index: int) -> None:
    """Draw clean scores as dots and adversarial scores as vertical dashes.

    The points are the segments of one line, because the vector backends write markers one by one.
    """
    x, y = points
    half_height, width = ((0.002, 1.8), (0.05, 0.7))[class_index]
    axes.plot(
        np.repeat(x, 3),
        np.add.outer(y, [-half_height, half_height, np.nan]).ravel(),
        color=get_color(class_index),
        linewidth=width,
        solid_capstyle="round",
    )


def draw_auroc_heatmap(board: Leaderboard[DetectionRow]) -> CaptionedFigure:
    """Draw the AUROC of each detector (rows) on each attack (columns)."""
    labels = board.detector_labels
    attacks = board.attack_labels
    aurocs = board.frame.pivot_table("auroc", "detector_label", "attack_label")
    percentages = 100 * aurocs.reindex(index=labels, columns=attacks).to_numpy()
    figure = create_figure(1.2 + 0.25 * len(labels))
    axes = figure.subplots()
    image = axes.imshow(percentages, cmap="cividis", vmin=40, vmax=100, aspect="auto")
    for (row, column), auroc in np.ndenumerate(percentages):
        text = MISSING if np.isnan(auroc) else f"{auroc:.0f}"
        color = "white" if auroc < 72 else "black"
        axes.text(column, row, text, ha="center", va="center", color=color, in_layout=False)
    axes.set_xticks(range(len(attacks)), attacks, rotation=45, ha="right")
    axes.set_yticks(range(len(labels)), labels)
    figure.colorbar(image, label="AUROC (%)", extend="min")
    caption = "AUROC per detector and attack. Negatives are clean images and benign transforms."
    return CaptionedFigure("cells", caption, figure)


def draw_latency_tradeoff(
    board: Leaderboard[DetectionRow], all_boards: Sequence[Leaderboard[Any]]
) -> Iterator[CaptionedFigure]:
    """Yield mean AUROC against latency, if a latency run times any of the detectors of `board`."""
    latency_boards = [
        other
        for other in all_boards
        if isinstance(other.first_row, LatencyRow)
        and other.first_row.backbone == board.first_row.backbone
    ]
    if not latency_boards:
        return
    # Latencies from different runs are not comparable, so only one run is used.
    labels = set(board.detector_labels)
    latency_board = max(latency_boards, key=lambda other: len(labels & set(other.detector_labels)))
    latencies = compute_means(
        latency_board.frame, "ms_per_image", "detector_label", "precision", "batch_size"
    )
    aurocs = compute_means(board.frame, "auroc", "detector_label")
    figure = create_figure(2.8)
    axes = figure.subplots()
    for index, label in enumerate(board.detector_labels):
        point = (latencies[label, Precision.FLOAT32, 1], 100 * aurocs[label])
        if np.isfinite(point).all():
            axes.plot(*point, get_marker(index), color=get_color(index), label=label, markersize=6)
    if axes.lines:
        axes.set(xlabel="Latency (ms; batch size 1, float32)", ylabel="Mean AUROC (%)", xlim=0)
        add_legend(figure)
        yield CaptionedFigure("cost", "Mean AUROC against latency.", figure)

"""The figure of detectors under the adaptive attack ensemble."""

from collections.abc import Sequence

import numpy as np

from rpd_plugin.reporting.footnotes import format_threshold_notes
from rpd_plugin.reporting.style import (
    CaptionedFigure,
    add_legend,
    create_subplots,
    get_line_style,
    get_marker,
)
from rpd_plugin.results.aggregation import compute_means
from rpd_plugin.results.leaderboard import Leaderboard
from rpd_plugin.results.schema import AdaptiveRow
from rpd_plugin.utils.number_parsing import format_eps


def draw_evasion_curves(
    board: Leaderboard[AdaptiveRow], budgets: Sequence[float]
) -> CaptionedFigure:
    """Draw the undetected success rate against the ascending `budgets` and encoder passes."""
    frame = board.ok_frame[board.ok_frame["attack_label"] == "ensemble"]
    rows = board.group_rows("detector_label", "eps", frame=frame)
    rates = compute_means(frame, "undetected_success_rate", "detector_label", "eps")
    titles = ["By perturbation budget", "By attack cost (budgets in ascending order)"]
    figure, (eps_axes, passes_axes) = create_subplots(titles, 2.4, sharey=True)
    for index, label in enumerate(board.detector_labels):
        if not all(rows[label, eps] for eps in budgets):
            continue
        style = get_line_style(index)
        percentages = [100 * rates[label, eps] for eps in budgets]
        eps_axes.plot(budgets, percentages, marker=get_marker(index), label=label, **style)
        row = rows[label, budgets[-1]][0]
        passes = np.sort(board.get_scores(row.passes_to_evade_id).scores)
        image_count = len(board.get_scores(row.evaded_score_id))
        cumulative_percentages = 100 * np.arange(len(passes) + 1) / image_count
        passes_axes.step([1, *passes], cumulative_percentages, where="post", **style)
    eps_axes.set(
        xscale="log", xlabel="L∞ budget ε", ylabel="Undetected success rate (%)", ylim=(-3, 103)
    )
    eps_axes.set_xticks(budgets, map(format_eps, budgets))
    passes_axes.set(xscale="log", xlabel="Encoder passes per image")
    passes_axes.xaxis.set_major_formatter("{x:g}")
    eps_axes.minorticks_off()
    passes_axes.minorticks_off()
    add_legend(figure)
    caption = "Undetected success rate of the white-box adaptive attack ensemble."
    return CaptionedFigure("evasion", " ".join([caption, *format_threshold_notes(board)]), figure)

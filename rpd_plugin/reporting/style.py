"""The colors, markers and subplot grids that all figures use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

# The Okabe-Ito palette, which is safe for color-blind readers.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
CLASS_LABELS = ("clean", "adversarial")
RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # an automatic position measures both axes in every draw
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "text.parse_math": False,  # a label that contains $ is not TeX
    "text.hinting": "no_hinting",  # the layout measures text as the vector formats draw it
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "rpd",
}
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv<>PX*hp"
_WIDTH_INCHES = 7.0  # the text width of a two-column page
_MAX_COLUMNS = 4
_X_LABEL_OFFSET_POINTS = -19  # below one line of tick labels


@dataclass(frozen=True)
class CaptionedFigure:
    """A figure with its caption, and the `name` that ends the stem of its files."""

    name: str
    caption: str
    figure: Figure


def get_color(index: int) -> str:
    """Return the color of series `index`."""
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return the `color` and `linestyle` arguments of series `index`."""
    line_style = _LINE_STYLES[index // len(COLORS) % len(_LINE_STYLES)]
    return {"color": get_color(index), "linestyle": line_style}


def get_marker(index: int) -> str:
    """Return the marker of series `index`."""
    return _MARKERS[index % len(_MARKERS)]


def create_figure(height: float) -> Figure:
    """Return an empty page-width figure, `height` inches tall."""
    return Figure((_WIDTH_INCHES, height), layout="constrained")


def create_subplots(
    titles: Sequence[str], row_height: float = 1.9, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with one subplot per title, in rows of up to four.

    Only the first subplot has room for a y label.
    """
    column_count = min(_MAX_COLUMNS, max(2, len(titles)))
    row_count = math.ceil(len(titles) / column_count)
    figure = create_figure(row_count * row_height + 0.7)
    subplots = list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)
    for unused_axes in subplots[len(titles) :]:
        unused_axes.remove()
    x_label_offset = ScaledTranslation(0, _X_LABEL_OFFSET_POINTS / 72, figure.dpi_scale_trans)
    for axes, title in zip(subplots, titles, strict=False):
        axes.set_title(title)
        # An automatic position measures every tick label in every draw, even for an empty label.
        axes.xaxis.set_label_coords(0.5, 0, axes.transAxes + x_label_offset)
        if axes is not subplots[0]:
            axes.yaxis.set_label_coords(0, 0.5)
    return figure, subplots[: len(titles)]


def set_y_categories(subplots: Sequence[Axes], labels: Sequence[str]) -> None:
    """Label the shared y axis of `subplots` from the top down, with ticks in the first column."""
    subplots[0].set_yticks(range(len(labels)), labels)
    subplots[0].invert_yaxis()
    for axes in subplots:
        axes.yaxis.set_visible(axes.yaxis.get_tick_params()["labelleft"])


def add_legend(figure: Figure) -> None:
    """Add a legend above the subplots, with one entry per distinct label."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    labeled = {label: line for label, line in lines.items() if not label.startswith("_child")}
    column_count = min(_MAX_COLUMNS, len(labeled))
    figure.legend(labeled.values(), labeled, loc="outside upper center", ncols=column_count)

"""The SVG and PDF files of a figure."""

import shutil
import subprocess

import matplotlib
import pytest

from rpd_plugin.reporting.figure_export import create_font_subset, render_figure
from rpd_plugin.reporting.style import RC_PARAMS, create_subplots, set_y_categories


def render_labeled_figure(label):
    with matplotlib.rc_context(RC_PARAMS), create_font_subset() as font_file:
        figure, subplots = create_subplots(["first", "second", "third"], sharey=True)
        for axes in subplots:
            axes.plot([-1, 1], [0, 1])
            axes.set_xlabel("Score")
        set_y_categories(subplots, [label, "a label that needs a wide margin"])
        return figure, render_figure(figure, font_file)


def test_labels_are_inside_the_figure_and_below_the_ticks():
    figure, _ = render_labeled_figure("rpd")
    content = figure.get_tightbbox()
    assert all(figure.bbox_inches.contains(*corner) for corner in content.corners())
    for axes in figure.axes:
        tick_bottom = min(label.get_window_extent().y0 for label in axes.get_xticklabels())
        assert axes.xaxis.label.get_window_extent().y1 < tick_bottom


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="there is no pdftotext")
@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("label", ["L∞ ε", "Журнал"])  # within the font subset, and outside it
def test_pdf_contains_every_character(label):
    _, contents = render_labeled_figure(label)
    process = subprocess.run(["pdftotext", "-", "-"], input=contents["pdf"], capture_output=True)
    assert label in process.stdout.decode()


def test_tick_labels_keep_their_scale_factor():
    with matplotlib.rc_context(RC_PARAMS), create_font_subset() as font_file:
        figure, (axes,) = create_subplots(["scores"])
        axes.set_xticks([0, 1e-9, 2e-9])
        axes.set_xlim(0, 2e-9)
        render_figure(figure, font_file)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "1", "2"]
    assert axes.xaxis.get_offset_text().get_text() == "1e−9"

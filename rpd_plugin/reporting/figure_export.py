"""Rendering of figures as SVG and PDF."""

import io
import string
from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
from fontTools import subset
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from matplotlib.text import Text
from matplotlib.ticker import FixedFormatter, FixedLocator

# Omitting the date makes the files reproducible.
_METADATA_BY_FORMAT = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_DEFAULT_FONT_FILE = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf").resolve()
_SUBSET_CHARACTERS = frozenset(string.printable + "−–×±ε∞")


@contextmanager
def create_font_subset() -> Iterator[Path]:
    """Yield a temporary file of matplotlib's default font with only `_SUBSET_CHARACTERS`.

    Each PDF embeds a subset of its font. Parsing the whole font for that takes longer than
    drawing the figure, so it is parsed once here.
    """
    options = subset.Options(glyph_names=True, name_IDs=["*"], legacy_kern=True)
    # The `kern` table replaces the layout tables, which are slow to parse. FFTM is a timestamp.
    options.drop_tables += ["GPOS", "GSUB", "GDEF", "MATH", "FFTM"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=map(ord, _SUBSET_CHARACTERS))
    # Matplotlib keeps a font open, and Windows cannot delete an open file.
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        font_file = Path(directory, _DEFAULT_FONT_FILE.name)
        with subset.load_font(_DEFAULT_FONT_FILE, options) as font:
            subsetter.subset(font)
            font.save(font_file)
        yield font_file


def render_figure(figure: Figure, font_subset_file: Path) -> dict[str, bytes]:
    """Return the content of `figure` by file format. The figure's layout becomes fixed."""
    _fix_layout(figure)
    _apply_font_subset(figure, font_subset_file)
    contents = {}
    for file_format, metadata in _METADATA_BY_FORMAT.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, metadata=metadata)
        contents[file_format] = buffer.getvalue()
    return contents


def _fix_layout(figure: Figure) -> None:
    """Compute the layout and the ticks once. Otherwise each `savefig` does, and draws twice."""
    FigureCanvasAgg(figure)  # measures the text
    for axes in figure.axes:
        for spine in axes.spines.values():
            spine.set_in_layout(False)  # measuring a spine recomputes the ticks of its axis
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
    for axes in figure.axes:
        for axis in filter(methodcaller("get_visible"), (axes.xaxis, axes.yaxis)):
            locations, formatter = list(axis.get_majorticklocs()), axis.get_major_formatter()
            fixed_formatter = FixedFormatter(formatter.format_ticks(locations))
            fixed_formatter.set_offset_string(formatter.get_offset())
            axis.set_major_locator(FixedLocator(locations))
            axis.set_major_formatter(fixed_formatter)


def _apply_font_subset(figure: Figure, font_subset_file: Path) -> None:
    """Use the subset if all text in `figure` is in the default font and within the subset."""
    texts = list(_find_visible_texts(figure))
    font_files = {findfont(font) for font in {text.get_fontproperties() for text in texts}}
    if all(Path(file) == _DEFAULT_FONT_FILE for file in font_files) and all(
        _SUBSET_CHARACTERS.issuperset(text.get_text()) for text in texts
    ):
        for text in texts:
            text.get_fontproperties().set_file(font_subset_file)


def _find_visible_texts(artist: Artist) -> Iterator[Text]:
    """Yield the texts that `artist` draws. `findobj` would create the ticks of a hidden axis."""
    if artist.get_visible():
        if isinstance(artist, Text):
            yield artist
        for child in artist.get_children():
            yield from _find_visible_texts(child)

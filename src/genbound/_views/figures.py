"""Plots as matplotlib figures, SVG and PDF. matplotlib is loaded on first use, pyplot never."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from genbound._base.errors import InputError
from genbound._views.page import Page, Plot
from genbound._views.plots.drawing import GREY, INK

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Narrow figures with large type: they stay legible on a phone, and fit a paper's column.
_WIDTH = 4.3
_STYLE: dict[str, Any] = {
    "font.size": 9.5,
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e9ecef",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.7,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "genbound",
    "pdf.fonttype": 42,
}
_FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK JP",
    "Droid Sans Fallback",
    "Arial Unicode MS",
    "Microsoft YaHei",
)


@contextmanager
def _style() -> Iterator[None]:
    """matplotlib's defaults and ours, for a while: a user's `text.usetex` would run labels."""
    from matplotlib import font_manager, style

    installed = font_manager.get_font_names()
    fonts = [*(font for font in _FONTS if font in installed), "sans-serif"]
    with style.context(["default", {**_STYLE, "font.family": fonts}]):
        yield


def as_figure(plot: Plot) -> "Figure":
    """Draw a plot."""
    from matplotlib.figure import Figure

    with _style():
        figure = Figure(figsize=(_WIDTH, plot.height), layout="constrained")
        plot.draw(figure.add_subplot())
    return figure


def as_svg(plot: Plot) -> str:
    """A plot as an element to put inside HTML. Its text is text, in the reader's fonts."""
    stream = io.StringIO()
    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        as_figure(plot).savefig(stream, format="svg", metadata=unsigned)
    svg = stream.getvalue()
    # Its style sheet would reach a whole notebook, and every figure has the same group ids.
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r'<g id="[^"]*"', "<g", svg)


def as_pdf(page: Page) -> bytes:
    """Every figure of a page, one to a sheet."""
    from matplotlib.backends.backend_pdf import PdfPages

    if not page.plots:
        raise InputError("This result has no figures to write as PDF.")
    stream = io.BytesIO()
    with _style(), PdfPages(stream, metadata={"CreationDate": None}) as sheets:
        for plot in page.plots.values():
            figure = as_figure(plot)
            figure.suptitle(plot.title, fontsize="medium", wrap=True)
            figure.set_figheight(plot.height + 0.25)
            sheets.savefig(figure)
    return stream.getvalue()

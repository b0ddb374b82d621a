"""What the figures share, and their conversion to SVG and PDF. pyplot is never loaded."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from genbound._base.errors import InputError
from genbound._base.text import one_line, shorten
from genbound._results import numbers
from genbound._results.page import Page, Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure


INK, GREY = "#1c2430", "#7b8491"
# Okabe and Ito's colours, which colour-blind readers tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK, GREY)
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 2.5)))
_BOUNDS = (
    "pac-bayes-margin",
    "covering",
    "vc",
    "pac-bayes-spectral",
    "frobenius",
    "holdout",
    "pac-bayes-sharpness",
)

Style = dict[str, Any]
GUESSING: Style = {"color": GREY, "linestyle": "--", "linewidth": 1.1}


def colour(index: int) -> str:
    """The colour of the series at `index`."""
    return _COLOURS[index % len(_COLOURS)]


def bound_colour(name: str) -> str:
    """A bound has one colour in every figure."""
    return colour(_place(name))


def bound_dashes(name: str) -> Any:
    """A bound's line style, where colour tells results apart."""
    return _DASHES[_place(name) % len(_DASHES)]


def _place(name: str) -> int:
    return _BOUNDS.index(name) if name in _BOUNDS else len(_BOUNDS)


def label(text: str, length: int = 24) -> str:
    """A name, fit for a figure."""
    return shorten(one_line(text), length)


def logarithmic(axis: "Axis", *, percent: bool = False) -> None:
    """Label an axis that holds base-10 logarithms, since the numbers may overflow a float."""
    from matplotlib.ticker import MaxNLocator

    def tick(log10: float, _: float) -> str:
        if percent:
            return numbers.raised(numbers.percent(10**log10)) if log10 <= 0 else ""
        if abs(log10) < 3.5 or log10 != round(log10):
            return numbers.raised(numbers.nearest_power(log10, 1))
        return numbers.power_of_ten(round(log10))

    low, high = axis.get_view_interval()
    if high - low < 2.2:
        middle, half = (low + high) / 2, max(high - low, 0.9) / 2
        low, high = middle - half, middle + half
        steps = (1, 2, 5) if high - low < 1.6 else (1, 3)
        decades = range(math.floor(low), math.floor(high) + 1)
        ticks = [decade + math.log10(step) for decade in decades for step in steps]
        axis.set_view_interval(low, high)
        axis.set_ticks([tick for tick in ticks if low <= tick <= high])
    else:
        axis.set_major_locator(MaxNLocator(5, integer=True))
    axis.set_major_formatter(tick)


def log10(value: float | None) -> float | None:
    """A logarithm, or `None` for what a log axis cannot show."""
    return math.log10(value) if value is not None and value > 0 else None


def name_rows(axes: "Axes", names: Sequence[str]) -> None:
    """Name the rows 0, 1, … of a horizontal chart, from the top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)


def annotate(axes: "Axes", number: str, row: float) -> None:
    """Write a row's number in a column to the right of the chart."""
    axes.text(1.03, row, numbers.raised(number), transform=axes.get_yaxis_transform(), va="center")


def legend(axes: "Axes", entries: Sequence[tuple[str, Style]]) -> None:
    """Put a legend under the figure, where it hides no data."""
    from matplotlib.lines import Line2D

    if not entries:
        return
    handles = [Line2D([], [], **style) for _, style in entries]
    # matplotlib drops a label that starts with an underscore, as _orig_mod.fc does.
    names = [f" {label(name)}" for name, _ in entries]
    axes.figure.legend(
        handles,
        names,
        loc="outside lower center",
        ncols=3 if max(map(len, names)) < 13 else 2,
        handletextpad=0.3,
        columnspacing=1.4,
    )


def levels(quantiles: Sequence[float]) -> list[float]:
    """The evenly spaced levels, from 0 to 1, at which quantiles were taken."""
    return [index / max(len(quantiles) - 1, 1) for index in range(len(quantiles))]


def series(names: Iterable[str]) -> list[tuple[str, Style]]:
    """Legend entries for series that are told apart by colour, in order."""
    return [(name, {"color": colour(index)}) for index, name in enumerate(names)]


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
        height = plot.height + 0.2 * math.ceil(len(plot.legend) / 2)
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        axes = figure.add_subplot()
        plot.draw(axes)
        legend(axes, plot.legend)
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
            figure.set_figheight(figure.get_figheight() + 0.25)
            sheets.savefig(figure)
    return stream.getvalue()

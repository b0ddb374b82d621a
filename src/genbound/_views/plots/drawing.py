"""What the figures share: colours, labels, legends, and axes that carry logarithms."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from genbound._views import numbers
from genbound._views.text import one_line, shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

INK, GREY = "#1c2430", "#7b8491"
# Okabe and Ito's colours, which colour-blind readers tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK, GREY)
_DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
_BOUNDS = ("pac-bayes-margin", "covering", "vc", "pac-bayes-spectral", "frobenius", "holdout")
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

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


def raised(number: str) -> str:
    """A number from `numbers`, with its exponent raised."""
    return numbers.EXPONENT.sub(lambda found: f"{found[1]}×{power_of_ten(int(found[2]))}", number)


def power_of_ten(exponent: int) -> str:
    """10 with a raised exponent."""
    return f"10{str(exponent).translate(_RAISED)}"


def logarithmic(axis: "Axis") -> None:
    """Label an axis that holds base-10 logarithms, since the numbers may overflow a float."""
    from matplotlib.ticker import MaxNLocator

    def tick(log10: float, _: int) -> str:
        if abs(log10) < 3.5 or abs(log10 - round(log10)) > 1e-9:
            return raised(numbers.nearest_power(log10, 2))
        return power_of_ten(round(log10))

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


def annotate(axes: "Axes", text: str, x: float, y: float) -> None:
    """Write a number to the right of its mark."""
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
    axes.annotate(
        raised(text), (x, y), (7, 0), textcoords="offset points", va="center", size=9, bbox=backing
    )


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


def legend_height(entries: int) -> float:
    """The inches that a legend takes."""
    return 0.2 * math.ceil(entries / 2)


def levels(quantiles: Sequence[float]) -> list[float]:
    """The evenly spaced levels, from 0 to 1, at which quantiles were taken."""
    return [index / max(len(quantiles) - 1, 1) for index in range(len(quantiles))]


def series(names: Iterable[str]) -> list[tuple[str, Style]]:
    """Legend entries for series that are told apart by colour, in order."""
    return [(name, {"color": colour(index)}) for index, name in enumerate(names)]

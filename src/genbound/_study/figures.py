"""Figures of a study."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genbound._analyze.figures import Distribution, distributions_plot
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GREY, INK, Style
from genbound._results.page import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from genbound._study.result import Run, Setting, Study


UNCAPPED = "log10_uncapped."
_BLUE = drawing.colour(0)
_MOST_VALUES = 8
"""A setting with more values than this gets no colour or tick for each."""
_MOST_CURVES = 200
_SPREAD = (
    "Dots are means over the seeds and the other settings, and the band runs from the least value "
    "to the greatest."
)
_ROW_HEIGHT = 0.8
Legend = list[tuple[str, Style]]
Quantity = Callable[["Run"], float | None]


def measure_name(key: str) -> str:
    """What a scored quantity is called on the page."""
    return f"{key.removeprefix(UNCAPPED)} (uncapped)" if key.startswith(UNCAPPED) else key


def _value_of(key: str, run: Run) -> float | None:
    """A run's value of a scored quantity."""
    values = run.log10_uncapped if key.startswith(UNCAPPED) else run.measures
    return values.get(key.removeprefix(UNCAPPED))


def _runs_by(runs: Sequence[Run], axis: str) -> dict[Setting, list[Run]]:
    """The runs at each value of a setting: numbers in rising order, then others as they come."""
    groups: dict[Setting, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.settings.get(axis), []).append(run)
    values = sorted(groups, key=lambda v: (0, v) if isinstance(v, int | float) else (1, 0))
    return {value: groups[value] for value in values}


def ranking_plots(record: Study, done: Sequence[Run]) -> list[Plot]:
    """Each measure's τ, the gap against the best measure, and each run's normalised margins."""
    groups = _groups_to_colour(done, record.axes)
    legend = drawing.series(groups)
    styled = [(run, style) for name, style in legend for run in groups[name]]
    shown = styled[:: math.ceil(len(styled) / _MOST_CURVES) or 1]
    thin: Style = {"linewidth": 1.0, "alpha": 0.7}
    curves: list[Distribution] = [(run.normalized_margins, 0, style | thin) for run, style in shown]
    best = _best_plot(record.scores[0].measure, styled, legend) if record.scores else []
    return [*_taus_plot(record), *best, *distributions_plot(curves, legend, normalised=True)]


def _groups_to_colour(runs: Sequence[Run], axes: Sequence[str]) -> dict[str, list[Run]]:
    """The runs, split by the setting that moves the gap most."""

    def effect(groups: dict[str, list[Run]]) -> float:
        means = [statistics.fmean(run.gap or 0 for run in part) for part in groups.values()]
        return max(means) - min(means)

    splits = ({f"{axis} {v}": part for v, part in _runs_by(runs, axis).items()} for axis in axes)
    few = [groups for groups in splits if 1 < len(groups) <= _MOST_VALUES]
    return max(few, key=effect, default={"all runs": list(runs)})


def _taus_plot(record: Study) -> list[Plot]:
    taus = [(score.measure, score.kendall_tau) for score in record.scores if score.kendall_tau]
    baseline = record.baseline.kendall_tau if record.baseline else None

    def draw(axes: Axes) -> None:
        for row, (_, tau) in enumerate(taus):
            if tau.low is not None and tau.high is not None:
                axes.plot([tau.low, tau.high], [row, row], color=_BLUE, alpha=0.45)
            axes.plot(tau.value, row, "o", color=_BLUE, markersize=4.5)
        axes.axvline(0, color=GREY, linewidth=0.8)
        if baseline:
            axes.axvline(baseline.value, **drawing.GUESSING)
        axes.set(xlabel="Kendall's τ with the gap", xlim=(-1.05, 1.05), xticks=(-1, 0, 1))
        drawing.name_rows(axes, [drawing.label(measure_name(name), 30) for name, _ in taus])
        axes.tick_params(axis="y", labelsize=9)

    caption = (
        "At 1 a measure orders the networks exactly as their generalization gaps do, at 0 it says "
        "nothing, and below 0 it points the wrong way. Lines are 95 % intervals."
    )
    if baseline:
        caption += " The dashed line is 1/n, which knows only the sample size."
    return [Plot("ranking", "The ranking", caption, draw, 0.8 + 0.17 * len(taus))] if taus else []


def _best_plot(key: str, styled: list[tuple[Run, Style]], legend: Legend) -> list[Plot]:
    """The gap of each run against the measure that ranks first."""
    points = [(_value_of(key, run), run.gap, style["color"]) for run, style in styled]
    points, uncapped = [point for point in points if None not in point], key.startswith(UNCAPPED)

    def draw(axes: Axes) -> None:
        values, gaps, shades = zip(*points, strict=True)
        spread = not uncapped and 0 < 100 * min(values) < max(values)
        places = [math.log10(value) for value in values] if spread else values
        places = [min(place, 1e300) for place in places]  # A linear axis needs room to spare.
        axes.scatter(places, gaps, s=18, c=shades, alpha=0.75, linewidths=0)
        if uncapped or spread:
            drawing.logarithmic(axes.xaxis)
        axes.set(xlabel=drawing.label(measure_name(key), 40), ylabel="test minus training error")
        axes.yaxis.set_major_formatter("{x:.1%}")

    caption = "Each dot is one network. A measure that ranks well still promises nothing."
    plot = Plot("best", "The first measure and the gap", caption, draw, 2.8, legend)
    return [plot] if points else []


class SettingPlots:
    """Figures of the finished runs against one setting, whose values stand at 0, 1, …"""

    def __init__(self, runs: Sequence[Run], setting: str) -> None:
        self.runs, self.setting, self.groups = runs, setting, _runs_by(runs, setting)
        names = (name for run in runs for name, value in run.measures.items() if value is not None)
        self.measures: dict[str, Quantity] = {"gap": attrgetter("gap")}
        self.measures |= {name: partial(_value_of, name) for name in dict.fromkeys(names)}

    def errors(self) -> Plot:
        legend = drawing.series(("training error", "test error"))

        def draw(axes: Axes) -> None:
            for key, (_, style) in zip(("train_error", "test_error"), legend, strict=True):
                _draw_band(axes, *self._band(attrgetter(key)), **style)
            axes.yaxis.set_major_formatter("{x:.1%}")

        return self._plot("errors", "Errors", draw, legend=legend)

    def bounds(self) -> Plot:
        """The uncapped bounds, with the test error to compare them with."""
        names = (x for run in self.runs for x, v in run.log10_uncapped.items() if v is not None)
        legend: Legend = [(x, {"color": drawing.bound_colour(x)}) for x in dict.fromkeys(names)]
        dotted: Style = {"color": INK, "linestyle": ":"}

        def draw(axes: Axes) -> None:
            for name, style in legend:
                _draw_band(axes, *self._band(partial(_value_of, UNCAPPED + name)), **style)
            _draw_band(axes, *self._band(lambda run: drawing.log10(run.test_error)), **dotted)
            axes.axhline(0, color=GREY, linewidth=0.8)
            axes.set_ylabel("uncapped bound, or error")
            drawing.logarithmic(axes.yaxis)

        return self._plot("bounds", "Bounds", draw, legend=[*legend, ("test error", dotted)])

    def measure(self, name: str) -> Plot:
        def draw(axes: Axes) -> None:
            places, values = self._band(self.measures[name])
            _draw_band(axes, places, values, _BLUE)
            axes.set_ylabel(drawing.label(name, 40))
            if 0 < 100 * float(values.min()) < values.max():
                axes.set_yscale("log")

        return self._plot(name, drawing.label(name, 40), draw)

    def overview(self) -> Plot:
        """A small curve of the gap, and one of each measure, each on a scale of its own."""

        def draw(axes: Axes) -> None:
            for row, quantity in enumerate(self.measures.values()):
                places, values = self._band(quantity)
                heights = (values - values.min()) / (np.ptp(values) or 1) - 0.5
                # Rows count downwards.
                _draw_band(axes, places, row - _ROW_HEIGHT * heights, _BLUE if row else INK)
                first, last = (numbers.nearest(float(mean), 2) for mean in values[[0, -1], 1])
                drawing.annotate(axes, f"{first} → {last}", row)
            drawing.name_rows(axes, [drawing.label(name, 28) for name in self.measures])

        return self._plot("measures", "Measures", draw, height=1.2 + 0.24 * len(self.measures))

    def _band(self, quantity: Quantity) -> tuple[list[int], NDArray[np.float64]]:
        """The places where a quantity has values, and for each their least, mean and greatest."""
        rows = {}
        for place, runs in enumerate(self.groups.values()):
            if values := [value for value in map(quantity, runs) if value is not None]:
                rows[place] = min(values), statistics.mean(values), max(values)
        return list(rows), np.array(list(rows.values())).reshape(-1, 3)

    def _plot(self, name: str, title: str, draw: Callable[[Axes], None], **options: Any) -> Plot:
        """A figure that `draw` fills, with the setting on its horizontal axis."""
        setting, values = drawing.label(self.setting), list(self.groups)

        def labelled(axes: Axes) -> None:
            draw(axes)
            ticks = range(0, len(values), math.ceil(len(values) / _MOST_VALUES))
            names = [drawing.label(str(values[tick]), 16) for tick in ticks]
            axes.set_xticks(ticks, names, rotation=35, ha="right")
            axes.set_xlabel(setting)

        key = f"{name}-by-{self.setting}"
        return Plot(key, f"{title} against {setting}", _SPREAD, labelled, **options)


def _draw_band(
    axes: Axes, places: list[int], values: NDArray[np.float64], color: str, linestyle: str = "-"
) -> None:
    least, mean, greatest = values.T
    axes.fill_between(places, least, greatest, color=color, alpha=0.15, lw=0)
    axes.plot(places, mean, marker="o", markersize=3, color=color, linestyle=linestyle)

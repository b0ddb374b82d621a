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
_MOST_VALUES = 8
"""A setting with more values than this gets no colour or tick for each."""
_SPREAD = (
    "Dots are means over the seeds and the other settings. Bars reach one standard deviation each "
    "way, and the band runs from the least value to the greatest."
)
_ROW_HEIGHT = 0.8
_ERRORS = drawing.series(("training error", "test error"))
Draw = Callable[["_Setting", "Axes"], None]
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


def ranking_plots(record: Study) -> list[Plot]:
    """Each measure's τ, the gap against the best measure, and each run's normalised margins."""
    entries, style_of = _colouring(record)
    thin: Style = {"linewidth": 1.0, "alpha": 0.7}
    shown = record.runs[:: math.ceil(len(record.runs) / 200) or 1]
    curves: list[Distribution] = [(r.normalized_margins, 0, style_of(r) | thin) for r in shown]
    margins = distributions_plot(curves, entries, normalised=True)
    return [*_taus_plot(record), *_best_plot(record, entries, style_of), *margins]


def _taus_plot(record: Study) -> list[Plot]:
    taus = [(score.measure, score.kendall_tau) for score in record.scores if score.kendall_tau]
    baseline = record.baseline.kendall_tau if record.baseline else None

    def draw(axes: Axes) -> None:
        for row, (_, tau) in enumerate(taus):
            shade = drawing.colour(0 if tau.value >= 0 else 1)
            if tau.low is not None and tau.high is not None:
                axes.plot([tau.low, tau.high], [row, row], color=shade, alpha=0.45)
            axes.plot(tau.value, row, "o", color=shade, markersize=4.5)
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


def _best_plot(record: Study, entries: Legend, style_of: Callable[[Run], Style]) -> list[Plot]:
    """The gap of each run against the measure that ranks first."""
    if not record.scores:
        return []
    key = record.scores[0].measure
    uncapped = key.startswith(UNCAPPED)
    points = []
    for run in record.runs:
        value = _value_of(key, run)
        if value is not None and run.gap is not None:
            points.append((value, 100 * run.gap, style_of(run)["color"]))

    def draw(axes: Axes) -> None:
        values, gaps, shades = zip(*points, strict=True)
        spread = not uncapped and 0 < 100 * min(values) < max(values)
        places = [math.log10(value) for value in values] if spread else values
        places = [min(place, 1e300) for place in places]  # A linear axis needs room to spare.
        axes.scatter(places, gaps, s=18, c=shades, alpha=0.75, linewidths=0)
        if uncapped or spread:
            drawing.logarithmic(axes.xaxis)
        axes.set(xlabel=drawing.label(measure_name(key), 40), ylabel="test minus training error, %")

    caption = "Each dot is one network. A measure that ranks well still promises nothing."
    plot = Plot("best", "The first measure and the gap", caption, draw, 2.8, entries)
    return [plot] if points else []


def _colouring(record: Study) -> tuple[Legend, Callable[[Run], Style]]:
    """Colour the runs by the setting that moves the gap most."""
    done = [run for run in record.runs if run.gap is not None]
    groups = {axis: _runs_by(done, axis) for axis in record.axes}

    def effect(axis: str) -> float:
        means = [statistics.fmean(run.gap or 0 for run in runs) for runs in groups[axis].values()]
        return max(means) - min(means)

    fit = [axis for axis in groups if 1 < len(groups[axis]) <= _MOST_VALUES]
    if not fit:
        return [], lambda run: {"color": drawing.colour(0)}
    axis = max(fit, key=effect)
    entries = drawing.series(f"{axis} {value}" for value in groups[axis])
    styles = {value: style for value, (_, style) in zip(groups[axis], entries, strict=True)}
    return entries, lambda run: styles.get(run.settings.get(axis), {"color": GREY})


class _Setting:
    """One setting as a horizontal axis, with its values at 0, 1, …"""

    def __init__(self, runs: Sequence[Run], name: str) -> None:
        self.name, self.groups = name, _runs_by(runs, name)

    def curve(self, quantity: Quantity) -> NDArray[np.float64]:
        """Rows of the places where a quantity has values, their least, mean, most and deviation."""
        columns = []
        for place, runs in enumerate(self.groups.values()):
            if values := [value for value in map(quantity, runs) if value is not None]:
                deviation = statistics.stdev(values) if len(values) > 1 else 0
                columns.append(
                    (place, min(values), statistics.mean(values), max(values), deviation)
                )
        return np.array(columns).reshape(-1, 5).T

    def label(self, axes: Axes, most: int = _MOST_VALUES, room: int = 36) -> None:
        """Name the axis and at most `most` of its values, tilted past `room` letters."""
        values = list(self.groups)
        ticks = range(0, len(values), math.ceil(len(values) / most))
        names = [drawing.label(str(values[tick]), 16) for tick in ticks]
        crowded = len(names) * max(map(len, names)) > room
        axes.set_xticks(ticks, names, rotation=35 * crowded, ha="right" if crowded else "center")
        axes.set_xlabel(drawing.label(self.name, 40))


class SettingPlots:
    """Figures of errors, bounds and measures, with one of each for each setting that varies."""

    def __init__(self, record: Study) -> None:
        done = [run for run in record.runs if run.status == "done"]
        settings = (_Setting(done, axis) for axis in record.axes)
        self._settings = [setting for setting in settings if len(setting.groups) > 1]
        measured = (name for run in done for name, v in run.measures.items() if v is not None)
        quantities: dict[str, Quantity] = {"gap": attrgetter("gap")}
        quantities |= {name: partial(_value_of, name) for name in dict.fromkeys(measured)}
        bounds = (name for run in done for name, v in run.log10_uncapped.items() if v is not None)
        entries = [(name, {"color": drawing.bound_colour(name)}) for name in dict.fromkeys(bounds)]
        if any(run.test_error for run in done):
            entries.append(("test error", {"color": INK, "linestyle": ":"}))

        self.errors = self._plots("errors", "Errors", _draw_errors, height=2.7, legend=_ERRORS)
        draw = partial(_draw_bounds, entries)
        self.bounds = self._plots("bounds", "Bounds", draw, height=2.8, legend=entries)
        draw, height = partial(_draw_overview, quantities), 0.9 + 0.24 * len(quantities)
        caption = "Those that predict the gap follow the first row."
        self.overview = self._plots("measures", "Measures", draw, caption, height=height)
        self.full_size: list[Plot] = []
        for name, quantity in quantities.items():
            title = drawing.label(name, 40)
            self.full_size += self._plots(name, title, partial(_draw_measure, title, quantity))

    def _plots(
        self, name: str, title: str, draw: Draw, caption: str = _SPREAD, **options: Any
    ) -> list[Plot]:
        plots = []
        for setting in self._settings:
            key = f"{name}-by-{setting.name}"
            heading = f"{title} against {drawing.label(setting.name)}"
            plots.append(Plot(key, heading, caption, partial(draw, setting), **options))
        return plots


def _draw_curve(
    axes: Axes, curve: NDArray[np.float64], style: Style, gain: float = 1, shift: float = 0
) -> None:
    places, least, middle, most, deviations = curve
    # A bar stays inside the band, since it could otherwise pass zero on a logarithmic axis.
    low, high = np.maximum(middle - deviations, least), np.minimum(middle + deviations, most)
    least, low, middle, high, most = gain * np.stack([least, low, middle, high, most]) + shift
    axes.fill_between(places, least, most, color=style["color"], alpha=0.12, lw=0)
    axes.vlines(places, low, high, color=style["color"], linewidth=1.2)
    axes.plot(places, middle, **{"marker": "o", "markersize": 3.5, **style})


def _draw_errors(setting: _Setting, axes: Axes) -> None:
    for key, (_, style) in zip(("train_error", "test_error"), _ERRORS, strict=True):
        _draw_curve(axes, setting.curve(attrgetter(key)), style, gain=100)
    setting.label(axes)
    axes.set_ylabel("error, %")


def _draw_bounds(entries: Legend, setting: _Setting, axes: Axes) -> None:
    for name, style in entries:
        if name == "test error":
            _draw_curve(axes, setting.curve(lambda run: drawing.log10(run.test_error)), style)
        else:
            _draw_curve(axes, setting.curve(partial(_value_of, UNCAPPED + name)), style)
    axes.axhline(0, color=GREY, linewidth=0.8)
    setting.label(axes)
    axes.set_ylabel("uncapped bound, or error")
    drawing.logarithmic(axes.yaxis)


def _draw_measure(name: str, quantity: Quantity, setting: _Setting, axes: Axes) -> None:
    curve = _, least, _, most, _ = setting.curve(quantity)
    _draw_curve(axes, curve, {"color": drawing.colour(0)})
    if 0 < 100 * float(least.min()) < most.max():
        axes.set_yscale("log")
    setting.label(axes)
    axes.set_ylabel(name)


def _draw_overview(quantities: dict[str, Quantity], setting: _Setting, axes: Axes) -> None:
    for row, quantity in enumerate(quantities.values()):
        curve = _, least, middle, most, _ = setting.curve(quantity)
        low, high = float(least.min()), float(most.max())
        gain = -_ROW_HEIGHT / ((high - low) or math.inf)  # Rows count downwards.
        style = {"color": drawing.colour(0) if row else INK, "linewidth": 1.2, "markersize": 2}
        _draw_curve(axes, curve, style, gain, row - gain * (low + high) / 2)
        first, last = (numbers.nearest(float(middle[end]), 2) for end in (0, -1))
        drawing.annotate(axes, f"{first} → {last}", row)
    drawing.name_rows(axes, [drawing.label(name, 28) for name in quantities])
    axes.tick_params(axis="y", labelsize=9)
    setting.label(axes, most=4, room=14)

"""Figures of a study."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from genbound._analyze.figures import Distribution, distributions_plot
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GREY, INK, Style
from genbound._results.page import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from genbound._study.result import Run, Setting, Study


UNCAPPED = "log10_uncapped."
MOST_VALUES = 8
"""A setting with more values than this gets no colour or tick for each."""


def measure_name(key: str) -> str:
    """What a scored quantity is called on the page."""
    return f"{key.removeprefix(UNCAPPED)} (uncapped)" if key.startswith(UNCAPPED) else key


def value_of(run: Run, key: str) -> float | None:
    """A run's value of a scored quantity."""
    values = run.log10_uncapped if key.startswith(UNCAPPED) else run.measures
    return values.get(key.removeprefix(UNCAPPED))


def ranking_plot(record: Study) -> list[Plot]:
    """Kendall's τ of every measure, with its interval."""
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


def best_plot(record: Study) -> list[Plot]:
    """The gap of each run against the measure that ranks first."""
    if not record.scores:
        return []
    key = record.scores[0].measure
    uncapped = key.startswith(UNCAPPED)
    entries, style_of = _colouring(record)
    points = []
    for run in record.runs:
        value = value_of(run, key)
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
        axes.set(xlabel=drawing.label(measure_name(key), 40), ylabel="test less training error, %")
        drawing.legend(axes, entries)

    caption = "Each dot is one network. A measure that ranks well still promises nothing."
    height = 2.8 + drawing.legend_height(len(entries))
    return [Plot("best", "The first measure and the gap", caption, draw, height)] if points else []


def study_margins_plot(record: Study) -> list[Plot]:
    """The normalised margins of every run."""
    entries, style_of = _colouring(record)
    thin: Style = {"linewidth": 1.0, "alpha": 0.7}
    shown = record.runs[:: math.ceil(len(record.runs) / 200) or 1]
    curves: list[Distribution] = [(r.normalized_margins, 0, style_of(r) | thin) for r in shown]
    return distributions_plot(curves, entries, normalised=True)


def setting_values(runs: Sequence[Run], axis: str) -> list[Setting]:
    """A setting's values: numbers in rising order, others as they come."""
    values = list(dict.fromkeys(run.settings.get(axis) for run in runs))
    return sorted(values, key=lambda v: (0, v) if isinstance(v, int | float) else (1, 0))


def _colouring(record: Study) -> tuple[list[tuple[str, Style]], Callable[[Run], Style]]:
    """Colour the runs by the setting that moves the gap most."""
    done = [run for run in record.runs if run.gap is not None]

    def effect(axis: str) -> float:
        gaps: dict[Setting, list[float]] = {}
        for run in done:
            gaps.setdefault(run.settings.get(axis), []).append(run.gap or 0)
        means = [statistics.fmean(group) for group in gaps.values()]
        return max(means) - min(means)

    fit = [axis for axis in record.axes if 1 < len(setting_values(done, axis)) <= MOST_VALUES]
    if not fit:
        return [], lambda run: {"color": drawing.colour(0)}
    axis = max(fit, key=effect)
    values = setting_values(done, axis)
    entries = drawing.series(f"{axis} {value}" for value in values)
    styles = {value: style for value, (_, style) in zip(values, entries, strict=True)}
    return entries, lambda run: styles.get(run.settings.get(axis), {"color": GREY})


_SPREAD = (
    "Dots are means over the seeds and the other settings. Bars reach one standard deviation each "
    "way, and the band runs from the least value to the greatest."
)
_ROW_HEIGHT = 0.8
Quantity = Callable[["Run"], float | None]


def deviation(values: Sequence[float]) -> float | None:
    """The sample standard deviation. One value has none."""
    return statistics.stdev(values) if len(values) > 1 else None


class _Curve(NamedTuple):
    """A quantity at each value of a setting, over the runs that have both."""

    places: list[int]
    least: list[float]
    middle: list[float]
    most: list[float]
    deviations: list[float]

    def draw(self, axes: Axes, style: Style, gain: float = 1, shift: float = 0) -> None:
        least, middle, most, deviations = map(np.array, self[1:])
        # A bar stays inside the band, since it could otherwise pass zero on a logarithmic axis.
        low, high = np.maximum(middle - deviations, least), np.minimum(middle + deviations, most)
        least, low, middle, high, most = gain * np.stack([least, low, middle, high, most]) + shift
        axes.fill_between(self.places, least, most, color=style["color"], alpha=0.12, lw=0)
        axes.vlines(self.places, low, high, color=style["color"], linewidth=1.2)
        axes.plot(self.places, middle, **{"marker": "o", "markersize": 3.5, **style})


class _Setting:
    """One setting as a horizontal axis, with its values at 0, 1, …"""

    def __init__(self, runs: Sequence[Run], name: str) -> None:
        self.name, self.runs = name, runs
        self.places = {value: place for place, value in enumerate(setting_values(runs, name))}

    def curve(self, quantity: Quantity) -> _Curve:
        groups = defaultdict(list)
        for run in self.runs:
            if (value := quantity(run)) is not None:
                groups[self.places[run.settings.get(self.name)]].append(value)
        places = sorted(groups)
        summaries = min, statistics.mean, max, lambda values: deviation(values) or 0.0
        return _Curve(places, *([of(groups[x]) for x in places] for of in summaries))

    def label(self, axes: Axes, most: int = MOST_VALUES, room: int = 36) -> None:
        """Name the axis and at most `most` of its values, tilted past `room` letters."""
        values = list(self.places)
        ticks = range(0, len(values), math.ceil(len(values) / most))
        names = [drawing.label(str(values[tick]), 16) for tick in ticks]
        crowded = len(names) * max(map(len, names)) > room
        axes.set_xticks(ticks, names, rotation=35 * crowded, ha="right" if crowded else "center")
        axes.set_xlabel(drawing.label(self.name, 40))


def bounds_plots(record: Study) -> list[Plot]:
    """For each setting that varies, the uncapped bounds and the test error against it."""
    return [_bounds_plot(setting) for setting in _settings(record)]


def errors_plots(record: Study) -> list[Plot]:
    """For each setting that varies, the training and test errors against it."""

    def draw(setting: _Setting, axes: Axes) -> None:
        entries = drawing.series(("training error", "test error"))
        for key, (_, style) in zip(("train_error", "test_error"), entries, strict=True):
            setting.curve(attrgetter(key)).draw(axes, style, gain=100)
        setting.label(axes)
        axes.set_ylabel("error, %")
        drawing.legend(axes, entries)

    return [
        Plot(
            f"errors-by-{setting.name}",
            f"Errors against {drawing.label(setting.name)}",
            _SPREAD,
            partial(draw, setting),
        )
        for setting in _settings(record)
    ]


def overview_plots(record: Study) -> list[Plot]:
    """For each setting that varies, a small curve of every measure against it."""
    quantities = _quantities(record)
    return [
        Plot(
            f"measures-by-{setting.name}",
            f"Measures against {drawing.label(setting.name)}",
            "Those that predict the gap follow the first row.",
            partial(_draw_overview, setting, quantities),
            0.9 + 0.24 * len(quantities),
        )
        for setting in _settings(record)
    ]


def measure_plots(record: Study) -> list[Plot]:
    """Each measure, and the gap, against each setting at full size."""
    quantities = _quantities(record)
    return [
        Plot(
            f"{name}-by-{setting.name}",
            f"{drawing.label(name, 40)} against {drawing.label(setting.name)}",
            _SPREAD,
            partial(_draw_measure, setting, name, quantity),
        )
        for setting in _settings(record)
        for name, quantity in quantities.items()
    ]


def _settings(record: Study) -> list[_Setting]:
    done = [run for run in record.runs if run.status == "done"]
    settings = (_Setting(done, axis) for axis in record.axes)
    return [setting for setting in settings if len(setting.places) > 1]


def _quantities(record: Study) -> dict[str, Quantity]:
    """The gap, then each measure that has a value."""
    names = dict.fromkeys(
        name for run in record.runs for name, value in run.measures.items() if value is not None
    )
    return {"gap": lambda run: run.gap, **{name: partial(_measure, name) for name in names}}


def _measure(name: str, run: Run) -> float | None:
    return run.measures.get(name)


def _uncapped(name: str, run: Run) -> float | None:
    return run.log10_uncapped.get(name)


def _bounds_plot(setting: _Setting) -> Plot:
    bounds = dict.fromkeys(name for run in setting.runs for name in run.log10_uncapped)
    curves = {name: setting.curve(partial(_uncapped, name)) for name in bounds}
    styles: dict[str, Style] = {name: {"color": drawing.bound_colour(name)} for name in bounds}
    curves["test error"] = setting.curve(lambda run: drawing.log10(run.test_error))
    styles["test error"] = {"color": INK, "linestyle": ":"}
    entries = [(name, style) for name, style in styles.items() if curves[name].places]

    def draw(axes: Axes) -> None:
        for name, style in entries:
            curves[name].draw(axes, style)
        axes.axhline(0, color=GREY, linewidth=0.8)
        setting.label(axes)
        axes.set_ylabel("uncapped bound, or error")
        drawing.logarithmic(axes.yaxis)
        drawing.legend(axes, entries)

    title = f"Bounds against {drawing.label(setting.name)}"
    height = 2.8 + drawing.legend_height(len(entries))
    return Plot(f"bounds-by-{setting.name}", title, _SPREAD, draw, height)


def _draw_measure(setting: _Setting, name: str, quantity: Quantity, axes: Axes) -> None:
    curve = setting.curve(quantity)
    curve.draw(axes, {"color": drawing.colour(0)})
    if 0 < 100 * min(curve.least) < max(curve.most):
        axes.set_yscale("log")
    setting.label(axes)
    axes.set_ylabel(drawing.label(name, 40))


def _draw_overview(setting: _Setting, quantities: Mapping[str, Quantity], axes: Axes) -> None:
    for row, quantity in enumerate(quantities.values()):
        curve = setting.curve(quantity)
        low, high = min(curve.least), max(curve.most)
        gain = -_ROW_HEIGHT / ((high - low) or math.inf)  # Rows count downwards.
        style = {"color": drawing.colour(0) if row else INK, "linewidth": 1.2, "markersize": 2}
        curve.draw(axes, style, gain, row - gain * (low + high) / 2)
        first, last = (numbers.nearest(curve.middle[end], 2) for end in (0, -1))
        drawing.annotate(axes, f"{first} → {last}", row)
    drawing.name_rows(axes, [drawing.label(name, 28) for name in quantities])
    axes.tick_params(axis="y", labelsize=9)
    setting.label(axes, most=4, room=14)

"""What `study` and `measures` store, with their pages and figures."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from genbound._analyze.figures import Distribution, distributions_plot
from genbound._base.notes import Note
from genbound._base.text import sentence
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GREY, INK, Style
from genbound._results.page import Page, Plot, Section, Table, sources
from genbound._results.result import Counts, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


Setting = bool | int | float | str | None

_ROWS_ON_SCREEN, _ROWS_ON_PAGE, _FAILURES = 12, 200, 5
_STATISTICS = (
    "A network's gap is its test error minus its training error. Kendall's tau is 1 if a measure "
    "puts every pair of networks in the same order as their gaps, and 0 if it does no better than "
    "chance. The granulated tau compares only networks that differ in one setting. Information is "
    "how much the measure says about that order, given some settings, from 0 to 1. The sign "
    "error is the share of pairs in the wrong order, for the change of setting where that is worst."
)
_OVERVIEW = (
    "Each row is one quantity on a scale of its own, and the numbers are its line's two ends. A "
    "measure that predicts the gap follows the first row. In Python, "
    'figure("MEASURE-by-SETTING") draws any row at full size.'
)
UNCAPPED = "log10_uncapped."
_BLUE = drawing.colour(0)
_MOST_VALUES = 8
"""A setting with more values than this gets no colour or tick for each."""
_MOST_CURVES = 200
_SPREAD = (
    "Dots are means over the seeds and the other settings. Bars reach one standard deviation each "
    "way, and the band runs from the least value to the greatest."
)
_ROW_HEIGHT = 0.8
Legend = list[tuple[str, Style]]
Quantity = Callable[["Run"], float | None]


@dataclass(frozen=True, kw_only=True)
class Run:
    """One network: trained or read, then analysed and measured. A failed run has no numbers."""

    id: str
    """A digest of the settings and the data."""
    settings: dict[str, Setting]
    status: Literal["done", "failed"]
    failure: str | None = None
    n: int | None = None
    epochs_run: int | None = None
    train_error: float | None = None
    test_error: float | None = None
    gap: float | None = None
    """The test error minus the training error."""
    measures: dict[str, float | None] = field(default_factory=dict)
    bounds: dict[str, float] = field(default_factory=dict)
    """The value of each bound that applies, on its own at the study's δ."""
    log10_uncapped: dict[str, float | None] = field(default_factory=dict)
    """The same bounds in the form that compares networks."""
    normalized_margins: tuple[float, ...] = ()
    """Quantiles, at evenly spaced levels from 0 to 1, of the spectrally normalised margins."""
    warnings: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Estimate:
    """A statistic, with a 95 % interval where the runs allow one."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True, kw_only=True)
class Score:
    """How well one measure predicts the gap. A statistic that the runs cannot give is `None`."""

    measure: str
    """A measure's name, or `log10_uncapped.NAME` for a bound."""
    runs: int
    """Finished runs on which it is defined."""
    kendall_tau: Estimate | None
    """From −1 to 1; higher is better."""
    granulated_tau: Estimate | None
    """The mean of `tau_by_axis`; higher is better."""
    tau_by_axis: dict[str, float]
    """Kendall's τ among runs that differ in that setting alone."""
    mutual_information: Estimate | None
    """Conditional and normalised, from 0 to 1; higher is better."""
    robust_sign_error: Estimate | None
    """In the worst environment, from 0 to 1; lower is better."""
    mean_sign_error: Estimate | None
    """Averaged over the environments; lower is better."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Study(Result):
    """Many networks, and how well each measure ranks their generalization gaps."""

    kind: ClassVar[str] = "study"
    format: ClassVar[int] = 1

    genbound_version: str
    name: str
    delta: float
    axes: tuple[str, ...]
    """The settings that vary, the seed apart."""
    runs: tuple[Run, ...]
    scores: tuple[Score, ...]
    """Best first, by Kendall's τ."""
    warnings: tuple[Note, ...]
    baseline: Score | None = None
    """The score of 1/n, which knows nothing of a network. `None` unless the sample size varies."""
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""

    def _page(self) -> Page:
        """Which measure ranks the generalization gaps best, then the evidence."""
        done = [run for run in self.runs if run.status == "done"]
        varied = f", varying {', '.join(self.axes)}" if self.axes else ""
        scores = [score for score in self.scores if score.kendall_tau]
        headline, *caveats = _verdict(scores, self.baseline, len(done))
        figures = [x for axis in self.axes if len((x := SettingPlots(done, axis)).groups) > 1]
        return Page(
            title=f"Study {self.name}",
            headline=headline,
            tone="neutral" if done else "weak",
            summary=[
                f"In the study {self.name!r}, {numbers.counted(len(done), 'run')} finished and "
                f"{len(self.runs) - len(done):,} failed{varied}.",
                "These are measures, not bounds: they rank networks, and say nothing certain about "
                "any one network.",
                *caveats,
            ],
            warnings=[note.message for note in self.warnings],
            assumed=self.assumed,
            sections=[
                Section(
                    table=_scores(scores[:_ROWS_ON_SCREEN], self.baseline),
                    remarks=numbers.left_out(len(scores) - _ROWS_ON_SCREEN, "measure"),
                    shown="terminal",
                ),
                _means(done, self.axes, _ROWS_ON_SCREEN, shown="terminal"),
                Section(
                    title="Which measures predict the gap",
                    plots=ranking_plots(self, done),
                    table=_scores(self.scores, self.baseline),
                    remarks=[_STATISTICS],
                ),
                _means(done, self.axes, _ROWS_ON_PAGE, in_latex=True),
                Section(
                    title="What each setting does to the errors and the bounds",
                    plots=[*(x.errors() for x in figures), *(x.bounds() for x in figures)],
                ),
                Section(title="Failed runs", items=_failures(self.runs), shown="everywhere"),
                Section(
                    title="Every measure against every setting",
                    intro=_OVERVIEW,
                    plots=[x.overview() for x in figures],
                    shown="appendix",
                ),
            ],
            on_request=[x.measure(name) for x in figures for name in x.measures],
            sources=[
                "The granulated tau and the conditional mutual information: Jiang, Neyshabur, "
                "Mobahi, Krishnan and Bengio (2020).",
                "The robust sign error: Dziugaite et al. (2020).",
                *sources(dict.fromkeys(name for run in done for name in run.bounds)),
            ],
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Measures(Result):
    """Complexity measures of one network. They compare networks, and none is a bound."""

    kind: ClassVar[str] = "measures"
    format: ClassVar[int] = 1

    genbound_version: str
    model: str
    label: str | None = None
    """The label column, if the data was a table."""
    seed: int
    train: Counts
    measures: dict[str, float | None]
    """`None` where the measure is not defined for this network."""
    formulas: dict[str, str]
    """One short line for each measure."""
    not_applicable: dict[str, str]
    """Why each `None` is one."""
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""

    def _page(self) -> Page:
        """Each measure with its formula. None is called a bound."""
        rows, undefined = [], defaultdict(list)
        for name, value in self.measures.items():
            if value is None:
                undefined[self.not_applicable.get(name, "it has no finite value")].append(name)
            else:
                rows.append((name, numbers.nearest(value), self.formulas.get(name, "")))
        remarks = [f"No value for {', '.join(x)}: {sentence(why)}" for why, x in undefined.items()]
        errors = numbers.counted(self.train.errors, "training error")
        label = f" The label is the column {self.label}." if self.label else ""
        table = Table(("Measure", "Value", "Formula"), "lrl", rows)
        return Page(
            title=f"Complexity measures of {self.model}",
            headline=f"{numbers.counted(len(rows), 'complexity measure')}. They compare networks, "
            "and none is a bound.",
            tone="neutral",
            summary=[f"For {self.model}: {errors} in {self.train.n:,}, seed {self.seed}.{label}"],
            warnings=[note.message for note in self.warnings],
            assumed=self.assumed,
            sections=[Section(title="Measures", table=table, remarks=remarks, shown="everywhere")],
        )


def _verdict(scores: Sequence[Score], baseline: Score | None, done: int) -> list[str]:
    """The headline, then how the ranked `scores` compare with chance and with the baseline."""
    taus = [score.kendall_tau for score in scores if score.kendall_tau]
    if not taus:
        lines = [f"With {numbers.counted(done, 'finished run')}, no measure can be ranked."]
    elif taus[0].value <= 0:
        lines = [f"Over {done:,} networks, no measure rises with the generalization gap."]
    else:
        lines = [
            f"Over {scores[0].runs:,} networks, {measure_name(scores[0].measure)} ranks the "
            f"generalization gap best, with Kendall's tau {_value(taus[0])}."
        ]
        if taus[0].low is None or taus[0].low <= 0:
            lines.append("These runs cannot tell even the best measure from chance.")
    if baseline and (plain := baseline.kendall_tau) and plain.high is not None:
        ahead = sum(tau.value > plain.high for tau in taus)
        lines.append(
            f"The baseline 1/n, which knows only the sample size, has tau {_value(plain)}. Of the "
            f"{len(scores):,} ranked, {ahead:,} lie above its interval."
        )
    return lines


def _value(estimate: Estimate | None) -> str:
    return f"{estimate.value:.2f}" if estimate else numbers.MISSING


def _scores(scores: Sequence[Score], baseline: Score | None) -> Table:
    rows = [
        (
            f"{score.measure} (baseline)" if score is baseline else measure_name(score.measure),
            f"{score.runs:,}",
            _value(score.kendall_tau),
            _value(score.granulated_tau),
            _value(score.mutual_information),
            _value(score.robust_sign_error),
        )
        for score in filter(None, [*scores, baseline])
    ]
    return Table(
        ("Measure", "Runs", "Kendall", "Granulated", "Information", "Sign error"), "lrrrrr", rows
    )


def _failures(runs: Sequence[Run]) -> list[str]:
    reasons = Counter(run.failure or "no reason given" for run in runs if run.status == "failed")
    lines = [
        f"{numbers.counted(count, 'run')}: {sentence(reason)}"
        for reason, count in reasons.most_common(_FAILURES)
    ]
    return lines + numbers.left_out(len(reasons) - _FAILURES, "reason")


def _means(done: Sequence[Run], axes: Sequence[str], room: int, **shown: Any) -> Section:
    """For the first `room` combinations of settings, the mean and deviation over their runs."""
    groups = defaultdict(list)
    for run in done:
        name = ", ".join(f"{axis} {run.settings.get(axis)}" for axis in axes)
        groups[name or "all runs"].append((run.train_error, run.test_error, run.gap))
    rows = [
        (name, f"{len(errors):,}", *map(_percentages, zip(*errors, strict=True)))
        for name, errors in list(groups.items())[:room]
    ]
    header = ("Setting", "Runs", "Training error, %", "Test error, %", "Gap, %")
    return Section(
        title="Each setting: mean ± standard deviation over its runs",
        table=Table(header, "lrrrr", rows),
        remarks=numbers.left_out(len(groups) - room, "setting"),
        **shown,
    )


def _percentages(shares: Sequence[float | None]) -> str:
    known = [100 * share for share in shares if share is not None]
    mean = numbers.nearest(statistics.mean(known) if known else None, 3)
    return f"{mean} ± {numbers.nearest(statistics.stdev(known), 2)}" if known[1:] else mean


def measure_name(key: str) -> str:
    """What a scored quantity is called on the page."""
    return f"{key.removeprefix(UNCAPPED)} (uncapped)" if key.startswith(UNCAPPED) else key


def value_of(key: str, run: Run) -> float | None:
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
    scores = filter(None, [*record.scores, record.baseline])
    taus = [(score.measure, score.kendall_tau) for score in scores if score.kendall_tau]

    def draw(axes: "Axes") -> None:
        for row, (_, tau) in enumerate(taus):
            if tau.low is not None and tau.high is not None:
                axes.plot([tau.low, tau.high], [row, row], color=_BLUE, alpha=0.45)
            axes.plot(tau.value, row, "o", color=_BLUE, markersize=4.5)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set(xlabel="Kendall's τ with the gap", xlim=(-1.05, 1.05), xticks=(-1, 0, 1))
        drawing.name_rows(axes, [drawing.label(measure_name(name), 30) for name, _ in taus])
        axes.tick_params(axis="y", labelsize=9)

    caption = (
        "At 1 a measure orders the networks exactly as their generalization gaps do, at 0 it says "
        "nothing, and below 0 it points the wrong way. Lines are 95 % intervals."
    )
    return [Plot("ranking", "The ranking", caption, draw, 0.8 + 0.17 * len(taus))] if taus else []


def _best_plot(key: str, styled: list[tuple[Run, Style]], legend: Legend) -> list[Plot]:
    """The gap of each run against the measure that ranks first."""
    points = [(value_of(key, run), run.gap, style["color"]) for run, style in styled]
    points, uncapped = [point for point in points if None not in point], key.startswith(UNCAPPED)

    def draw(axes: "Axes") -> None:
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
        self.measures |= {name: partial(value_of, name) for name in dict.fromkeys(names)}

    def errors(self) -> Plot:
        legend = drawing.series(("training error", "test error"))

        def draw(axes: "Axes") -> None:
            for key, (_, style) in zip(("train_error", "test_error"), legend, strict=True):
                _draw_band(axes, *self._band(attrgetter(key)), **style)
            axes.yaxis.set_major_formatter("{x:.1%}")

        return self._plot("errors", "Errors", draw, legend=legend)

    def bounds(self) -> Plot:
        """The uncapped bounds, with the test error to compare them with."""
        names = (x for run in self.runs for x, v in run.log10_uncapped.items() if v is not None)
        legend: Legend = [(x, {"color": drawing.bound_colour(x)}) for x in dict.fromkeys(names)]
        dotted: Style = {"color": INK, "linestyle": ":"}

        def draw(axes: "Axes") -> None:
            for name, style in legend:
                _draw_band(axes, *self._band(partial(value_of, UNCAPPED + name)), **style)
            _draw_band(axes, *self._band(lambda run: drawing.log10(run.test_error)), **dotted)
            axes.axhline(0, color=GREY, linewidth=0.8)
            axes.set_ylabel("uncapped bound, or error")
            drawing.logarithmic(axes.yaxis)

        return self._plot("bounds", "Bounds", draw, legend=[*legend, ("test error", dotted)])

    def measure(self, name: str) -> Plot:
        def draw(axes: "Axes") -> None:
            places, values = self._band(self.measures[name])
            _draw_band(axes, places, values, _BLUE)
            axes.set_ylabel(drawing.label(name, 40))
            if 0 < 100 * float(values.min()) < values.max():
                axes.set_yscale("log")

        return self._plot(name, drawing.label(name, 40), draw)

    def overview(self) -> Plot:
        """A small curve of the gap, and one of each measure, each on a scale of its own."""

        def draw(axes: "Axes") -> None:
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
        """The places where a quantity has values, and for each a row that `_draw_band` takes."""
        rows = {}
        for place, runs in enumerate(self.groups.values()):
            if values := [value for value in map(quantity, runs) if value is not None]:
                least, mean, greatest = min(values), statistics.mean(values), max(values)
                deviation = statistics.stdev(values) if values[1:] else 0
                # A bar stays inside the band, or it could pass zero on a logarithmic axis.
                bar = max(mean - deviation, least), min(mean + deviation, greatest)
                rows[place] = least, mean, greatest, *bar
        return list(rows), np.array(list(rows.values())).reshape(-1, 5)

    def _plot(self, name: str, title: str, draw: Callable[["Axes"], None], **options: Any) -> Plot:
        """A figure that `draw` fills, with the setting on its horizontal axis."""
        setting, values = drawing.label(self.setting), list(self.groups)

        def labelled(axes: "Axes") -> None:
            draw(axes)
            ticks = range(0, len(values), math.ceil(len(values) / _MOST_VALUES))
            names = [drawing.label(str(values[tick]), 16) for tick in ticks]
            axes.set_xticks(ticks, names, rotation=35, ha="right")
            axes.set_xlabel(setting)

        key = f"{name}-by-{self.setting}"
        return Plot(key, f"{title} against {setting}", _SPREAD, labelled, **options)


def _draw_band(
    axes: "Axes", places: list[int], values: NDArray[np.float64], color: str, linestyle: str = "-"
) -> None:
    least, mean, greatest, low, high = values.T
    axes.vlines(places, low, high, color=color, linewidth=1.2)
    axes.fill_between(places, least, greatest, color=color, alpha=0.15, lw=0)
    axes.plot(places, mean, marker="o", markersize=3, color=color, linestyle=linestyle)

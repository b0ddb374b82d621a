"""What `study` and `measures` store, and their pages."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from genbound._base.notes import Note
from genbound._base.text import sentence
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, sources
from genbound._results.result import Counts, Result
from genbound._study.figures import SettingPlots, measure_name, ranking_plots

Setting = bool | int | float | str | None

_ROWS_ON_SCREEN, _ROWS_ON_PAGE, _FAILURES = 12, 200, 5
_STATISTICS = (
    "A network's gap is its test error minus its training error. Kendall's tau is 1 if a measure "
    "puts every pair of networks in the same order as their gaps, and 0 if it does no better than "
    "chance. The granulated tau compares only networks that differ in one setting. Information is "
    "how much the measure tells of that order once some settings are known, from 0 to 1. The sign "
    "error is the share of pairs in the wrong order, for the change of setting where that is worst."
)
_OVERVIEW = (
    "Each row is one quantity on a scale of its own, and the numbers are its line's two ends. A "
    "measure that predicts the gap follows the first row. In Python, "
    'figure("MEASURE-by-SETTING") draws any row at full size.'
)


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
                f"In {self.name}, {numbers.counted(len(done), 'run')} finished and "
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

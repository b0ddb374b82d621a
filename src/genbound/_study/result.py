"""What `study` and `measures` store, and their pages."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from genbound._base.notes import Note
from genbound._base.text import sentence
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, Tile, sources
from genbound._results.result import Counts, Result
from genbound._study.figures import UNCAPPED, SettingPlots, measure_name, ranking_plots

Setting = bool | int | float | str | None

_SCORES_ON_SCREEN, _SETTINGS_ON_SCREEN, _RUNS_ON_PAGE, _FAILURES = 10, 12, 200, 5
_MEASURES_BESIDE_SETTINGS = 2
_STATISTICS = (
    "A network's gap is its test error minus its training error. Kendall's tau is 1 if a measure "
    "puts every pair of networks in the same order as their gaps, and 0 if it does no better than "
    "chance. The granulated tau compares only networks that differ in one setting. Information is "
    "how much the measure tells of that order once some settings are known, from 0 to 1. The sign "
    "error is the share of pairs in the wrong order, for the change of setting where that is worst."
)
_OVERVIEW = (
    "Each row is one quantity on a scale of its own: the line is its mean over the other "
    "settings, and the band runs from least to greatest. The numbers are the line's two ends. In "
    'Python, figure("MEASURE-by-SETTING") draws any row at full size.'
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
        return _study_page(self)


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
        return _measures_page(self)


def _study_page(record: Study) -> Page:
    """Which measure ranks the generalization gaps best, then the evidence."""
    done = [run for run in record.runs if run.status == "done"]
    failed = len(record.runs) - len(done)
    varied = f", varying {', '.join(record.axes)}" if record.axes else ""
    scores = [score for score in record.scores if score.kendall_tau]
    unranked = [measure_name(score.measure) for score in record.scores if not score.kendall_tau]
    measures = [score.measure for score in record.scores if not score.measure.startswith(UNCAPPED)]
    headline, *caveats = _verdict(scores, record.baseline, len(done))
    remark = f"Too few runs, or no variation, to rank: {', '.join(unranked)}."
    remarks = [_STATISTICS, remark] if unranked else [_STATISTICS]
    plots = SettingPlots(record)
    return Page(
        title=f"Study {record.name}",
        headline=headline,
        tone="neutral" if done else "weak",
        summary=[
            f"In {record.name}, {numbers.counted(len(done), 'run')} finished and {failed:,} "
            f"failed{varied}.",
            "These are measures, not bounds: they rank networks, and promise nothing of any one.",
            *caveats,
        ],
        tiles=_tiles(done, failed, scores[0].kendall_tau if scores else None),
        warnings=[note.message for note in record.warnings],
        assumed=record.assumed,
        sections=[
            Section(
                table=_scores(scores[:_SCORES_ON_SCREEN], record.baseline),
                remarks=numbers.left_out(
                    len(record.scores) - min(len(scores), _SCORES_ON_SCREEN), "measure"
                ),
                shown="terminal",
            ),
            replace(_means(record, done, _SETTINGS_ON_SCREEN, []), shown="terminal"),
            Section(
                title="Which measures predict the gap" if scores else "Margins",
                plots=ranking_plots(record),
                table=_scores(scores, record.baseline),
                remarks=remarks if scores else [],
            ),
            replace(
                _means(record, done, _RUNS_ON_PAGE, measures[:_MEASURES_BESIDE_SETTINGS]),
                plots=plots.errors,
                in_latex=True,
            ),
            Section(title="What each setting does to the bounds", plots=plots.bounds),
            Section(title="Failed runs", items=_failures(record.runs), shown="everywhere"),
            Section(
                title="Every measure against every setting",
                intro=_OVERVIEW,
                plots=plots.overview,
                shown="appendix",
            ),
            _runs(record, done),
        ],
        on_request=plots.full_size,
        sources=[
            "The granulated tau and the conditional mutual information: Jiang, Neyshabur, Mobahi, "
            "Krishnan and Bengio (2020).",
            "The robust sign error: Dziugaite et al. (2020).",
            *sources(dict.fromkeys(name for run in done for name in run.bounds)),
        ],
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
            lines.append("These runs do not tell even the first measure from chance.")
    if baseline and (plain := baseline.kendall_tau) and plain.high is not None:
        ahead = sum(tau.value > plain.high for tau in taus)
        lines.append(
            f"The baseline 1/n, which knows only the sample size, has tau {_value(plain)}. Of the "
            f"{len(scores):,} ranked, {ahead:,} lie above its interval."
        )
    return lines


def _tiles(done: Sequence[Run], failed: int, tau: Estimate | None) -> list[Tile]:
    tiles = [Tile("Networks", f"{len(done):,}", f"and {failed:,} failed")]
    if tau:
        interval = tau.low is not None and tau.high is not None and tau.low < tau.high
        detail = f"95 % interval {tau.low:.2f} to {tau.high:.2f}" if interval else ""
        tiles.append(Tile("Best Kendall's τ", _value(tau), detail))
    tests = [run.test_error for run in done if run.test_error is not None]
    gaps = [run.gap for run in done if run.gap is not None]
    for name, values in {"Least test error": tests, "Least gap": gaps}.items():
        if values:
            greatest = f"greatest {numbers.percent(max(values))}"
            tiles.append(Tile(name, numbers.percent(min(values)), greatest))
    return tiles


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


def _means(record: Study, done: Sequence[Run], room: int, best: Sequence[str]) -> Section:
    """For each combination of settings, the mean and the deviation over its runs."""
    groups: dict[str, list[Run]] = {}
    for run in done:
        name = ", ".join(f"{axis} {run.settings.get(axis)}" for axis in record.axes)
        groups.setdefault(name or "all runs", []).append(run)
    rows = []
    for name, runs in list(groups.items())[:room]:
        errors = zip(*((run.train_error, run.test_error, run.gap) for run in runs), strict=True)
        measured = (_spread([run.measures.get(key) for run in runs]) for key in best)
        rows.append((name, f"{len(runs):,}", *(_spread(x, 100) for x in errors), *measured))
    header = ("Setting", "Runs", "Training error, %", "Test error, %", "Gap, %", *best)
    return Section(
        title="Each setting: mean ± standard deviation over its runs",
        table=Table(header, "l" + "r" * (len(header) - 1), rows),
        remarks=numbers.left_out(len(groups) - room, "setting"),
    )


def _spread(values: Sequence[float | None], gain: float = 1) -> str:
    known = [gain * value for value in values if value is not None]
    if not known:
        return numbers.MISSING
    mean = numbers.nearest(statistics.mean(known), 3)
    return f"{mean} ± {numbers.nearest(statistics.stdev(known), 2)}" if known[1:] else mean


def _runs(record: Study, done: Sequence[Run]) -> Section:
    def name(run: Run) -> str:
        shown = [key for key in dict.fromkeys((*record.axes, "seed")) if key in run.settings]
        return ", ".join(f"{key} {run.settings[key]}" for key in shown) or run.id

    rows = [
        (name(run), *map(numbers.percent, (run.train_error, run.test_error, run.gap)))
        for run in done[:_RUNS_ON_PAGE]
    ]
    return Section(
        title="The networks",
        table=Table(("Run", "Training", "Test", "Gap"), "lrrr", rows),
        remarks=numbers.left_out(len(done) - _RUNS_ON_PAGE, "run"),
        shown="appendix",
    )


def _measures_page(record: Measures) -> Page:
    """Each measure with its formula. None is called a bound."""
    defined = {name: value for name, value in record.measures.items() if value is not None}
    rows = [(n, numbers.nearest(v), record.formulas.get(n, "")) for n, v in defined.items()]
    reasons: dict[str, list[str]] = {}
    for name in (name for name in record.measures if name not in defined):
        reason = record.not_applicable.get(name, "it has no finite value")
        reasons.setdefault(reason, []).append(name)
    undefined = [f"No value for {', '.join(n)}: {sentence(why)}" for why, n in reasons.items()]
    errors = numbers.counted(record.train.errors, "training error")
    label = f" The label is the column {record.label}." if record.label else ""
    table = Table(("Measure", "Value", "Formula"), "lrl", rows)
    return Page(
        title=f"Complexity measures of {record.model}",
        headline=f"{numbers.counted(len(rows), 'complexity measure')}. They compare networks, and "
        "none is a bound.",
        tone="neutral",
        summary=[f"For {record.model}: {errors} in {record.train.n:,}, seed {record.seed}.{label}"],
        warnings=[note.message for note in record.warnings],
        assumed=record.assumed,
        sections=[Section(title="Measures", table=table, remarks=undefined, shown="everywhere")],
    )

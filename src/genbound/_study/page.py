"""The pages of a study and of one network's measures."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from genbound._base.text import sentence
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, Tile, sources
from genbound._study.figures import (
    UNCAPPED,
    best_plot,
    bounds_plots,
    deviation,
    errors_plots,
    measure_name,
    measure_plots,
    overview_plots,
    ranking_plot,
    study_margins_plot,
)

if TYPE_CHECKING:
    from genbound._study.result import Estimate, Measures, Run, Score, Study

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


def study_page(record: Study) -> Page:
    """Which measure ranks the generalization gaps best, then the evidence."""
    done = [run for run in record.runs if run.status == "done"]
    failed = len(record.runs) - len(done)
    varied = f", varying {', '.join(record.axes)}" if record.axes else ""
    scores = [score for score in record.scores if score.kendall_tau]
    unranked = [measure_name(score.measure) for score in record.scores if not score.kendall_tau]
    best = scores[0] if scores else None
    measures = (score.measure for score in record.scores if not score.measure.startswith(UNCAPPED))
    leading = list(islice(measures, _MEASURES_BESIDE_SETTINGS))
    ranking = Section(
        title="Which measures predict the gap",
        plots=[*ranking_plot(record), *best_plot(record), *study_margins_plot(record)],
        table=_scores(scores, record.baseline),
        remarks=[_STATISTICS, *_unranked(unranked)] if scores else [],
    )
    return Page(
        title=f"Study {record.name}",
        headline=_headline(best, len(done)),
        tone="neutral" if done else "weak",
        summary=[
            f"In {record.name}, {numbers.counted(len(done), 'run')} finished and {failed:,} "
            f"failed{varied}.",
            "These are measures, not bounds: they rank networks, and promise nothing of any one.",
            *_chance(best),
            *_against_baseline(scores, record.baseline),
        ],
        tiles=_tiles(done, failed, best),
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
            ranking if scores else replace(ranking, title="Margins"),
            replace(
                _means(record, done, _RUNS_ON_PAGE, leading),
                plots=errors_plots(record),
                in_latex=True,
            ),
            Section(title="What each setting does to the bounds", plots=bounds_plots(record)),
            Section(title="Failed runs", items=_failures(record.runs), shown="everywhere"),
            Section(
                title="Every measure against every setting",
                intro=_OVERVIEW,
                plots=overview_plots(record),
                shown="appendix",
            ),
            _runs(record, done),
        ],
        on_request=measure_plots(record),
        sources=[
            "The granulated tau and the conditional mutual information: Jiang, Neyshabur, Mobahi, "
            "Krishnan and Bengio (2020).",
            "The robust sign error: Dziugaite et al. (2020).",
            *sources(dict.fromkeys(name for run in done for name in run.bounds)),
        ],
    )


def _headline(best: Score | None, done: int) -> str:
    if best is None or best.kendall_tau is None:
        return f"With {numbers.counted(done, 'finished run')}, no measure can be ranked."
    if best.kendall_tau.value <= 0:
        return f"Over {done:,} networks, no measure rises with the generalization gap."
    return (
        f"Over {best.runs:,} networks, {measure_name(best.measure)} ranks the generalization gap "
        f"best, with Kendall's tau {_value(best.kendall_tau)}."
    )


def _chance(best: Score | None) -> list[str]:
    tau = best.kendall_tau if best else None
    if tau and tau.value > 0 and (tau.low is None or tau.low <= 0):
        return ["These runs do not tell even the first measure from chance."]
    return []


def _against_baseline(scores: Sequence[Score], baseline: Score | None) -> list[str]:
    tau = baseline.kendall_tau if baseline else None
    if tau is None or tau.high is None:
        return []
    ahead = sum(s.kendall_tau is not None and s.kendall_tau.value > tau.high for s in scores)
    return [
        f"The baseline 1/n, which knows only the sample size, has tau {_value(tau)}. Of the "
        f"{len(scores):,} ranked, {ahead:,} lie above its interval."
    ]


def _unranked(names: Sequence[str]) -> list[str]:
    return [f"Too few runs, or no variation, to rank: {', '.join(names)}."] if names else []


def _tiles(done: Sequence[Run], failed: int, best: Score | None) -> list[Tile]:
    tiles = [Tile("Networks", f"{len(done):,}", f"and {failed:,} failed")]
    tau = best.kendall_tau if best else None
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
    mean, spread = numbers.nearest(statistics.mean(known), 3), deviation(known)
    return mean if spread is None else f"{mean} ± {numbers.nearest(spread, 2)}"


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


def measures_page(record: Measures) -> Page:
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

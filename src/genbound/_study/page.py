"""The pages of a study and of one network's measures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from genbound._base.text import sentence
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, Tile, sources
from genbound._study.figures import (
    best_plot,
    bounds_plots,
    measure_name,
    measure_plots,
    overview_plots,
    ranking_plot,
    study_margins_plot,
)
from genbound._study.result import Estimate, Measures, Run, Score, Study

_SCORES_ON_SCREEN, _RUNS_ON_PAGE, _FAILURES = 15, 200, 5
_STATISTICS = (
    "Kendall's tau compares all pairs of networks; the granulated tau only pairs that differ in "
    "one setting. Mutual information is conditional and normalised. For these, higher is better. "
    "The sign error is in the worst environment, and lower is better."
)
_OVERVIEW = (
    "Each row is one quantity on a scale of its own: the line is its median over the other "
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
    ranking = Section(
        title="Which measures predict the gap",
        plots=[*ranking_plot(record), *best_plot(record), *study_margins_plot(record)],
        table=_scores(scores, record.baseline),
        remarks=[_STATISTICS, *_unranked(unranked)] if scores else [],
    )
    runs = _runs(record, done)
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
        screen=[
            Section(
                table=_scores(scores[:_SCORES_ON_SCREEN], record.baseline),
                remarks=numbers.left_out(
                    len(record.scores) - min(len(scores), _SCORES_ON_SCREEN), "measure"
                ),
            ),
            Section(title="Failed", items=_failures(record.runs)),
        ],
        sections=[
            *([ranking] if scores else [runs, replace(ranking, title="Margins")]),
            Section(title="What each setting does to the bounds", plots=bounds_plots(record)),
            Section(title="Failed runs", items=_failures(record.runs)),
        ],
        appendix=[
            Section(
                title="Every measure against every setting",
                intro=_OVERVIEW,
                plots=overview_plots(record),
            ),
            *([runs] if scores else []),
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
    )


def measures_page(record: Measures) -> Page:
    """Each measure with its formula. None is called a bound."""
    defined = {name: value for name, value in record.measures.items() if value is not None}
    rows = [(n, numbers.nearest(v), record.formulas.get(n, "")) for n, v in defined.items()]
    reasons: dict[str, list[str]] = {}
    for name in (name for name in record.measures if name not in defined):
        reason = record.not_applicable.get(name, "it has no finite value")
        reasons.setdefault(reason, []).append(name)
    undefined = [f"Not defined: {', '.join(n)}: {sentence(why)}" for why, n in reasons.items()]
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
        screen=[Section(table=table, remarks=undefined)],
        sections=[Section(title="Measures", table=table, remarks=undefined)],
    )

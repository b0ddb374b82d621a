"""The result of `holdout`, and its page: the answer in words, what to do next, and each bound."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from genbound._base.errors import argument, reraise
from genbound._base.notes import Note
from genbound._base.text import shorten
from genbound._holdout.metrics import KINDS, split_name
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GUESSING, INK, Style
from genbound._results.page import Page, Plot, Section, Table, confidence_explained, scope
from genbound._results.result import Record, Result
from genbound.theory._guarantee import Guarantee, Side, Spent

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_FRAME_COLUMNS = ["metric", "subset", "side", "value", "estimate", "n", "delta", "bound"]
_SPELT_SIGNS = {"<=": "le ", ">=": "ge ", "<": "lt ", ">": "gt "}
_SUBSETS_ON_SCREEN, _SUBSETS_IN_PLOT, _SUBSETS_ON_PAGE, _PLOTS = 9, 21, 501, 12
_SIGN = {"upper": 1, "lower": -1}
_WORDS = {"upper": "at most", "lower": "at least"}
_MEASURED: Style = {"color": INK, "marker": "x", "linestyle": ""}
_PROVED: Style = {"color": drawing.colour(0), "marker": "o", "linestyle": ""}
_MISSES: Style = {"color": drawing.colour(1), "marker": "s", "linestyle": ""}
_HOW_TO_CHECK = (
    "This page only repeats what the record says. Given the record's folder and the inputs below, "
    "the command “genbound verify” recomputes every number."
)
_APART = "The proof that a rule is broken is a separate claim, with its own chance of being false."
_GAFFKE = "Gaffke (2005), proved in a preprint by Vlassis and Thomas (2026)"
_SOURCES = {
    "binomial": "the exact binomial tail. Clopper and Pearson (1934).",
    "gaffke": f"the mean of a bounded value. {_GAFFKE}.",
    "betting": "the mean of a bounded value, by betting. Waudby-Smith and Ramdas (2024).",
    "sequential": "a betting bound that holds at every sample size at once. Ville (1939); "
    "Waudby-Smith and Ramdas (2024).",
    "paired": "binomial bounds on how often just one model errs, and on which one that is.",
    "stratified": "a binomial bound for each class or, for many, that of Hoeffding (1963).",
    "weighted": f"a bound for each class by {_GAFFKE}, or one for all by Hoeffding (1963).",
    "rates": "from binomial bounds on the recall and the false-positive rate.",
    "order-statistic": "a threshold from an order statistic. Tong, Feng and Li (2018).",
    "auc-blocks": f"the mean of the AUCs of disjoint blocks of rows. {_GAFFKE}.",
    "judged": f"prediction-powered inference (Angelopoulos et al. 2023), with {_GAFFKE}.",
    "sampled-difference": f"how often two models differ, times their difference there. {_GAFFKE}.",
    "gap": "the largest distance between the subgroups' bounds, which all hold together.",
}


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """A rule, and whether it was proved for all rows and in every subgroup."""

    rule: str
    """Such as `recall[bad]>=0.7`."""
    metric: str
    limit: float
    met: bool
    missed_in: tuple[str | None, ...]
    """The subsets in which it was not proved. `None` stands for all rows."""
    outcome: Literal["met", "broken", "undecided"] = "undecided"
    """`broken` means that the rule is proved not to hold. Only `met` passes."""
    disproved_by: Guarantee | None = None
    """The bound that shows a rule to be broken. It is not among those that hold together."""
    more_labels: int | None = None
    """For an undecided rule, about how many more labelled rows, or groups, would settle it."""

    def __post_init__(self) -> None:
        if self.met:  # A file need not hold `outcome`.
            object.__setattr__(self, "outcome", "met")


@dataclass(frozen=True, kw_only=True)
class Judge:
    """What a judge's verdicts added to the labels."""

    column: str
    agreement: float
    """The share of the labelled rows on which its verdict is the label."""
    labels_alone: tuple[Guarantee, ...]
    """The bounds for all rows without the judge. They are for comparison, and are not claimed."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Holdout(Result):
    """Bounds on a model's metrics. With probability 1 − `delta`, all `guarantees` hold together."""

    kind: ClassVar[str] = "holdout"
    format: ClassVar[int] = 1

    genbound_version: str
    errors: int | None
    """How many of the `n` rows the model got wrong. `None` if that was not counted."""
    n: int
    delta: float
    value: float
    """The first guarantee's."""
    guarantees: tuple[Guarantee, ...] = ()
    """Each metric for all rows, then each metric in each subgroup."""
    deltas: tuple[Spent, ...] = ()
    rules: tuple[Requirement, ...] = ()
    voided_by: tuple[str, ...] = ()
    """Under `strict`, the codes of the warnings and of what was assumed."""
    passed: bool = True
    """Whether every rule was met, and `voided_by` is empty."""
    model: str | None = None
    """The model's name, or its column. `None` for a result from counts."""
    against: str | None = None
    label: str | None = None
    threshold: float | None = None
    """A score above this was taken for the class `positive`. `None` if no threshold was applied."""
    threshold_rows: int = 0
    """How many of the rows were set aside to choose the threshold. No bound counts them."""
    against_threshold: float | None = None
    positive: str | None = None
    by: str | None = None
    """The column of the subgroups. Several have commas between them."""
    group: str | None = None
    groups: int | None = None
    """How many groups the rows fall into."""
    where: str | None = None
    """The condition that picked the rows."""
    rows_read: int | None = None
    """How many rows there were before that."""
    labelled: int | None = None
    """How many of the rows have a label, if not all do."""
    judge: Judge | None = None
    sequential: bool = False
    curve: tuple[Guarantee, ...] = ()
    """The robust error at a range of radii. These hold together, but apart from `guarantees`."""
    tries: int = 1
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...] = ()
    remarks: tuple[Note, ...] = ()
    """What was seen and found harmless, such as rows that repeat by chance. `strict` allows it."""
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    record: Record | None = None

    def __post_init__(self) -> None:
        # A file may hold only the counts and their bound.
        if not self.guarantees:
            estimate = None
            if self.errors is not None and abs(self.errors) <= self.n > 0:
                estimate = self.errors / self.n
            only = Guarantee(
                metric="error", value=self.value, estimate=estimate, n=self.n, delta=self.delta
            )
            object.__setattr__(self, "guarantees", (only,))
            object.__setattr__(self, "deltas", (Spent("error", self.delta),))

    def to_frame(self) -> "pd.DataFrame":
        """The guarantees, one to a row."""
        import pandas as pd

        return pd.DataFrame(map(vars, self.guarantees), columns=_FRAME_COLUMNS)

    def to_metrics(self) -> dict[str, float]:
        """Each bound and measured value under a flat name, as `mlflow.log_metrics` takes them.

        Examples:
            >>> import genbound
            >>> list(genbound.holdout(errors=219, samples=10_000).to_metrics())
            ['error.upper', 'error.measured', 'passed']
        """
        places = dict.fromkeys((one.metric, one.subset) for one in self.guarantees)
        stems = {place: ".".join(_flat(x) for x in place if x is not None) for place in places}
        # Names that differ only in signs, such as C++ and C#, are told apart by a hash.
        counts, flat = Counter(stem.lower() for stem in stems.values()), {}
        for one in self.guarantees:
            stem = stems[place := (one.metric, one.subset)]
            if counts[stem.lower()] > 1:
                stem += "_" + hashlib.sha256(ascii(place).encode()).hexdigest()[:8]
            flat[f"{stem}.{one.side}"] = one.value
            if one.estimate is not None:
                flat[f"{stem}.measured"] = one.estimate
        return flat | {"passed": float(self.passed)}

    def _page(self) -> Page:
        return _holdout_page(self)


def _flat(name: str) -> str:
    worded = re.sub("[<>]=?", lambda sign: _SPELT_SIGNS[sign[0]], name)
    return re.sub(r"[^\w-]+", "_", worded.replace("]-", "-")).strip("_")[:110]


def _holdout_page(result: Holdout) -> Page:
    metrics, first = _worst_first(result), result.guarantees[0]
    rules = [_outcome(result, rule) for rule in result.rules]
    used = dict.fromkeys(one.bound for one in result.guarantees)
    names = dict.fromkeys(one.metric for one in result.guarantees)
    meanings = list(dict.fromkeys(x for name in names for x in _meanings(name)))
    if any(rule.outcome == "undecided" for rule in result.rules):
        meanings.append("“Undecided” means that the rows prove neither the rule nor its opposite.")
    hashes = [
        f"{name}: SHA-256 of its {x.of} {x.sha256}" if x.sha256 else f"{name}: no hash"
        for name, x in (result.record.inputs.items() if result.record else ())
    ]
    sections = [
        Section(title="What to do next", items=_next_steps(result), shown="everywhere"),
        Section(title="Rules", items=rules if len(rules) > 1 else (), shown="everywhere"),
        _proved(result, metrics, on_page=True),
        _proved(result, metrics, on_page=False) if len(result.guarantees) > 1 else Section(),
        Section(title="Robustness at other radii", plots=_curve(result)),
        Section(title="Seen, and found harmless", items=[note.message for note in result.remarks]),
        Section(title="What the words mean", items=[*meanings, confidence_explained(result.delta)]),
        Section(title="Record", intro=_HOW_TO_CHECK, items=hashes, shown="appendix"),
    ]
    worst_possible = _in_percent(first.metric) and first.value == (first.side == "upper")
    trivial = worst_possible or too_small(first)
    return Page(
        title=f"Held-out bounds for {result.model}" if result.model else "Held-out bound",
        headline=_headline(result) + scope(result.group, result.where),
        tone="proved" if result.passed and (result.rules or not trivial) else "weak",
        summary=_summary(result),
        assumed=result.assumed,
        warnings=[note.message for note in result.warnings],
        sections=sections,
        assumptions=result.assumptions,
        sources=[f"{name}: {_SOURCES[name]}" for name in used if name in _SOURCES],
        date=result.record.date if result.record else None,
    )


def missed(result: Holdout) -> list[str]:
    """A line for each reason why the result did not pass."""
    voided = [f"{argument('strict', True)} does not allow {code}." for code in result.voided_by]
    return [_outcome(result, rule) for rule in result.rules if not rule.met] + voided


def _outcome(result: Holdout, rule: Requirement) -> str:
    return f"{rule.rule} is {rule.outcome}: {_why(result, rule)}."


def too_small(guarantee: Guarantee) -> bool:
    """Whether it rests on so few draws that even a flawless model could not beat a coin."""
    return 0.5**guarantee.n >= guarantee.delta


def _in_percent(metric: str) -> bool:
    kind = KINDS.get(split_name(metric)[0])
    return kind is not None and kind.percent


def _number(metric: str, value: float | None, side: Side | None = None) -> str:
    """A value of a metric. A bound is rounded to its `side`."""
    if value is None:
        return numbers.MISSING
    if not _in_percent(metric):
        rounded = {"upper": numbers.upper, "lower": numbers.lower, None: numbers.nearest}
        return rounded[side](value)
    percent = {"upper": numbers.upper_percent, "lower": numbers.lower_percent}
    text = percent[side](value) if side else numbers.percent(value)
    return text.replace("%", "percentage points") if split_name(metric)[2] else text


def _bound(one: Guarantee) -> str:
    return f"{_WORDS[one.side]} {_number(one.metric, one.value, one.side)}"


def _phrase(metric: str) -> str:
    """A metric in words."""
    kind, inside, suffix = split_name(metric)
    phrase = KINDS[kind].phrase.format(inside) if kind in KINDS else f"the average {kind}"
    if suffix == "difference":
        return f"the difference in {phrase.rstrip(',')} (first model minus second)"
    return f"the largest gap between subgroups in {phrase}" if suffix else phrase


def _meanings(metric: str) -> list[str]:
    kind, inside, suffix = split_name(metric)
    base = f"{kind}[{inside}]" if inside else kind
    known = KINDS.get(kind)
    meaning = (known.meaning or known.phrase) if known else "the average of your own loss"
    derived = {
        "difference": f"{metric} is the first model's {base} minus the second model's.",
        "gap": f"{metric} is the largest difference in {base} between two subgroups.",
    }
    return [f"{base} is {meaning.format(inside)}.", *([derived[suffix]] if suffix else [])]


def _place(one: Guarantee) -> str:
    return "" if one.subset is None else f" for {shorten(one.subset, 60)}"


def _claim(one: Guarantee) -> str:
    return f"{_phrase(one.metric)} is {_bound(one)}{_place(one)}"


def _side(rule: Requirement) -> Side:
    return "lower" if rule.rule.rpartition("=")[0].endswith(">") else "upper"


def _of_rule(result: Holdout, rule: Requirement) -> list[Guarantee]:
    return [x for x in result.guarantees if (x.metric, x.side) == (rule.metric, _side(rule))]


def _why(result: Holdout, rule: Requirement) -> str:
    """What decides a rule, in words."""
    worst = rule.disproved_by or max(_of_rule(result, rule), key=_badness, default=None)
    if worst is None:
        return "it has no guarantee"
    asked = f"the rule asks for {_WORDS[_side(rule)]} {_number(rule.metric, rule.limit)}"
    others = " (the weakest bound)" if worst.subset and rule.outcome != "broken" else ""
    if rule.outcome == "undecided":
        return f"{asked}, but these rows only prove that {_claim(worst)}{others}"
    return f"{_claim(worst)}{others}, and {asked}"


def _headline(result: Holdout) -> str:
    confidence = f"{numbers.confidence(result.delta)} confidence"
    for rule in sorted(result.rules, key=lambda rule: rule.outcome != "broken"):
        if rule.outcome == "broken":
            return f"Failed: with {confidence} {_why(result, rule)}."
        if rule.outcome == "undecided":
            return f"Undecided: {_why(result, rule)}."
    if result.voided_by:
        return "Not passed: this is a strict gate, and the result has a warning or an override."
    if len(result.rules) == 1:
        return f"Passed: with {confidence} {_why(result, result.rules[0])}."
    if count := len(result.rules):
        every = "both" if count == 2 else f"all {count}"
        return f"Passed: {every} rules are met, with {confidence}."
    return f"With {confidence} {_claim(result.guarantees[0])}."


def _summary(result: Holdout) -> list[str]:
    first, rows = result.guarantees[0], numbers.counted(result.n, "held-out row")
    if result.where:
        rows += f" with {result.where}"
    if result.errors is not None:
        errors = numbers.counted(result.errors, "error")
        rows = f"{errors} in {rows} ({numbers.rate(result.errors, result.n)})"
    if result.labelled is not None:
        rows += f", of which {result.labelled:,} are labelled"
    label = f", with the labels in the column {result.label}" if result.label else ""
    lines = [f"For {result.model}: {rows}{label}." if result.model else f"That is from {rows}."]
    if result.against:
        lines[0] += f" The second model is {result.against}."
    plain = first.metric == "error" and result.errors is not None and not result.group
    plain = plain and first.bound in (None, "binomial", "sequential")
    if len(result.guarantees) == 1 and not plain:
        measured = "With the judge, the measured" if result.judge else "The measured"
        measured = "Averaged over groups, the measured" if result.group else measured
        if any(note.code == "class-shares" for note in result.assumptions):
            measured = "Weighted by the true class shares, the measured"
        lines[0] += f" {measured} {first.metric} is {_number(first.metric, first.estimate)}."
    if any(split_name(one.metric)[0] == "robust-error" for one in result.guarantees):
        lines.append(
            "The measured robust-error counts the rows that are wrong or could not be proved safe. "
            "No attack was run."
        )
    if result.threshold is not None:
        lines.append(f"A score above the threshold {result.threshold!r} means '{result.positive}'.")
    elif result.positive is not None and not all(_in_percent(x.metric) for x in result.guarantees):
        lines.append(f"A high score stands for '{result.positive}'.")
    if result.threshold_rows:
        lines.append(
            f"The threshold was chosen on {result.threshold_rows:,} rows that were picked at "
            "random. The bounds use only the other rows."
        )
    if result.against_threshold not in (None, result.threshold):
        lines.append(f"The second model's threshold is {result.against_threshold!r}.")
    if result.judge:
        alone = "; ".join(
            f"{x.metric} is measured at {_number(x.metric, x.estimate)} and proved {_bound(x)}"
            for x in result.judge.labels_alone
        )
        lines.append(
            f"The judge in the column {result.judge.column} agrees with "
            f"{numbers.percent(result.judge.agreement)} of the labels. For comparison only, and "
            f"not guaranteed together with the bound above: from the labels alone, {alone}."
        )
    if result.group:
        lines.append(
            f"The rows fall into {numbers.counted(result.groups or 0, 'group')} by {result.group}. "
            "Each bound is on the average over groups, so a group with many rows counts no more "
            "than a group with one."
        )
    if result.sequential:
        lines.append(
            "This holds however often you add rows and look again. It does not cover drift: it "
            "says nothing if the data or the model changes over time."
        )
    if result.tries > 1:
        lines.append(f"It holds even if this is the best of {result.tries:,} tries.")
    return lines


def _next_steps(result: Holdout) -> list[str]:
    steps = [_advice(result, rule) for rule in result.rules if not rule.met]
    if any(rule.outcome == "undecided" for rule in result.rules):
        steps.append(
            "Add the new rows to these, and run the same command again."
            if result.sequential
            else "Collect a new test set, and leave out the rows used here: adding to them "
            "after seeing this result would void the guarantee. To be free to add rows to the new "
            f"test later, use {argument('sequential', True)} from its first run."
        )
    if result.voided_by:
        steps.append(
            f"Remove the cause of each warning or override ({', '.join(result.voided_by)}), or "
            f"leave out {argument('strict', True)}. The manual's page of codes says how."
        )
    return steps


def _advice(result: Holdout, rule: Requirement) -> str:
    """What would settle a rule that is not met."""
    if rule.outcome == "broken":
        return f"Improve the model: more labels will not make it meet {rule.rule}."
    unit, sign = "labelled group" if result.group else "label", _SIGN[_side(rule)]
    measured = [one for one in _of_rule(result, rule) if one.estimate is not None]
    for one in _of_rule(result, rule):
        if not one.n:
            return f"No row counts for {rule.metric}{_place(one)}, so the test needs such rows."
    if rule.more_labels is None or not measured:
        return f"There is no telling how many {unit}s would settle {rule.rule}."
    worst, ending = max(measured, key=lambda one: sign * (one.estimate or 0)), "broken"
    if sign * (worst.estimate or 0) <= sign * rule.limit:
        worst, ending = max(measured, key=_badness), "met"
    if result.sequential:
        start, count, unit = "About", float(rule.more_labels), f"more {unit}"
    else:
        # A new test starts from nothing, and sets a third aside again if this one did.
        more = rule.more_labels * (1.5 if result.threshold_rows else 1)
        start, count = (
            "A new test with about",
            (result.groups or result.labelled or result.n) + more,
        )
    size = numbers.counted(int(float(f"{count:.2g}")), unit)
    size += "" if result.sequential else " in all"
    return (
        f"{start} {size} would have an even chance of proving that {rule.rule} is {ending}, if "
        f"the true value is the measured {_number(rule.metric, worst.estimate)}{_place(worst)}."
    )


def _badness(one: Guarantee) -> float:
    return _SIGN[one.side] * one.value


def _worst_first(result: Holdout) -> list[list[Guarantee]]:
    """Each claim's guarantees: that for all rows, the subgroups from the worst, the too small."""
    claims: dict[tuple[str, str], list[Guarantee]] = {}
    for one in result.guarantees:
        claims.setdefault((one.metric, one.side), []).append(one)
    return [
        sorted(own, key=lambda x: (x.subset is not None, too_small(x), -_badness(x)))
        for own in claims.values()
    ]


def _proved(result: Holdout, claims: list[list[Guarantee]], *, on_page: bool) -> Section:
    most = _SUBSETS_ON_PAGE if on_page else _SUBSETS_ON_SCREEN
    rows = [
        (
            one.metric,
            shorten(one.subset or "overall", 60) + (" (too small)" if too_small(one) else ""),
            f"{one.n:,}",
            _number(one.metric, one.estimate).replace("percentage ", ""),
            _bound(one).replace("percentage ", ""),
        )
        for own in claims
        for one in own[:most]
    ]
    header = ("Metric", "Subset", "Groups" if result.group else "Out of", "Measured", "Proved")
    together = f"With {numbers.confidence(result.delta)} confidence all of these hold together."
    return Section(
        title="What is proved",
        plots=[_plot(result, own) for own in claims[:_PLOTS]] if on_page else (),
        table=Table(header, "llrrr", rows),
        remarks=([together] if len(rows) > 1 else [])
        + ([_APART] if any(rule.outcome == "broken" for rule in result.rules) else [])
        + numbers.left_out(len(result.guarantees) - len(rows), "guarantee"),
        shown="page" if on_page else "terminal",
    )


def _plot(result: Holdout, own: Sequence[Guarantee]) -> Plot:
    """One row for each subset. A bound that misses a limit has a colour and a shape of its own."""
    first, shown = own[0], own[:_SUBSETS_IN_PLOT]
    limits = [x.limit for x in result.rules if (x.metric, _side(x)) == (first.metric, first.side)]
    sign, scale = _SIGN[first.side], 100 if _in_percent(first.metric) else 1

    def draw(axes: "Axes") -> None:
        for place, one in enumerate(shown):
            misses = any(_badness(one) > sign * limit for limit in limits)
            style, value = _MISSES if misses else _PROVED, scale * one.value
            if one.estimate is not None:
                axes.plot(
                    [scale * one.estimate, value], [place] * 2, color=style["color"], alpha=0.4
                )
                axes.plot(scale * one.estimate, place, zorder=5, **_MEASURED)
            axes.plot(value, place, zorder=4, **style)
            number = _number(one.metric, one.value, one.side)
            drawing.annotate(axes, number.removesuffix(" percentage points"), place)
        for limit in limits:
            axes.axvline(scale * limit, **GUESSING)
        axes.margins(x=0.1)
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(drawing.label(first.metric, 32) + (", %" if scale == 100 else ""))
        drawing.name_rows(axes, [drawing.label(one.subset or "overall") for one in shown])

    caption = f"The true value is {_WORDS[first.side]} the proved one."
    if len(own) > len(shown):
        caption += f" The {len(shown) - 1:,} worst of {len(own) - 1:,} subgroups are shown."
    both = any(x.metric == first.metric and x.side != first.side for x in result.guarantees)
    name = f"{first.metric}, {first.side} bound" if both else first.metric
    legend = [("measured", _MEASURED), ("proved", _PROVED)]
    legend += [("misses rule", _MISSES), ("rule", GUESSING)] if limits else []
    return Plot(name, name, caption, draw, 1.0 + 0.23 * max(len(shown), 2), legend)


def _curve(result: Holdout) -> list[Plot]:
    """The bound on the robust error against the radius."""
    proved: Style = {"color": drawing.colour(0)}
    measured: Style = {"color": INK, "linestyle": ":"}

    def draw(axes: "Axes") -> None:
        with reraise("The result is damaged"):
            radii = [float(split_name(x.metric)[1]) for x in result.curve]
        axes.step(radii, [100 * x.value for x in result.curve], where="pre", **proved)
        axes.plot(radii, [100 * (x.estimate or 0) for x in result.curve], **measured)
        axes.set(xlabel="radius of the attack", ylabel="error under attack, %", ylim=(0, 102))

    caption = (
        f"With {numbers.confidence(result.delta)} confidence, the steps hold together at every "
        "radius shown, so a radius may be chosen after looking at them. The table above has "
        "tighter bounds for the radii that you asked for. They do not hold together with the steps."
    )
    legend = [("proved", proved), ("measured", measured)]
    plot = Plot("robustness", "The error under attack, by radius", caption, draw, 2.6, legend)
    return [plot] if result.curve else []

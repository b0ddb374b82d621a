"""The result of `holdout`, and its page."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, ClassVar

from genbound._base.notes import Note
from genbound._base.text import shorten
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GUESSING, INK, Style
from genbound._results.page import Page, Plot, Section, Table, promise, sources
from genbound._results.result import Record, Result
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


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


@dataclass(frozen=True, kw_only=True, repr=False)
class Holdout(Result):
    """Bounds on a model's metrics. With probability 1 − `delta`, all `guarantees` hold together."""

    kind: ClassVar[str] = "holdout"
    format: ClassVar[int] = 1

    genbound_version: str
    errors: int | None
    """How many of the `n` rows the model got wrong. `None` if it predicts numbers."""
    n: int
    delta: float
    value: float
    """The first guarantee's."""
    guarantees: tuple[Guarantee, ...] = ()
    """Each metric for all rows, then each metric in each subgroup."""
    deltas: tuple[Spent, ...] = ()
    rules: tuple[Requirement, ...] = ()
    voided_by: tuple[str, ...] = ()
    """Under `strict`, the codes of the warnings that void an assumption."""
    passed: bool = True
    """Whether every rule was met, and `voided_by` is empty."""
    model: str | None = None
    """The model's name, or its column. `None` for a result from counts."""
    against: str | None = None
    label: str | None = None
    by: str | None = None
    group: str | None = None
    groups: int | None = None
    """How many groups the rows fall into."""
    tries: int = 1
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...] = ()
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    record: Record | None = None

    def __post_init__(self) -> None:
        # A file may hold only the counts and their bound.
        if not self.guarantees:
            estimate = (
                self.errors / self.n
                if self.errors is not None and abs(self.errors) <= self.n > 0
                else None
            )
            only = Guarantee(
                metric="error", value=self.value, estimate=estimate, n=self.n, delta=self.delta
            )
            object.__setattr__(self, "guarantees", (only,))
            object.__setattr__(self, "deltas", (Spent("error", self.delta),))

    def to_frame(self) -> "pd.DataFrame":
        """The guarantees, one to a row."""
        import pandas as pd

        names = [field.name for field in fields(Guarantee)]
        return pd.DataFrame(map(asdict, self.guarantees), columns=names)

    def _page(self) -> Page:
        return holdout_page(self)


def too_small(guarantee: Guarantee) -> bool:
    """Whether it rests on so few draws that even a flawless model could not beat a coin."""
    return 0.5**guarantee.n >= guarantee.delta


_BUILT_IN = ("error", "balanced-error", "error-difference")


def is_share(guarantee: Guarantee) -> bool:
    """Whether the metric is shown in percent. Only a user's loss has units of its own."""
    return guarantee.metric in _BUILT_IN or guarantee.metric.endswith("]")


def proved(guarantee: Guarantee) -> str:
    """The value, rounded to its bad side."""
    if guarantee.side == "lower":
        return numbers.lower_percent(guarantee.value)
    return (numbers.upper_percent if is_share(guarantee) else numbers.upper)(guarantee.value)


def measured(guarantee: Guarantee) -> str:
    """The estimate."""
    return (numbers.percent if is_share(guarantee) else numbers.nearest)(guarantee.estimate)


def metric_plot(guarantees: Sequence[Guarantee], limits: Sequence[float], left_out: int) -> Plot:
    """One row for each subset. A bound that misses a limit has a colour and a shape of its own."""
    first = guarantees[0]
    sign, scale = (1 if first.side == "upper" else -1), (100 if is_share(first) else 1)
    names = [guarantee.subset or "all rows" for guarantee in guarantees]
    if max(map(len, names)) > 20:  # The column's name gives way to its values.
        names = [name.split("=", 1)[-1] for name in names]
    styles: dict[str, Style] = {
        "measured": {"color": INK, "marker": "x", "linestyle": ""},
        "proved": {"color": drawing.colour(0), "marker": "o", "linestyle": ""},
        "misses rule": {"color": drawing.colour(1), "marker": "s", "linestyle": ""},
    }

    def draw(axes: "Axes") -> None:
        entries: dict[str, Style] = {}
        for place, guarantee in enumerate(guarantees):
            misses = any(sign * guarantee.value > sign * limit for limit in limits)
            outcome, value = "misses rule" if misses else "proved", scale * guarantee.value
            if guarantee.estimate is not None:
                estimate = scale * guarantee.estimate
                axes.plot([estimate, value], [place] * 2, color=styles[outcome]["color"], alpha=0.4)
                axes.plot(estimate, place, zorder=5, **styles["measured"])
                entries["measured"] = styles["measured"]
            axes.plot(value, place, zorder=4, **styles[outcome])
            entries[outcome] = styles[outcome]
            drawing.annotate(axes, proved(guarantee), place)
        for limit in limits:
            axes.axvline(scale * limit, **GUESSING)
            entries["rule"] = GUESSING
        axes.margins(x=0.1)
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(drawing.label(first.metric, 32) + (", %" if scale == 100 else ""))
        drawing.name_rows(axes, [drawing.label(name, 20) for name in names])
        drawing.legend(axes, list(entries.items()))

    caption = f"The true value is {'at most' if sign == 1 else 'at least'} the proved one."
    if len(guarantees) > 2:
        caption += " The worst subgroup comes first, and any that is too small last."
    if left_out:
        caption += f" There is no room for {left_out:,} more."
    return Plot(first.metric, first.metric, caption, draw, 1.3 + 0.23 * max(len(guarantees), 2))


_SUBSETS_ON_SCREEN, _SUBSETS_IN_PLOT, _SUBSETS_ON_PAGE, _PLOTS = 9, 21, 501, 12


def holdout_page(record: Holdout) -> Page:
    """The rules and whether each was met, then each guarantee beside its estimate."""
    metrics = _worst_first(record)
    rules = _rules(record, metrics)
    on_screen = _proved(record, metrics, _SUBSETS_ON_SCREEN)
    on_page = _proved(record, metrics, _SUBSETS_ON_PAGE, _plots(record, metrics))
    spent = [(item.purpose, numbers.nearest(item.delta, 3)) for item in record.deltas]
    several = len(record.guarantees) > 1
    informative = record.passed and (record.rules or not _trivial(record.guarantees[0]))
    return Page(
        title=f"Held-out bounds for {record.model}" if record.model else "Held-out bound",
        headline=_headline(record),
        tone="proved" if informative else "weak",
        summary=_summary(record),
        warnings=[note.message for note in record.warnings],
        screen=[rules, on_screen if several else Section()],
        sections=list(filter(None, [rules, on_page])),
        assumptions=[note.message for note in record.assumptions],
        sources=sources(_methods(record)),
        appendix=[
            Section(title="How the chance of failure is shared", pairs=spent * (len(spent) > 1)),
            Section(title="Record", items=_fingerprints(record)),
        ],
    )


def missed(record: Holdout) -> list[str]:
    """A line for each reason why the result did not pass."""
    metrics = _worst_first(record)
    rules = [
        f"{rule.rule} was missed: {_why(record, rule, metrics.get(rule.metric, ()))}."
        for rule in record.rules
        if not rule.met
    ]
    return rules + [f"The warning {code} voids an assumption." for code in record.voided_by]


def claim(guarantee: Guarantee, delta: float) -> str:
    """One guarantee as a sentence."""
    if guarantee.metric == "error":
        return promise(guarantee.value, delta)
    return f"With {numbers.confidence(delta)} confidence {guarantee.metric} is {_bound(guarantee)}."


def _headline(record: Holdout) -> str:
    failed = [rule.rule for rule in record.rules if not rule.met]
    if record.model is None:
        return claim(record.guarantees[0], record.delta)
    if record.voided_by:
        return "Not passed: the data breaks an assumption."
    if failed:
        more = f" and {numbers.counted(len(failed) - 1, 'more rule')}" if len(failed) > 1 else ""
        return f"Not passed: {failed[0]}{more} could not be proved."
    if count := len(record.rules):
        rules = {1: "the rule is", 2: "both rules are"}.get(count, f"all {count} rules are")
        return f"Passed: {rules} met, with {numbers.confidence(record.delta)} confidence."
    return claim(record.guarantees[0], record.delta)


def _summary(record: Holdout) -> list[str]:
    first, lines = record.guarantees[0], []
    examples = numbers.counted(record.n, "held-out example")
    if record.errors is not None:
        errors = numbers.counted(record.errors, "error")
        examples = f"{errors} in {examples} ({numbers.rate(record.errors, record.n)})"
    if record.model is None:
        lines.append(f"That is the exact binomial bound for {examples}.")
    else:
        label = f", labelled by the column {record.label}" if record.label else ""
        lines.append(f"For {record.model}: {examples}{label}.")
    if _headline(record) != claim(first, record.delta) and not record.voided_by:
        lines[0] = f"{claim(first, record.delta)} {lines[0]}"
    if len(record.guarantees) == 1 and (first.metric != "error" or record.group):
        lines.append(f"It measures {measured(first)}, on {_units(record, first.n)}.")
    if record.against:
        lines.append(f"error-difference is its error less that of {record.against}.")
    if record.group:
        lines.append(
            f"The rows fall into {numbers.counted(record.groups or 0, 'group')} by {record.group}. "
            "Each bound is on the average over groups of the metric within a group: a group with "
            "many rows counts no more than a group with one."
        )
    if record.tries > 1:
        lines.append(f"It holds even if this is the best of {record.tries:,} tries.")
    return lines


def _trivial(guarantee: Guarantee) -> bool:
    worst = 1 if guarantee.side == "upper" else 0
    return too_small(guarantee) or (is_share(guarantee) and guarantee.value == worst)


def _units(record: Holdout, count: int) -> str:
    return numbers.counted(count, "group" if record.group else "row")


def _bound(guarantee: Guarantee) -> str:
    return f"{'at most' if guarantee.side == 'upper' else 'at least'} {proved(guarantee)}"


def _badness(guarantee: Guarantee) -> float:
    return guarantee.value if guarantee.side == "upper" else -guarantee.value


def _worst_first(record: Holdout) -> dict[str, list[Guarantee]]:
    """Each metric's guarantees: that for all rows, the subgroups from the worst, the too small."""
    metrics: dict[str, list[Guarantee]] = {}
    for guarantee in record.guarantees:
        metrics.setdefault(guarantee.metric, []).append(guarantee)
    for guarantees in metrics.values():
        guarantees.sort(key=lambda g: (g.subset is not None, too_small(g), -_badness(g)))
    return metrics


def _rules(record: Holdout, metrics: dict[str, list[Guarantee]]) -> Section:
    rows = [
        (
            rule.rule,
            "met" if rule.met else "missed",
            _why(record, rule, metrics.get(rule.metric, ())),
        )
        for rule in record.rules
    ]
    return Section(title="Rules", table=Table(("Rule", "Outcome", "Why"), "lll", rows))


def _why(record: Holdout, rule: Requirement, guarantees: Sequence[Guarantee]) -> str:
    """What decides a rule: its worst bound, and whether the model or the sample falls short."""
    if not guarantees:
        return "it has no guarantee"
    sign = 1 if guarantees[0].side == "upper" else -1
    short = [
        g for g in guarantees if g.estimate is not None and sign * (g.estimate - rule.limit) > 0
    ]
    worst = max([g for g in short if not too_small(g)] or guarantees, key=_badness)
    place = "" if worst.subset is None else f" for {shorten(worst.subset, 60)}"
    if rule.met:
        return f"the {'worst ' * (len(guarantees) > 1)}bound is {proved(worst)}{place}"
    bound = f"the bound{place} is {proved(worst)}"
    others = len(rule.missed_in) - 1
    more = f"; missed in {numbers.counted(others, 'more subset')}" if others > 0 else ""
    if worst in short and not too_small(worst):
        return f"{bound}, and the measured {measured(worst)} misses it too{more}"
    return f"{bound}: too few to tell, with {_units(record, worst.n)}{more}"


def _proved(
    record: Holdout, metrics: dict[str, list[Guarantee]], most: int, plots: Sequence[Plot] = ()
) -> Section:
    listed = [guarantee for guarantees in metrics.values() for guarantee in guarantees[:most]]
    rows = [
        (
            guarantee.metric,
            shorten(guarantee.subset or "all rows", 60) + " (too small)" * too_small(guarantee),
            f"{guarantee.n:,}",
            measured(guarantee),
            _bound(guarantee),
        )
        for guarantee in listed
    ]
    header = ("Metric", "Subset", "Groups" if record.group else "Rows", "Measured", "Proved")
    together = f"With {numbers.confidence(record.delta)} confidence all of these hold together."
    return Section(
        title="What is proved",
        plots=plots,
        table=Table(header, "llrrr", rows),
        remarks=[together] * (len(rows) > 1)
        + numbers.left_out(len(record.guarantees) - len(rows), "guarantee"),
    )


def _plots(record: Holdout, metrics: dict[str, list[Guarantee]]) -> list[Plot]:
    return [
        metric_plot(
            guarantees[:_SUBSETS_IN_PLOT],
            [rule.limit for rule in record.rules if rule.metric == name],
            left_out=len(guarantees[_SUBSETS_IN_PLOT:]),
        )
        for name, guarantees in list(metrics.items())[:_PLOTS]
    ]


def _methods(record: Holdout) -> list[str]:
    """The sources of the bounds: a group's mean and a user's loss are no longer 0 or 1."""
    own = any(not is_share(guarantee) for guarantee in record.guarantees)
    balanced = any(guarantee.metric == "balanced-error" for guarantee in record.guarantees)
    if record.group:
        return ["betting"]
    return ["holdout", *["betting"] * own, *["balanced-error"] * balanced]


def _fingerprints(record: Holdout) -> list[str]:
    inputs = record.record.inputs if record.record else {}
    return [
        f"{name}: SHA-256 of its {found.of} {found.sha256}" if found.sha256 else f"{name}: no hash"
        for name, found in inputs.items()
    ]

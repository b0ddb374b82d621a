"""What is said of a `Holdout`: the answer in words, what to do next, and each bound."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from genbound._base.errors import argument, reraise
from genbound._base.text import shorten
from genbound._holdout.metrics import KINDS, split_name
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GUESSING, INK, Style
from genbound._results.page import Page, Plot, Section, Table, confidence_explained
from genbound.theory._guarantee import Guarantee, Side

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from genbound._holdout.result import Holdout, Requirement

_SUBSETS_ON_SCREEN, _SUBSETS_IN_PLOT, _SUBSETS_ON_PAGE, _PLOTS = 9, 21, 501, 12
_WORDS = {"upper": "at most", "lower": "at least"}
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


def holdout_page(result: "Holdout") -> Page:
    """The page of a result."""
    metrics, first = _worst_first(result), result.guarantees[0]
    rules = [f"{rule.rule} is {rule.outcome}: {_why(result, rule)}." for rule in result.rules]
    spent = [(item.purpose, numbers.percent(item.delta)) for item in result.deltas]
    used = dict.fromkeys(one.bound for one in result.guarantees)
    meanings = [_meaning(name) for name in dict.fromkeys(x.metric for x in result.guarantees)]
    if any(rule.outcome == "undecided" for rule in result.rules):
        meanings.append(
            "“Undecided” means that these rows prove neither the rule nor its opposite."
        )
    inputs = result.record.inputs if result.record else {}
    sections = [
        Section(title="What to do next", items=_next_steps(result), shown="everywhere"),
        Section(title="Rules", items=rules if len(rules) > 1 else (), shown="everywhere"),
        _proved(result, metrics, on_page=True),
        _proved(result, metrics, on_page=False) if len(result.guarantees) > 1 else Section(),
        Section(title="Robustness at other radii", plots=_curve(result)),
        Section(title="Seen, and found harmless", items=[note.message for note in result.remarks]),
        Section(title="What the words mean", items=[*meanings, confidence_explained(result.delta)]),
        Section(
            title=f"How the {numbers.percent(result.delta)} chance of a false guarantee is shared",
            pairs=spent if len(spent) > 1 else (),
            shown="appendix",
        ),
        Section(
            title="Record",
            items=[
                f"{name}: SHA-256 of its {x.of} {x.sha256}" if x.sha256 else f"{name}: no hash"
                for name, x in inputs.items()
            ],
            shown="appendix",
        ),
    ]
    trivial = too_small(first) or (
        _in_percent(first.metric) and first.value == (first.side == "upper")
    )
    return Page(
        title=f"Held-out bounds for {result.model}" if result.model else "Held-out bound",
        headline=_headline(result),
        tone="proved" if result.passed and (result.rules or not trivial) else "weak",
        summary=_summary(result),
        assumed=result.assumed,
        warnings=[note.message for note in result.warnings],
        sections=sections,
        assumptions=result.assumptions,
        sources=[f"{name}: {_SOURCES[name]}" for name in used if name in _SOURCES],
        date=result.record.date if result.record else None,
    )


def missed(result: "Holdout") -> list[str]:
    """A line for each reason why the result did not pass."""
    rules = [f"{x.rule} is {x.outcome}: {_why(result, x)}." for x in result.rules if not x.met]
    return rules + [
        f"{argument('strict', True)} does not allow {code}." for code in result.voided_by
    ]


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
        return {"upper": numbers.upper, "lower": numbers.lower, None: numbers.nearest}[side](
            value, 4
        )
    written = {
        "upper": numbers.upper_percent,
        "lower": numbers.lower_percent,
        None: numbers.percent,
    }
    text = written[side](value)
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


def _meaning(metric: str) -> str:
    kind, inside, suffix = split_name(metric)
    base = f"{kind}[{inside}]" if inside else kind
    meaning = (
        KINDS[kind].meaning.format(inside) if kind in KINDS else "the average of your own loss"
    )
    derived = {
        "difference": f" {metric} is the first model's {base} minus the second model's.",
        "gap": f" {metric} is the largest difference in it between two subgroups.",
    }
    return f"{base} is {meaning}.{derived.get(suffix, '')}"


def _claim(one: Guarantee) -> str:
    place = "" if one.subset is None else f" for {shorten(one.subset, 60)}"
    return f"{_phrase(one.metric)} is {_bound(one)}{place}"


def _side(rule: "Requirement") -> Side:
    return "lower" if rule.rule.rpartition("=")[0].endswith(">") else "upper"


def _deciding(result: "Holdout", rule: "Requirement") -> Guarantee | None:
    """The worst of a rule's guarantees."""
    own = [x for x in result.guarantees if (x.metric, x.side) == (rule.metric, _side(rule))]
    return max(own, key=_badness, default=None)


def _why(result: "Holdout", rule: "Requirement") -> str:
    """What decides a rule, in words."""
    if (worst := rule.disproved_by or _deciding(result, rule)) is None:
        return "it has no guarantee"
    asked = f"the rule asks for {_WORDS[_side(rule)]} {_number(rule.metric, rule.limit)}"
    if rule.outcome == "undecided":
        return f"{asked}, but these rows only prove that {_claim(worst)}"
    others = ", the worst subgroup" if rule.met and worst.subset is not None else ""
    return f"{_claim(worst)}{others}, and {asked}"


def _headline(result: "Holdout") -> str:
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
        return (
            f"Passed: {'both' if count == 2 else f'all {count}'} rules are met, with {confidence}."
        )
    return f"With {confidence} {_claim(result.guarantees[0])}."


def _summary(result: "Holdout") -> list[str]:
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
    if len(result.guarantees) == 1 and not (
        plain and first.bound in (None, "binomial", "sequential")
    ):
        lines[0] += f" The measured {first.metric} is {_number(first.metric, first.estimate)}."
    if result.threshold is not None:
        lines.append(f"A score above the threshold {result.threshold!r} means '{result.positive}'.")
    elif result.positive is not None and not all(_in_percent(x.metric) for x in result.guarantees):
        lines.append(f"A high score stands for '{result.positive}'.")
    if result.against_threshold not in (None, result.threshold):
        lines.append(f"The second model's threshold is {result.against_threshold!r}.")
    if result.judge:
        alone = "; ".join(
            f"{x.metric} is measured at {_number(x.metric, x.estimate)} and proved {_bound(x)}"
            for x in result.judge.labels_alone
        )
        lines.append(
            f"The judge in the column {result.judge.column} agrees with "
            f"{numbers.percent(result.judge.agreement)} of the labels. From the labels alone, "
            f"{alone}."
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


def _next_steps(result: "Holdout") -> list[str]:
    steps, unit = [], "labelled group" if result.group else "label"
    for rule in result.rules:
        if rule.outcome == "broken":
            steps.append(f"Improve the model: more labels will not make it meet {rule.rule}.")
        elif rule.outcome == "undecided" and (worst := _deciding(result, rule)):
            measured = _number(rule.metric, worst.estimate)
            if rule.more_labels is None:
                steps.append(f"There is no telling how many more {unit}s would settle {rule.rule}.")
                continue
            place = "" if worst.subset is None else f" for {shorten(worst.subset, 60)}"
            rounded = int(float(f"{rule.more_labels:.2g}"))
            steps.append(
                f"About {numbers.counted(rounded, f'more {unit}')} would settle {rule.rule}, if "
                f"the value measured{place} stays at {measured}."
            )
    if any(rule.outcome == "undecided" for rule in result.rules):
        steps.append(
            "Add the new rows to these, and run the same command again."
            if result.sequential
            else "Run that larger test on fresh rows: adding to these would void the guarantee. "
            f"To be able to add rows later, use {argument('sequential', True)} from the start."
        )
    if result.voided_by:
        steps.append(
            f"Remove the cause of {' and '.join(result.voided_by)}, or leave out "
            f"{argument('strict', True)}."
        )
    return steps


def _badness(one: Guarantee) -> float:
    return one.value if one.side == "upper" else -one.value


def _worst_first(result: "Holdout") -> list[list[Guarantee]]:
    """Each claim's guarantees: that for all rows, the subgroups from the worst, the too small."""
    claims: dict[tuple[str, str], list[Guarantee]] = {}
    for one in result.guarantees:
        claims.setdefault((one.metric, one.side), []).append(one)
    return [
        sorted(own, key=lambda x: (x.subset is not None, too_small(x), -_badness(x)))
        for own in claims.values()
    ]


def _proved(result: "Holdout", claims: list[list[Guarantee]], *, on_page: bool) -> Section:
    most = _SUBSETS_ON_PAGE if on_page else _SUBSETS_ON_SCREEN
    rows = [
        (
            one.metric,
            shorten(one.subset or "all rows", 60) + (" (too small)" if too_small(one) else ""),
            f"{one.n:,}",
            _number(one.metric, one.estimate).replace("percentage ", ""),
            _bound(one).replace("percentage ", ""),
        )
        for own in claims
        for one in own[:most]
    ]
    header = ("Metric", "Subset", "Groups" if result.group else "Rows", "Measured", "Proved")
    together = f"With {numbers.confidence(result.delta)} confidence all of these hold together."
    return Section(
        title="What is proved",
        plots=[_plot(result, own) for own in claims[:_PLOTS]] if on_page else (),
        table=Table(header, "llrrr", rows),
        remarks=([together] if len(rows) > 1 else [])
        + numbers.left_out(len(result.guarantees) - len(rows), "guarantee"),
        shown="page" if on_page else "terminal",
    )


def _plot(result: "Holdout", own: Sequence[Guarantee]) -> Plot:
    """One row for each subset. A bound that misses a limit has a colour and a shape of its own."""
    first, shown = own[0], own[:_SUBSETS_IN_PLOT]
    limits = [x.limit for x in result.rules if (x.metric, _side(x)) == (first.metric, first.side)]
    sign, scale = (1 if first.side == "upper" else -1), (100 if _in_percent(first.metric) else 1)
    names = [one.subset or "all rows" for one in shown]
    if max(map(len, names)) > 20:  # The column's name gives way to its values.
        names = [name.split("=", 1)[-1] for name in names]
    styles: dict[str, Style] = {
        "measured": {"color": INK, "marker": "x", "linestyle": ""},
        "proved": {"color": drawing.colour(0), "marker": "o", "linestyle": ""},
        "misses rule": {"color": drawing.colour(1), "marker": "s", "linestyle": ""},
    }

    def draw(axes: "Axes") -> None:
        entries: dict[str, Style] = {}
        for place, one in enumerate(shown):
            misses = any(sign * one.value > sign * limit for limit in limits)
            outcome, value = "misses rule" if misses else "proved", scale * one.value
            if one.estimate is not None:
                estimate = scale * one.estimate
                axes.plot([estimate, value], [place] * 2, color=styles[outcome]["color"], alpha=0.4)
                axes.plot(estimate, place, zorder=5, **styles["measured"])
                entries["measured"] = styles["measured"]
            axes.plot(value, place, zorder=4, **styles[outcome])
            entries[outcome] = styles[outcome]
            number = _number(one.metric, one.value, one.side)
            drawing.annotate(axes, number.removesuffix(" percentage points"), place)
        for limit in limits:
            axes.axvline(scale * limit, **GUESSING)
            entries["rule"] = GUESSING
        axes.margins(x=0.1)
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(drawing.label(first.metric, 32) + (", %" if scale == 100 else ""))
        drawing.name_rows(axes, [drawing.label(name, 20) for name in names])
        drawing.legend(axes, list(entries.items()))

    caption = f"The true value is {_WORDS[first.side]} the proved one."
    if len(shown) > 2:
        caption += (
            " The subgroups are listed from the worst, and those with too few rows come last."
        )
    if len(own) > len(shown):
        caption += f" There is no room for {len(own) - len(shown):,} more."
    both = any(x.metric == first.metric and x.side != first.side for x in result.guarantees)
    name = f"{first.metric}, {first.side} bound" if both else first.metric
    return Plot(name, name, caption, draw, 1.3 + 0.23 * max(len(shown), 2))


def _curve(result: "Holdout") -> list[Plot]:
    """The bound on the robust error against the radius."""
    asked = [x for x in result.guarantees if split_name(x.metric)[0] == "robust-error"]
    asked = [x for x in asked if x.subset is None and x.side == "upper"]
    styles: dict[str, Style] = {
        "proved": {"color": drawing.colour(0)},
        "measured": {"color": INK, "linestyle": ":"},
        "asked for": {"color": drawing.colour(1), "marker": "o", "linestyle": ""},
    }

    def radii(bounds: Sequence[Guarantee]) -> list[float]:
        with reraise("The result is damaged"):
            return [float(split_name(x.metric)[1]) for x in bounds]

    def draw(axes: "Axes") -> None:
        curve = result.curve
        axes.step(radii(curve), [100 * x.value for x in curve], where="pre", **styles["proved"])
        axes.plot(radii(curve), [100 * (x.estimate or 0) for x in curve], **styles["measured"])
        axes.plot(radii(asked), [100 * x.value for x in asked], **styles["asked for"])
        axes.set(xlabel="radius of the attack", ylabel="error under attack, %", ylim=(0, 102))
        drawing.legend(axes, list(styles.items()))

    caption = (
        f"With {numbers.confidence(result.delta)} confidence, the steps hold together at every "
        "radius shown, so a radius may be chosen after looking at them. The radii that were asked "
        "for have tighter bounds, which hold together with the table above, and not with the steps."
    )
    title = "The error under attack, by radius"
    return [Plot("robustness", title, caption, draw)] if result.curve else []

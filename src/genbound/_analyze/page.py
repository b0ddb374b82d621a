"""The pages of an analysis and of a network's norms, with the advice on a bound of no use."""

import math
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from genbound._analyze import figures
from genbound._analyze.figures import COUNTED, examples_needed, factors, ranked
from genbound._base.errors import argument, on_command_line
from genbound._base.notes import Note
from genbound._base.text import sentence, shorten
from genbound._certify.certificate import PlottedBound, guarantees_plot
from genbound._results import numbers
from genbound._results.page import (
    Page,
    Section,
    Table,
    Tile,
    against_baseline,
    confidence_explained,
    gate_line,
    promise,
    scope,
    source_of,
)
from genbound._results.result import Layer
from genbound.theory._profile import Bound

if TYPE_CHECKING:
    from genbound._analyze.result import NetworkResult, Norms, Report

_CLASSES_ON_SCREEN, _CLASSES_ON_PAGE, _LAYERS_ON_SCREEN = 10, 30, 8
_NEAR_GUESSING = 0.8
_SEARCHED = {
    *("gamma", "input_radius", "empirical_loss", "price"),
    *("log10_kl", "epsilon", "norm_over_margin"),
}
"""Where no choice of these terms beats guessing, the one that was found is arbitrary."""
_COLUMNS = (
    "Each row is a different theorem about the same error. “Uncapped” is its formula at the median "
    "margin, where 1 means 100 %, and serves to compare networks. “Examples needed” is how many "
    "training rows it would need to beat a random guess, if the network stayed the same. “Largest "
    "factor” is the biggest multiplier in its formula."
)
_FACTORS = {
    "distances and widths": ", from the layers' widths and how far each layer is from its initial "
    "weights, or from zero, relative to its norm",
    "row norms and widths": ", from the layers' widths and the norms of their matrices' rows",
}
_LIPSCHITZ = (
    "A Lipschitz constant of L means that moving the input by a Euclidean distance d moves the "
    "scores by at most L times d."
)


def norms_page(record: "Norms") -> Page:
    """The Lipschitz bound, then the layers."""
    lipschitz, others = _lipschitz(record), _other_parameters(record)
    shape, plots = ",".join(map(str, record.input_shape)), figures.layer_plots({"": record.layers})
    return Page(
        title=f"Operator norms of {record.model}",
        headline=lipschitz or "No Lipschitz bound is proved for this network.",
        tone="proved" if lipschitz else "weak",
        summary=[
            f"For {record.model}: {numbers.counted(len(record.layers), 'affine layer')} at input "
            f"shape {shape}. A layer's operator norm, the most that it stretches any vector, lies "
            "between its two figures.",
            *([_LIPSCHITZ] if lipschitz else []),
        ],
        warnings=[note.message for note in record.warnings],
        sections=[
            _largest_layers(record.layers, 30, others),
            Section(title="Layers", plots=plots, table=_layer_table(record.layers), remarks=others),
        ],
    )


def _lipschitz(record: "NetworkResult") -> str:
    if record.lipschitz_upper is not None:
        upper = numbers.upper(record.lipschitz_upper)
    elif record.log10_lipschitz_upper is not None:
        upper = numbers.upper_power(record.log10_lipschitz_upper, 4)
    elif record.lipschitz_after_preprocessing is not None:
        return (
            "After its preprocessing or frozen part, for which no constant is known, the network's "
            f"Lipschitz constant is at most {numbers.upper(record.lipschitz_after_preprocessing)}."
        )
    else:
        return ""
    lower = record.lipschitz_lower
    ending = f", and at least {numbers.lower(lower, 3)}." if lower else "."
    return f"The network's Lipschitz constant is at most {upper}{ending}"


def _other_parameters(record: "NetworkResult") -> list[str]:
    names = record.other_parameters
    more = f" and {len(names) - 3:,} more, which the JSON lists" if names[3:] else ""
    remark = f"These parameters are in no such layer and have no norm: {', '.join(names[:3])}"
    return [f"{remark}{more}."] if names else []


def _largest_layers(layers: Sequence[Layer], room: int, remarks: Sequence[str]) -> Section:
    if len(layers) > room:
        more = numbers.counted(len(layers) - room, "more layer")
        remarks = [f"These have the largest norms; the JSON has {more}.", *remarks]
        layers = sorted(layers, key=lambda layer: -layer.norm_upper)[:room]
    return Section(table=_layer_table(layers), remarks=remarks, shown="terminal")


def _layer_table(layers: Sequence[Layer]) -> Table:
    rows = []
    for layer in layers:
        norms = numbers.lower(layer.norm_lower, 5), numbers.upper(layer.norm_upper, 5)
        rows.append((layer.name, layer.kind, f"{layer.inputs:,}", f"{layer.outputs:,}", *norms))
    return Table(("Layer", "Kind", "Inputs", "Outputs", "Norm at least", "At most"), "llrrrr", rows)


def analysis_page(record: "Report") -> Page:
    """The verdict, what to do next, and then each bound and why it is what it is."""
    alone, verdict = {record.model: record}, record.verdict
    informative = verdict is not None and verdict.value < 1 - 1 / max(record.classes, 2)
    useful = informative and verdict is not None and verdict.value < record.baseline_error
    summary, tiles = _summary(record, informative)
    lipschitz = [text] if (text := _lipschitz(record)) else _other_parameters(record)
    causes = figures.factors_plot(alone) + figures.shares_plot(record) + figures.margins_plot(alone)
    layer_plots = figures.layer_plots({"": record.layers})
    # The summary covers this warning, unless it may be the reason why a strict check failed.
    already_said = "above-baseline" if record.passed is not False else None
    return Page(
        title=f"Analysis of {record.model}",
        headline=_headline(record, informative),
        tone="proved" if useful and record.passed is not False else "weak",
        summary=[*_gate(record), *summary],
        tiles=tiles,
        assumed=record.assumed,
        date=record.record.date if record.record else None,
        warnings=[note.message for note in record.warnings if note.code != already_said],
        sections=[
            _next_steps(record),
            _each_bound(record),
            _diagnosis(record),
            _disagreement_terms(record),
            *_each_class(record),
            _largest_layers(record.layers, _LAYERS_ON_SCREEN, lipschitz),
            Section(title="What makes the bounds large", plots=causes),
            figures.curves_section(alone),
            Section(title="Layers", intro=_LIPSCHITZ, plots=layer_plots, remarks=lipschitz),
            Section(title="Each bound's source", table=_sources(record), shown="appendix"),
            Section(title="Every layer", table=_layer_table(record.layers), shown="appendix"),
        ],
        assumptions=list(_assumptions(record)),
    )


def _headline(record: "Report", informative: bool) -> str:
    if record.verdict is None:
        return "No bound applies, so nothing is proved about the error."
    if not informative and not all(x.vacuous for x in record.bounds.values() if x.checked):
        value = numbers.upper_percent(record.verdict.value)
        return f"The verdict, an error of at most {value}, does not beat guessing."
    return promise(record.verdict.value, record.delta, vacuous=not informative) + scope(
        record.group
    )


def _gate(record: "Report") -> list[str]:
    if record.passed is False and record.verdict and record.verdict.value <= (record.require or 1):
        return ["Not passed: the check was strict, and there is a warning or an override."]
    return gate_line(record.passed, record.require)


def _summary(record: "Report", informative: bool) -> tuple[list[str], list[Tile]]:
    """The verdict against guessing, and the errors that were counted: as sentences and as tiles."""
    verdict, guessing = record.verdict, against_baseline(record.baseline_error)
    if verdict and informative:
        guessing = against_baseline(record.baseline_error, verdict.value)
        guessing = f"That is the {verdict.bound} bound. {guessing}"
    elif record.holdout:
        guessing += " Check the labels and the preprocessing, or test on more rows."
    predicting = f", predicting {record.label!r}" if record.label else ""
    counted = f"For {record.model}{predicting}: {record.classes:,} classes"
    tiles = [Tile("Guessing", numbers.percent(record.baseline_error), "the commonest class")]
    for name, counts in ("training", record.train), ("held-out", record.holdout):
        if counts:
            errors, n, rate = counts.errors, counts.n, numbers.rate(counts.errors, counts.n)
            counted += f", {numbers.counted(errors, f'{name} error')} in {n:,} ({rate})"
            tiles.insert(0, Tile(f"{name.capitalize()} error", rate, f"{errors:,} of {n:,}"))
    if record.group:
        counted += (
            f". Each bound is on the average error over the groups by {record.group}, and one "
            "training row of each group is counted"
        )
    if verdict:
        proved = numbers.upper_percent(verdict.value)
        source = f"by {verdict.bound}" if verdict.value < 1 else "true of any model"
        tiles.insert(0, Tile("Proved at most", proved, source))
    return [guessing, f"{counted}."], tiles


def shown_name(name: str, bound: Bound) -> str:
    """A bound's name in a table."""
    return name if bound.checked else f"{name} (yours, unchecked)"


def _each_bound(record: "Report") -> Section:
    rows = []
    for name, bound in ranked(record).items():
        values = numbers.upper_percent(bound.value), numbers.upper_power(bound.log10_uncapped)
        needed = numbers.count_power(None if name in COUNTED else bound.log10_samples_needed)
        factor, size = _largest_factor(bound)
        rows.append((shown_name(name, bound), *values, needed, factor and f"{factor} ({size})"))
    header = "Bound", "Error at most", "Uncapped", "Examples needed", "Largest factor"
    intro, remarks = confidence_explained(record.delta), _bound_remarks(record)
    if "holdout" in record.bounds:  # The terminal is then full, and it leaves out the introduction.
        intro += f" {_COLUMNS} To size a held-out sample, use genbound plan."
    elif rows:
        remarks.insert(0, _COLUMNS)
    return Section(
        title="Each bound",
        intro=intro,
        plots=figures.bounds_plot({"": record}),
        table=Table(header, "lrrrl", rows),
        remarks=remarks,
        shown="everywhere",
    )


def _largest_factor(bound: Bound) -> tuple[str, str]:
    """Its name and its size. The name is empty for a bound without factors."""
    name, log10 = max(factors(bound).items(), key=lambda factor: factor[1], default=("", None))
    return name, numbers.nearest_power(log10)


def _bound_remarks(record: "Report") -> list[str]:
    remarks, verdict = [], record.verdict
    least = min((x.value for x in record.bounds.values() if x.checked), default=1.0)
    shown = numbers.upper_percent
    if verdict and verdict.value > least and shown(verdict.value) != shown(least):
        why = "to allow for picking the lowest"
        if verdict.bound == "holdout":
            why = "since it is always the holdout bound if there is one"
        remarks.append(f"The bound in the first line is above the lowest one in the table, {why}.")
    remarks += [
        f"{name} was skipped: it needs at least the examples in the table, and maybe far more."
        for name, bound in record.bounds.items()
        if bound.checked and bound.terms.get("passes") == 0
    ]
    for reason in dict.fromkeys(record.not_applicable.values()):
        names = [name for name, own in record.not_applicable.items() if own == reason]
        if "covering" in names and record.margins is None:
            names = ["the theorems that use the model's layers"]
        remarks.append(f"No bound from {', '.join(names)}: {sentence(reason)}")
    return remarks


def _each_class(record: "Report") -> list[Section]:
    worst = sorted(record.per_class, key=lambda bound: -bound.value)[:_CLASSES_ON_PAGE]
    drawn = [PlottedBound(str(x.label), x.value, x.estimate) for x in worst]
    rows = [
        (str(x.label), f"{x.n:,}", f"{x.errors or 0:,}", numbers.upper_percent(x.value))
        for x in worst
    ]
    pairs = [(shorten(label, 30), value) for label, *_, value in rows[:_CLASSES_ON_SCREEN]]
    caption = (
        "The held-out bound on the error among the examples of one class. With "
        f"{numbers.confidence(record.delta)} confidence all of them hold together."
    )
    return [
        Section(
            title="Held-out bound for each class, worst first",
            pairs=pairs,
            remarks=numbers.left_out(len(record.per_class) - len(pairs), "class"),
            shown="terminal",
        ),
        Section(
            title="Class by class",
            plots=guarantees_plot("classes", "Worst class first", caption, drawn),
            table=Table(("Class", "Examples", "Errors", "At most"), "lrrr", rows),
            remarks=numbers.left_out(len(record.per_class) - len(rows), "class"),
        ),
    ]


def _sources(record: "Report") -> Table:
    rows = []
    for name, bound in ranked(record).items():
        source = source_of(name) if bound.checked else "Your own theorem, unchecked."
        hidden = _SEARCHED if bound.vacuous and bound.checked and "price" in bound.terms else set()
        terms = {key: x for key, x in bound.terms.items() if x is not None and key not in hidden}
        rows.append((name, source, ", ".join(f"{x} = {numbers.term(x, terms[x])}" for x in terms)))
    return Table(("Bound", "Source", "Numbers"), "lll", rows)


def _assumptions(record: "Report") -> Iterator[Note]:
    """Those that all bounds share, then the others, each once, with the bounds that make it."""
    yield from record.assumptions
    for note in dict.fromkeys(x for bound in record.bounds.values() for x in bound.assumptions):
        if note not in record.assumptions:
            names = (name for name, bound in record.bounds.items() if note in bound.assumptions)
            yield Note(note.code, f"{note.message} ({', '.join(names)})")


_REMEDIES = {
    "unlabelled": (
        "If you have new rows without labels",
        "genbound analyze {model} --train DATA --unlabelled NEW_ROWS",
        "genbound.analyze(model, train=data, unlabelled=new_rows)",
    ),
    "holdout": (
        "If you have labelled rows that were not used to train, tune or select the model",
        "genbound analyze {model} --holdout NEW_DATA",
        "genbound.analyze(model, holdout=new_data)",
    ),
    "init": (
        "If you kept the weights from before training, above all if some layers were frozen",
        "genbound analyze {model} --train DATA --init START",
        "genbound.analyze(model, train=data, init=start)",
    ),
    "train": (
        "Or train a small network to make its own bound small, and analyse that one",
        "genbound train --train DATA --arch mlp:20 --regularize bound --out small.onnx",
        "genbound.train(data, arch='mlp:20', regularize='bound', out='small.onnx')",
    ),
    "certify": (
        "Or let genbound train a model that comes with a bound",
        "genbound certify --train DATA --out certificate",
        "genbound.certify(train=data)",
    ),
}


def _next_steps(record: "Report") -> Section:
    """The commands, or the calls, that could give this user a useful bound."""
    commands = [
        (purpose, command.format(model=shlex.quote(record.model)) if on_command_line() else call)
        for name, (purpose, command, call) in _REMEDIES.items()
        if name in record.remedies
    ]
    keep = f"Repeat any options that your model needs, such as {argument('scale')}."
    return Section(
        title="How to get a useful bound",
        commands=commands,
        remarks=[keep] if commands else [],
        shown="everywhere",
    )


def _diagnosis(record: "Report") -> Section:
    """Why no bound from the training rows beats guessing, if none does."""
    bounds = {name: x for name, x in record.bounds.items() if x.checked and name not in COUNTED}
    least = min((bound.value for bound in bounds.values()), default=-1)
    if not record.train or least < record.baseline_error:
        return Section()
    n, errors = record.train.n, record.train.errors
    # The rows that a skipped count would need are only a best case, so that bound is left out.
    names = [name for name, bound in bounds.items() if bound.terms.get("passes") != 0] or [*bounds]
    names.sort(key=lambda name: examples_needed(bounds[name]))
    needed = examples_needed(bounds[names[0]])
    causes = [cause for name in names[:2] for cause in _causes(name, bounds[name], record.layers)]
    if errors >= _NEAR_GUESSING * record.baseline_error * n:
        causes = ["Check the preprocessing, or train the model further."]
        first = (
            f"The model errs on {numbers.rate(errors, n)} of its own training rows, and no bound "
            "can be lower than that."
        )
    elif needed == math.inf:
        first = "At these margins, no number of training rows would be enough."
    elif not bounds[names[0]].vacuous:
        first = f"The best bound, {names[0]}, beats a random guess but not the commonest class."
    else:
        rows = f"{numbers.count_power(max(needed, math.log10(n)))} training rows"
        first = f"The best computed bound, {names[0]}, would need about {rows}, and has {n:,}."
    title = "Why the training data alone proves nothing here"
    return Section(title=title, remarks=[" ".join([first, *causes])], shown="everywhere")


def _causes(name: str, bound: Bound, layers: Sequence[Layer]) -> Iterator[str]:
    """The quantity and the layer that add most to a bound."""
    factor, size = _largest_factor(bound)
    if name == "head":
        yield (
            "In head, the last layer is far from its prior for so few rows. A stronger L2 penalty, "
            "or fewer features or classes, would bring it closer."
        )
    elif factor:
        yield f"In {name}, the largest factor is “{factor}” ({size}){_FACTORS.get(factor, '')}."
    if len(bound.layer_shares) == len(layers) > 1:
        share, heaviest = max(zip(bound.layer_shares, (x.name for x in layers), strict=True))
        yield f"Layer {heaviest} accounts for {numbers.percent(share)} of that bound's complexity."


def _disagreement_terms(record: "Report") -> Section:
    """The bound's two terms, and which of them is worth lowering."""
    surrogate, bound = record.surrogate, record.bounds.get("disagreement")
    if surrogate is None or bound is None or not bound.terms.get("unlabelled"):
        return Section()
    terms = {name: value or 0.0 for name, value in bound.terms.items()}
    certified, apart = terms.get("surrogate_bound", 1.0), terms.get("disagreement_bound", 1.0)
    rate = terms.get("disagreements", 0.0) / terms["unlabelled"]
    rows = [
        (term, f"{n:,.0f}", numbers.percent(seen), numbers.upper_percent(most))
        for term, n, seen, most in (
            ("The surrogate is wrong", surrogate.n, surrogate.error, certified),
            ("It differs from your model", terms["unlabelled"], rate, apart),
        )
    ]
    # Endless rows close the gap between a rate and its limit. A perfect surrogate closes its own,
    # and the gap between the sum of the two rates and the model's error, at least the smaller rate.
    by_rows, by_surrogate = apart - rate, certified - surrogate.error + min(surrogate.error, rate)
    points = f"about {numbers.nearest(100 * by_rows, 2)} percentage points"
    advice = f"More unlabelled rows would save only {points}. A better surrogate would help more."
    if by_rows > by_surrogate:
        advice = f"More unlabelled rows would help more than a better surrogate, and save {points}."
    return Section(
        title="How the disagreement bound adds up",
        table=Table(("Where your model may be wrong", "Rows", "Measured", "At most"), "lrrr", rows),
        remarks=[
            f"The surrogate, a second model, is {surrogate.name}. Only the sum of the two parts "
            f"bounds your model's error. {advice}"
        ],
        shown="everywhere",
    )

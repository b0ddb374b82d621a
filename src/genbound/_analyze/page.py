"""The pages of an analysis and of a network's norms."""

import shlex
from collections.abc import Sequence

from genbound._analyze import figures as diagnosis
from genbound._analyze.figures import (
    bounds_plot,
    factors_plot,
    gamma_plot,
    margins_plot,
    norms_plot,
    ranked,
    samples_plot,
    shares_plot,
    shown_name,
    spectrum_plot,
)
from genbound._analyze.result import ClassBound, Norms, Report, SurrogateRecord
from genbound._base.errors import argument, on_command_line
from genbound._base.text import sentence, shorten
from genbound._certify.page import PlottedBound, guarantees_plot
from genbound._results import numbers
from genbound._results.page import (
    Page,
    Plot,
    Section,
    Table,
    Tile,
    against_baseline,
    promise,
    source_of,
)
from genbound._results.result import Counts, Layer
from genbound.theory._profile import Bound

_REMEDIES = {
    "unlabelled": (
        "With new rows that have no labels, for this same model",
        "genbound analyze {model} --train DATA --unlabelled NEW_ROWS",
        "genbound.analyze(model, train=data, unlabelled=new_rows)",
    ),
    "holdout": (
        "With labelled rows that no choice has seen",
        "genbound analyze {model} --holdout NEW_DATA",
        "genbound.analyze(model, holdout=new_data)",
    ),
    "init": (
        "With the weights that training started from, above all if only the last layer was trained",
        "genbound analyze {model} --train DATA --init START",
        "genbound.analyze(model, train=data, init=start)",
    ),
    "train": (
        "Train a small network on its own bound, and analyse that",
        "genbound train --train DATA --arch mlp:20 --regularize bound --out small.onnx",
        "genbound.train(data, arch='mlp:20', regularize='bound', out='small.onnx')",
    ),
    "certify": (
        "Train a model that comes with a certificate",
        "genbound certify --train DATA --out certificate",
        "genbound.certify(train=data)",
    ),
}
_FOR_ANY_MODEL = ("unlabelled", "holdout", "certify")


def remedies(record: Report) -> Section:
    """The commands, or the calls, that could give this user a useful bound."""
    useless = record.verdict is None or record.verdict.value >= record.baseline_error
    # A report that was stored before remedies were has none.
    names = record.remedies or (_FOR_ANY_MODEL if useless and record.holdout is None else ())
    commands = []
    for name in (name for name in names if name in _REMEDIES):
        purpose, command, call = _REMEDIES[name]
        typed = command.format(model=shlex.quote(record.model)) if on_command_line() else call
        commands.append((purpose, typed))
    remarks = []
    if commands:
        scale = argument("scale")
        remarks.append(f"Keep the options that say how your model is called, such as {scale}.")
    return Section(title="For a useful bound", commands=commands, remarks=remarks)


def disagreement_terms(record: Report) -> Section:
    """The bound's two terms, and which of them is worth lowering."""
    surrogate, bound = record.surrogate, record.bounds.get("disagreement")
    if surrogate is None or bound is None:
        return Section()
    terms = {name: value or 0.0 for name, value in bound.terms.items()}
    rate, apart = terms["disagreements"] / terms["unlabelled"], terms["disagreement_bound"]
    rows = [
        (term, f"{n:,.0f}", numbers.percent(seen), numbers.upper_percent(most))
        for term, n, seen, most in (
            ("The surrogate errs", surrogate.n, surrogate.error, terms["surrogate_bound"]),
            ("It differs from the model", terms["unlabelled"], rate, apart),
        )
    ]
    return Section(
        title="The two terms of disagreement",
        table=Table(("Term", "Rows", "Seen", "Adds"), "lrrr", rows),
        remarks=[
            "The terms share δ, so quote only their sum. "
            f"The surrogate is {surrogate.name}, certified by {surrogate.method}. "
            + _what_would_help(surrogate, terms["surrogate_bound"], rate, apart)
        ],
    )


def _what_would_help(
    surrogate: SurrogateRecord, certified: float, rate: float, apart: float
) -> str:
    """Endless rows close the gap between a rate and its limit.

    A perfect surrogate closes its own, and the gap between the sum of the two rates and the model's
    error. That error is at least their difference, so the gap is taken as the smaller rate.
    """
    by_rows = apart - rate
    by_surrogate = certified - surrogate.error + min(surrogate.error, rate)
    points = numbers.nearest(100 * by_rows, 2)
    if by_rows > by_surrogate:
        return (
            "More unlabelled rows would help more than a better surrogate: they could take off "
            f"about {points} points."
        )
    return (
        "A better surrogate would help more than more unlabelled rows, which could take off only "
        f"about {points} points."
    )


def norms_page(record: Norms) -> Page:
    """The Lipschitz bound, then the layers."""
    lipschitz, others = _lipschitz_sentence(record), _other_parameters(record)
    shape = ",".join(map(str, record.input_shape))
    return Page(
        title=f"Operator norms of {record.model}",
        headline=lipschitz or "No Lipschitz bound is proved for this network.",
        tone="proved" if lipschitz else "weak",
        summary=[
            f"For {record.model}: {numbers.counted(len(record.layers), 'affine layer')} at input "
            f"shape {shape}. Each layer's Euclidean operator norm lies between its two figures."
        ],
        warnings=[note.message for note in record.warnings],
        screen=[largest_layers(record.layers, 30, others)],
        sections=[
            Section(
                title="Layers",
                plots=layer_plots(record),
                table=layer_table(record.layers),
                remarks=others,
            )
        ],
    )


def layer_plots(record: Report | Norms) -> list[Plot]:
    """The layers' norms and singular values."""
    alone = {record.model: record.layers}
    return [*norms_plot(alone), *spectrum_plot(alone)]


def largest_layers(layers: Sequence[Layer], room: int, remarks: Sequence[str] = ()) -> Section:
    """All the layers if there is room for them, or else those with the largest norms."""
    if len(layers) > room:
        more = numbers.counted(len(layers) - room, "more layer")
        remarks = [f"These have the largest norms; the JSON has {more}.", *remarks]
        layers = sorted(layers, key=lambda layer: -layer.norm_upper)[:room]
    return Section(table=layer_table(layers), remarks=remarks)


def lipschitz_remarks(record: Report) -> list[str]:
    """A sentence on the Lipschitz constant, or on the parameters that have no norm."""
    lipschitz = _lipschitz_sentence(record)
    return [lipschitz] if lipschitz else _other_parameters(record)


def _other_parameters(record: Report | Norms) -> list[str]:
    names = record.other_parameters
    if not names:
        return []
    more = f" and {len(names) - 3:,} more, which the JSON lists" if names[3:] else ""
    return [
        f"These parameters are in no such layer and have no norm: {', '.join(names[:3])}{more}."
    ]


def _lipschitz_sentence(record: Report | Norms) -> str | None:
    upper = _lipschitz(record)
    lower = (
        f", and at least {numbers.lower(record.lipschitz_lower, 3)}"
        if record.lipschitz_lower
        else ""
    )
    frozen = isinstance(record, Report) and any(x.code == "frozen-part" for x in record.assumptions)
    whose = "After its frozen part, the network's" if frozen else "The network's"
    return upper and f"{whose} Lipschitz constant is at most {upper}{lower}."


def _lipschitz(record: Report | Norms) -> str | None:
    if record.lipschitz_upper is not None:
        return numbers.upper(record.lipschitz_upper)
    if record.log10_lipschitz_upper is not None:
        return numbers.upper_power(record.log10_lipschitz_upper, 4)
    return None


def layer_table(layers: Sequence[Layer]) -> Table:
    """A row for each layer."""
    rows = [
        (
            layer.name,
            layer.kind,
            f"{layer.inputs:,}",
            f"{layer.outputs:,}",
            numbers.lower(layer.norm_lower, 5),
            numbers.upper(layer.norm_upper, 5),
        )
        for layer in layers
    ]
    return Table(("Layer", "Kind", "Inputs", "Outputs", "Norm at least", "At most"), "llrrrr", rows)


_CLASSES_ON_SCREEN, _CLASSES_ON_PAGE, _LAYERS_ON_SCREEN = 10, 30, 8
# For these, beating guessing takes a few rows, and is beside the point.
_COUNTED = ("holdout", "disagreement")


def analysis_page(record: Report) -> Page:
    """The verdict, then each bound and why it is what it is."""
    alone = {record.model: record}
    bounds = _bounds(record)
    remarks = [*_shared_delta(record), *_skipped(record), *_not_applicable(record)]
    return Page(
        title=f"Analysis of {record.model}",
        headline=_headline(record),
        tone="proved" if _informative(record) and not _above_baseline(record) else "weak",
        summary=[_beside_verdict(record), _subject(record)],
        tiles=_tiles(record),
        # The summary has already said this one.
        warnings=[note.message for note in record.warnings if note.code != "above-baseline"],
        screen=[
            remedies(record),
            Section(table=bounds, remarks=remarks),
            disagreement_terms(record),
            _worst_classes(record),
            largest_layers(record.layers, _LAYERS_ON_SCREEN, lipschitz_remarks(record)),
        ],
        sections=[
            Section(
                title="What can be proved",
                plots=bounds_plot(alone),
                table=bounds,
                remarks=[*_reading(record), *remarks],
            ),
            remedies(record),
            disagreement_terms(record),
            _classes(record),
            Section(
                title="What makes the bounds large",
                plots=[*factors_plot(alone), *shares_plot(record), *margins_plot(alone)],
            ),
            Section(
                title="Other margins, more examples",
                plots=[*gamma_plot(alone), *samples_plot(alone)],
            ),
            Section(title="Layers", plots=layer_plots(record), remarks=lipschitz_remarks(record)),
        ],
        assumptions=_assumptions(record),
        appendix=[
            Section(title="Each bound's source and numbers", table=_terms(record)),
            Section(title="Every layer", table=layer_table(record.layers)),
        ],
    )


def _checked(record: Report) -> list[Bound]:
    return [bound for bound in record.bounds.values() if bound.checked]


def _informative(record: Report) -> bool:
    return record.verdict is not None and record.verdict.value < 1 - 1 / max(record.classes, 2)


def _above_baseline(record: Report) -> bool:
    return record.verdict is not None and record.verdict.value >= record.baseline_error


def _headline(record: Report) -> str:
    if record.verdict is None:
        return "No bound applies, so nothing is proved about the error."
    if not _informative(record) and not all(bound.vacuous for bound in _checked(record)):
        value = numbers.upper_percent(record.verdict.value)
        return f"The verdict, an error of at most {value}, does not beat guessing."
    return promise(record.verdict.value, record.delta, vacuous=not _informative(record))


def _beside_verdict(record: Report) -> str:
    if record.verdict and _informative(record):
        baseline = against_baseline(record.baseline_error, record.verdict.value)
        return f"That is the {record.verdict.bound} bound. {baseline}"
    remedy = " Check the labels and the preprocessing, or hold out more examples."
    return against_baseline(record.baseline_error) + (remedy if record.holdout else "")


def _samples(record: Report) -> list[tuple[str, Counts]]:
    samples = {"training": record.train, "held-out": record.holdout}
    return [(name, counts) for name, counts in samples.items() if counts]


def _subject(record: Report) -> str:
    parts = [
        f"{numbers.counted(counts.errors, f'{name} error')} in {counts.n:,} "
        f"({numbers.rate(counts.errors, counts.n)})"
        for name, counts in _samples(record)
    ]
    predicting = f", predicting {record.label!r}" if record.label else ""
    return f"For {record.model}{predicting}: {', '.join([f'{record.classes:,} classes', *parts])}."


def _tiles(record: Report) -> list[Tile]:
    tiles = [
        Tile(
            f"{name.capitalize()} error",
            numbers.rate(counts.errors, counts.n),
            f"{counts.errors:,} of {counts.n:,}",
        )
        for name, counts in reversed(_samples(record))
    ]
    if record.verdict:
        proved = numbers.upper_percent(record.verdict.value)
        tiles.insert(0, Tile("Proved at most", proved, f"by {record.verdict.bound}"))
    return [*tiles, Tile("Guessing", numbers.percent(record.baseline_error), "the commonest class")]


def _bounds(record: Report) -> Table:
    rows = [
        (
            shown_name(name, bound),
            numbers.upper_percent(bound.value),
            numbers.upper_power(bound.log10_uncapped),
            numbers.count_power(None if name in _COUNTED else bound.log10_samples_needed),
            diagnosis.largest_factor(bound),
        )
        for name, bound in ranked(record).items()
    ]
    return Table(("Bound", "Error", "Uncapped", "Examples needed", "Largest factor"), "lrrrl", rows)


def _skipped(record: Report) -> list[str]:
    return [
        f"{name} was not measured: an estimate shows that it would not beat guessing."
        for name, bound in record.bounds.items()
        if bound.checked and bound.terms.get("passes") == 0
    ]


def _reading(record: Report) -> list[str]:
    reading = (
        f"Each bound holds on its own with {numbers.confidence(record.delta)} confidence. "
        "The uncapped value compares networks. The examples needed are the fewest with which the "
        "bound would beat guessing, for this same network."
    )
    if "holdout" in record.bounds:
        reading += " To size a held-out sample, use genbound plan."
    return [reading] if record.bounds else []


def _shared_delta(record: Report) -> list[str]:
    """Why the verdict is not the least number in the table, where it is not."""
    least = min((bound.value for bound in _checked(record)), default=1.0)
    if record.verdict is None or record.verdict.value <= least:
        return []
    if numbers.upper_percent(record.verdict.value) == numbers.upper_percent(least):
        return []
    if record.verdict.bound == "holdout":
        return ["The verdict is always the holdout bound: picking the least would cost confidence."]
    if record.surrogate is not None:
        return ["The verdict is a little higher: in it, disagreement has only nine tenths of δ."]
    return ["The verdict is a little higher: picking the least of these costs confidence."]


def _not_applicable(record: Report) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in record.not_applicable.items():
        names.setdefault(reason, []).append(name)
    return [f"Not applicable: {', '.join(n)}: {sentence(reason)}" for reason, n in names.items()]


def _worst_first(record: Report) -> list[ClassBound]:
    return sorted(record.per_class, key=lambda bound: -bound.value)


def _worst_classes(record: Report) -> Section:
    worst = _worst_first(record)[:_CLASSES_ON_SCREEN]
    return Section(
        title="Held-out bound for each class, worst first",
        pairs=[(shorten(bound.label, 30), numbers.upper_percent(bound.value)) for bound in worst],
        remarks=numbers.left_out(len(record.per_class) - len(worst), "class"),
    )


def _classes(record: Report) -> Section:
    worst = _worst_first(record)[:_CLASSES_ON_PAGE]
    drawn = [PlottedBound(b.label, b.value, b.errors / b.n if b.n else None) for b in worst]
    caption = (
        "The held-out bound on the error among the examples of one class. With "
        f"{numbers.confidence(record.delta)} confidence all of them hold together."
    )
    rows = [(b.label, f"{b.n:,}", f"{b.errors:,}", numbers.upper_percent(b.value)) for b in worst]
    return Section(
        title="Class by class",
        plots=guarantees_plot("classes", "Worst class first", caption, drawn),
        table=Table(("Class", "Examples", "Errors", "At most"), "lrrr", rows),
        remarks=numbers.left_out(len(record.per_class) - len(worst), "class"),
    )


def _terms(record: Report) -> Table:
    rows = []
    for name, bound in ranked(record).items():
        source = source_of(name) if bound.checked else "Your own theorem, unchecked."
        terms = [f"{term} = {numbers.term(term, x)}" for term, x in diagnosis.terms(bound).items()]
        rows.append((name, source, ", ".join(terms)))
    return Table(("Bound", "Source", "Numbers"), "lll", rows)


def _assumptions(record: Report) -> list[str]:
    """Those that all bounds share, then the others, each once, with the bounds that make it."""
    shared = [note.message for note in record.assumptions]
    users: dict[str, list[str]] = {}
    for name, bound in record.bounds.items():
        for note in bound.assumptions:
            if note.message not in shared:
                users.setdefault(note.message, []).append(name)
    return shared + [f"{message} ({', '.join(names)})" for message, names in users.items()]

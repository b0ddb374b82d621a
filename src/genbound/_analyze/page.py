"""The pages of an analysis and of a network's norms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from genbound._analyze import advice, figures
from genbound._analyze.figures import ranked, shown_name
from genbound._base.notes import Note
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
    confidence_explained,
    promise,
    source_of,
)
from genbound._results.result import Counts, Layer
from genbound.theory._guarantee import Guarantee
from genbound.theory._profile import Bound

if TYPE_CHECKING:
    from genbound._analyze.result import NetworkResult, Norms, Report

_CLASSES_ON_SCREEN, _CLASSES_ON_PAGE, _LAYERS_ON_SCREEN = 10, 30, 8
_LIPSCHITZ = (
    "A Lipschitz constant of L means that moving the input by a Euclidean distance d moves the "
    "scores by at most L times d."
)


def norms_page(record: "Norms") -> Page:
    """The Lipschitz bound, then the layers."""
    lipschitz, others = _lipschitz_sentence(record), _other_parameters(record)
    shape = ",".join(map(str, record.input_shape))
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
            largest_layers(record.layers, 30, others),
            Section(
                title="Layers",
                plots=layer_plots(record),
                table=layer_table(record.layers),
                remarks=others,
            ),
        ],
    )


def layer_plots(record: "NetworkResult") -> list[Plot]:
    """The layers' norms and singular values."""
    alone = {record.model: record.layers}
    return [*figures.norms_plot(alone), *figures.spectrum_plot(alone)]


def largest_layers(layers: Sequence[Layer], room: int, remarks: Sequence[str] = ()) -> Section:
    """All the layers if there is room for them, or else those with the largest norms."""
    if len(layers) > room:
        more = numbers.counted(len(layers) - room, "more layer")
        remarks = [f"These have the largest norms; the JSON has {more}.", *remarks]
        layers = sorted(layers, key=lambda layer: -layer.norm_upper)[:room]
    return Section(table=layer_table(layers), remarks=remarks, shown="terminal")


def lipschitz_remarks(record: "Report") -> list[str]:
    """A sentence on the Lipschitz constant, or on the parameters that have no norm."""
    lipschitz = _lipschitz_sentence(record)
    return [lipschitz] if lipschitz else _other_parameters(record)


def _other_parameters(record: "NetworkResult") -> list[str]:
    names = record.other_parameters
    if not names:
        return []
    more = f" and {len(names) - 3:,} more, which the JSON lists" if names[3:] else ""
    return [
        f"These parameters are in no such layer and have no norm: {', '.join(names[:3])}{more}."
    ]


def _lipschitz_sentence(record: "NetworkResult") -> str | None:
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
        return None
    lower = record.lipschitz_lower and numbers.lower(record.lipschitz_lower, 3)
    ending = f", and at least {lower}." if lower else "."
    return f"The network's Lipschitz constant is at most {upper}{ending}"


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


def analysis_page(record: "Report") -> Page:
    """The verdict, what to do next, and then each bound and why it is what it is."""
    alone = {record.model: record}
    remarks = [
        *_uncapped(record),
        *_shared_delta(record),
        *_skipped(record),
        *_not_applicable(record),
    ]
    bounds = Section(title="Each bound", table=_bounds(record), remarks=remarks, shown="terminal")
    lipschitz = lipschitz_remarks(record)
    return Page(
        title=f"Analysis of {record.model}",
        headline=_headline(record),
        tone="proved" if _is_good_news(record) else "weak",
        summary=[*_gate(record), _beside_verdict(record), _subject(record)],
        tiles=_tiles(record),
        assumed=record.assumed,
        date=record.record.date if record.record else None,
        # The summary has already said this one.
        warnings=[note.message for note in record.warnings if note.code != "above-baseline"],
        sections=[
            advice.next_steps(record),
            bounds,
            replace(
                bounds,
                intro=confidence_explained(record.delta),
                plots=figures.bounds_plot(alone),
                remarks=[*_reading(record), *remarks],
                shown="page",
            ),
            advice.diagnosis(record),
            advice.disagreement_terms(record),
            _worst_classes(record),
            _classes(record),
            largest_layers(record.layers, _LAYERS_ON_SCREEN, lipschitz),
            Section(
                title="What makes the bounds large",
                plots=[
                    *figures.factors_plot(alone),
                    *figures.shares_plot(record),
                    *figures.margins_plot(alone),
                ],
            ),
            Section(
                title="Other margins, more examples",
                plots=[*figures.gamma_plot(alone), *figures.samples_plot(alone)],
            ),
            Section(
                title="Layers",
                intro=_LIPSCHITZ,
                plots=layer_plots(record),
                remarks=lipschitz,
            ),
            Section(title="Each bound's source", table=_terms(record), shown="appendix"),
            Section(title="Every layer", table=layer_table(record.layers), shown="appendix"),
        ],
        assumptions=_assumptions(record),
    )


def _checked(record: "Report") -> list[Bound]:
    return [bound for bound in record.bounds.values() if bound.checked]


def _informative(record: "Report") -> bool:
    return record.verdict is not None and record.verdict.value < 1 - 1 / max(record.classes, 2)


def _is_good_news(record: "Report") -> bool:
    useful = record.verdict is not None and record.verdict.value < record.baseline_error
    return useful and _informative(record) and record.passed is not False


def _gate(record: "Report") -> list[str]:
    if record.passed is None:
        return []
    limit = numbers.upper_percent(record.require or 1)
    if record.passed:
        return [f"Passed: the error had to be at most {limit}."]
    if record.verdict and record.verdict.value <= (record.require or 1):
        return ["Not passed: the check was strict, and there is a warning or an override."]
    return [f"Not passed: an error of at most {limit} was required, and that is not proved."]


def _headline(record: "Report") -> str:
    if record.verdict is None:
        return "No bound applies, so nothing is proved about the error."
    if not _informative(record) and not all(bound.vacuous for bound in _checked(record)):
        value = numbers.upper_percent(record.verdict.value)
        return f"The verdict, an error of at most {value}, does not beat guessing."
    return promise(record.verdict.value, record.delta, vacuous=not _informative(record))


def _beside_verdict(record: "Report") -> str:
    if record.verdict and _informative(record):
        baseline = against_baseline(record.baseline_error, record.verdict.value)
        return f"That is the {record.verdict.bound} bound. {baseline}"
    remedy = " Check the labels and the preprocessing, or test on more rows."
    return against_baseline(record.baseline_error) + (remedy if record.holdout else "")


def _samples(record: "Report") -> list[tuple[str, Counts]]:
    samples = {"training": record.train, "held-out": record.holdout}
    return [(name, counts) for name, counts in samples.items() if counts]


def _subject(record: "Report") -> str:
    parts = [
        f"{numbers.counted(counts.errors, f'{name} error')} in {counts.n:,} "
        f"({numbers.rate(counts.errors, counts.n)})"
        for name, counts in _samples(record)
    ]
    predicting = f", predicting {record.label!r}" if record.label else ""
    grouped = (
        f" Each bound is on the average error over the groups by {record.group}, and one training "
        "row of each group is counted."
    )
    counts = ", ".join([f"{record.classes:,} classes", *parts])
    return f"For {record.model}{predicting}: {counts}.{grouped if record.group else ''}"


def _tiles(record: "Report") -> list[Tile]:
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


def _bounds(record: "Report") -> Table:
    rows = [
        (
            shown_name(name, bound),
            numbers.upper_percent(bound.value),
            numbers.upper_power(bound.log10_uncapped),
            numbers.count_power(None if name in advice.COUNTED else bound.log10_samples_needed),
            figures.largest_factor(bound),
        )
        for name, bound in ranked(record).items()
    ]
    return Table(
        ("Bound", "Error at most", "Uncapped", "Examples needed", "Largest factor"), "lrrrl", rows
    )


def _uncapped(record: "Report") -> list[str]:
    """Why a bound that was not cut off at 1 differs from its uncapped value, where one does."""
    if not any(bound.by_gamma and bound.value < 1 for bound in record.bounds.values()):
        return []
    return ["Uncapped values are taken at the median margin, and each bound at its best margin."]


def _skipped(record: "Report") -> list[str]:
    return [
        f"{name} was skipped, as it would not beat guessing. Its examples needed are a best case."
        for name, bound in record.bounds.items()
        if bound.checked and bound.terms.get("passes") == 0
    ]


def _reading(record: "Report") -> list[str]:
    reading = (
        "Each row is a different theorem about the same error. A bound of 100 % is true, but says "
        "nothing. “Uncapped” is the theorem's formula at the median margin, not cut off at 1, "
        "which compares networks. “Examples needed” is how many training rows the theorem would "
        "need to beat a random guess, if the network stayed the same."
    )
    if "holdout" in record.bounds:
        reading += " To size a held-out sample, use genbound plan."
    return [reading] if record.bounds else []


def _shared_delta(record: "Report") -> list[str]:
    """Why the verdict is not the least number in the table, where it is not."""
    least = min((bound.value for bound in _checked(record)), default=1.0)
    if record.verdict is None or record.verdict.value <= least:
        return []
    if numbers.upper_percent(record.verdict.value) == numbers.upper_percent(least):
        return []
    if record.verdict.bound == "holdout":
        return ["The first sentence gives the holdout bound, even where another is lower."]
    return ["The verdict is a little above the best row: picking the least costs confidence."]


def _not_applicable(record: "Report") -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in record.not_applicable.items():
        names.setdefault(reason, []).append(name)
    return [f"No bound from {', '.join(n)}: {sentence(reason)}" for reason, n in names.items()]


def _worst_first(record: "Report") -> list[Guarantee]:
    return sorted(record.per_class, key=lambda bound: -bound.value)


def _worst_classes(record: "Report") -> Section:
    worst = _worst_first(record)[:_CLASSES_ON_SCREEN]
    return Section(
        title="Held-out bound for each class, worst first",
        pairs=[
            (shorten(str(bound.label), 30), numbers.upper_percent(bound.value)) for bound in worst
        ],
        remarks=numbers.left_out(len(record.per_class) - len(worst), "class"),
        shown="terminal",
    )


def _classes(record: "Report") -> Section:
    worst = _worst_first(record)[:_CLASSES_ON_PAGE]
    drawn = [PlottedBound(str(b.label), b.value, b.estimate) for b in worst]
    caption = (
        "The held-out bound on the error among the examples of one class. With "
        f"{numbers.confidence(record.delta)} confidence all of them hold together."
    )
    rows = [
        (str(b.label), f"{b.n:,}", f"{b.errors or 0:,}", numbers.upper_percent(b.value))
        for b in worst
    ]
    return Section(
        title="Class by class",
        plots=guarantees_plot("classes", "Worst class first", caption, drawn),
        table=Table(("Class", "Examples", "Errors", "At most"), "lrrr", rows),
        remarks=numbers.left_out(len(record.per_class) - len(worst), "class"),
    )


def _terms(record: "Report") -> Table:
    rows = []
    for name, bound in ranked(record).items():
        source = source_of(name) if bound.checked else "Your own theorem, unchecked."
        terms = [f"{term} = {numbers.term(term, x)}" for term, x in figures.terms(bound).items()]
        rows.append((name, source, ", ".join(terms)))
    return Table(("Bound", "Source", "Numbers"), "lll", rows)


def _assumptions(record: "Report") -> list[Note]:
    """Those that all bounds share, then the others, each once, with the bounds that make it."""
    users: dict[Note, list[str]] = {}
    for name, bound in record.bounds.items():
        for note in bound.assumptions:
            if note not in record.assumptions:
                users.setdefault(note, []).append(name)
    own = (Note(x.code, f"{x.message} ({', '.join(names)})") for x, names in users.items())
    return [*record.assumptions, *own]

"""What is said of an analysis."""

from genbound._records.analysis import AnalysisRecord, Counts
from genbound._records.bound import Bound
from genbound._views import numbers
from genbound._views.page import Page, Section, Table
from genbound._views.pages.norms import largest_layers, lipschitz_remarks
from genbound._views.text import sentence, shorten

_ROOM = 10


def analysis_page(record: AnalysisRecord) -> Page:
    """The verdict, then each bound and why it is what it is."""
    return Page(
        title=f"Analysis of {record.model}",
        headline=headline(record),
        tone="proved" if _informative(record) else "weak",
        summary=[_beside_verdict(record), _subject(record)],
        warnings=[note.message for note in record.warnings],
        screen=[
            Section(title="", table=_bounds(record), remarks=_not_applicable(record)),
            Section(title="", remarks=_worst_classes(record)),
            largest_layers(record.layers, 8, lipschitz_remarks(record)),
            Section(title="Assumed", items=assumptions(record)),
        ],
    )


def headline(record: AnalysisRecord) -> str:
    """The first sentence."""
    if record.verdict is None:
        return "No bound applies, so nothing is proved about the error."
    value = numbers.upper_percent(record.verdict.value)
    if not _informative(record):
        return f"Nothing here beats guessing: the error is only proved to be at most {value}."
    return f"With {numbers.confidence(record.delta)} confidence the error is at most {value}."


def assumptions(record: AnalysisRecord) -> list[str]:
    """Those that all bounds share, then the others, each once, with the bounds that make it."""
    shared = [note.message for note in record.assumptions]
    users: dict[str, list[str]] = {}
    for name, bound in record.bounds.items():
        for note in bound.assumptions:
            if note.message not in shared:
                users.setdefault(note.message, []).append(name)
    return shared + [f"{', '.join(names)}: {message}" for message, names in users.items()]


def _informative(record: AnalysisRecord) -> bool:
    return record.verdict is not None and record.verdict.value < 1 - 1 / record.classes


def _beside_verdict(record: AnalysisRecord) -> str:
    baseline = f"Always guessing the commonest class errs {numbers.percent(record.baseline_error)}"
    if record.verdict and _informative(record):
        weak = record.verdict.value >= record.baseline_error
        ending = ": the bound is no better than that." if weak else "."
        return f"That is the {record.verdict.bound} bound. {baseline}{ending}"
    if record.holdout:
        return f"{baseline}. Check the labels and the preprocessing, or hold out more examples."
    return (
        f"{baseline}. For a useful bound, pass --holdout with examples that the model has never "
        "seen, or train a model that comes with one: genbound certify."
    )


def _subject(record: AnalysisRecord) -> str:
    def errors(counts: Counts, where: str) -> str:
        share = numbers.percent(counts.errors / counts.n)
        return f"{numbers.counted(counts.errors, where + ' error')} in {counts.n:,} ({share})"

    samples = [(record.train, "training"), (record.holdout, "held-out")]
    parts = [errors(counts, where) for counts, where in samples if counts]
    return f"{record.model}: {', '.join([f'{record.classes:,} classes', *parts])}."


def _bounds(record: AnalysisRecord) -> Table:
    rows = [
        (
            name,
            numbers.upper_percent(bound.value),
            numbers.upper_power(bound.log10_uncapped),
            numbers.upper_power(bound.log10_samples_needed, 2),
            _largest_factor(bound),
        )
        for name, bound in record.bounds.items()
    ]
    return Table(("Bound", "Error", "Uncapped", "Examples needed", "Largest factor"), "lrrrl", rows)


def _largest_factor(bound: Bound) -> str:
    if not bound.log10_factors:
        return ""
    name, log10 = max(bound.log10_factors.items(), key=lambda factor: factor[1])
    return f"{name.replace('_', ' ')} ({numbers.nearest_power(log10)})"


def _not_applicable(record: AnalysisRecord) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in record.not_applicable.items():
        names.setdefault(reason, []).append(name)
    return [f"Not applicable: {', '.join(n)}: {sentence(reason)}" for reason, n in names.items()]


def _worst_classes(record: AnalysisRecord) -> list[str]:
    if not record.per_class:
        return []
    worst = sorted(record.per_class, key=lambda bound: -bound.value)
    listed = [f"{shorten(b.label, 30)}: {numbers.upper_percent(b.value)}" for b in worst[:_ROOM]]
    if len(worst) > _ROOM:
        listed.append(f"{len(worst) - _ROOM:,} more in the JSON")
    return [f"Held-out bound for each class, worst first: {'; '.join(listed)}."]

"""Several results on one page, their figures laid over each other."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from genbound._analyze.figures import (
    bounds_plot,
    factors_plot,
    gamma_plot,
    margins_plot,
    measured_error,
    norms_plot,
    ranked,
    samples_plot,
    shown_name,
    spectrum_plot,
)
from genbound._analyze.result import Norms, Report
from genbound._base.notes import Note
from genbound._certify.certificate import Certificate
from genbound._certify.page import PlottedBound, guarantee, guarantees_plot
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, sources
from genbound._results.result import Result

_ALONE = "Each holds on its own. If you pick the best of several, their chances of failure add up."


def comparison_page(records: Mapping[str, Result]) -> Page:
    """Results by name. Analyses, certificates and norms share figures; the others follow."""
    pages = {name: record._page() for name, record in records.items()}
    analyses = {name: r for name, r in records.items() if isinstance(r, Report)}
    networks = {
        name: record.layers
        for name, record in records.items()
        if isinstance(record, Report | Norms) and record.layers
    }
    guarantees = [found for name, r in records.items() if (found := _guarantee(name, r))]
    table = _side_by_side(records, pages)
    cited = [line for page in pages.values() for line in page.sources]
    cited += sources(name for record in analyses.values() for name in ranked(record))
    caption = (
        "Each result's proved error, beside its measured one (on unseen data where there is any) "
        "and that of always guessing the commonest class."
    )
    return Page(
        title=f"Comparison of {', '.join(records)}",
        headline=f"{len(records)} results, side by side.",
        tone="neutral",
        summary=[f"{name}: {page.headline}" for name, page in pages.items()],
        assumed=[
            Note(x.code, f"{name}: {x.message}") for name in pages for x in pages[name].assumed
        ],
        warnings=_by_result({name: page.warnings for name, page in pages.items()}),
        sections=[
            Section(table=table, remarks=[_ALONE], shown="terminal") if guarantees else Section(),
            Section(
                title="What can be proved" if guarantees else "The results",
                plots=[
                    *bounds_plot(analyses),
                    *guarantees_plot("verdicts", "The verdicts", caption, guarantees),
                    *margins_plot(analyses),
                ],
                table=table,
                remarks=[_ALONE] if guarantees else [],
            ),
            Section(title="What makes the bounds large", plots=factors_plot(analyses)),
            Section(
                title="Other margins, more examples",
                plots=[*gamma_plot(analyses), *samples_plot(analyses)],
            ),
            Section(title="Layers", plots=[*norms_plot(networks), *spectrum_plot(networks)]),
            *(_own_section(name, records[name], page) for name, page in pages.items()),
        ],
        assumptions=[
            Note("", line)
            for line in _by_result({n: p.assumption_lines(every=True) for n, p in pages.items()})
        ],
        sources=list(dict.fromkeys(cited)),
    )


def _guarantee(name: str, record: Result) -> PlottedBound | None:
    if isinstance(record, Certificate):
        return replace(guarantee(record), name=name)
    if isinstance(record, Report) and record.verdict:
        return PlottedBound(
            name, record.verdict.value, measured_error(record), record.baseline_error
        )
    return None


def _side_by_side(records: Mapping[str, Result], pages: Mapping[str, Page]) -> Table:
    """Every bound of every result, with like beside like."""
    rows: list[tuple[str, ...]] = []
    for name, record in records.items():
        if isinstance(record, Certificate):
            value = numbers.upper_percent(record.value)
            rows.append(
                (record.method, name, numbers.confidence(record.delta), value, numbers.MISSING)
            )
        elif isinstance(record, Report):
            rows += [
                (
                    shown_name(bound_name, bound),
                    name,
                    numbers.confidence(bound.delta),
                    numbers.upper_percent(bound.value),
                    numbers.upper_power(bound.log10_uncapped),
                )
                for bound_name, bound in ranked(record).items()
            ]
    if not rows:
        return Table(("Result", "Finding"), "ll", [(n, p.headline) for n, p in pages.items()])
    order = [row[0] for row in rows]
    rows.sort(key=lambda row: order.index(row[0]))
    return Table(("Bound", "Result", "Confidence", "Error", "Uncapped"), "llrrr", rows)


def _own_section(name: str, record: Result, page: Page) -> Section:
    """A result's main table, and those of its figures that are laid over no others."""
    shown = page.part("everywhere", "page") or [Section()]
    first = next((section for section in shown if section.table), shown[0])
    overlaid = isinstance(record, Report | Certificate | Norms)
    plots = [] if overlaid else [replace(p, name=f"{name}-{p.name}") for p in first.plots]
    return replace(first, title=name, intro=" ".join(page.summary), plots=plots, shown="page")


def _by_result(lines: Mapping[str, Iterable[str]]) -> list[str]:
    """Each line once, led by the results that it is true of unless that is all of them."""
    owners: dict[str, list[str]] = {}
    for name, own in lines.items():
        for line in dict.fromkeys(own):
            owners.setdefault(line, []).append(name)
    return [
        line if len(names) == len(lines) else f"{', '.join(names)}: {line}"
        for line, names in owners.items()
    ]

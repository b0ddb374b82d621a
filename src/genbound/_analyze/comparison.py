"""Several results on one page, their figures laid over each other."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from genbound._analyze import figures
from genbound._analyze.page import shown_name
from genbound._analyze.result import NetworkResult, Report
from genbound._base.notes import Note
from genbound._certify.certificate import Certificate
from genbound._certify.page import PlottedBound, guarantee, guarantees_plot
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, sources
from genbound._results.result import Result
from genbound.theory._profile import Bound

_ALONE = "Each holds on its own. If you pick the best of several, their chances of failure add up."


def comparison_page(records: Mapping[str, Result]) -> Page:
    """Results by name. Analyses, certificates and norms share figures; the others follow."""
    pages = {name: record._page() for name, record in records.items()}
    analyses = {name: x for name, x in records.items() if isinstance(x, Report)}
    networks = {
        n: x.layers for n, x in records.items() if isinstance(x, NetworkResult) and x.layers
    }
    verdicts = []
    for name, record in records.items():
        if isinstance(record, Certificate):
            verdicts.append(replace(guarantee(record), name=name))
        elif isinstance(record, Report) and record.verdict:
            errors = figures.measured_error(record), record.baseline_error
            verdicts.append(PlottedBound(name, record.verdict.value, *errors))
    caption = (
        "Each result's proved error, beside its measured one (on unseen data where there is any) "
        "and that of always guessing the commonest class."
    )
    plots = figures.bounds_plot(analyses)
    plots += guarantees_plot("verdicts", "The verdicts", caption, verdicts)
    plots += figures.margins_plot(analyses)
    table, remarks = _side_by_side(records, pages), [_ALONE] if verdicts else []
    title = "What can be proved" if verdicts else "The results"
    cited = [line for page in pages.values() for line in page.sources]
    cited += sources(name for record in analyses.values() for name in figures.ranked(record))
    return Page(
        title=f"Comparison of {', '.join(records)}",
        headline=f"{len(records)} results, side by side.",
        tone="neutral",
        summary=[f"{name}: {page.headline}" for name, page in pages.items()],
        assumed=[Note(x.code, f"{n}: {x.message}") for n in pages for x in pages[n].assumed],
        warnings=_by_result({name: page.warnings for name, page in pages.items()}),
        sections=[
            Section(table=table, remarks=remarks, shown="terminal") if verdicts else Section(),
            Section(title=title, plots=plots, table=table, remarks=remarks),
            Section(title="What makes the bounds large", plots=figures.factors_plot(analyses)),
            figures.curves_section(analyses),
            Section(title="Layers", plots=figures.layer_plots(networks)),
            *(_own_section(name, records[name], page) for name, page in pages.items()),
        ],
        assumptions=_by_result({n: page.assumption_lines(every=True) for n, page in pages.items()}),
        sources=list(dict.fromkeys(cited)),
    )


def _side_by_side(records: Mapping[str, Result], pages: Mapping[str, Page]) -> Table:
    """Every bound of every result, with like beside like."""
    rows: list[tuple[str, ...]] = []

    def add(bound: str, name: str, found: Bound | Certificate, uncapped: float | None) -> None:
        proved = numbers.confidence(found.delta), numbers.upper_percent(found.value)
        rows.append((bound, name, *proved, numbers.upper_power(uncapped)))

    for name, record in records.items():
        if isinstance(record, Certificate):
            add(record.method, name, record, None)
        elif isinstance(record, Report):
            for theorem, bound in figures.ranked(record).items():
                add(shown_name(theorem, bound), name, bound, bound.log10_uncapped)
    if not rows:
        return Table(("Result", "Finding"), "ll", [(n, p.headline) for n, p in pages.items()])
    order = [row[0] for row in rows]
    rows.sort(key=lambda row: order.index(row[0]))
    return Table(("Bound", "Result", "Confidence", "Error", "Uncapped"), "llrrr", rows)


def _own_section(name: str, record: Result, page: Page) -> Section:
    """A result's main table, and those of its figures that are laid over no others."""
    shown = page.part("everywhere", "page") or [Section()]
    first = next((section for section in shown if section.table), shown[0])
    overlaid = isinstance(record, NetworkResult | Certificate)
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

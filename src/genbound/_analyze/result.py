"""What `analyze`, `norms` and `vc` store, and the page that compares several results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from genbound._analyze import figures
from genbound._analyze.page import analysis_page, norms_page, shown_name
from genbound._base.errors import check_count
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._certify.certificate import Certificate, PlottedBound, guarantee, guarantees_plot
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, promise, sources
from genbound._results.result import Counts, Layer, Record, Result
from genbound.theory._complexity import dense_graph
from genbound.theory._guarantee import Guarantee, Spent
from genbound.theory._profile import Bound
from genbound.theory._vc import effective_depth, log_growth, vc_bound_at, vc_dimension_upper

if TYPE_CHECKING:
    from genbound._network.lipschitz import Lipschitz


@dataclass(frozen=True)
class SurrogateRecord:
    """The certified predictor that `disagreement` compared the model with."""

    name: str
    method: str
    """Of its certificate."""
    n: int
    """The rows that its certificate counts."""
    error: float
    """Its share of errors on those."""


@dataclass(frozen=True)
class Margins:
    """The distribution of the training margins."""

    quantiles: tuple[float, ...]
    """At evenly spaced levels from 0 to 1."""
    log10_spectral_complexity: float | None
    log10_normalizer: float | None
    """Margins over this, the spectral complexity times ‖X‖_F / n, are the normalised margins."""


@dataclass(frozen=True, kw_only=True, repr=False)
class NetworkResult(Result):
    """What is known of a model's layers."""

    genbound_version: str
    model: str
    layers: tuple[Layer, ...]
    other_parameters: tuple[str, ...] = ()
    """For a module without a graph, the names of the parameters that are in none of `layers`."""
    lipschitz_upper: float | None
    """For the input as it is stored, before any scaling."""
    log10_lipschitz_upper: float | None
    lipschitz_lower: float | None = None
    """The slope between two actual inputs."""
    lipschitz_after_preprocessing: float | None = None
    """Where a normalisation or a frozen part has no constant, the bound on what follows it."""
    warnings: tuple[Note, ...]

    @classmethod
    def of(
        cls, model: str, layers: Any, lipschitz: "Lipschitz", warnings: Iterable[Note], **own: Any
    ) -> Self:
        """A result from what all have, and the fields of its `own` kind."""
        return cls(
            genbound_version=__version__,
            model=printable(model),
            layers=layers,
            lipschitz_upper=lipschitz.upper,
            log10_lipschitz_upper=lipschitz.log10_upper,
            lipschitz_lower=lipschitz.lower,
            lipschitz_after_preprocessing=lipschitz.after_preprocessing,
            warnings=tuple(Note(x.code, printable(x.message)) for x in dict.fromkeys(warnings)),
            **own,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Norms(NetworkResult):
    """The operator norms of a network's layers, and its Lipschitz bound."""

    kind: ClassVar[str] = "norms"
    format: ClassVar[int] = 1

    input_shape: tuple[int, ...]

    def _page(self) -> Page:
        return norms_page(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(NetworkResult):
    """Every bound that applies to one model and its data."""

    kind: ClassVar[str] = "analysis"
    format: ClassVar[int] = 1

    label: str | None = None
    """The column that held the labels, if they had a name."""
    group: str | None = None
    """What the rows were grouped by. Each bound is then on the average error over groups."""
    delta: float
    classes: int
    verdict: Guarantee | None
    """The claim of the first sentence. `None` where no bound applies."""
    guarantees: tuple[Guarantee, ...] = ()
    """The verdict, in the place where every result has its claims."""
    deltas: tuple[Spent, ...] = ()
    """How the verdict spends `delta`."""
    require: float | None = None
    passed: bool | None = None
    """Whether the verdict is at most `require` and, with `strict`, has no warning or override."""
    baseline_error: float
    """The error of always guessing the commonest class, on the verdict's sample."""
    train: Counts | None
    """With `group`, of one row from each group."""
    holdout: Counts | None
    per_class: tuple[Guarantee, ...]
    """The held-out bound on each class's error. They hold together, at a δ of their own."""
    margins: Margins | None
    bounds: dict[str, Bound]
    not_applicable: dict[str, str]
    choices: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """What each theorem's search chose, so that `verify` does not depend on the search."""
    surrogate: SurrogateRecord | None = None
    remedies: tuple[str, ...] = ()
    """What could help if the verdict is of no use: `unlabelled`, `holdout`, `init`, `train` or
    `certify`."""
    assumptions: tuple[Note, ...]
    """Those that all bounds share. Each bound lists its own besides."""
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    record: Record | None = None
    """With `out`, what `verify` needs to make this report again."""

    def __post_init__(self) -> None:
        claims = (*self.per_class, *self.guarantees, *filter(None, [self.verdict]))
        if not all(0 <= claim.value <= 1 for claim in claims):
            raise ValueError("a bound on the error is not from 0 to 1")

    @classmethod
    def _from_dict(cls, document: dict[str, Any], source: PathLike) -> Self:
        """Release 0.1.0 stored the verdict and each class's bound in shapes of their own."""
        verdict, per_class = document.get("verdict"), document.get("per_class")
        if isinstance(verdict, dict) and "metric" not in verdict:
            verdict = _measured(document.get("holdout") or document.get("train")) | verdict
            document = document | {"verdict": verdict, "guarantees": [verdict]}
        if isinstance(per_class, list) and all(isinstance(x, dict) for x in per_class):
            claims = [_measured(x) | {"subset": f"class={x.get('label')}"} | x for x in per_class]
            document = document | {"per_class": claims}
        return super()._from_dict(document, source)

    def _page(self) -> Page:
        return analysis_page(self)


def _measured(counts: Any) -> dict[str, Any]:
    """The fields of a guarantee that stored counts give. Damaged counts give none."""
    match counts:
        case {"n": int(n), "errors": int(errors)} if 0 <= errors <= n:
            return {"metric": "error", "n": n, "estimate": errors / n if n else None}
    return {}


@dataclass(frozen=True, kw_only=True, repr=False)
class Capacity(Result):
    """The capacity of a dense ReLU network of given widths."""

    kind: ClassVar[str] = "vc"
    format: ClassVar[int] = 1

    genbound_version: str
    widths: tuple[int, ...]
    bias: bool
    classes: int
    parameters: int
    effective_depth: float
    vc_dimension_upper: int
    delta: float
    log10_samples_needed: float | None
    """The least n at which a network with no training error would provably beat guessing."""
    n: int | None
    log_growth: float | None
    """An upper bound on ln S(n); `None` without n."""
    bound: Bound | None
    """The bound for a network that makes no error on n examples; `None` without n."""

    def _page(self) -> Page:
        """The capacity, and what it would prove of a network that fits its sample."""
        widths = "-".join(map(str, self.widths))
        rows = [
            ("Parameters", f"{self.parameters:,}"),
            ("Effective depth", numbers.nearest(self.effective_depth)),
            ("VC dimension, at most", f"{self.vc_dimension_upper:,}"),
            ("Examples needed to beat guessing", numbers.count_power(self.log10_samples_needed)),
        ]
        summary = [
            f"That is for a dense ReLU network of widths {widths}, "
            f"{'with' if self.bias else 'without'} biases. The examples needed are for such a "
            f"network with no training error, at {numbers.confidence(self.delta)} confidence."
        ]
        if self.n is not None and self.bound:
            rows += [
                ("ln of the growth function, at most", numbers.upper(self.log_growth)),
                ("Uncapped bound", numbers.upper_power(self.bound.log10_uncapped)),
            ]
            verdict = promise(self.bound.value, self.delta, vacuous=self.bound.vacuous)
            examples = numbers.counted(self.n, "training example")
            summary.append(f"Suppose that it makes no error on {examples}. {verdict}")
        table = Table(("Quantity", "Value"), "lr", rows)
        return Page(
            title=f"VC dimension of {widths}",
            headline=f"The VC dimension is at most {self.vc_dimension_upper:,}.",
            tone="neutral",
            summary=summary,
            sections=[Section(title="Capacity", table=table, shown="everywhere")],
            assumptions=self.bound.assumptions if self.bound else (),
            sources=sources(["vc"]),
        )


def vc_record(widths: Sequence[int], samples: int | None, delta: float, *, bias: bool) -> Capacity:
    """The capacity of a dense ReLU network, and its bound if it fits `samples` examples."""
    graph = dense_graph(widths, bias=bias)
    n = 1 if samples is None else check_count("The number of examples", samples, 1)
    bound = vc_bound_at(graph, 0.0, n, delta)
    return Capacity(
        genbound_version=__version__,
        widths=tuple(widths),
        bias=bias,
        classes=graph.classes,
        parameters=sum(layer.parameters for layer in graph.layers),
        effective_depth=effective_depth(graph),
        vc_dimension_upper=vc_dimension_upper(graph),
        delta=delta,
        log10_samples_needed=bound.log10_samples_needed,
        n=samples,
        log_growth=None if samples is None else log_growth(graph, n),
        bound=None if samples is None else bound,
    )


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
    rows = []
    for name, record in records.items():
        bounds: dict[str, Any] = {record.method: record} if isinstance(record, Certificate) else {}
        if isinstance(record, Report):
            bounds = {shown_name(key, x): x for key, x in figures.ranked(record).items()}
        for theorem, bound in bounds.items():
            proved = numbers.confidence(bound.delta), numbers.upper_percent(bound.value)
            uncapped = numbers.upper_power(getattr(bound, "log10_uncapped", None))
            rows.append((theorem, name, *proved, uncapped))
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

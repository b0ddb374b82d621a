"""`genbound vc`: the result that needs no model, only its widths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from genbound._base.errors import check_count, check_delta
from genbound._base.version import __version__
from genbound._results import numbers
from genbound._results.page import Page, Section, Table, promise, sources
from genbound._results.result import Result
from genbound.theory._complexity import dense_graph
from genbound.theory._profile import Bound
from genbound.theory._vc import effective_depth, log_growth, vc_bound_at, vc_dimension_upper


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
            f"{'with' if self.bias else 'without'} biases."
        ]
        if self.n is not None and self.bound:
            rows += [
                ("ln of the growth function, at most", numbers.upper(self.log_growth)),
                ("Uncapped bound", numbers.upper_power(self.bound.log10_uncapped)),
            ]
            verdict = promise(self.bound.value, self.delta, vacuous=self.bound.vacuous)
            examples = numbers.counted(self.n, "training example")
            summary.append(f"Suppose that it makes no error on {examples}. {verdict}")
        capacity = Section(
            title="Capacity",
            table=Table(("Quantity", "Value"), "lr", rows),
            remarks=[
                "The examples needed are for a network with no training error, at "
                f"{numbers.confidence(self.delta)} confidence."
            ],
            shown="everywhere",
        )
        return Page(
            title=f"VC dimension of {widths}",
            headline=f"The VC dimension is at most {self.vc_dimension_upper:,}.",
            tone="neutral",
            summary=summary,
            sections=[capacity],
            assumptions=self.bound.assumptions if self.bound else (),
            sources=sources(["vc"]),
        )


def vc_record(widths: Sequence[int], samples: int | None, delta: float, *, bias: bool) -> Capacity:
    """The capacity of a dense ReLU network, and its bound if it fits `samples` examples."""
    graph = dense_graph(widths, bias=bias)
    n = 1 if samples is None else check_count("The number of examples", samples, 1)
    bound = vc_bound_at(graph, 0.0, n, check_delta(delta))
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

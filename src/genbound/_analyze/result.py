"""What `analyze` and `norms` store."""

from dataclasses import dataclass
from typing import ClassVar

from genbound._base.notes import Note
from genbound._results.page import Page
from genbound._results.result import Counts, Layer, Record, Result
from genbound.theory._guarantee import Guarantee, Spent
from genbound.theory._profile import Bound, Verdict


@dataclass(frozen=True)
class ClassBound:
    """The held-out bound on the error among the examples of one class."""

    label: str
    n: int
    errors: int
    value: float
    delta: float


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
class Norms(Result):
    """The operator norms of a network's layers, and its Lipschitz bound."""

    kind: ClassVar[str] = "norms"
    format: ClassVar[int] = 1

    genbound_version: str
    model: str
    input_shape: tuple[int, ...]
    layers: tuple[Layer, ...]
    other_parameters: tuple[str, ...] = ()
    """For a module without a graph, the names of the parameters that are in none of `layers`."""
    lipschitz_upper: float | None
    log10_lipschitz_upper: float | None
    lipschitz_lower: float | None = None
    """The slope between two actual inputs."""
    warnings: tuple[Note, ...]

    def _page(self) -> Page:
        from genbound._analyze.page import norms_page

        return norms_page(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Result):
    """Every bound that applies to one model and its data."""

    kind: ClassVar[str] = "analysis"
    format: ClassVar[int] = 1

    genbound_version: str
    model: str
    label: str | None = None
    """The column that held the labels, if they had a name."""
    delta: float
    classes: int
    verdict: Verdict | None
    """`None` where no bound applies."""
    guarantees: tuple[Guarantee, ...] = ()
    """The verdict, in the shape that every result's claims have."""
    deltas: tuple[Spent, ...] = ()
    """How the verdict spends `delta`."""
    baseline_error: float
    """The error of always guessing the commonest class, on the verdict's sample."""
    train: Counts | None
    holdout: Counts | None
    per_class: tuple[ClassBound, ...]
    layers: tuple[Layer, ...]
    other_parameters: tuple[str, ...] = ()
    """For a module without a graph, the names of the parameters that are in none of `layers`."""
    lipschitz_upper: float | None
    log10_lipschitz_upper: float | None
    lipschitz_lower: float | None = None
    """The slope between two actual inputs."""
    margins: Margins | None
    bounds: dict[str, Bound]
    not_applicable: dict[str, str]
    surrogate: SurrogateRecord | None = None
    remedies: tuple[str, ...] = ()
    """What could help if the verdict is of no use: `unlabelled`, `holdout`, `init`, `train` or
    `certify`."""
    assumptions: tuple[Note, ...]
    """Those that all bounds share. Each bound lists its own besides."""
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    record: Record | None = None
    """With `out`, what `verify` needs to make this report again."""

    def _page(self) -> Page:
        from genbound._analyze.page import analysis_page

        return analysis_page(self)

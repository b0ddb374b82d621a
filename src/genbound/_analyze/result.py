"""What `analyze` and `norms` store."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from genbound._analyze.page import analysis_page, norms_page
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._results.page import Page
from genbound._results.result import Counts, Layer, Record, Result
from genbound.theory._guarantee import Guarantee, Spent
from genbound.theory._profile import Bound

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

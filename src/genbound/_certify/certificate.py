"""What `certify` returns, and stores in `certificate.json`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from genbound._base.errors import InputError
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._models.model import BackboneRecord
from genbound._results.page import Page
from genbound._results.result import Counts, Result
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from genbound._certify.predicting import StoredPredictor

Setting = bool | int | float | tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """The rows that played one role: positions `start` to `stop` of the seeded shuffle."""

    role: str
    start: int
    stop: int


@dataclass(frozen=True)
class Neighbour:
    """Euclidean distances between weights, under `near`. They play no part in the certificate."""

    from_trained: float
    """Of the certified weights, or of their mean if they are drawn anew for each answer."""
    from_init: float
    trained_from_init: float


@dataclass(frozen=True, kw_only=True)
class CertificateRecipe:
    """All that was fixed before the certifying rows were looked at."""

    arch: str
    features: str | None
    bias: bool
    seed: int
    tries: int
    prior_fraction: float
    epochs: int | None
    passes: int | None
    supplied: Literal["prior", "init"] | None
    """Whether the starting weights came from the user, and as what."""
    buffers: tuple[str, ...]
    """Those of the user's module that a fresh initialisation leaves as they were."""
    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    columns: tuple[str, ...] | None
    label: str | None
    layout: str | None
    preprocessing: dict[str, float | tuple[float, ...]] | None
    """The `scale`, `mean` and `std` that the user declared, if any."""
    backbone: BackboneRecord | None = None
    """The frozen backbone in front of all else. `input_shape` is then that of its features."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings that bear on soundness. `verify` accepts only those of a release."""

    order: Literal["stored", "canonical"]
    """Whether the seed shuffles the rows as they are stored, or rows and seed key the shuffle."""
    allowance: float
    """A margin below this share of the row's largest logit counts as an error."""
    least_logit: float
    """The least size that is taken for that logit: with few outputs, all vanish with the margin."""
    near_tie: float
    """How close two margins must be, in the same measure, for rounding to reorder two picks."""
    untrained_spread: float
    """A prior's standard deviation at the scale that is cheapest, times √(the layer's inputs)."""
    trained_spread: float
    """The same, around a start that has learned something."""
    lattice: float
    """The step of `compression`'s lattice, in those standard deviations."""
    monte_carlo_share: float
    """Of δ."""
    earlier_stages_share: float
    """Of δ, for all of `recursive`'s bounds but the last stage's direct one."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Result):
    """With probability 1 − `delta` over the sample, `predict` errs on at most `value` of new data.

    `statement` says so in plain words, with all that is assumed.
    """

    kind: ClassVar[str] = "certificate"
    format: ClassVar[int] = 2

    genbound_version: str
    method: str
    value: float
    delta: float
    n: int
    """The rows that the bound counts."""
    predictor: Literal["deterministic", "stochastic"]
    vacuous: bool
    """Whether `value` is no better than guessing, 1 − 1/k."""
    statement: str
    """A paragraph in plain words: which predictor is certified, and what is assumed."""
    classes: int
    baseline_error: float
    """The error of always guessing the commonest class."""
    empirical_error: float
    """The share of errors that the bound starts from."""
    test: Counts | None
    neighbour: Neighbour | None = None
    terms: dict[str, float]
    deltas: tuple[Spent, ...]
    split: tuple[Part, ...]
    checked: tuple[str, ...]
    """What `verify` recomputes."""
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    recipe: CertificateRecipe
    data_sha256: str
    """Of the decoded values and labels, in row order."""
    files_sha256: dict[str, str]
    """Of each file beside `certificate.json`."""
    guarantees: tuple[Guarantee, ...] = ()
    label: str | None = None
    """The name of the column that is predicted, if the data gave it one."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """What genbound chose where the user did not, such as the number of Monte Carlo passes."""
    rules: Rules | None = None
    """`None` in format 1, which stored neither these nor `settings`."""

    # The files beside certificate.json, or their folder. Unannotated, so that it is no field.
    _source = cast("dict[str, bytes] | Path | None", None)

    def predict(self, x: Any, seed: int | None = None, *, trust: bool = False) -> "NDArray[Any]":
        """The label of each row of `x`, which is given as the training data was stored.

        Labels come back as integers or booleans if they all are, and otherwise as text.

        Args:
            x: An array, a tensor, a frame or a path.
            seed: A stochastic predictor draws fresh weights for each row of each call. With a
                seed they follow from it, the row and its place in `x`, and so repeat.
            trust: Whether to unpickle an estimator that was loaded from a folder, which runs code.
        """
        return self._predictor.predict(x, seed, trust)

    def save(self, path: PathLike) -> None:
        """Write the folder that `verify` checks, or a `.json`, `.html`, `.tex` or `.pdf` view."""
        from genbound._certify.folder import certificate_folder

        if Path(path).suffix.lower() in (".json", ".html", ".tex", ".pdf"):
            super().save(path)
            return
        files = self._files
        with certificate_folder(path) as folder:
            folder.write(self, files)

    def to_dict(self) -> dict[str, Any]:
        """The certificate as strict JSON data, in the format that it was issued in."""
        return super().to_dict() | {"format": self.format if self.rules else 1}

    @classmethod
    def _from_dict(cls, document: dict[str, Any], source: PathLike) -> Self:
        if document.get("format") != 1:
            found = super()._from_dict(document, source)
        else:
            found = super()._from_dict(document | {"format": cls.format}, source)
            claim = error_guarantee(found.value, found.empirical_error, found.n, found.delta)
            found = replace(found, guarantees=found.guarantees or (claim,))
        return found._with_files(Path(source).absolute().parent)

    def _with_files(self, source: dict[str, bytes] | Path) -> Self:
        object.__setattr__(self, "_source", source)
        return self

    @cached_property
    def _files(self) -> dict[str, bytes]:
        from genbound._certify.folder import read_files

        if self._source is None:
            raise InputError("This certificate has no files. Load it from its folder.")
        return read_files(self, self._source) if isinstance(self._source, Path) else self._source

    @cached_property
    def _predictor(self) -> "StoredPredictor":
        from genbound._certify.predicting import StoredPredictor

        return StoredPredictor(self)

    def _page(self) -> Page:
        from genbound._certify.page import certificate_page

        return certificate_page(self)


def error_guarantee(value: float, estimate: float, n: int, delta: float) -> Guarantee:
    """A certificate's one claim."""
    return Guarantee(metric="error", value=value, estimate=estimate, n=n, delta=delta)

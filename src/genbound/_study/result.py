"""What `study` and `measures` store."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from genbound._base.notes import Note
from genbound._results.page import Page
from genbound._results.result import Counts, Result
from genbound._study.page import measures_page, study_page

Setting = bool | int | float | str | None


@dataclass(frozen=True, kw_only=True)
class Run:
    """One network: trained or read, then analysed and measured. A failed run has no numbers."""

    id: str
    """A digest of the settings and the data."""
    settings: dict[str, Setting]
    status: Literal["done", "failed"]
    failure: str | None = None
    n: int | None = None
    epochs_run: int | None = None
    train_error: float | None = None
    test_error: float | None = None
    gap: float | None = None
    """The test error less the training error."""
    measures: dict[str, float | None] = field(default_factory=dict)
    bounds: dict[str, float] = field(default_factory=dict)
    """The value of each bound that applies, on its own at the study's δ."""
    log10_uncapped: dict[str, float | None] = field(default_factory=dict)
    """The same bounds in the form that compares networks."""
    normalized_margins: tuple[float, ...] = ()
    """Quantiles, at evenly spaced levels from 0 to 1, of the spectrally normalised margins."""
    warnings: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Estimate:
    """A statistic, with a 95 % interval where the runs allow one."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True, kw_only=True)
class Score:
    """How well one measure predicts the gap. A statistic that the runs cannot give is `None`."""

    measure: str
    """A measure's name, or `log10_uncapped.NAME` for a bound."""
    runs: int
    """Finished runs on which it is defined."""
    kendall_tau: Estimate | None
    """From −1 to 1; higher is better."""
    granulated_tau: Estimate | None
    """The mean of `tau_by_axis`; higher is better."""
    tau_by_axis: dict[str, float]
    """Kendall's τ among runs that differ in that setting alone."""
    mutual_information: Estimate | None
    """Conditional and normalised, from 0 to 1; higher is better."""
    robust_sign_error: Estimate | None
    """In the worst environment, from 0 to 1; lower is better."""
    mean_sign_error: Estimate | None
    """Averaged over the environments; lower is better."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Study(Result):
    """Many networks, and how well each measure ranks their generalization gaps."""

    kind: ClassVar[str] = "study"
    format: ClassVar[int] = 1

    genbound_version: str
    name: str
    delta: float
    axes: tuple[str, ...]
    """The settings that vary, the seed apart."""
    runs: tuple[Run, ...]
    scores: tuple[Score, ...]
    """Best first, by Kendall's τ."""
    warnings: tuple[Note, ...]
    baseline: Score | None = None
    """The score of 1/n, which knows nothing of a network. `None` unless the sample size varies."""
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""

    def _page(self) -> Page:
        return study_page(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Measures(Result):
    """Complexity measures of one network. They compare networks, and none is a bound."""

    kind: ClassVar[str] = "measures"
    format: ClassVar[int] = 1

    genbound_version: str
    model: str
    label: str | None = None
    """The label column, if the data was a table."""
    seed: int
    train: Counts
    measures: dict[str, float | None]
    """`None` where the measure is not defined for this network."""
    formulas: dict[str, str]
    """One short line for each measure."""
    not_applicable: dict[str, str]
    """Why each `None` is one."""
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""

    def _page(self) -> Page:
        return measures_page(self)

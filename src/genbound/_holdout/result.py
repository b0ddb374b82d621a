"""The result of `holdout`."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from genbound._base.notes import Note
from genbound._holdout.page import holdout_page
from genbound._results.page import Page
from genbound._results.result import Record, Result
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    import pandas as pd

_FRAME_COLUMNS = ["metric", "subset", "side", "value", "estimate", "n", "delta", "bound"]
_SIGNS = {"<=": "le ", ">=": "ge ", "<": "lt ", ">": "gt "}


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """A rule, and whether it was proved for all rows and in every subgroup."""

    rule: str
    """Such as `recall[bad]>=0.7`."""
    metric: str
    limit: float
    met: bool
    missed_in: tuple[str | None, ...]
    """The subsets in which it was not proved. `None` stands for all rows."""
    outcome: Literal["met", "broken", "undecided"] = "undecided"
    """`broken` means that the rule is proved not to hold. Only `met` passes."""
    disproved_by: Guarantee | None = None
    """The bound that shows a rule to be broken. It is not among those that hold together."""
    more_labels: int | None = None
    """For an undecided rule, about how many more labelled rows, or groups, would settle it."""

    def __post_init__(self) -> None:
        if self.met:  # A file need not hold `outcome`.
            object.__setattr__(self, "outcome", "met")


@dataclass(frozen=True, kw_only=True)
class Judge:
    """What a judge's verdicts added to the labels."""

    column: str
    agreement: float
    """The share of the labelled rows on which its verdict is the label."""
    labels_alone: tuple[Guarantee, ...]
    """The bounds for all rows without the judge. They are for comparison, and are not claimed."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Holdout(Result):
    """Bounds on a model's metrics. With probability 1 − `delta`, all `guarantees` hold together."""

    kind: ClassVar[str] = "holdout"
    format: ClassVar[int] = 1

    genbound_version: str
    errors: int | None
    """How many of the `n` rows the model got wrong. `None` if that was not counted."""
    n: int
    delta: float
    value: float
    """The first guarantee's."""
    guarantees: tuple[Guarantee, ...] = ()
    """Each metric for all rows, then each metric in each subgroup."""
    deltas: tuple[Spent, ...] = ()
    rules: tuple[Requirement, ...] = ()
    voided_by: tuple[str, ...] = ()
    """Under `strict`, the codes of the warnings and of what was assumed."""
    passed: bool = True
    """Whether every rule was met, and `voided_by` is empty."""
    model: str | None = None
    """The model's name, or its column. `None` for a result from counts."""
    against: str | None = None
    label: str | None = None
    threshold: float | None = None
    """A score above this was taken for the class `positive`. `None` if no threshold was applied."""
    against_threshold: float | None = None
    positive: str | None = None
    by: str | None = None
    """The column of the subgroups. Several have commas between them."""
    group: str | None = None
    groups: int | None = None
    """How many groups the rows fall into."""
    where: str | None = None
    """The condition that picked the rows."""
    rows_read: int | None = None
    """How many rows there were before that."""
    labelled: int | None = None
    """How many of the rows have a label, if not all do."""
    judge: Judge | None = None
    sequential: bool = False
    curve: tuple[Guarantee, ...] = ()
    """The robust error at a range of radii. These hold together, but apart from `guarantees`."""
    tries: int = 1
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...] = ()
    remarks: tuple[Note, ...] = ()
    """What was seen and found harmless, such as rows that repeat by chance. `strict` allows it."""
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    record: Record | None = None

    def __post_init__(self) -> None:
        # A file may hold only the counts and their bound.
        if not self.guarantees:
            estimate = (
                self.errors / self.n
                if self.errors is not None and abs(self.errors) <= self.n > 0
                else None
            )
            only = Guarantee(
                metric="error", value=self.value, estimate=estimate, n=self.n, delta=self.delta
            )
            object.__setattr__(self, "guarantees", (only,))
            object.__setattr__(self, "deltas", (Spent("error", self.delta),))

    def to_frame(self) -> "pd.DataFrame":
        """The guarantees, one to a row."""
        import pandas as pd

        return pd.DataFrame(map(vars, self.guarantees), columns=_FRAME_COLUMNS)

    def to_metrics(self) -> dict[str, float]:
        """Each bound and measured value under a flat name, as `mlflow.log_metrics` takes them.

        Examples:
            >>> import genbound
            >>> list(genbound.holdout(errors=219, samples=10_000).to_metrics())
            ['error.upper', 'error.measured', 'passed']
        """
        places = dict.fromkeys((one.metric, one.subset) for one in self.guarantees)
        stems = {place: ".".join(_flat(x) for x in place if x is not None) for place in places}
        # Names that differ only in signs, such as C++ and C#, are told apart by a hash.
        counts, flat = Counter(stem.lower() for stem in stems.values()), {}
        for one in self.guarantees:
            stem = stems[place := (one.metric, one.subset)]
            if counts[stem.lower()] > 1:
                stem += "_" + hashlib.sha256(ascii(place).encode()).hexdigest()[:8]
            flat[f"{stem}.{one.side}"] = one.value
            if one.estimate is not None:
                flat[f"{stem}.measured"] = one.estimate
        return flat | {"passed": float(self.passed)}

    def _page(self) -> Page:
        return holdout_page(self)


def _flat(name: str) -> str:
    worded = re.sub("[<>]=?", lambda sign: _SIGNS[sign[0]], name)
    return re.sub(r"[^\w-]+", "_", worded.replace("]-", "-")).strip("_")[:110]

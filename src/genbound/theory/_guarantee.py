"""The one shape of a claim, and the ledger that splits δ among claims."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from genbound._base.errors import InputError, check_delta
from genbound._base.notes import Note

Side = Literal["upper", "lower"]

IID = Note("iid", "The examples are independent draws from the data that the model will meet.")
UNSEEN = Note(
    "unseen-holdout", "The held-out rows were not used to train, tune or choose the model."
)


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """With probability 1 − `delta`, the true `metric` on `subset` is on the good side of `value`.

    All guarantees of one result hold together, at the result's own δ.
    """

    metric: str
    """Such as `error` or `recall[bad]`."""
    subset: str | None = None
    """`None` for all rows, and otherwise such as `sex=Female`."""
    side: Side = "upper"
    value: float
    estimate: float | None
    """What was measured on the sample. `None` if nothing was."""
    n: int
    """The independent draws that it rests on."""
    delta: float
    bound: str | None = None
    """The name of the theorem that proves it, where a result chooses among several."""
    label: str | None = None
    """The class whose rows it is about, for a bound on one class's error."""
    errors: int | None = None
    """The errors that were counted, where it rests on a count."""


@dataclass(frozen=True)
class Spent:
    """One item of the failure probability. A result's items add up to at most its `delta`."""

    purpose: str
    delta: float


class Ledger:
    """A failure probability that is spent in exact fractions, each rounded down.

    Examples:
        >>> ledger = Ledger(0.5)
        >>> ledger.spend("the bound", Fraction(3, 4)), ledger.spend("ten classes", parts=10)
        (0.375, 0.012499999999999999)
    """

    def __init__(self, delta: float) -> None:
        self.delta = check_delta(delta)
        self.left = Fraction(1)
        self.items: tuple[Spent, ...] = ()

    def spend(self, purpose: str, share: Fraction | None = None, *, parts: int = 1) -> float:
        """Set a share of δ aside, by default all that is left, and return one of its `parts`."""
        share = self.left if share is None else share
        if not 0 < share <= self.left:
            raise AssertionError(f"{purpose} asks for {share} of δ, and {self.left} is left")
        self.left -= share
        amount = share * Fraction(self.delta)
        self.items += (Spent(purpose, outward(amount, "lower")),)
        if not (part := outward(amount / parts, "lower")):
            raise InputError(f"delta = {self.delta:g} is too small to be shared for {purpose}.")
        return part


def outward(exact: Fraction, side: Side) -> float:
    """The nearest float that is at least `exact` for an upper bound, and at most it for a lower."""
    near = float(exact)
    if side == "upper":
        return near if near >= exact else math.nextafter(near, math.inf)
    return near if near <= exact else math.nextafter(near, -math.inf)

"""The bounds that read a profile, and the least of them, with δ shared by a fixed rule.

Each has a page of the same name in docs/theory/.
"""

import math
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from typing import Protocol

from genbound.theory._covering import covering_bound
from genbound.theory._frobenius import frobenius_bound
from genbound.theory._guarantee import Ledger, Spent
from genbound.theory._pac_bayes_margin import pac_bayes_margin_bound
from genbound.theory._pac_bayes_spectral import pac_bayes_spectral_bound
from genbound.theory._profile import Bound, NotApplicable, Profile, Verdict
from genbound.theory._vc import vc_bound


class Theorem(Protocol):
    """A bound. It raises `NotApplicable` where it does not cover the network."""

    def __call__(self, profile: Profile, delta: float, *, gamma: float | None = None) -> Bound: ...


BOUNDS: dict[str, Theorem] = {
    "vc": vc_bound,
    "pac-bayes-spectral": pac_bayes_spectral_bound,
    "pac-bayes-margin": pac_bayes_margin_bound,
    "covering": covering_bound,
    "frobenius": frobenius_bound,
}
NAMES = (*BOUNDS, "pac-bayes-sharpness", "head", "disagreement", "holdout")
"""Those of all bounds, with the ones that read more than a profile."""


AtDelta = Callable[[float], Bound]
"""One theorem on one model and sample, at any δ."""

_DISAGREEMENT = Fraction(9, 10)


class Withdrawn(NotApplicable):
    """A bound was given up after a look at the data, so it keeps its share of δ."""


def least_bound(
    delta: float,
    bounds: Mapping[str, Bound],
    again: Mapping[str, AtDelta],
    skipped: Collection[str] = (),
) -> tuple[Verdict | None, tuple[Spent, ...]]:
    """The least of the bounds, each at its share of δ, so that it holds at δ. Also those shares.

    `disagreement` gets nine tenths, and the others share the rest equally.
    Among bounds of 1, the verdict names the one that needs the fewest examples.

    Args:
        delta: The chance that the verdict may fail.
        bounds: Each at δ. None is smaller at its share, so few are computed `again`.
        again: The same bounds.
        skipped: Bounds that were given up after a look at the data. They keep their shares.
    """

    def promise(name: str) -> tuple[float, float]:
        needed = bounds[name].log10_samples_needed
        return bounds[name].value, math.inf if needed is None else needed

    if not bounds:
        return None, ()
    ledger, shares = Ledger(delta), {}
    others = [name for name in dict.fromkeys((*bounds, *skipped)) if name != "disagreement"]
    if "disagreement" in bounds:
        shares["disagreement"] = ledger.spend("disagreement", _DISAGREEMENT)
    rest = ledger.left
    shares |= {name: ledger.spend(name, rest / len(others)) for name in others}

    names = sorted(bounds, key=promise)
    best = Verdict(names[0], 1.0, delta)
    for name in names:
        if bounds[name].value < best.value:
            value = again[name](shares[name]).value
            if value < best.value:
                best = Verdict(name, value, delta)
    return best, ledger.items

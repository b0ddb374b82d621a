"""`holdout`, `disagreement` and `head`: the bounds that need no norms of a network's layers.

Proofs: docs/theory/holdout.md, disagreement.md and head.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainccinv, log_ndtr, ndtr

from genbound._base.errors import (
    InputError,
    check_count,
    check_delta,
    check_nonnegative,
    check_share,
)
from genbound._base.notes import Note
from genbound.theory._binomial import binomial_upper, kl_inverse
from genbound.theory._guarantee import UNSEEN, Ledger
from genbound.theory._profile import Bound, Floats, make_bound, sample_size_fields

_UNSEEN_UNLABELLED = Note(
    "unseen-unlabelled",
    "The unlabelled rows are new draws like the training data, and played no part in making or "
    "choosing the model or the surrogate.",
)
_STEPS, _HIGHEST, _LEAST_JOINT_DELTA = 8, 0.5, 1e-9


def holdout_bound(errors: int, n: int, delta: float, *, classes: int) -> Bound:
    """Bound any model by its errors on n i.i.d. examples that played no part in choosing it.

    With probability 1 − δ the error is at most the largest p with P[Binomial(n, p) ≤ errors] ≥ δ
    (Clopper and Pearson 1934). `classes` decides only what counts as vacuous.

    Examples:
        >>> round(holdout_bound(219, 10_000, 0.05, classes=10).value, 5)
        0.02446
    """
    n, delta = check_count("The number of examples", n, 1), check_delta(delta)
    errors = check_count("The number of errors", errors, 0, n)
    value, rate = binomial_upper(errors, n, delta), errors / n

    def at_size(size: float) -> float:
        p = float(betainccinv(rate * size + 1, (1 - rate) * size, delta))
        return p if 0 < p < 1 else 1.0

    terms = {"errors": errors, "n": n, "empirical_loss": rate}
    fields = sample_size_fields(at_size, n, classes, 1e13)
    return make_bound(value, delta, classes, terms, UNSEEN, **fields)


def disagreement_bound(
    surrogate: Callable[[float], float],
    differences: int,
    m: int,
    delta: float,
    *,
    classes: int,
    joint: bool = False,
) -> Bound:
    """Bound any model by a surrogate's certificate, plus how often the two answer differently.

    `surrogate` gives, for any δ, a bound on the surrogate's error. The two differ on `differences`
    of m unlabelled rows that neither has seen. Where the model errs, either the surrogate errs or
    the two differ (Bazinet, Zantedeschi and Germain 2026).

    Each term takes δ/2. With `joint`, the two share all of δ by Fisher's (1932) product of
    p-values, and only their sum is a bound. That needs the count to be binomial given all that
    `surrogate` rests on. It is tighter unless one term is far surer than the other, and must be
    chosen before the counts are seen.

    Examples:
        >>> def surrogate(delta):
        ...     return binomial_upper(60, 12_000, delta)
        >>> round(disagreement_bound(surrogate, 200, 10_000, 0.05, classes=10).value, 4)
        0.0294
        >>> round(disagreement_bound(surrogate, 200, 10_000, 0.05, classes=10, joint=True).value, 4)
        0.0284
    """
    m, delta = check_count("The number of unlabelled rows", m, 1), check_delta(delta)
    differences = check_count("The number of differences", differences, 0, m)
    half = Ledger(delta).spend("the two terms", parts=2)
    levels = _joint_levels(delta) if joint and delta >= _LEAST_JOINT_DELTA else [half]
    limits = [check_share("The surrogate's bound", surrogate(level)) for level in levels]
    others = [binomial_upper(differences, m, level) for level in reversed(levels)]
    worst = max(range(len(levels)), key=lambda step: limits[step] + others[step])
    certified, apart, share = limits[worst], others[worst], levels[-1 - worst]

    def at_size(size: float) -> float:
        return certified + binomial_upper(differences * round(size) // m, round(size), share)

    terms = {
        "surrogate_bound": certified,
        "disagreement_bound": apart,
        "disagreements": differences,
        "unlabelled": m,
    }
    fields = sample_size_fields(at_size, m, classes)
    return make_bound(certified + apart, delta, classes, terms, _UNSEEN_UNLABELLED, **fields)


def _joint_levels(delta: float) -> list[float]:
    """A geometric series that ends at one half, and starts as high as δ allows."""

    def series(first: float) -> list[float]:
        return [first * (_HIGHEST / first) ** (step / _STEPS) for step in range(_STEPS + 1)]

    low, high = delta / 1000, min(delta, _HIGHEST)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _joint_failure(series(middle)) <= delta else (low, middle)
    return series(low)


def _joint_failure(levels: list[float]) -> Fraction:
    """Exactly, the most chance that every pair of a rising and a falling level has a failure."""
    rising = [Fraction(level) for level in levels]
    falling = pairwise([Fraction(1), *reversed(rising)])
    drops = (before - after for before, after in falling)
    return rising[0] + sum(level * drop for level, drop in zip(rising, drops, strict=True))


FIXED_FEATURES = Note(
    "fixed-features",
    "All that stands before the last dense layer was fixed without the training data. Affine "
    "steps may have been fitted, unless they are in a frozen part.",
)
_REACH = 6.0


@dataclass(frozen=True, kw_only=True)
class HeadTerms:
    """What the bound needs to know of the n rows that the prior has not seen."""

    n: int
    loss: float
    """The sum of `noisy_margin_losses` at `theta` over the rows that are not `hard`, over n."""
    theta: float
    kl: float
    price: float
    """In nats, for every choice among lists that was made after seeing these rows."""
    hard: int | None = None
    """How many rows a rule fixed with the prior gives up on. `None` if there is no such rule."""


def noisy_margin_losses(leads: ArrayLike, theta: float, *, cells: int = 96) -> Floats:
    """For each example, an upper bound on the chance that its class leads by at most θ under noise.

    `leads` has a row for each example, and in it the true class's score less each other class's.
    Every score gets a standard normal of its own. More `cells` make the bounds closer.

    Examples:
        >>> noisy_margin_losses([[1.0], [3.0]], 1).round(4)
        array([0.5   , 0.0786])
    """
    gaps = np.asarray(leads, dtype=np.float64) - check_nonnegative("theta", theta)
    if gaps.ndim != 2 or not gaps.shape[1] or np.isnan(gaps).any():
        raise InputError("leads needs a row for each example, with a number for each other class.")
    if gaps.shape[1] == 1:
        losses = ndtr(-gaps[:, 0] / math.sqrt(2))
    else:
        losses = 1 - _wins(gaps.clip(-50, 50), check_count("cells", cells, 1))
    return np.asarray(np.minimum(1.0, losses + 1e-12))


def _wins(gaps: Floats, cells: int) -> Floats:
    """A lower bound on ∫ ϕ(u) G(u) du for each row, where G(u) = Π Φ(gap + u).

    ln G is concave, so on each cell it lies above its chord. By Jensen's inequality, the mean of
    the chord's exponential is at least its value at the cell's centre of mass.
    """
    edges = np.linspace(-_REACH, _REACH, cells + 1).tolist()
    total, left = np.zeros(len(gaps)), log_ndtr(gaps + edges[0]).sum(1)
    for low, high in pairwise(edges):
        right = log_ndtr(gaps + high).sum(1)
        mass = float(ndtr(high) - ndtr(low) if high <= 0 else ndtr(-low) - ndtr(-high))
        centre = (math.exp(-(low**2) / 2) - math.exp(-(high**2) / 2)) / math.sqrt(math.tau) / mass
        total += mass * np.exp(left + (right - left) * (centre - low) / (high - low))
        left = right
    return total


def head_bound(terms: HeadTerms, delta: float, *, classes: int) -> Bound:
    """Bound the error of a dense layer on fixed features, as it is, by that of a noisy copy.

    With probability 1 − δ it is at most kl⁻¹(loss, (KL + price + ln(2√n/δ)) / n) / Φ(θ/√2), by
    Maurer's (2004) theorem with a prior learned from other rows (Ambroladze, Parrado-Hernández and
    Shawe-Taylor 2006). Hard rows add a binomial bound on their share, and each term takes δ/2.

    Examples:
        >>> terms = HeadTerms(n=12_000, loss=0.025, theta=2, kl=30, price=10)
        >>> round(head_bound(terms, 0.05, classes=10).value, 4)
        0.0452
    """
    terms = HeadTerms(
        n=check_count("n", terms.n, 1),
        hard=None if terms.hard is None else check_count("hard", terms.hard),
        **{x: check_nonnegative(x, getattr(terms, x)) for x in ("loss", "theta", "kl", "price")},
    )
    value = head_risk(terms, delta := check_delta(delta))
    shown = {"n": terms.n, "empirical_loss": terms.loss, "theta": terms.theta, "kl": terms.kl}
    shown |= {"price": terms.price, "hard_rows": terms.hard or 0}
    fields = sample_size_fields(lambda n: head_risk(terms, delta, round(n)), terms.n, classes)
    return make_bound(value, delta, classes, shown, FIXED_FEATURES, **fields)


def head_risk(terms: HeadTerms, delta: float, n: int | None = None) -> float:
    """The bound before it is capped, or with `n` what the same shares would give on n rows."""
    n = n or terms.n
    hard_share = 0.0
    if terms.hard is not None:
        delta = Ledger(delta).spend("the hard rows and the others", parts=2)
        priced = delta * math.exp(-terms.price) * (1 - 1e-12)
        hard_share = binomial_upper(terms.hard * n // terms.n, n, priced) if priced else 1.0
    nats = terms.kl + terms.price + math.log(2 * math.sqrt(n)) - math.log(delta)
    return hard_share + kl_inverse(terms.loss, nats / n) / _caught(terms.theta)


def _caught(theta: float) -> float:
    """The least chance that the noisy loss occurs at a point where the head errs."""
    return float(ndtr(theta / math.sqrt(2)))

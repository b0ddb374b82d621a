"""`head`: a dense last layer on fixed features. Proof: docs/theory/head.md."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr

from genbound._base.errors import InputError, check_count, check_delta, check_nonnegative
from genbound._base.notes import Note
from genbound.theory._binomial import binomial_upper, kl_inverse
from genbound.theory._guarantee import Ledger
from genbound.theory._margins import Floats
from genbound.theory._profile import Bound
from genbound.theory._summary import curve, guessing, least_log_n, log_sample_sizes, make_bound

FIXED_FEATURES = Note(
    "fixed-features",
    "All that stands before the last dense layer was fixed without the training data. Affine "
    "steps may have been fitted, unless they are in a frozen part.",
)
_REACH = 6.0
_LOG_MOST_ROWS = math.log(1e15)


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
    target = guessing(check_count("The number of classes", classes, 2))

    def estimate(log_n: float) -> float:
        return head_risk(terms, delta, round(math.exp(log_n)))

    log_needed = least_log_n(lambda log_n: estimate(log_n) < target, _LOG_MOST_ROWS)
    sizes = np.minimum(log_sample_sizes(terms.n, log_needed), _LOG_MOST_ROWS)
    return make_bound(
        value,
        delta,
        classes,
        log_uncapped=math.log(value),
        log_needed=log_needed,
        terms={
            "n": terms.n,
            "empirical_loss": terms.loss,
            "theta": terms.theta,
            "kl": terms.kl,
            "price": terms.price,
            "hard_rows": terms.hard or 0,
        },
        assumptions=(FIXED_FEATURES,),
        by_samples=curve(sizes, [math.log(estimate(size)) for size in sizes]),
    )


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

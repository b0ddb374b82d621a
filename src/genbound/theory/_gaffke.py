"""Gaffke's upper bound on the mean of a loss in [0, 1]. Proofs: docs/theory/gaffke.md.

The bound is a quantile of a random average of the losses. Its tail is bounded from above by
inverting a moment generating function, so the result involves no random numbers.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from genbound._base.errors import InputError, check_delta
from genbound.theory._binomial import binomial_upper
from genbound.theory._margins import Floats

_MOST_VALUES = 2**12  # With more distinct losses than this, they are rounded to a grid.
_MOST_NODES = 2**11
_ROUNDING_SHARE = 1e-3  # The share of δ that pays for taking the grid's bias out again.
_TOLERANCE = 1e-4  # The search ends at a tail this close below δ, relatively.
_ROUNDING = 1e-11
_OUTWARD = 1e-15


def gaffke_upper(losses: ArrayLike, delta: float) -> float:
    """With probability 1 − δ, the mean of independent losses in [0, 1] is at most this.

    It is the (1 − δ)-quantile of an average of the losses and one more loss of 1, with weights
    drawn uniformly from the simplex (Gaffke 2005; Learned-Miller and Thomas 2019). The proof is
    in a preprint by Vlassis and Thomas (2026). On zeros and ones it is the binomial bound.

    Examples:
        >>> round(gaffke_upper([0.1, 0.2] * 500, 0.05), 4)
        0.1539
    """
    x, delta = check_losses(losses), check_delta(delta)
    values, tally = np.unique(np.append(x, 1.0), return_counts=True)
    if len(values) == 1:
        return 1.0
    if len(values) == 2:
        least, share = float(values[0]), binomial_upper(int(tally[1]) - 1, len(x), delta)
        return min(1.0, least + (1 - least) * share + _OUTWARD) if least else share
    counts, bias = tally.astype(np.float64), 0.0
    if len(values) > _MOST_VALUES:
        values, counts, bias = _round_to_grid(values, counts, delta)
        delta *= 1 - 1.001 * _ROUNDING_SHARE
    return min(1.0, _quantile(values, counts, delta) - bias + _OUTWARD)


def check_losses(losses: ArrayLike) -> Floats:
    """Return the losses as a vector of floats if all lie in [0, 1]."""
    x = np.asarray(losses, dtype=np.float64)
    if x.ndim != 1 or not ((x >= 0) & (x <= 1)).all():
        raise InputError("The losses must be a list of numbers between 0 and 1.")
    return x


def _mean_and_deviation(values: Floats, counts: Floats) -> tuple[float, float]:
    mean = float(np.average(values, weights=counts))
    return mean, math.sqrt(np.average((values - mean) ** 2, weights=counts))


def _round_to_grid(values: Floats, counts: Floats, delta: float) -> tuple[Floats, Floats, float]:
    """Round each loss up, and say by how much that almost surely raises the random average.

    The step is a power of two, so that the rounding is exact and leaves 1 in its place.
    """
    deviation, total = _mean_and_deviation(values, counts)[1], float(counts.sum())
    step = 2.0 ** math.floor(math.log2(deviation / 1024))
    rounded = np.ceil(values / step) * step
    raised = float(np.average(rounded - values, weights=counts))
    doubt = 2 * step * math.sqrt(-(math.log(delta) + math.log(_ROUNDING_SHARE)) / total)
    grid, starts = np.unique(rounded, return_index=True)
    return grid, np.add.reduceat(counts, starts), max(0.0, raised * (1 - _ROUNDING) - doubt)


def _quantile(values: Floats, counts: Floats, delta: float) -> float:
    """Newton's method inside a bracket, whose upper end always has a tail proved at most δ."""
    goal, total = math.log(delta) * (1 + _ROUNDING), float(counts.sum())
    low, deviation = _mean_and_deviation(values, counts)
    high, point = 1.0, low + deviation * math.sqrt(-goal / total)
    for _ in range(100):
        if not low < point < high:
            point = (low + high) / 2
        if not low < point < high:
            break
        log_tail, slope = _log_tail(values - point, counts, goal)
        low, high = (low, point) if log_tail <= goal else (point, high)
        if goal - _TOLERANCE <= log_tail <= goal:
            break
        point += (goal - _TOLERANCE / 2 - log_tail) / slope
    return high


def _log_tail(gaps: Floats, counts: Floats, goal: float) -> tuple[float, float]:
    """ln P[Σ gapⱼ Γⱼ ≥ 0] from above, and roughly its derivative as all gaps fall together.

    Each Γⱼ is a Gamma variable whose shape is the count. The trapezoidal rule along the line
    Re s = c errs upward at any step, and the nodes that are left out are bounded by `rest`. So
    the choices of c, of the step and of the number of nodes affect only the tightness.
    """
    c = _saddle_point(gaps, counts)
    tilted = gaps / (1 - c * gaps)
    spread = math.sqrt(counts @ tilted**2)
    step = 2 * math.pi / max((14 - goal) / c, 1 / c + 6 * spread + 14 * float(tilted[-1]))
    size = float(counts @ np.abs(tilted))
    total, done = step / (2 * c) * (1 + _ROUNDING), 0
    while True:
        t = step * np.arange(done + 1, (done := max(12, 2 * done)) + 1)
        products = t[:, None] * tilted
        moduli = np.exp(-0.5 * (np.log1p(products**2) @ counts))
        terms = step * moduli * np.exp(1j * (np.arctan(products) @ counts)) / (c + 1j * t)
        allowance = np.abs(terms) @ np.expm1(_ROUNDING * (1 + (c + t) * size))
        total += float(terms.real.sum() + allowance)
        decay = float(counts @ (products[-1] ** 2 / (1 + products[-1] ** 2)))
        rest = 1.001 * float(moduli[-1]) / decay
        if rest < total * _TOLERANCE / 10 or done >= _MOST_NODES:
            break
    logs = -np.log1p(-c * gaps)
    log_generating = float(counts @ logs + _ROUNDING * (counts @ np.abs(logs) + c * size))
    return log_generating + math.log((total + rest) / math.pi), -c * (float(counts.sum()) + 1)


def _saddle_point(gaps: Floats, counts: Floats) -> float:
    """Roughly the c that minimises M(c)/c, where M is the moment generating function.

    It solves Σ countⱼ/(1 − c gapⱼ) = 1 + Σ countⱼ. The left side is convex, so Newton's method
    comes down to the root from a start next to the pole.
    """
    target = float(counts.sum()) + 1
    c = (1 - float(counts[-1]) / target) / float(gaps[-1])
    while True:
        inverse = 1 / (1 - c * gaps)
        excess = float(counts @ inverse) - target
        if excess < 0.02:
            return c
        c -= excess / float(counts @ (gaps * inverse**2))

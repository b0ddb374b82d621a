"""Bounds on the mean of a bounded value. Proofs: docs/theory/means.md, gaffke.md and sequential.md.

The functions that end in `_bound` pick an inequality, scale the values, and bound either side.
Those that end in `_upper` are the inequalities themselves, for losses in [0, 1].
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from genbound._base.errors import InputError, check_count, check_delta
from genbound.theory._binomial import binomial_upper, kl_inverse
from genbound.theory._guarantee import Side, outward
from genbound.theory._profile import Floats

_STAKE_RATIO = 1.6
_CELLS = 2**10
_OUTWARD = 1e-15

# The stakes of a bound that holds at every sample size, and the wealth that starts on each. The
# evenly spaced ones settle a clear case early, and the small ones keep the bound shrinking.
_SEQUENTIAL_BETS = (
    np.append((np.arange(2, 32) + 0.5) / 32, 2 ** (-np.arange(8, 40) / 2)),
    np.append(np.full(30, 0.85 / 30), 0.675 / np.arange(4, 36) / np.arange(5, 37)),
)
_MOST_VALUES = 2**12  # With more distinct losses than this, they are rounded to a grid.
_MOST_NODES = 2**11
_ROUNDING_SHARE = 1e-3  # The share of δ that pays for taking the grid's bias out again.
_TOLERANCE = 1e-4  # The search ends at a tail this close below δ, relatively.
_ROUNDING = 1e-11


def rate_bound(hits: int, n: int, delta: float, side: Side, *, sequential: bool = False) -> float:
    """With probability 1 − δ, a bound on the chance of what happened `hits` times in n draws.

    With `sequential`, the bound holds at every n at once, so a user may add rows and look again.

    Examples:
        >>> [round(rate_bound(90, 100, 0.05, side), 3) for side in ("lower", "upper")]
        [0.836, 0.945]
    """
    n = check_count("The number of examples", n, 0, 10**15)
    hits = check_count("The number of errors", hits, 0, n)
    if side == "lower":
        misses = rate_bound(n - hits, n, delta, "upper", sequential=sequential)
        return outward(1 - Fraction(misses), side)
    if not n or not delta:
        return 1.0
    if sequential:
        return _least_winning(np.array([0.0, 1.0]), np.array([n - hits, hits], float), delta)
    return binomial_upper(hits, n, delta)


def mean_bound(
    values: ArrayLike,
    delta: float,
    side: Side,
    *,
    low: float = 0.0,
    high: float = 1.0,
    sequential: bool = False,
) -> float:
    """With probability 1 − δ, a bound on the mean of independent values from `low` to `high`.

    It is Gaffke's bound or, with `sequential`, a betting bound that holds at every sample size at
    once. The range must be fixed before the values are seen.

    Examples:
        >>> round(mean_bound([6, 7, 8, 9] * 100, 0.05, "lower", low=0, high=10), 2)
        7.38
    """
    x = np.asarray(values)
    if x.dtype == bool and (low, high) == (0, 1):
        return rate_bound(int(np.count_nonzero(x)), len(x), delta, side, sequential=sequential)
    # A lower bound is an upper bound on the distance from the top of the range.
    start, end = (float(low), float(high)) if side == "upper" else (float(high), float(low))
    losses = _check_losses((x.astype(np.float64) - start) / (end - start))
    if not len(x) or not delta:
        return end
    if sequential:
        upper = _least_winning(*_spread_to_grid(losses), delta)
    else:
        upper = gaffke_upper(losses, delta)
    share = Fraction(min(1.0, upper + _OUTWARD))  # The addition pays for rounding in the scaling.
    return outward(Fraction(start) + share * (Fraction(end) - Fraction(start)), side)


def weighted_bound(
    strata: Sequence[ArrayLike],
    weights: Sequence[float],
    delta: float,
    side: Side,
    *,
    low: float = 0.0,
    high: float = 1.0,
    sequential: bool = False,
) -> float:
    """With probability 1 − δ, a bound on a weighted average of the means of independent samples.

    The weights are fixed beforehand, and are scaled to sum to one. The sizes alone decide between
    a bound for each stratum, which suits a few, and Hoeffding's (1963) for all, which suits many.

    Examples:
        >>> bad, good = np.arange(200) < 40, np.arange(200) < 10
        >>> round(weighted_bound([bad, good], [0.03, 0.97], 0.05, "upper"), 3)
        0.095
    """
    whole = sum(map(Fraction, weights))
    parts = [
        (np.asarray(x), Fraction(w) / whole) for x, w in zip(strata, weights, strict=True) if w
    ]
    each = outward(Fraction(delta) / len(parts), "lower")
    if each and not sequential and all(len(x) for x, _ in parts):
        errors = np.array([float(w) / math.sqrt(len(x)) for x, w in parts]) / 2
        slack = math.sqrt(-2 * math.log(delta) * float(errors @ errors))
        # A stratum's own bound adapts to its variance, which is taken to be half the largest.
        if slack < -NormalDist().inv_cdf(each) * float(errors.sum()) / math.sqrt(2):
            mean = sum(w * Fraction(math.fsum(x.tolist())) / len(x) for x, w in parts)
            margin = slack * (high - low) * (1 + 1e-12) + _OUTWARD * max(abs(low), abs(high))
            bound = outward(mean + Fraction(margin if side == "upper" else -margin), side)
            return min(max(bound, low), high)
    bounds = (
        w * Fraction(mean_bound(x, each, side, low=low, high=high, sequential=sequential))
        for x, w in parts
    )
    return outward(sum(bounds, Fraction(0)), side)


def betting_upper(losses: ArrayLike, delta: float) -> float:
    """With probability 1 − δ, the mean of i.i.d. losses in [0, 1] is at most this.

    It is the least mean against which a gambler, who splits a unit of wealth among fixed stakes,
    would have won 1/δ (the diversified Kelly bound of Waudby-Smith and Ramdas 2024). It is wider
    than `gaffke_upper`, but that wealth is an e-value, so several can be averaged.

    Examples:
        >>> round(betting_upper([0.1, 0.2] * 500, 0.05), 3)
        0.155
    """
    x, delta = _check_losses(losses), check_delta(delta)
    if not len(x):
        return 1.0
    stakes = _stakes(len(x))
    return _least_winning(*_spread_to_grid(x), delta, (stakes, np.ones_like(stakes) / len(stakes)))


def _least_winning(
    values: Floats, counts: Floats, delta: float, bets: tuple[Floats, Floats] = _SEQUENTIAL_BETS
) -> float:
    """The least mean against which a unit of wealth, split among the stakes, grows to 1/δ."""
    n, stakes, start = float(counts.sum()), bets[0][:, None], np.log(bets[1])
    goal = 1e-11 * n - math.log(check_delta(delta))  # The first term pays for rounding.

    def wins(mean: float) -> bool:
        with np.errstate(divide="ignore"):
            logs = np.log(1 - stakes + stakes * ((1 - values) / (1 - mean))) @ counts
        return bool(np.logaddexp.reduce(start + logs) >= goal)

    low, high = float(values @ counts) / n, 1.0
    floor = low
    while high - low > 1e-5 * (high - floor) and low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if wins(middle) else (middle, high)
    return high


def _stakes(n: int) -> Floats:
    """From the best stake at the largest variance, up to everything. They depend on n alone."""
    least = min(0.5, 2 / math.sqrt(n))
    return np.geomspace(least, 1, 1 + math.ceil(math.log(1 / least, _STAKE_RATIO)))


def _spread_to_grid(x: Floats) -> tuple[Floats, Floats]:
    """Share each loss between its two neighbours on a grid, keeping its mean.

    The logarithm is concave, so this can only lower the gambler's wealth. The losses are first
    rounded up to 30 bits, so that the sums are exact in any order.
    """
    scaled = np.ceil(x * 2**30) * (_CELLS / 2**30)
    below = scaled.astype(np.intp)
    counts = np.bincount(below, below + 1 - scaled, _CELLS + 2)
    counts += np.bincount(below + 1, scaled - below, _CELLS + 2)
    used = np.flatnonzero(counts)
    return used / _CELLS, counts[used].astype(np.float64)


def paired_upper(worse: int, better: int, n: int, delta: float) -> float:
    """With probability 1 − δ, one model's error exceeds another's by at most this.

    Of n i.i.d. examples, the first alone errs on `worse` and the second alone on `better`. It
    joins two exact binomial bounds: on how often just one errs, and on how often that is the first.

    Examples:
        >>> round(paired_upper(250, 250, 10_000, 0.05), 4)
        0.0045
    """
    n, delta = check_count("The number of examples", n, 1), check_delta(delta)
    worse = check_count("worse", worse, 0, n)
    differ = worse + check_count("better", better, 0, n - worse)
    quarter = math.nextafter(delta / 4, 0)
    if not quarter:
        return 1.0
    lead = 2 * binomial_upper(worse, differ, 3 * quarter) - 1 if differ else 1.0
    if lead >= 0:
        return min(1.0, lead * binomial_upper(differ, n, quarter) + _OUTWARD)
    return lead * (1 - binomial_upper(n - differ, n, quarter)) + _OUTWARD


def stratified_upper(errors: ArrayLike, sizes: ArrayLike, delta: float) -> float:
    """With probability 1 − δ, the plain average of several error rates is at most this.

    Each rate has its own independent sample, of at least one example. The sizes alone decide
    between a binomial bound for each, which suits a few unequal strata, and Hoeffding's (1963)
    bound for all together, which suits many.

    Examples:
        >>> round(stratified_upper([5] * 1000, [50] * 1000, 0.05), 4)
        0.1033
    """
    wrong, n = np.asarray(errors), np.asarray(sizes)
    each, pooled = math.nextafter(delta / len(n), 0), -math.log(delta) / (len(n) * int(n.min()))
    if not each or math.sqrt(2 * pooled) < -NormalDist().inv_cdf(each) * float(np.mean(n**-0.5)):
        return kl_inverse(_average_up(wrong / n), pooled * (1 + 1e-14))
    pairs = zip(wrong.tolist(), n.tolist(), strict=True)
    return _average_up(np.array([binomial_upper(*pair, each) for pair in pairs]))


def _average_up(shares: Floats) -> float:
    return min(1.0, math.fsum(shares) / len(shares) * (1 + _OUTWARD))


def gaffke_upper(losses: ArrayLike, delta: float) -> float:
    """With probability 1 − δ, the mean of independent losses in [0, 1] is at most this.

    It is the (1 − δ)-quantile of an average of the losses and one more loss of 1, with weights
    drawn uniformly from the simplex (Gaffke 2005; Learned-Miller and Thomas 2019). The proof is
    in a preprint by Vlassis and Thomas (2026). On zeros and ones it is the binomial bound.
    The quantile's tail is bounded from above, so the result involves no random numbers.

    Examples:
        >>> round(gaffke_upper([0.1, 0.2] * 500, 0.05), 4)
        0.1539
    """
    x, delta = _check_losses(losses), check_delta(delta)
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


def _check_losses(losses: ArrayLike) -> Floats:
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

"""Upper bounds on the mean of a loss in [0, 1]. Proofs: docs/theory/means.md."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genbound._base.errors import InputError, check_count, check_delta
from genbound.theory._binomial import binomial_upper
from genbound.theory._kl import kl_inverse

_STAKE_RATIO = 1.6
_CELLS = 2**10
_OUTWARD = 1e-15


def betting_upper(losses: ArrayLike, delta: float) -> float:
    """With probability 1 − δ, the mean of i.i.d. losses in [0, 1] is at most this.

    It is the least mean against which a gambler, who splits a unit of wealth among fixed stakes,
    would have won 1/δ (the diversified Kelly bound of Waudby-Smith and Ramdas 2024). It adapts to
    the variance, and the order of the losses does not matter.

    Examples:
        >>> round(betting_upper([0.1, 0.2] * 500, 0.05), 3)
        0.155
    """
    x, delta = np.asarray(losses, dtype=np.float64), check_delta(delta)
    if x.ndim != 1 or not ((x >= 0) & (x <= 1)).all():
        raise InputError("The losses must be a list of numbers between 0 and 1.")
    if not len(x):
        return 1.0
    values, counts = _spread_to_grid(x)
    stakes = _stakes(len(x))[:, None]
    goal = math.log(len(stakes)) - math.log(delta) + 1e-11 * len(x)  # The last pays for rounding.

    def wins(mean: float) -> bool:
        with np.errstate(divide="ignore"):
            logs = np.log(1 - stakes + stakes * ((1 - values) / (1 - mean))) @ counts
        return bool(np.logaddexp.reduce(logs) >= goal)

    low, high = float(values @ counts) / len(x), 1.0
    floor = low
    while high - low > 1e-5 * (high - floor) and low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if wins(middle) else (middle, high)
    return high


def _stakes(n: int) -> NDArray[np.float64]:
    """From the best stake at the largest variance, up to everything. They depend on n alone."""
    least = min(0.5, 2 / math.sqrt(n))
    return np.geomspace(least, 1, 1 + math.ceil(math.log(1 / least, _STAKE_RATIO)))


def _spread_to_grid(x: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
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
    differ = check_count("worse", worse, 0, n) + check_count("better", better, 0, n - worse)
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


def _average_up(shares: NDArray[np.float64]) -> float:
    return min(1.0, math.fsum(shares) / len(shares) * (1 + _OUTWARD))

"""Margins, the losses read from them, and the price of a number chosen after seeing the data.

Such a number is rounded to 2^(j/256), and the theorem is applied at each integer j with the share
1 / (1.5 (|j| + 1) (|j| + 2)) of δ. The shares sum to one.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genbound._base.errors import InputError, check_nonnegative, check_positive

Floats = NDArray[np.float64]

_STEPS = 256
_LOG_STEP = math.log(2) / _STEPS
_ZERO = -64 * _STEPS  # An upper bound of zero becomes 2⁻⁶⁴.
_PRICE_SLACK = 1e-7  # Of a step: far more than the rounding in a sum of logarithms.
_SLACK = 1e-11  # More than the rounding of a logarithm, and less than the slack of the price grid.
_RADIUS_LEVELS = (0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999, 0.9999, 1.0)


def round_up(x: float) -> float:
    """The least 2^(j/256) that is at least x. Zero becomes 2⁻⁶⁴.

    Examples:
        >>> round(round_up(0.013), 6)
        0.013033
    """
    return _point(_index_up(x))


def round_down(x: float) -> float:
    """The greatest 2^(j/256) that is at most x.

    Examples:
        >>> round(round_down(0.013), 6)
        0.012997
    """
    j = _index_up(x := check_positive("A priced number", x))
    return _point(j if _point(j) == x else j - 1)


def price(x: float) -> float:
    """The nats to add to ln(1/δ) for choosing `round_up(x)`: ln(1.5 (|j| + 1) (|j| + 2)).

    For a number that was rounded down, pass the rounded number.

    Examples:
        >>> round(price(1.0), 4)
        1.0986
    """
    return float(log_price(_index_up(x) * _LOG_STEP))


def log_round_up(log_x: ArrayLike) -> NDArray[np.float64]:
    """`round_up` from logarithms to logarithms, where x itself may not fit a float."""
    j = np.ceil(np.asarray(log_x, dtype=np.float64) / _LOG_STEP + _PRICE_SLACK)
    return np.where(j == -np.inf, _ZERO, j) * _LOG_STEP


def log_round_down(log_x: ArrayLike) -> NDArray[np.float64]:
    """`round_down` from logarithms to logarithms."""
    return np.floor(np.asarray(log_x, dtype=np.float64) / _LOG_STEP - _PRICE_SLACK) * _LOG_STEP


def log_price(log_x: ArrayLike) -> NDArray[np.float64]:
    """The price of grid points that are given by their logarithms."""
    j = np.abs(np.rint(np.asarray(log_x, dtype=np.float64) / _LOG_STEP))
    return np.asarray(np.log(1.5 * (j + 1) * (j + 2)))


def _point(j: int) -> float:
    return float(2.0 ** (j / _STEPS))


def _index_up(x: float) -> int:
    if x == 0:
        return _ZERO
    x = check_positive("A priced number", x)
    if x > 2.0**1023:
        raise InputError(f"A priced number must be at most 2^1023, not {x!r}.")
    j = round(math.log2(x) * _STEPS)
    return j if _point(j) >= x else j + 1


def margin_loss(margins: ArrayLike, gamma: float = 0.0) -> float:
    """The share of margins that are at most γ. At γ = 0 it is the error, ties included.

    A margin is the true class's logit less the largest other (the survey's Definition 3.1).

    Examples:
        >>> margin_loss([-1.0, 0.0, 0.5, 2.0], 0.5)
        0.75
    """
    return float(np.mean(check_margins(margins) <= check_nonnegative("gamma", gamma)))


def ramp_loss(margins: ArrayLike, gamma: float) -> float:
    """The mean of clip(1 − m/γ, 0, 1), which lies between the error and the margin loss.

    Examples:
        >>> ramp_loss([-1.0, 0.0, 0.5, 2.0], 1.0)
        0.625
    """
    gamma = check_positive("gamma", gamma)
    return float(np.mean(1 - np.clip(check_margins(margins), 0, gamma) / gamma))


def check_margins(margins: ArrayLike) -> Floats:
    """Return the margins as a float64 vector, if there are any and none is NaN."""
    values = np.asarray(margins, dtype=np.float64)
    if values.ndim != 1 or not len(values) or np.isnan(values).any():
        raise InputError("Margins must be one number for each of one or more examples, none NaN.")
    return np.minimum(values, np.finfo(np.float64).max)


def log_of(values: ArrayLike) -> Floats:
    """The natural logarithm, and −∞ for all that is not positive."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.maximum(values, 0.0)))


class Losses:
    """A sample's margin losses at many γ and B at once, from one sort. Each is rounded up."""

    def __init__(self, log_margins: Floats, log_input_norms: Floats) -> None:
        self._n = len(log_margins)
        order = np.argsort(log_margins)[np.count_nonzero(log_margins == -np.inf) :]
        self._log_margins, self._log_input_norms = log_margins[order], log_input_norms[order]

    def __bool__(self) -> bool:
        """Whether any margin is positive."""
        return len(self._log_margins) > 0

    def log_gammas(self) -> Floats:
        """Values of γ worth trying, in order: quantiles of the margins, and a geometric grid."""
        levels = np.concatenate([np.linspace(0, 1, 129), np.geomspace(1e-5, 0.5, 64)])
        quantiles = self._log_margins[(levels * (len(self._log_margins) - 1)).astype(int)]
        top = self._log_margins[-1]
        grid = np.linspace(max(self._log_margins[0], top - 6), top, 192)
        return np.unique(log_round_down(np.concatenate([quantiles, grid])))

    def log_radii(self) -> Floats:
        """Values of B worth trying, on the price grid."""
        quantiles = np.quantile(self._log_input_norms, _RADIUS_LEVELS, method="higher")
        return np.unique(log_round_up(quantiles))

    def step(self, log_gamma: ArrayLike, log_radius: ArrayLike) -> Floats:
        """The share of examples with margin at most γ or norm above B. The arguments broadcast."""
        gammas, radii = np.broadcast_arrays(log_gamma, log_radius)
        first = np.searchsorted(self._log_margins, gammas + _SLACK, side="right")
        passed = np.zeros(gammas.shape)
        for radius in np.unique(radii):
            inside = np.append(0, np.cumsum(self._log_input_norms + _SLACK <= radius))
            passed = np.where(radii == radius, inside[-1] - inside[first], passed)
        return (self._n - passed) / self._n

    def ramp(self, log_gamma: Floats) -> Floats:
        """The mean of clip(1 − m/γ, 0, 1)."""
        top = self._log_margins[-1] if self else 0.0
        sums = np.append(-np.inf, self._log_margins)
        sums -= top
        sums[sums <= -700] = -np.inf
        np.cumsum(np.exp(sums, out=sums), out=sums)
        below = np.searchsorted(self._log_margins, log_gamma)
        credit = np.exp(log_of(sums[below]) + top - log_gamma) + len(self._log_margins) - below
        return np.asarray(1 - credit / self._n * (1 - _SLACK - 2.0**-52 * self._n))

"""The relative entropy of two coins, and its inverse."""

import math

import numpy as np

from genbound._base.errors import check_nonnegative, check_share
from genbound.theory._margins import Floats, log_of

# The computed kl is off by a few units in the last place of p − q, which moves its root by about
# as many units of p. This is a hundred times that.
_OUTWARD = 1 + 1e-13


def binary_kl(q: float, p: float) -> float:
    """kl(q‖p) = q ln(q/p) + (1 − q) ln((1 − q)/(1 − p)), in nats.

    Examples:
        >>> round(binary_kl(0.1, 0.5), 4)
        0.3681
    """
    return _kl(check_share("q", q), check_share("p", p))


def kl_inverse(q: float, c: float) -> float:
    """The largest p with kl(q‖p) ≤ c, rounded up.

    It turns every bound of the form kl(observed‖true) ≤ c into a bound on the true value
    (Langford and Seeger 2001).

    Examples:
        >>> round(kl_inverse(0.02, 0.003), 6)
        0.032824
    """
    q, c = check_share("q", q), check_nonnegative("c", c)
    if c == 0:
        return q
    low, high = q, min(1.0, q + math.sqrt(2 * q) * math.sqrt(c) + 2 * c)
    while low < (middle := (low + high) / 2) < high:
        if _kl(q, middle) > c:
            high = middle
        else:
            low = middle
    return min(1.0, high * _OUTWARD)


def kl_inverse_estimate(q: Floats, log_c: Floats) -> Floats:
    """`kl_inverse` for many pairs with q > 0, from above, to about six digits."""
    result, useful = np.ones_like(q), (log_c < 3) & (q < 1)
    q, c = q[useful], np.exp(log_c[useful])
    # In u = −ln(1 − p), kl(q‖p) is convex and nearly straight, so Newton comes down to the root.
    entropy = -q * np.log(q) - (1 - q) * np.log1p(-q)
    pinsker = -log_of(1 - q - np.sqrt(c / 2) - 1e-9)
    u = np.minimum((c + entropy) / (1 - q), pinsker)
    for _ in range(10):
        p = -np.expm1(-u)
        excess = (1 - q) * u - q * np.log(p) - entropy - c
        u -= np.maximum(excess, 0) / np.maximum(1 - q / p, 1e-6)
    result[useful] = -np.expm1(-u)
    return result


def _kl(q: float, p: float) -> float:
    return max(0.0, _term(q, p, p - q) + _term(1 - q, 1 - p, q - p))


def _term(a: float, b: float, gap: float) -> float:
    """a ln(a/b), given gap = b − a, which keeps its digits where a and b are close."""
    if a == 0:
        return 0.0
    if b == 0:
        return math.inf
    if abs(gap) < a / 2:
        return -a * math.log1p(gap / a)
    return a * (math.log(a / b) if b > 1e-300 else math.log(a) - math.log(b))

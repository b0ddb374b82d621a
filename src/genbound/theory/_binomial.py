"""Confidence limits of a rate: the exact binomial limit, and the inverse of the relative entropy.

The binomial tail is bounded here from elementary functions, because incomplete beta functions lose
digits at large n and small δ, and differently from one version of a library to the next.
Proof: docs/theory/holdout.md.
"""

import math

import numpy as np

from genbound._base.errors import check_count, check_delta, check_nonnegative, check_share
from genbound.theory._profile import Floats, log_of

_MOST_EXAMPLES = 10**15  # Beyond it, a float no longer holds every count.
_MOST_TERMS = 2**18
_ROUNDING = 1e-14  # Some fifty units in the last place.
# The computed kl is off by a few units in the last place of p − q, which moves its root by about
# as many units of p. This is a hundred times that.
_OUTWARD = 1 + 1e-13


def binomial_upper(errors: int, n: int, delta: float) -> float:
    """The largest p with P[Binomial(n, p) ≤ errors] ≥ δ, rounded up.

    With probability 1 − δ over n i.i.d. examples that no choice of the model has seen, its true
    error is at most this (Clopper and Pearson 1934; Langford 2005).

    Examples:
        >>> round(binomial_upper(151, 10_000, 0.05), 6)
        0.017264
    """
    n = check_count("The number of examples", n, 1, _MOST_EXAMPLES)
    errors, delta = check_count("The number of errors", errors, 0, n), check_delta(delta)
    if errors == n:
        return 1.0
    rate, goal = errors / n, math.log(delta) * (1 + _ROUNDING)
    cost = (1 - goal) / n
    p = min(rate + math.sqrt(2 * rate * cost) + 2 * cost, math.nextafter(1, 0))
    log_tail, slope = _log_tail(errors, n, p)
    if not log_tail <= goal:
        return 1.0
    # Newton's method from above. It moves only to a p whose tail is proved at most δ.
    step = (log_tail - goal) / slope
    while step > 1e-13 * min(p, 1 - p) and (lower := p - step * (1 - 1e-6)) < p:
        log_tail, slope = _log_tail(errors, n, lower)
        if log_tail <= goal:
            p, step = lower, (log_tail - goal) / slope
        else:
            step /= 2
    return p


def _log_tail(k: int, n: int, p: float) -> tuple[float, float]:
    """ln P[Binomial(n, p) ≤ k], from above, and roughly its derivative in p."""
    if k == 0:
        return n * math.log1p(-p) * (1 - _ROUNDING), -n / (1 - p)
    top, bottom = p.as_integer_ratio()
    excess = (n * top - k * bottom) / bottom  # np − k, with one rounding.
    hits, misses = -_term(k, n * p, excess), -_term(n - k, n * (1 - p), -excess)
    stirling = _stirling_remainder(n) - _stirling_remainder(k) - _stirling_remainder(n - k)
    log_last = hits + misses + stirling - math.log(2 * math.pi * k * (n - k) / n) / 2
    multiple, terms = _tail_over_last_term(k, n, p, excess)
    allowance = _ROUNDING * (abs(hits) + abs(misses) + terms + 100)
    return log_last + math.log(multiple) + allowance, -(n - k) / ((1 - p) * multiple)


def _stirling_remainder(m: int) -> float:
    """ln m! − ln(√(2πm) (m/e)^m), to within 10⁻¹³."""
    if m < 30:
        return math.log(math.factorial(m) / m**m) + m - math.log(2 * math.pi * m) / 2
    return 1 / (12 * m) - 1 / (360 * m**3) + 1 / (1260 * m**5)


def _tail_over_last_term(k: int, n: int, p: float, excess: float) -> tuple[float, int]:
    """P[X ≤ k] / P[X = k] from above, and how many terms it spans.

    Each term is the one after it times a ratio that falls as the count does. So the first ratio
    of a block of terms bounds the others, and a geometric series bounds those left out.
    """
    terms = min(k, math.ceil(max(0, -excess) + 9 * math.sqrt(n * p * (1 - p)) + 40))
    block = math.ceil(terms / _MOST_TERMS)
    counts = np.arange(k, k - terms, -block, dtype=np.float64)
    ratios = counts / (n + 1 - counts) * ((1 - p) / p)
    if block == 1:
        ends = ratios.cumprod()
        summed = float(ends.sum())
    else:
        whole = ratios**block
        ends = whole.cumprod()
        summed = block * float((ends * np.maximum(1, ratios / whole)).sum())
    ratio = float(ratios[-1])
    rest = 0.0 if terms == k else float(ends[-1]) * ratio / (1 - ratio) if ratio < 1 else math.inf
    return 1 + summed + rest, terms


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

"""The exact one-sided confidence limit of a binomial proportion. Proof: docs/theory/holdout.md.

The tail is bounded here from elementary functions, because incomplete beta functions lose
digits at large n and small δ, and differently from one version of a library to the next.
"""

import math

import numpy as np

from genbound._base.errors import check_count, check_delta

_MOST_EXAMPLES = 10**15  # Beyond it, a float no longer holds every count.
_MOST_TERMS = 2**18
_ROUNDING = 1e-14  # Some fifty units in the last place.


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
    hits = k * _log_ratio(n * p, k, excess)
    misses = (n - k) * _log_ratio(n * (1 - p), n - k, -excess)
    stirling = _stirling_remainder(n) - _stirling_remainder(k) - _stirling_remainder(n - k)
    log_last = hits + misses + stirling - math.log(2 * math.pi * k * (n - k) / n) / 2
    multiple, terms = _tail_over_last_term(k, n, p, excess)
    allowance = _ROUNDING * (abs(hits) + abs(misses) + terms + 100)
    return log_last + math.log(multiple) + allowance, -(n - k) / ((1 - p) * multiple)


def _log_ratio(a: float, b: float, gap: float) -> float:
    """ln(a/b), given gap = a − b, which keeps its digits where the two are close."""
    return math.log1p(gap / b) if abs(gap) < b / 2 else math.log(a / b)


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

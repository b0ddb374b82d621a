"""The inequalities behind `certify`. Proofs: docs/theory/certificates/."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import gammaln

from genbound._base.errors import check_count, check_delta
from genbound.theory._binomial import kl_inverse

_OUTWARD = 1 + 1e-12


def maurer_bound(error: float, nats: float, n: int, delta: float) -> float:
    """kl⁻¹(error, (nats + ln(2√n/δ)) / n), for n ≥ 8 (Maurer 2004).

    `nats` is a posterior's KL divergence from the prior, or one draw's log density ratio
    (Rivasplata et al. 2020), with the price of the prior.

    Examples:
        >>> round(maurer_bound(0.1, 50, 10_000, 0.05), 4)
        0.1355
    """
    return kl_inverse(error, max(0.0, nats + math.log(2 * math.sqrt(n) / delta)) / n)


def monte_carlo_upper(events: int, draws: int, delta: float) -> float:
    """With probability 1 − δ, independent draws have on average at most this chance of an event.

    Their chances need not be equal (Hoeffding 1963).

    Examples:
        >>> round(monte_carlo_upper(1000, 10_000, 0.05), 4)
        0.1075
    """
    return kl_inverse(events / draws, -math.log(delta) / draws)


def occam_bound(errors: int, bits: int, n: int, delta: float) -> float:
    """The error of a predictor that a prefix-free code writes in `bits` (Langford 2005).

    Examples:
        >>> round(occam_bound(1000, 72, 10_000, 0.05), 4)
        0.1337
    """
    return kl_inverse(errors / n, (bits * math.log(2) - math.log(delta)) / n)


def next_stage_bound(before: float, worse: float, not_better: float) -> float:
    """A predictor's error, from a bound on another's (Wu et al. 2024).

    `worse` bounds the chance that it alone errs, and `not_better` one less the chance that the
    other alone does.

    Examples:
        >>> round(next_stage_bound(0.2, 0.03, 0.9), 4)
        0.13
    """
    return max(0.0, before + worse - (1 - not_better) + 1e-15)


def integer_price(integers: Iterable[float]) -> float:
    """The nats paid for choosing integers j: the shares 1/(1.5 (|j| + 1) (|j| + 2)) sum to one.

    Examples:
        >>> round(integer_price([0, -1]), 4)
        3.2958
    """
    return sum(math.log(1.5 * (abs(j) + 1) * (abs(j) + 2)) for j in integers) * _OUTWARD


def pick_to_learn_bound(k: int, n: int, delta: float) -> float:
    """The risk, with probability 1 − δ, of a model that pick-to-learn made from k of n examples.

    It is the root ε in [k/n, 1], rounded up, of

        δ/2n Σ_{m=k}^{n−1} rₘ + δ/6n Σ_{m=n+1}^{4n} rₘ = 1,   rₘ = C(m,k)/C(n,k) (1 − ε)^(m−n)

    (Paccagnan, Campi and Garatti 2023). After an early stop, k also counts the errors left.

    Examples:
        >>> round(pick_to_learn_bound(326, 24_000, 0.01), 6)
        0.016679
    """
    n = check_count("The number of examples", n, 1)
    k, delta = check_count("The number of picks", k, 0, n), check_delta(delta)
    if k == n:
        return 1.0
    m = np.delete(np.arange(k, 4 * n + 1, dtype=np.float64), n - k)
    log_terms = gammaln(m + 1) - gammaln(m - k + 1) - math.lgamma(n + 1) + math.lgamma(n - k + 1)
    log_terms += math.log(delta) - np.log(np.where(m < n, 2.0 * n, 6.0 * n))
    rounding = 1e-15 * (math.lgamma(4 * n + 1) + 1000)

    # In u = −ln(1 − ε) the logarithm of the left side is convex, so Newton's steps from where the
    # first term alone is 1 come down to the root and never pass it.
    u = (2 * rounding - log_terms[0]) / (n - k)
    while True:
        exponents = log_terms + (n - m) * u
        weights = np.exp(exponents - exponents.max())
        excess = exponents.max() + math.log(weights.sum()) - rounding
        step = excess * weights.sum() / (weights @ (n - m))
        if not step > 1e-13 * u:
            return min(1.0, -math.expm1(-u) * (1 + 1e-13))
        u -= step

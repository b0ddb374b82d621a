"""PAC-Bayes and compression inequalities, as functions of plain numbers.

Those up to `pick_to_learn_bound` are behind `certify`. Proofs: docs/theory/certificates/.

The others are the steps of the survey's section 3. There, `error` is the training error of the
posterior Q, and `kl` is KL(Q‖P) for a prior P that was fixed before the sample. Each claim holds
with probability 1 − δ over n i.i.d. examples, for every Q. Proof: docs/theory/pac-bayes-spectral.md
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import gammaln

from genbound._base.errors import (
    InputError,
    check_count,
    check_delta,
    check_nonnegative,
    check_positive,
    check_share,
)
from genbound.theory._binomial import kl_inverse
from genbound.theory._profile import NotApplicable, exp

_OUTWARD = 1 + 1e-13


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
    return sum(math.log(1.5 * (abs(j) + 1) * (abs(j) + 2)) for j in integers) * (1 + 1e-12)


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
            return min(1.0, -math.expm1(-u) * _OUTWARD)
        u -= step


def pac_bayes_interval(error: float, kl: float, n: int, delta: float) -> tuple[float, float]:
    """Theorem 3.1, two-sided: all p with kl(error‖p) ≤ (KL + ln(2n/δ)) / (n − 1) (McAllester 2003).

    Examples:
        >>> [round(end, 4) for end in pac_bayes_interval(0.1, 50, 10_000, 0.05)]
        [0.0697, 0.137]
    """
    error, c = _checked(error, kl, n, delta, 2)
    return 1 - kl_inverse(1 - error, c), kl_inverse(error, c)


def pac_bayes_upper(error: float, kl: float, n: int, delta: float) -> float:
    """Theorem 3.1, one-sided: Q's error is at most kl⁻¹(error, (KL + ln(n/δ)) / (n − 1)).

    Examples:
        >>> round(pac_bayes_upper(0.1, 50, 10_000, 0.05), 4)
        0.1367
    """
    return kl_inverse(*_checked(error, kl, n, delta, 1))


def pac_bayes_relaxed(error: float, kl: float, n: int, delta: float) -> float:
    """Corollary 3.1.1: at most error + √(2 error c) + 2c, with c = (KL + ln(n/δ)) / (n − 1).

    Examples:
        >>> round(pac_bayes_relaxed(0.1, 50, 10_000, 0.05), 4)
        0.1477
    """
    error, c = _checked(error, kl, n, delta, 1)
    return (error + (math.sqrt(2 * error * c) if error else 0) + 2 * c) * _OUTWARD


def pac_bayes_square_root(error: float, kl: float, n: int, delta: float) -> float:
    """Theorem 3.2: at most error + 2 √(2 (KL + ln(2n/δ)) / (n − 1)).

    Examples:
        >>> round(pac_bayes_square_root(0.1, 50, 10_000, 0.05), 4)
        0.3243
    """
    error, c = _checked(error, kl, n, delta, 2)
    return (error + 2 * math.sqrt(2 * c)) * _OUTWARD


def margin_lemma(loss: float, kl: float, n: int, delta: float) -> float:
    """Lemma 3.3: the network without noise errs at most loss + 4 √((KL + ln(6n/δ)) / (n − 1)).

    `loss` is its margin loss at γ. With chance ½ or more, Q's noise must move every logit of every
    input by less than γ/4 (Neyshabur, Bhojanapalli and Srebro 2018, Lemma 1).

    Examples:
        >>> round(margin_lemma(0.1, 50, 10_000, 0.05), 4)
        0.42
    """
    loss, c = _checked(loss, kl, n, delta, 6)
    return (loss + 4 * math.sqrt(c)) * _OUTWARD


def perturbation_bound(norms: Sequence[float], noise: Sequence[float], radius: float) -> float:
    """Lemma 3.4: adding Uᵢ to a ReLU chain's Wᵢ moves its output by at most e B Πsᵢ Σ ‖Uᵢ‖₂/sᵢ.

    `norms` are sᵢ ≥ ‖Wᵢ‖₂, `noise` the ‖Uᵢ‖₂, which must be at most sᵢ/L, and `radius` is B ≥ ‖x‖
    (Neyshabur, Bhojanapalli and Srebro 2018, Lemma 2).

    Examples:
        >>> round(perturbation_bound([2, 3], [0.1, 0.3], 1), 3)
        2.446
    """
    if len(norms) != len(noise) or not len(norms):
        raise InputError("Give one norm and one perturbation for each of one or more layers.")
    norms = [check_positive("A layer's norm", s) for s in norms]
    ratios = [check_nonnegative("A perturbation", u) / s for s, u in zip(norms, noise, strict=True)]
    if max(ratios) > 1 / len(norms):
        raise NotApplicable(
            "the lemma needs each perturbation to be at most 1/L of its layer's norm"
        )
    if (radius := check_nonnegative("The radius", radius)) == 0 or not any(ratios):
        return 0.0
    return float(exp(1 + np.log([*norms, radius, sum(ratios)]).sum())) * (1 + 1e-10)


def gaussian_kl(distance: float, sigma: float) -> float:
    """KL(N(w, σ²I) ‖ N(w⁰, σ²I)) = ‖w − w⁰‖² / 2σ², from the distance ‖w − w⁰‖.

    Examples:
        >>> gaussian_kl(3, 0.5)
        18.0
    """
    ratio = check_nonnegative("The distance", distance) / check_positive("sigma", sigma)
    return ratio * ratio / 2


def tropp_tail(t: float, h: int, sigma: float) -> float:
    """P[‖U‖₂ > t] ≤ 2h exp(−t² / 2hσ²), for U of N(0, σ²) entries with no side longer than h.

    The result is capped at 1 (Tropp 2012, Theorem 1.5).

    Examples:
        >>> round(tropp_tail(40, 100, 1), 4)
        0.0671
    """
    ratio, h = check_nonnegative("t", t) / check_positive("sigma", sigma), check_count("h", h, 1)
    return min(1.0, 2 * h * math.exp(-ratio * ratio / (2 * h)))


def _checked(error: float, kl: float, n: int, delta: float, multiple: int) -> tuple[float, float]:
    """The error as a float, and (KL + ln(multiple · n/δ)) / (n − 1)."""
    error, n = check_share("The training loss", error), check_count("n", n, 2)
    nats = math.log(multiple * n) - math.log(check_delta(delta))
    return error, (check_nonnegative("The KL divergence", kl) + nats) / (n - 1)

"""`pac-bayes-spectral`, and the steps of the survey's section 3 that lead to it.

`error` is the training error of the posterior Q, and `kl` is KL(Q‖P) for a prior P that was fixed
before the sample. Each claim holds with probability 1 − δ over n i.i.d. examples, for every Q.
Proof: docs/theory/pac-bayes-spectral.md.
"""

import math
from collections.abc import Sequence

import numpy as np

from genbound._base.errors import (
    InputError,
    check_count,
    check_delta,
    check_nonnegative,
    check_positive,
    check_share,
)
from genbound.theory._binomial import kl_inverse
from genbound.theory._complexity import has_bias, log_augmented_frobenius, log_chain_gain, plus
from genbound.theory._margins import Floats, Losses, log_of, log_price, log_round_down
from genbound.theory._profile import Bound, NotApplicable, Profile
from genbound.theory._summary import LN10, Explanation, MarginTheorem, exp

_OUTWARD = 1 + 1e-13
_NOISE_DIVISOR = 15.4  # The proof needs a number above 4e√2.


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
    return exp(1 + float(np.log([*norms, radius, sum(ratios)]).sum())) * (1 + 1e-10)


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


def pac_bayes_spectral_bound(
    profile: Profile, delta: float, *, gamma: float | None = None
) -> Bound:
    """Bound a ReLU chain by its spectral and Frobenius norms.

    With probability 1 − δ over n i.i.d. examples, for all weights and priced γ/Πsᵢ and B,

        error ≤ margin loss(γ) + 4 √((KL + price + ln(6n/δ)) / (n − 1)),
        KL = (15.4 L B Πsᵢ / γ)² h ln(4Lh) Σᵢ ‖Wᵢ‖_F² / 2sᵢ²

    (Neyshabur, Bhojanapalli and Srebro 2018, Theorem 1). `gamma` sets the margin of the uncapped
    value.

    Examples:
        >>> from genbound.theory import LayerNorms, dense_graph
        >>> norms, ones = (LayerNorms(1, 0, 1, 1, 1, 1),) * 2, np.ones(1_000_000)
        >>> profile = Profile(dense_graph([2, 2, 1], bias=False), norms, 0.5 * ones, ones)
        >>> round(pac_bayes_spectral_bound(profile, 0.05).value, 2)
        0.58
    """
    return _Spectral(profile, delta, gamma).bound()


class _Spectral(MarginTheorem):
    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        super().__init__(profile, delta, gamma)
        log_norms = self.log_layer_norms("augmented")
        self.log_product = float(log_norms.sum()) + log_chain_gain(self.graph)
        if self.n < 2:
            raise NotApplicable("it needs at least two examples")
        layers, constant = self.graph.layers, has_bias(self.graph)
        self.log_input_norms = plus(2 * self.log_input_norms, constant, np) / 2
        self.losses = Losses(self.log_margins, self.log_input_norms)

        sides = [layer.inputs for layer in layers] + [layer.outputs for layer in layers[:-1]]
        depth, h = len(layers), max(max(sides) + constant, layers[-1].outputs)
        self.log_size = math.log(depth * math.sqrt(h * math.log(4 * depth * h)))
        frobenius, biases = self.log_layer_norms("frobenius"), self.log_layer_norms("bias")
        log_frobenius = log_augmented_frobenius(self.graph, frobenius, biases, np)
        self.log_ranks = 2 * (log_frobenius - log_norms)
        self.log_rank = float(np.logaddexp.reduce(self.log_ranks))

    def parts(self, log_gamma: Floats, log_radius: Floats) -> tuple[Floats, Floats, Floats]:
        """The margin loss, ln KL and the price."""
        log_scaled = log_round_down(log_gamma - self.log_product)
        log_sigma = log_scaled - math.log(_NOISE_DIVISOR) - self.log_size - log_radius
        log_kl = self.log_rank - math.log(2) - 2 * log_sigma
        loss = self.losses.step(log_scaled + self.log_product, log_radius)
        return loss, log_kl, log_price(log_scaled) + log_price(log_radius)

    def log_excess(self, log_kl: Floats, price: Floats, log_n: Floats) -> Floats:
        """ln of 4 √(KL + price + ln(6n/δ))."""
        nats = price + math.log(6) + log_n - math.log(self.delta)
        return math.log(4) + np.logaddexp(log_kl, np.log(nats)) / 2

    def log_value(self, log_gamma: Floats, log_radius: Floats, log_n: Floats) -> Floats:
        loss, log_kl, price = self.parts(log_gamma, log_radius)
        log_root = (log_n + np.log(-np.expm1(-log_n))) / 2
        return np.logaddexp(log_of(loss), self.log_excess(log_kl, price, log_n) - log_root)

    def log_uncapped(self, log_gamma: Floats, log_n: Floats) -> Floats:
        return self.log_value(log_gamma, np.array(self.log_largest_input()), log_n)

    def optimise(self, log_gammas: Floats) -> tuple[float, dict[str, float | None]]:
        radii = self.losses.log_radii()
        logs = self.log_value(log_gammas, radii[:, None], np.array(self.log_n))
        i, j = np.unravel_index(np.argmin(logs), logs.shape)
        loss, log_kl, price = self.parts(log_gammas[j], radii[i])
        log_gamma = float(log_round_down(log_gammas[j] - self.log_product)) + self.log_product
        return exp(logs[i, j]), {
            "gamma": exp(log_gamma),
            "input_radius": exp(radii[i]),
            "empirical_loss": float(loss),
            "price": float(price),
            "log10_kl": float(log_kl) / LN10,
        }

    def log_samples_needed(self, log_gammas: Floats) -> float:
        loss, log_kl, price = self.parts(log_gammas, self.losses.log_radii()[:, None])
        log_n = np.zeros_like(loss)
        for _ in range(5):  # n stands on both sides, but on the right only in a logarithm.
            log_root = self.log_excess(log_kl, price, log_n) - log_of(self.target - loss)
            log_n = np.logaddexp(0, 2 * log_root)
        return float(log_n.min())

    def explain(self, log_gamma: float) -> Explanation:
        log_radius = self.log_largest_input()
        _, log_kl, price = self.parts(np.array(log_gamma), np.array(log_radius))
        excess = float(self.log_excess(log_kl, price, np.array(self.log_n)))
        factors = {
            "product of layer norms": self.log_product,
            "input norm": log_radius,
            "depth and width": self.log_size,
            "stable ranks": self.log_rank / 2,
        }
        return Explanation(excess - math.log(self.n - 1) / 2, factors, self.log_ranks)

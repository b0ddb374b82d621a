"""`covering` and `frobenius`: two margin bounds from a network's Rademacher complexity.

Proofs: docs/theory/covering.md and frobenius.md.
"""

import math

import numpy as np

from genbound.theory._complexity import (
    frobenius_constant,
    has_bias,
    log_augmented_frobenius,
    log_combined,
    log_covering_terms,
    log_frobenius_product,
    log_lipschitz,
    log_spectral_complexity,
    plus,
)
from genbound.theory._margins import Floats, Losses, log_of, log_price, log_round_down, log_round_up
from genbound.theory._profile import Bound, Profile
from genbound.theory._summary import (
    FIXED_STEPS,
    LN10,
    LOG_TINY,
    REFERENCE,
    Explanation,
    MarginTheorem,
    check_finite,
    check_profile,
    exp,
)

_LOG_LINK = math.log(2 * math.sqrt(2) * math.e)  # Twice one link of the chain, per unit of R/n.
_LINKS = np.arange(1.0, 41.0)[:, None]


def covering_bound(profile: Profile, delta: float, *, gamma: float | None = None) -> Bound:
    """Bound any Lipschitz graph by its spectral norms and its rows' distances from the reference.

    With probability 1 − δ over n i.i.d. examples, for all weights, priced γ and whole J ≥ 1,

        error ≤ ramp loss(γ) + e^(−J) + 2√2 e J R/n + 3 √((price + ln(2/δ)) / 2n),
        R = (λ/γ) (Σᵢ (√(2 ln(2 dᵢ mᵢ)) aᵢ cᵢ ρᵢ)^(2/3))^(3/2)

    (Bartlett, Foster and Telgarsky 2017, Theorem 1.1; the survey's Theorem 4.1). `gamma` sets the
    margin of the uncapped value.

    Examples:
        >>> from genbound.theory import LayerNorms, dense_graph
        >>> norms, ones = (LayerNorms(1, 0, 1, 1, 1, 1),) * 2, np.ones(1_000_000)
        >>> profile = Profile(dense_graph([2, 2, 1], bias=False), norms, 0.5 * ones, ones)
        >>> round(covering_bound(profile, 0.05).value, 2)
        0.3
    """
    return _Covering(profile, delta, gamma).bound()


def log10_spectral_complexity(profile: Profile) -> float:
    """log₁₀ of Πsᵢ (Σᵢ (aᵢ/sᵢ)^(2/3))^(3/2), the measure of Bartlett, Foster and Telgarsky 2017.

    sᵢ is layer i's spectral norm and aᵢ the sum of its rows' distances from the reference. On a
    graph, layer i's term takes the paths through it. It is −∞ where the complexity is 0.

    Examples:
        >>> from genbound.theory import LayerNorms, dense_graph
        >>> norms, ones = (LayerNorms(10, 0, 10, 10, 10, 10),) * 2, np.ones(5)
        >>> profile = Profile(dense_graph([2, 2, 1]), norms, ones, ones)
        >>> round(10 ** log10_spectral_complexity(profile))
        283
    """
    check_profile(profile, 0.5, None)
    check_finite(profile)
    spectral = log_of([norms.spectral for norms in profile.norms])
    rows = log_of([norms.row_distance for norms in profile.norms])
    return float(log_spectral_complexity(profile.graph, spectral, rows, np)) / LN10


class _Covering(MarginTheorem):
    assumptions = (FIXED_STEPS, REFERENCE)

    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        super().__init__(profile, delta, gamma)
        self.losses = Losses(self.log_margins, self.log_input_norms)
        self.log_norms, biases, rows = (
            log_round_up(self.log_layer_norms(kind))
            for kind in ("spectral", "bias", "row_distance")
        )
        biased = [layer.has_bias for layer in self.graph.layers]
        self.price = float(log_price(np.concatenate([self.log_norms, rows, biases[biased]])).sum())
        self.log_input = self.log_typical_input()
        terms = log_covering_terms(self.graph, self.log_norms, biases, rows, self.log_input, np)
        self.log_terms = np.where(terms == -np.inf, LOG_TINY, terms)
        self.log_complexity = float(log_combined(self.log_terms, np))

    def parts(self, log_gamma: Floats) -> tuple[Floats, Floats]:
        """For each J and γ: what does not fall with n, and ln of what 1/√n multiplies."""
        log_gamma = log_round_down(log_gamma)
        nats = self.price + log_price(log_gamma) + math.log(2) - math.log(self.delta)
        chain = _LOG_LINK + np.log(_LINKS) + self.log_complexity - log_gamma
        excess = np.logaddexp(chain, np.log(3 * np.sqrt(nats / 2)))
        return self.losses.ramp(log_gamma) + np.exp(-_LINKS), excess

    def log_uncapped(self, log_gamma: Floats, log_n: Floats) -> Floats:
        floor, excess = self.parts(log_gamma)
        return np.asarray(np.logaddexp(np.log(floor), excess - log_n / 2).min(0))

    def optimise(self, log_gammas: Floats) -> tuple[float, dict[str, float | None]]:
        logs = self.log_uncapped(log_gammas, np.array(self.log_n))
        log_gamma = log_round_down(log_gammas[np.argmin(logs)])
        return exp(logs.min()), {
            "gamma": exp(float(log_gamma)),
            "empirical_loss": float(self.losses.ramp(log_gamma)),
            "price": self.price + float(log_price(log_gamma)),
            "log10_spectral_complexity": log10_spectral_complexity(self.profile),
        }

    def log_samples_needed(self, log_gammas: Floats) -> float:
        floor, excess = self.parts(log_gammas)
        return float(2 * np.min(excess - log_of(self.target - floor)))

    def explain(self, log_gamma: float) -> Explanation:
        _, excess = self.parts(np.array([log_gamma]))
        total = np.logaddexp(-_LINKS, excess - self.log_n / 2).min()
        product = float(np.nan_to_num(log_lipschitz(self.graph, self.log_norms), neginf=LOG_TINY))
        factors = {
            "product of layer norms": product,
            "input norm": self.log_input,
            "row norms and widths": self.log_complexity - product - self.log_input,
        }
        return Explanation(float(total), factors, self.log_terms / 1.5)


def frobenius_bound(profile: Profile, delta: float, *, gamma: float | None = None) -> Bound:
    """Bound a two-class ReLU chain by the product of its layers' Frobenius norms.

    With probability 1 − δ over n i.i.d. examples, for all weights and every M on the price grid,

        error ≤ mean ramp(M m / (‖x‖ Π‖Wᵢ‖_F)) + C M / √n + √((price + ln(1/δ)) / 2n),

    where C is 1.5 for one layer, 2.17 for two and 2.79 for three. It sharpens Golowich, Rakhlin and
    Shamir 2018, Theorem 1. `gamma` sets the margin of the uncapped value.

    Examples:
        >>> from genbound.theory import LayerNorms, dense_graph
        >>> norms, ones = (LayerNorms(1, 0, 1, 1, 1, 1),) * 2, np.ones(10_000)
        >>> profile = Profile(dense_graph([2, 2, 1], bias=False), norms, 0.5 * ones, ones)
        >>> round(frobenius_bound(profile, 0.05).value, 3)
        0.07
    """
    return _Frobenius(profile, delta, gamma).bound()


class _Frobenius(MarginTheorem):
    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        super().__init__(profile, delta, gamma)
        self.constant = frobenius_constant(self.graph)
        frobenius, biases = self.log_layer_norms("frobenius"), self.log_layer_norms("bias")
        head = profile.head_difference
        log_head = None if head is None else math.log(head) if head else LOG_TINY
        self.log_product = float(log_frobenius_product(self.graph, frobenius, biases, log_head, np))
        self.log_norms = log_augmented_frobenius(self.graph, frobenius, biases, np)

        # The theorem reads m/‖x‖. Times a typical ‖x‖, which cancels, γ stays in units of margin.
        self.log_input_norms = plus(2 * self.log_input_norms, has_bias(self.graph), np) / 2
        self.log_input = self.log_typical_input()
        divisor = np.where(self.log_input_norms == -np.inf, np.inf, self.log_input_norms)
        self.losses = Losses(self.log_margins - divisor + self.log_input, self.log_input_norms)

    def parts(self, log_gamma: Floats) -> tuple[Floats, Floats, Floats]:
        """ln M, the ramp loss, and ln of what 1/√n multiplies."""
        log_scale = self.log_product + self.log_input
        log_m = log_round_up(log_scale - log_gamma)
        confidence = np.log((log_price(log_m) - math.log(self.delta)) / 2) / 2
        excess = np.logaddexp(math.log(self.constant) + log_m, confidence)
        return log_m, self.losses.ramp(log_scale - log_m), excess

    def log_uncapped(self, log_gamma: Floats, log_n: Floats) -> Floats:
        _, loss, excess = self.parts(log_gamma)
        return np.logaddexp(log_of(loss), excess - log_n / 2)

    def optimise(self, log_gammas: Floats) -> tuple[float, dict[str, float | None]]:
        logs = self.log_uncapped(log_gammas, np.array(self.log_n))
        log_m, loss, _ = self.parts(log_gammas[np.argmin(logs)])
        return exp(logs.min()), {
            "gamma": exp(self.log_product + self.log_input - float(log_m)),
            "empirical_loss": float(loss),
            "price": float(log_price(log_m)),
            "norm_over_margin": exp(float(log_m)),
            "constant": self.constant,
        }

    def log_samples_needed(self, log_gammas: Floats) -> float:
        _, loss, excess = self.parts(log_gammas)
        return float(2 * np.min(excess - log_of(self.target - loss)))

    def explain(self, log_gamma: float) -> Explanation:
        factors = {
            "product of layer norms": self.log_product,
            "input norm": self.log_input,
            "depth": math.log(self.constant),
        }
        total = float(self.parts(np.array(log_gamma))[2]) - self.log_n / 2
        # A product has no natural shares: these are of the layers' stable ranks, which rescaling
        # a layer leaves alone.
        return Explanation(total, factors, 2 * (self.log_norms - self.log_layer_norms("augmented")))

"""`frobenius`: a Rademacher bound with no width in it. Proof: docs/theory/frobenius.md."""

import math

import numpy as np

from genbound.theory._complexity import (
    frobenius_constant,
    has_bias,
    log_augmented_frobenius,
    log_frobenius_product,
    plus,
)
from genbound.theory._margins import Floats, Losses, log_of, log_price, log_round_up
from genbound.theory._profile import Bound, Profile
from genbound.theory._summary import LOG_TINY, Explanation, MarginTheorem, exp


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

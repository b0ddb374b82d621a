"""`pac-bayes-margin`: noise on each layer of any graph. Proof: docs/theory/pac-bayes-margin.md."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from genbound.theory._binomial import kl_inverse, kl_inverse_estimate
from genbound.theory._complexity import (
    Noise,
    log_activations,
    log_combined,
    log_lipschitz,
    log_noise_weights,
    margin_lipschitz,
    walk,
)
from genbound.theory._margins import Floats, Losses, log_of, log_price, log_round_down, log_round_up
from genbound.theory._profile import Bound, Graph, Profile
from genbound.theory._summary import (
    FIXED_STEPS,
    LN10,
    LOG_TINY,
    REFERENCE,
    Explanation,
    MarginTheorem,
    exp,
)

_EPSILONS = np.concatenate([np.geomspace(1e-5, 0.005, 6), np.geomspace(0.008, 0.45, 14)])
_FINALISTS = 48
_TYPICAL_PRICE = 15.0  # Nats. It guides the search only.
_LN2 = math.log(2)


def pac_bayes_margin_bound(profile: Profile, delta: float, *, gamma: float | None = None) -> Bound:
    """Bound any Lipschitz graph by how much Gaussian noise its weights can bear.

    Let noise σᵢ on layer i move the margin of each input with ‖x‖ ≤ B by at most θ, except with
    chance ε. With probability 1 − δ over n i.i.d. examples, for all weights and priced σᵢ, θ and B,

        error ≤ kl⁻¹(q + ε (1 − q), (KL + price + ln(2√n/δ)) / n) / (1 − ε),

    where q is the margin loss at 2θ and KL = Σ ‖Wᵢ − W⁰ᵢ‖² / 2σᵢ² (from Maurer 2004, Theorem 5).
    `gamma` sets 2θ for the uncapped value.

    Examples:
        >>> from genbound.theory import LayerNorms, dense_graph
        >>> norms, ones = (LayerNorms(1, 0, 1, 1, 1, 1),) * 2, np.ones(100_000)
        >>> profile = Profile(dense_graph([2, 2, 1], bias=False), norms, 0.5 * ones, ones)
        >>> round(pac_bayes_margin_bound(profile, 0.05).value, 2)
        0.02
    """
    return _Margin(profile, delta, gamma).bound()


def log_margin_shift(
    graph: Graph,
    log_norms: Floats,
    log_biases: Floats,
    log_sigmas: Floats,
    log_radius: Floats,
    epsilon: Floats,
) -> Floats:
    """ln λΔ: how far the noise can move the margin of one input in the ball, either way.

    Each way fails with chance at most ε. The layers lie along the last axis of `log_sigmas`.
    """
    clean = log_activations(graph, log_norms, log_biases, log_radius, np)
    noise = Noise(graph, epsilon)

    def affine(i: int, moved: Floats) -> Floats:
        gain = noise.log_gain(i, np.logaddexp(clean[..., i], moved), np)
        return np.asarray(np.logaddexp(moved + log_norms[i], log_sigmas[..., i] + gain))

    moved = walk(graph, np.full_like(log_radius, -np.inf), affine, np)[1]
    return np.asarray(moved + math.log(margin_lipschitz(graph)))


class _Posteriors(NamedTuple):
    """Rounded and priced choices of σᵢ, θ and B, and what the theorem reads of each."""

    log_gamma: Floats
    log_radius: Floats
    epsilon: Floats
    loss: Floats
    log_kl: Floats
    price: Floats

    @property
    def noisy_loss(self) -> Floats:
        return np.minimum(1.0, self.loss + self.epsilon * (1 - self.loss))


class _Margin(MarginTheorem):
    assumptions = (FIXED_STEPS, REFERENCE)

    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        super().__init__(profile, delta, gamma)
        self.losses = Losses(self.log_margins, self.log_input_norms)
        self.log_norms, self.log_biases, self.log_distances = (
            self.log_layer_norms(kind) for kind in ("spectral", "bias", "distance")
        )

    def log_weights(self, log_radius: Floats, epsilon: Floats) -> Floats:
        logs = log_noise_weights(
            self.graph, self.log_norms, self.log_biases, log_radius, epsilon, np
        )
        return np.where(logs < -1e20, LOG_TINY, logs)  # For a layer that cannot move the logits.

    def guesses(self, log_gamma: Floats, log_radius: Floats) -> _Posteriors:
        """For the search: every choice of B, ε and γ, to first order in the noise and unrounded."""
        radius, epsilon = log_radius[:, None, None], _EPSILONS[:, None]
        cost = log_combined(self.log_weights(radius, epsilon) + self.log_distances, np)
        loss, log_kl = self.losses.step(log_gamma, radius), _LN2 + 2 * (cost - log_gamma)
        price = np.array(_TYPICAL_PRICE * (len(self.log_norms) + 2))
        columns = np.broadcast_arrays(log_gamma, radius, epsilon, loss, log_kl, price)
        return _Posteriors(*(column.ravel() for column in columns))

    def settle(self, log_gamma: Floats, log_radius: Floats, epsilon: Floats) -> _Posteriors:
        """Find noise that suits each γ, round it, and take the θ that the rounded noise needs."""

        def shift(log_sigmas: Floats) -> Floats:
            return log_margin_shift(
                self.graph, self.log_norms, self.log_biases, log_sigmas, log_radius, epsilon
            )

        # The least Σ dᵢ²/σᵢ² with Σ wᵢσᵢ = θ has wᵢσᵢ in proportion to (dᵢwᵢ)^(2/3).
        weights, log_theta = self.log_weights(log_radius, epsilon), log_gamma - _LN2
        terms = weights + self.log_distances
        sigmas = (terms - log_combined(terms, np)[:, None]) / 1.5 - weights + log_theta[:, None]
        # That ignores noise acting on noise. ln Δ is convex in the logarithm of a common scale,
        # with slope at least 1, so a step of the whole excess, then the chord, land below θ.
        over = np.maximum(shift(sigmas) - log_theta, 1e-12)
        under = np.clip(log_theta - shift(sigmas - over[:, None]), 0, 1e6)
        sigmas = log_round_down(sigmas - (over * over / (over + under))[:, None])

        log_theta = log_round_up(shift(sigmas))
        loss = self.losses.step(log_theta + _LN2, log_radius)
        log_kl = np.logaddexp.reduce(2 * (self.log_distances - sigmas), -1) - _LN2
        price = log_price(sigmas).sum(-1) + log_price(log_theta) + log_price(log_radius)
        return _Posteriors(log_theta + _LN2, log_radius, epsilon, loss, log_kl, price)

    def finalists(self, guesses: _Posteriors, scores: Floats) -> _Posteriors:
        best: NDArray[np.intp] = np.argsort(scores)[:_FINALISTS]
        return self.settle(guesses.log_gamma[best], guesses.log_radius[best], guesses.epsilon[best])

    def log_budget(self, choices: _Posteriors, log_n: Floats | float) -> Floats:
        """ln of (KL + price + ln(2√n/δ)) / n."""
        nats = choices.price + _LN2 + log_n / 2 - math.log(self.delta)
        return np.asarray(np.logaddexp(choices.log_kl, np.log(nats)) - log_n)

    def log_uncapped(self, log_gamma: Floats, log_n: Floats) -> Floats:
        gammas, epsilons = (grid.ravel() for grid in np.meshgrid(log_gamma, _EPSILONS))
        choices = self.settle(gammas, np.full_like(gammas, self.log_largest_input()), epsilons)
        log_c = self.log_budget(choices, np.tile(log_n, len(_EPSILONS)))
        exact = kl_inverse_estimate(choices.noisy_loss, log_c)
        pinsker = np.logaddexp(np.log(choices.noisy_loss), (log_c - _LN2) / 2)
        logs = np.where(exact < 1 - epsilons, np.log(exact), pinsker) - np.log1p(-epsilons)
        return np.asarray(logs.reshape(len(_EPSILONS), -1).min(0))

    def optimise(self, log_gammas: Floats) -> tuple[float, dict[str, float | None]]:
        guesses = self.guesses(log_gammas, self.losses.log_radii())
        rough = kl_inverse_estimate(guesses.noisy_loss, self.log_budget(guesses, self.log_n))
        choices = self.finalists(guesses, rough / (1 - guesses.epsilon))
        budgets = self.log_budget(choices, self.log_n)
        values = [
            kl_inverse(q, exp(log_c)) / (1 - epsilon)
            for q, log_c, epsilon in zip(choices.noisy_loss, budgets, choices.epsilon, strict=True)
        ]
        best = int(np.argmin(values))
        return values[best], {
            "gamma": exp(choices.log_gamma[best]),
            "input_radius": exp(choices.log_radius[best]),
            "empirical_loss": choices.loss[best],
            "price": choices.price[best],
            "log10_kl": choices.log_kl[best] / LN10,
            "epsilon": choices.epsilon[best],
        }

    def log_samples_needed(self, log_gammas: Floats) -> float:
        def needed(choices: _Posteriors, rounds: int) -> Floats:
            q, p = choices.noisy_loss, self.target * (1 - choices.epsilon)
            log_room = log_of(np.where(q < p, rel_entr(q, p) + rel_entr(1 - q, 1 - p), 0))
            log_n = np.zeros_like(q)
            for _ in range(rounds):  # n stands on both sides, but on the right only in a logarithm.
                log_n = np.clip(log_n + self.log_budget(choices, log_n) - log_room, 0, 1e12)
            return np.where(log_room == -np.inf, np.inf, log_n)

        guesses = self.guesses(log_gammas, self.losses.log_radii())
        return float(needed(self.finalists(guesses, needed(guesses, 1)), 5).min())

    def explain(self, log_gamma: float) -> Explanation:
        radius = np.full_like(_EPSILONS, self.log_largest_input())
        choices = self.settle(np.full_like(_EPSILONS, log_gamma), radius, _EPSILONS)
        totals = (self.log_budget(choices, self.log_n) - _LN2) / 2 - np.log1p(-_EPSILONS)
        # ε is picked before rounding, which would make it jump about as a layer is rescaled.
        terms = self.log_weights(radius, _EPSILONS) + self.log_distances
        best = np.argmin(log_combined(terms, np) - np.log1p(-_EPSILONS))
        terms = terms[best]
        product = float(np.nan_to_num(log_lipschitz(self.graph, self.log_norms), neginf=LOG_TINY))
        factors = {
            "product of layer norms": product,
            "input norm": radius[0],
            "distances and widths": log_combined(terms, np) - product - radius[0],
        }
        return Explanation(float(totals[best]), factors, terms / 1.5)

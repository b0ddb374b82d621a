"""The bounds from a network's norms and margins, and `BOUNDS`, which `analyze` applies.

Each bound is a public function that states its claim, and a `MarginTheorem` that computes it. Its
proof is the page of the same name in docs/theory/.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from genbound._base.notes import Note
from genbound.theory._binomial import kl_inverse, kl_inverse_estimate
from genbound.theory._complexity import (
    Noise,
    frobenius_constant,
    has_bias,
    log_activations,
    log_augmented_frobenius,
    log_chain_gain,
    log_combined,
    log_covering_terms,
    log_frobenius_product,
    log_lipschitz,
    log_noise_weights,
    log_spectral_complexity,
    margin_lipschitz,
    plus,
    walk,
)
from genbound.theory._profile import (
    CURVE_POINTS,
    FIXED_STEPS,
    LN10,
    LOG_TINY,
    REFERENCE,
    Bound,
    Floats,
    Graph,
    Losses,
    NotApplicable,
    Profile,
    check_finite,
    check_margins,
    check_profile,
    curve,
    exp,
    guessing,
    log_of,
    log_price,
    log_round_down,
    log_round_up,
    log_sample_sizes,
    make_bound,
)
from genbound.theory._vc import vc_bound

_NOISE_DIVISOR = 15.4  # The proof needs a number above 4e√2.
_EPSILONS = np.concatenate([np.geomspace(1e-5, 0.005, 6), np.geomspace(0.008, 0.45, 14)])
_FINALISTS = 48
_TYPICAL_PRICE = 15.0  # Nats. It guides the search only.
_LN2 = math.log(2)
_LOG_LINK = math.log(2 * math.sqrt(2) * math.e)  # Twice one link of the chain, per unit of R/n.
_LINKS = np.arange(1.0, 41.0)[:, None]


class Explanation(NamedTuple):
    """The complexity term of the uncapped bound, in natural logarithms."""

    total: float
    factors: dict[str, float]
    """Those besides 1/γ, 1/√n and the constants."""
    shares: Floats


class MarginTheorem(ABC):
    """One theorem, applied to one profile at one δ."""

    assumptions: ClassVar[tuple[Note, ...]] = (FIXED_STEPS,)
    losses: Losses

    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        delta, gamma = check_profile(profile, delta, gamma)
        check_finite(profile)
        self.profile, self.graph, self.delta = profile, profile.graph, delta
        margins = check_margins(profile.margins)
        self.n, self.log_n = len(margins), math.log(len(margins))
        self.target = guessing(self.graph.classes)
        self.gamma = float(2 * np.median(margins / 2)) if gamma is None else gamma
        self.log_margins, self.log_input_norms = log_of(margins), log_of(profile.input_norms)

    @abstractmethod
    def log_uncapped(self, log_gamma: Floats, log_n: Floats) -> Floats:
        """The bound at each pair of γ and n, with B at the largest input norm."""

    @abstractmethod
    def optimise(self, log_gammas: Floats) -> tuple[float, dict[str, float | None]]:
        """The least bound over these γ and the other free numbers, and its terms."""

    @abstractmethod
    def log_samples_needed(self, log_gammas: Floats) -> float:
        """The least n at which the optimised bound beats guessing; ∞ if none does."""

    @abstractmethod
    def explain(self, log_gamma: float) -> Explanation:
        """What the uncapped bound's complexity term is made of."""

    def log_layer_norms(self, kind: str) -> Floats:
        """One field of the layers' norms, with 2⁻⁶⁴ for zero."""
        logs = log_of([getattr(norms, kind) for norms in self.profile.norms])
        return np.where(logs == -np.inf, LOG_TINY, logs)

    def log_largest_input(self) -> float:
        """The largest input norm, rounded up to the price grid."""
        return float(log_round_up(self.log_input_norms.max()))

    def log_typical_input(self) -> float:
        """‖X‖_F / √n."""
        if (top := float(self.log_input_norms.max())) == -np.inf:
            return LOG_TINY
        return top + math.log(np.exp(2 * (self.log_input_norms - top)).mean()) / 2

    def bound(self) -> Bound:
        """The result."""
        chosen = log_of([self.gamma] if self.gamma > 0 else [])
        value, log_needed, by_gamma = 1.0, math.inf, None
        terms: dict[str, float | None] = {}
        if self.losses:
            log_gammas = self.losses.log_gammas()
            top = log_gammas[-1]
            span = np.linspace(top - 3 * LN10, top, CURVE_POINTS)
            by_gamma = curve(span, self.log_uncapped(span, np.full_like(span, self.log_n)))
            value, terms = self.optimise(np.append(log_gammas, chosen))
            log_needed = self.log_samples_needed(log_gammas)

        log_uncapped, by_samples, shares = None, None, np.empty(0)
        factors: dict[str, float] = {}
        if len(chosen):
            sizes = np.append(log_sample_sizes(self.n, log_needed), self.log_n)
            logs = self.log_uncapped(np.full_like(sizes, chosen[0]), sizes)
            log_uncapped, by_samples = float(logs[-1]), curve(sizes[:-1], logs[:-1])
            total, factors, shares = self.explain(chosen[0])
            factors |= {"1 / margin": -chosen[0], "1 / √n": -self.log_n / 2}
            factors["constants"] = total - sum(factors.values())

        return make_bound(
            value,
            self.delta,
            self.graph.classes,
            log_uncapped=log_uncapped,
            log_needed=log_needed,
            terms={**terms, "uncapped_gamma": self.gamma if len(chosen) else None},
            assumptions=self.assumptions,
            log_factors=factors,
            log_shares=shares,
            by_gamma=by_gamma,
            by_samples=by_samples,
        )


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


BOUNDS: dict[str, Callable[..., Bound]] = {
    "vc": vc_bound,
    "pac-bayes-spectral": pac_bayes_spectral_bound,
    "pac-bayes-margin": pac_bayes_margin_bound,
    "covering": covering_bound,
    "frobenius": frobenius_bound,
}
"""Each takes `(profile, delta, *, gamma=None)`, and may raise `NotApplicable`."""

"""The bounds from a network's norms and margins, and `BOUNDS`, which `analyze` applies.

Each bound is a public function that states its claim, and a `MarginTheorem` that computes it. Its
proof is the page of the same name in docs/theory/.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import rel_entr

from genbound._base.errors import check_delta, check_positive
from genbound._base.notes import Note
from genbound.theory import _complexity as complexity
from genbound.theory._binomial import kl_inverse, kl_inverse_estimate
from genbound.theory._complexity import even_noise, frobenius_constant, log_combined
from genbound.theory._profile import (
    CURVE_POINTS,
    FIXED_STEPS,
    LN10,
    LOG_TINY,
    REFERENCE,
    Bound,
    Floats,
    Losses,
    NotApplicable,
    Profile,
    Terms,
    check_margins,
    check_profile,
    curve,
    exp,
    factor_fields,
    guessing,
    log10_up,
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
_NORMS = "product of layer norms"

Logs = Floats | float
_Formula = tuple[Floats, Callable[[Logs], Floats], Terms]


class MarginTheorem:
    """One theorem, applied to one profile at one δ.

    A bound is a floor, such as the margin loss, plus a complexity term that falls with n. `formula`
    gives both. A theorem of another form overrides `uncapped` and `search` instead.
    """

    assumptions: ClassVar[tuple[Note, ...]] = (FIXED_STEPS,)
    log_factors: dict[str, float]
    """Those of the complexity term, besides 1/γ, 1/√n and the constants."""
    log_shares: Floats
    """Each layer's share of that term, up to a common factor."""

    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        self.profile, self.graph, self.delta = profile, profile.graph, check_delta(delta)
        check_profile(profile)
        margins = check_margins(profile.margins)
        self.n, self.log_n = len(margins), math.log(len(margins))
        self.gamma = 2 * np.median(margins / 2) if gamma is None else check_positive("gamma", gamma)
        self.log_margins, self.log_input_norms = log_of(margins), log_of(profile.input_norms)

    @cached_property
    def losses(self) -> Losses:
        """The margin losses, made on first use so that a theorem can first rescale the margins."""
        return Losses(self.log_margins, self.log_input_norms)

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

    def explain(self, log_norms: Floats, log_input: float, rest: str, log_terms: Floats) -> None:
        """Set the factors and shares of a term (Σ xᵢ^(2/3))^(3/2), from each layer's xᵢ."""
        product = np.nan_to_num(complexity.log_lipschitz(self.graph, log_norms), neginf=LOG_TINY)
        others = log_combined(log_terms, np) - product - log_input
        self.log_factors = {_NORMS: product, "input norm": log_input, rest: others}
        self.log_shares = log_terms / 1.5

    def formula(self, log_gamma: Floats, log_radius: Floats) -> _Formula:
        """The floor, ln of the complexity term as a function of ln n, and the terms to show.

        γ runs along the last axis. Another free number, such as B, may run along the first.
        """
        raise NotImplementedError

    def uncapped(self, log_gamma: Floats, log_n: Logs) -> tuple[Floats, Floats]:
        """ln of the bound and of its complexity term, with B at the largest input norm."""
        floor, log_term, terms = self.formula(log_gamma, np.array([[self.log_largest_input()]]))
        whole = np.logaddexp(log_of(floor), log_term(log_n))
        without_loss = np.logaddexp(log_of(floor - terms["empirical_loss"]), log_term(log_n))
        return np.atleast_2d(whole).min(0), np.atleast_2d(without_loss).min(0)

    def search(self, log_gammas: Floats) -> tuple[float, Terms, float]:
        """The least bound over the free numbers, its terms, and ln of the examples needed."""
        floor, log_term, terms = self.formula(log_gammas, self.losses.log_radii()[:, None])
        logs = np.logaddexp(log_of(floor), log_term(self.log_n))
        at = logs.argmin()
        best = {name: np.broadcast_to(x, logs.shape).flat[at] for name, x in terms.items()}
        log_room = log_of(guessing(self.graph.classes) - floor)
        needed = _log_needed(lambda log_n: 2 * log_term(log_n), 2 * log_room)
        return exp(logs.min()), best, needed.min()

    def bound(self) -> Bound:
        """The result."""
        chosen = log_of([self.gamma] if self.gamma > 0 else [])
        value, log_needed = 1.0, math.inf
        terms: Terms = {}
        fields: Terms = {"log10_uncapped": None}
        if self.losses:
            log_gammas = self.losses.log_gammas()
            value, terms, log_needed = self.search(np.append(log_gammas, chosen))
            span = log_gammas[-1] + np.linspace(-3 * LN10, 0, CURVE_POINTS)
            fields["by_gamma"] = curve(span, self.uncapped(span, self.log_n)[0])
            fields["log10_samples_needed"] = log10_up(log_needed)
        terms["uncapped_gamma"] = self.gamma if len(chosen) else None
        if len(chosen):
            sizes = np.append(log_sample_sizes(self.n, log_needed), self.log_n)
            logs, log_terms = self.uncapped(chosen, sizes)
            fields["log10_uncapped"] = log10_up(logs[-1])
            fields["by_samples"] = curve(sizes[:-1], logs[:-1])
            factors = self.log_factors | {"1 / margin": -chosen[0], "1 / √n": -self.log_n / 2}
            factors["constants"] = log_terms[-1] - sum(factors.values())
            fields |= factor_fields(factors, self.log_shares)
        return make_bound(value, self.delta, self.graph.classes, terms, *self.assumptions, **fields)


def _log_needed(log_cost: Callable[[Logs], Floats], log_room: Floats, rounds: int = 5) -> Floats:
    """ln of the n at which a cost, which is 1/n times a slowly growing factor, fits its room."""
    log_n: Logs = _LN2
    for _ in range(rounds):
        log_n = np.clip(log_n + log_cost(log_n) - log_room, _LN2, 1e12)
    return np.where(log_room == -np.inf, np.inf, log_n)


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
        self.log_product = float(log_norms.sum()) + complexity.log_chain_gain(self.graph)
        if self.n < 2:
            raise NotApplicable("it needs at least two examples")
        layers, constant = self.graph.layers, complexity.has_bias(self.graph)
        self.log_input_norms = complexity.plus(2 * self.log_input_norms, constant, np) / 2

        sides = [layer.inputs for layer in layers] + [layer.outputs for layer in layers[:-1]]
        depth, h = len(layers), max(max(sides) + constant, layers[-1].outputs)
        self.log_size = math.log(depth * math.sqrt(h * math.log(4 * depth * h)))
        frobenius, biases = self.log_layer_norms("frobenius"), self.log_layer_norms("bias")
        log_frobenius = complexity.log_augmented_frobenius(self.graph, frobenius, biases, np)
        self.log_shares = 2 * (log_frobenius - log_norms)
        self.log_rank = float(np.logaddexp.reduce(self.log_shares))
        self.log_factors = {
            _NORMS: self.log_product,
            "input norm": self.log_largest_input(),
            "depth and width": self.log_size,
            "stable ranks": self.log_rank / 2,
        }

    def formula(self, log_gamma: Floats, log_radius: Floats) -> _Formula:
        log_scaled = log_round_down(log_gamma - self.log_product)
        log_gamma = log_scaled + self.log_product
        log_sigma = log_scaled - math.log(_NOISE_DIVISOR) - self.log_size - log_radius
        log_kl = self.log_rank - _LN2 - 2 * log_sigma
        price = log_price(log_scaled) + log_price(log_radius)

        def log_term(log_n: Logs) -> Floats:
            nats = price + math.log(6) + log_n - math.log(self.delta)
            log_n_less_one = log_n + np.log(-np.expm1(-log_n))
            return math.log(4) + (np.logaddexp(log_kl, np.log(nats)) - log_n_less_one) / 2

        loss = self.losses.step(log_gamma, log_radius)
        return loss, log_term, _pac_bayes_terms(log_gamma, log_radius, loss, log_kl, price)


def _pac_bayes_terms(
    log_gamma: Floats, log_radius: Floats, loss: Floats, log_kl: Floats, price: Floats
) -> Terms:
    return {
        "gamma": exp(log_gamma),
        "input_radius": exp(log_radius),
        "empirical_loss": loss,
        "price": price,
        "log10_kl": log_kl / LN10,
    }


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


class _Posteriors(NamedTuple):
    """Rounded and priced choices of σᵢ, θ and B, and what the theorem reads of each."""

    log_gamma: Floats
    log_radius: Floats
    loss: Floats
    log_kl: Floats
    price: Floats
    epsilon: Floats

    @property
    def noisy_loss(self) -> Floats:
        return np.minimum(1.0, self.loss + self.epsilon * (1 - self.loss))


class _Margin(MarginTheorem):
    assumptions = (FIXED_STEPS, REFERENCE)

    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        super().__init__(profile, delta, gamma)
        norms, biases = self.log_layer_norms("spectral"), self.log_layer_norms("bias")
        self.noise = partial(even_noise, self.graph, norms, biases, xp=np)
        self.log_distances, radius = self.log_layer_norms("distance"), self.log_largest_input()
        # ε is picked before rounding, which would make it jump about as a layer is rescaled.
        terms = self.log_weights(np.full_like(_EPSILONS, radius), _EPSILONS) + self.log_distances
        terms = terms[np.argmin(log_combined(terms, np) - np.log1p(-_EPSILONS))]
        self.explain(norms, radius, "distances and widths", terms)

    def log_weights(self, log_radius: Floats, epsilon: Floats) -> Floats:
        logs = np.stack(self.noise(epsilon).log_weights(log_radius), -1)
        return np.where(logs < -1e20, LOG_TINY, logs)  # For a layer that cannot move the logits.

    def guesses(self, log_gamma: Floats) -> _Posteriors:
        """For the search: every choice of B, ε and γ, to first order in the noise and unrounded."""
        radius, epsilon = self.losses.log_radii()[:, None, None], _EPSILONS[:, None]
        cost = log_combined(self.log_weights(radius, epsilon) + self.log_distances, np)
        loss, log_kl = self.losses.step(log_gamma, radius), _LN2 + 2 * (cost - log_gamma)
        price = np.array(_TYPICAL_PRICE * (len(self.log_distances) + 2))
        columns = np.broadcast_arrays(log_gamma, radius, loss, log_kl, price, epsilon)
        return _Posteriors(*(column.ravel() for column in columns))

    def settle(self, log_gamma: Floats, log_radius: Floats, epsilon: Floats) -> _Posteriors:
        """Find noise that suits each γ, round it, and take the θ that the rounded noise needs."""
        shift = partial(self.noise(epsilon).log_shift, log_radius=log_radius)
        # The least Σ dᵢ²/σᵢ² with Σ wᵢσᵢ = θ has wᵢσᵢ in proportion to (dᵢwᵢ)^(2/3).
        weights, log_theta = self.log_weights(log_radius, epsilon), log_gamma - _LN2
        terms = weights + self.log_distances
        sigmas = (terms - log_combined(terms, np)[..., None]) / 1.5 - weights + log_theta[..., None]
        # That ignores noise acting on noise. ln Δ is convex in the logarithm of a common scale,
        # with slope at least 1, so a step of the whole excess, then the chord, land below θ.
        over = np.maximum(shift(sigmas) - log_theta, 1e-12)
        under = np.clip(log_theta - shift(sigmas - over[..., None]), 0, 1e6)
        sigmas = log_round_down(sigmas - (over * over / (over + under))[..., None])

        log_theta = log_round_up(shift(sigmas))
        loss = self.losses.step(log_theta + _LN2, log_radius)
        log_kl = np.logaddexp.reduce(2 * (self.log_distances - sigmas), -1) - _LN2
        price = log_price(sigmas).sum(-1) + log_price(log_theta) + log_price(log_radius)
        return _Posteriors(log_theta + _LN2, log_radius, loss, log_kl, price, epsilon)

    def finalists(self, guesses: _Posteriors, scores: Floats) -> _Posteriors:
        best = np.argsort(scores)[:_FINALISTS]
        return self.settle(guesses.log_gamma[best], guesses.log_radius[best], guesses.epsilon[best])

    def log_budget(self, choices: _Posteriors, log_n: Logs) -> Floats:
        """ln of (KL + price + ln(2√n/δ)) / n."""
        nats = choices.price + _LN2 + log_n / 2 - math.log(self.delta)
        return np.asarray(np.logaddexp(choices.log_kl, np.log(nats)) - log_n)

    def log_needed(self, choices: _Posteriors, rounds: int = 5) -> Floats:
        q, p = choices.noisy_loss, guessing(self.graph.classes) * (1 - choices.epsilon)
        room = np.where(q < p, rel_entr(q, p) + rel_entr(1 - q, 1 - p), 0)
        return _log_needed(partial(self.log_budget, choices), log_of(room), rounds)

    def uncapped(self, log_gamma: Floats, log_n: Logs) -> tuple[Floats, Floats]:
        epsilon = _EPSILONS[:, None]
        choices = self.settle(log_gamma, np.full_like(epsilon, self.log_largest_input()), epsilon)
        q, log_c = np.broadcast_arrays(choices.noisy_loss, self.log_budget(choices, log_n))
        # Where kl⁻¹ would pass 1, Pinsker's kl⁻¹(q, c) ≤ q + √(c/2) continues the bound.
        exact, log_root = kl_inverse_estimate(q, log_c), (log_c - _LN2) / 2
        logs = np.where(exact < 1 - epsilon, np.log(exact), np.logaddexp(np.log(q), log_root))
        return (logs - np.log1p(-epsilon)).min(0), (log_root - np.log1p(-epsilon)).min(0)

    def search(self, log_gammas: Floats) -> tuple[float, Terms, float]:
        guesses = self.guesses(log_gammas)
        rough = kl_inverse_estimate(guesses.noisy_loss, self.log_budget(guesses, self.log_n))
        choices = self.finalists(guesses, rough / (1 - guesses.epsilon))
        pairs = zip(choices.noisy_loss, exp(self.log_budget(choices, self.log_n)), strict=True)
        values = np.array([kl_inverse(q, c) for q, c in pairs]) / (1 - choices.epsilon)
        *best, epsilon = (column[values.argmin()] for column in choices)
        needed = self.log_needed(self.finalists(guesses, self.log_needed(guesses, 1)))
        return values.min(), _pac_bayes_terms(*best) | {"epsilon": epsilon}, needed.min()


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
    check_profile(profile)
    spectral = log_of([norms.spectral for norms in profile.norms])
    rows = log_of([norms.row_distance for norms in profile.norms])
    return float(complexity.log_spectral_complexity(profile.graph, spectral, rows, np)) / LN10


class _Covering(MarginTheorem):
    assumptions = (FIXED_STEPS, REFERENCE)

    def __init__(self, profile: Profile, delta: float, gamma: float | None) -> None:
        super().__init__(profile, delta, gamma)
        kinds = "spectral", "bias", "row_distance"
        norms, biases, rows = (log_round_up(self.log_layer_norms(kind)) for kind in kinds)
        biased = [layer.has_bias for layer in self.graph.layers]
        self.price = float(log_price(np.concatenate([norms, rows, biases[biased]])).sum())
        log_input = self.log_typical_input()
        terms = complexity.log_covering_terms(self.graph, norms, biases, rows, log_input, np)
        terms = np.where(terms == -np.inf, LOG_TINY, terms)
        self.log_complexity = float(log_combined(terms, np))
        self.explain(norms, log_input, "row norms and widths", terms)
        self.shown = {"log10_spectral_complexity": log10_spectral_complexity(profile)}

    def formula(self, log_gamma: Floats, log_radius: Floats) -> _Formula:
        log_gamma = log_round_down(log_gamma)
        loss, price = self.losses.ramp(log_gamma), self.price + log_price(log_gamma)
        chain = _LOG_LINK + np.log(_LINKS) + self.log_complexity - log_gamma
        excess = np.logaddexp(chain, np.log(3 * np.sqrt((price + _LN2 - math.log(self.delta)) / 2)))
        terms = {"gamma": exp(log_gamma), "empirical_loss": loss, "price": price, **self.shown}
        return loss + np.exp(-_LINKS), lambda log_n: excess - log_n / 2, terms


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
        product = complexity.log_frobenius_product(self.graph, frobenius, biases, log_head, np)

        # The theorem reads m/‖x‖. Times a typical ‖x‖, which cancels, γ stays in units of margin.
        sizes = complexity.plus(2 * self.log_input_norms, complexity.has_bias(self.graph), np) / 2
        self.log_input_norms, divisor = sizes, np.where(sizes == -np.inf, np.inf, sizes)
        log_input = self.log_typical_input()
        self.log_margins = self.log_margins - divisor + log_input
        self.log_scale, log_depth = product + log_input, math.log(self.constant)
        self.log_factors = {_NORMS: product, "input norm": log_input, "depth": log_depth}
        # A product has no natural shares: these are of the layers' stable ranks, which rescaling
        # a layer leaves alone.
        norms = complexity.log_augmented_frobenius(self.graph, frobenius, biases, np)
        self.log_shares = 2 * (norms - self.log_layer_norms("augmented"))

    def formula(self, log_gamma: Floats, log_radius: Floats) -> _Formula:
        log_m = log_round_up(self.log_scale - log_gamma)
        loss, price = self.losses.ramp(self.log_scale - log_m), log_price(log_m)
        confidence = np.log((price - math.log(self.delta)) / 2) / 2
        excess = np.logaddexp(math.log(self.constant) + log_m, confidence)
        terms = {"gamma": exp(self.log_scale - log_m), "empirical_loss": loss, "price": price}
        terms |= {"norm_over_margin": exp(log_m), "constant": self.constant}
        return loss, lambda log_n: excess - log_n / 2, terms


BOUNDS: dict[str, Callable[..., Bound]] = {
    "vc": vc_bound,
    "pac-bayes-spectral": pac_bayes_spectral_bound,
    "pac-bayes-margin": pac_bayes_margin_bound,
    "covering": covering_bound,
    "frobenius": frobenius_bound,
}
"""Each takes `(profile, delta, *, gamma=None)`, and may raise `NotApplicable`."""

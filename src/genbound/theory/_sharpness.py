"""The numbers of `pac-bayes-sharpness`. Proof: docs/theory/pac-bayes-sharpness.md.

Running the noisy network takes torch, and is left to the caller. The conventions are those of
`_complexity`, and `epsilons` is always a numpy array with the layers along its last axis.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from genbound.theory._complexity import Noise, margin_lipschitz
from genbound.theory._guarantee import Ledger
from genbound.theory._pac_bayes import maurer_bound, monte_carlo_upper
from genbound.theory._profile import Floats, Graph, Step, log_price, log_round_up

SHARPNESS = "pac-bayes-sharpness"

_MONTE_CARLO_SHARE = Fraction(1, 10)
_MOST_DIFFERENCES = 2**21  # Entries in all differences of two rows of the last layer.
_ROOT_TAU = math.sqrt(math.tau)
_TINY = 1e-30


class LastLayers(NamedTuple):
    """The last layers, whose noise is measured against each example's own activations."""

    layers: int = 0
    """1 if a dense layer gives the logits, and 2 if an activation and a dense layer precede it."""
    spreads: Any = None
    """For each pair of classes, ‖a‖₂, where a is the difference of their rows."""
    drifts: Any = None
    """For each pair, the most that unit noise before the activation lowers the mean of a·h."""
    lipschitz: float = 1.0
    """Of the activation."""


def dense_last_layers(rows: Any, activation: Step | None, xp: Any) -> LastLayers:
    """The `LastLayers` of a network whose last layer has these rows, one for each class."""
    classes, width = rows.shape
    if classes**2 * width <= _MOST_DIFFERENCES:
        differences = (rows[:, None] - rows[None]).reshape(-1, width)
        spreads = xp.linalg.norm(differences, axis=-1)
        rises, falls = (xp.clip(a, 0, None).sum(-1) for a in (differences, -differences))
    else:  # The triangle inequality covers all pairs at once.
        spreads = 2 * xp.linalg.norm(rows, axis=-1).max()[None]
        rises = falls = sum(xp.clip(a, 0, None).sum(-1).max()[None] for a in (rows, -rows))
    if activation is None:
        return LastLayers(1, spreads)
    if activation.slope is None:
        drifts = (rises + falls) * (2 * activation.lipschitz / _ROOT_TAU)
    else:
        bend = 1 - activation.slope
        drifts = (falls if bend > 0 else rises) * (abs(bend) / _ROOT_TAU)
    return LastLayers(2, spreads, drifts, activation.lipschitz)


def deviations(epsilons: Floats) -> Floats:
    """The t by which a 1-Lipschitz function of Gaussians passes its mean with chance at most ε."""
    w = -ndtri(epsilons)
    return np.asarray(np.exp(-w * w / 2) / _ROOT_TAU + w * (1 - epsilons))


class NoiseChoice(NamedTuple):
    """A choice of noise with its priced loss. Each field may have leading axes, for many choices.

    An example is a loss if its norm is above B, or if its noisy margin is at most θ₀ plus each
    further θ times the norm of the noisy input to that one of the `LastLayers`.
    """

    log_sigmas: Floats
    log_radius: Floats
    """ln B, and +∞ where no ball is needed."""
    log_thetas: Floats
    divisor: Floats
    """The least chance that an example which the network gets wrong is a loss."""
    kl: Floats
    price: Floats


@dataclass(frozen=True)
class NoiseCosts:
    """How much of the margin each layer's noise takes, and what that noise costs in KL."""

    graph: Graph
    last: LastLayers
    log_norms: Any
    log_biases: Any
    log_distances: Any
    xp: Any = np

    @property
    def early(self) -> int:
        """The number of layers before the last ones, whose noise is bounded over a ball."""
        return len(self.graph.layers) - self.last.layers

    @property
    def parameters(self) -> Floats:
        """Each layer's count."""
        return np.array([layer.parameters for layer in self.graph.layers], dtype=np.float64)

    def log_costs(self, log_radius: Any, log_sizes: Any, epsilons: Floats) -> Any:
        """The cᵢ for which the threshold is Σ cᵢσᵢ, to first order in the noise.

        `log_sizes` are typical norms of the inputs to the last layers.
        """
        costs = self._early_noise(epsilons).log_weights(log_radius) if self.early else []
        rates = self._log_last_rates(epsilons)
        costs += [size + rate for size, rate in zip(log_sizes, rates, strict=True)]
        return self.xp.stack(costs, -1)

    def rebalanced(self, shares: Floats, log_sigmas: Floats, log_distances: Floats) -> Floats:
        """A step towards the split of the threshold among layers that has the least KL.

        There, each layer's share is in proportion to the slope of its KL against ln σ.
        """
        counts = self.parameters
        slopes = counts * expit(2 * (log_distances - log_sigmas) - np.log(counts)) + 1
        moved = np.cbrt(shares * shares * slopes)
        return np.asarray(moved / moved.sum(-1, keepdims=True))

    def posterior(
        self, threshold: Floats, epsilon: Floats, log_radius: Floats, log_sizes: Floats
    ) -> NoiseChoice:
        """Noise whose loss has about this threshold, and misses an error with chance about ε.

        The search for the noise is rough. The θ are then computed from it exactly, and rounded up.
        """
        shares = self.parameters / self.parameters.sum() * np.ones_like(epsilon)[..., None]
        for step in range(9):
            if step % 4 == 0:
                epsilons = epsilon[..., None] * shares
                log_costs = self.log_costs(log_radius, log_sizes, epsilons)
            log_sigmas = np.log(threshold[..., None] * shares) - np.maximum(log_costs, -300)
            shares = self.rebalanced(shares, log_sigmas, self.log_distances)
        return self.priced(log_sigmas, epsilons, log_radius)

    def priced(self, log_sigmas: Floats, epsilons: Floats, log_radius: Floats) -> NoiseChoice:
        """The theorem's numbers for this noise, at εᵢ < ½ and a B on the price grid."""
        rates = self._log_last_rates(epsilons)
        thetas = [log_sigmas[..., self.early + i] + rate for i, rate in enumerate(rates)]
        if self.early:
            thetas.insert(0, self._early_noise(epsilons).log_shift(log_sigmas, log_radius))
        log_thetas = log_round_up(np.stack(thetas, -1))

        # The prior's deviation τ is the root mean square of the posterior's draws about W⁰.
        counts = self.parameters
        mean_squares = np.logaddexp(2 * log_sigmas, 2 * self.log_distances - np.log(counts))
        log_taus = log_round_up(mean_squares / 2)
        ratios = 2 * (log_sigmas - log_taus)
        kl = counts * (np.expm1(ratios) - ratios) + np.exp(2 * (self.log_distances - log_taus))
        # Each layer also chooses its W⁰, between zero and the reference.
        price = (log_price(log_taus) + math.log(2)).sum(-1) + log_price(log_thetas).sum(-1)
        if self.early:
            price = price + log_price(log_radius)
        else:
            log_radius = np.full_like(price, np.inf)
            log_thetas = np.insert(log_thetas, 0, -np.inf, axis=-1)
        divisor = np.prod(1 - epsilons, -1)
        return NoiseChoice(log_sigmas, log_radius, log_thetas, divisor, kl.sum(-1) / 2, price)

    def _log_last_rates(self, epsilons: Floats) -> list[Any]:
        """θ/σ for each of the last layers."""
        last, xp = self.last, self.xp
        if not last.layers:
            return []
        rates = [np.log(-ndtri(epsilons[..., -1]) * margin_lipschitz(self.graph))]
        if last.layers == 2:
            t: Any = last.lipschitz * deviations(epsilons[..., -2])
            t = t[..., None] if t.ndim else float(t)
            rates.insert(0, xp.log(xp.amax(last.drifts + last.spreads * t, -1) + _TINY))
        return rates

    def _early_noise(self, epsilons: Floats) -> Noise:
        """The early layers' noise. A dense last layer counts only by how far it moves a margin."""
        norms, xp = self.log_norms, self.xp
        if self.last.layers:
            final = xp.log(self.last.spreads.max() / margin_lipschitz(self.graph) + _TINY)
            norms = xp.concatenate([norms[:-1], final[None]])
        log_ts = list(np.moveaxis(np.log(deviations(epsilons)), -1, 0))
        return Noise(self.graph, norms, self.log_biases, log_ts[: self.early], xp)


def nats(posterior: NoiseChoice, n: Floats | float, delta: float) -> Floats:
    """KL + price + ln(2√n/δ)."""
    return np.asarray(posterior.kl + posterior.price + np.log(2 * np.sqrt(n)) - math.log(delta))


def sharpness_value(
    posterior: NoiseChoice, losses: int, passes: int, n: int, delta: float, *, parts: int = 1
) -> float:
    """The bound, from the losses counted in `passes` over all n examples, with fresh noise each.

    The count gets one of `parts` parts of its share of δ, so that several counts hold together.
    """
    ledger = Ledger(delta)
    for_count = ledger.spend("Monte Carlo", _MONTE_CARLO_SHARE, parts=parts)
    loss = monte_carlo_upper(losses, passes * n, for_count)
    true_loss = maurer_bound(
        loss, float(posterior.kl + posterior.price), n, ledger.spend("the rest")
    )
    return true_loss / float(posterior.divisor)

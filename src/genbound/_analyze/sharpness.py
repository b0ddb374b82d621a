"""`pac-bayes-sharpness`: choose the noise, then count the noisy network's losses on the sample."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import rel_entr
from torch import Tensor

from genbound._analyze.evaluated import EvaluatedModel, spaced_rows
from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._network.layers import last_rows, noisy_logits, sees_one_vector
from genbound._network.margins import batch_rows, margins
from genbound._network.network import Network
from genbound._network.ops import SLACK
from genbound.theory import _sharpness as theorem
from genbound.theory._binomial import kl_inverse, kl_inverse_estimate
from genbound.theory._profile import (
    FIXED_STEPS,
    LN10,
    LOG_TINY,
    REFERENCE,
    Bound,
    Floats,
    Profile,
    check_profile,
    guessing,
    log10_up,
    log_of,
    log_round_up,
    make_bound,
)

_ONE_DRAW = Note(
    "one-draw",
    "The Monte Carlo noise is as good as random, and no seed or model was picked for its luck "
    "with that noise.",
)
_THRESHOLDS = np.geomspace(0.002, 1.2, 14)  # These are multiples of the median positive margin.
_EPSILONS = np.array([0.003, 0.02, 0.08, 0.25])
_PROBE_ROWS, _ESTIMATE_ROWS, _SEARCH_ROWS = 16, 256, 8192
_SEARCH_NUMBERS = 2**23  # The search's rows hold at most this many numbers in the widest step.
_MOST_PASSES, _PASS_WORK = 8, 2**34  # The second counts multiplications in all passes.


class Sharpness:
    """One count of the losses, with noise that suits δ or that a stored `choice` names.

    A choice is the number of passes, a threshold, an ε, ln B, and the logarithms of the sizes of
    the last layers' inputs. It is empty, and nothing is counted, if an estimate shows that the
    bound could not beat guessing. `parts` counts share the δ for counting. The search can cost
    tightness, and only `_count` bears on soundness.
    """

    @torch.no_grad()
    def __init__(
        self,
        evaluated: EvaluatedModel,
        delta: float,
        seed: int,
        choice: Sequence[float] | None = None,
        parts: int = 1,
    ) -> None:
        self.profile = profile = evaluated.profile
        check_profile(profile)
        assert evaluated.network is not None
        self.n, self.guessing = len(profile.margins), guessing(profile.graph.classes)
        self.delta, self.parts, self.log_needed = delta, parts, math.inf
        self.choice: tuple[float, ...] = ()
        if not (profile.margins > 0).any():
            return
        self.costs, self.examples = noise_costs(evaluated.network, profile), evaluated.examples
        self.network, self.device = evaluated.network.to(evaluated.device), evaluated.device
        self.widest = max(node.size for node in self.network.nodes)
        start, estimate, self.log_needed = self._estimate()
        if choice is None and estimate < self.guessing:
            choice = self._refine(start)
        elif choice is not None and not self._is_valid(choice):
            raise InputError("The record has a choice that pac-bayes-sharpness cannot make.")
        if choice:
            self.choice, self.posterior = tuple(map(float, choice)), self._posterior(choice[1:])
            self.losses = self._count(int(choice[0]), seed)

    def bound(self, delta: float) -> Bound:
        """The bound at any δ, with no further pass. It is 1 if nothing was counted."""
        value, passes = 1.0, int(self.choice[0]) if self.choice else 0
        terms: dict[str, float | None] = {"passes": passes}
        if passes:
            chosen, counts = self.posterior, (self.losses, passes, self.n)
            value = theorem.sharpness_value(chosen, *counts, delta, parts=self.parts)
            terms |= {
                "empirical_loss": self.losses / (passes * self.n),
                "log10_kl": float(log_of(chosen.kl)) / LN10,
                "price": float(chosen.price),
                "epsilon": 1 - float(chosen.divisor),
                "input_radius": float(np.exp(chosen.log_radius)),
            }
        # The examples needed are an estimate, which must not contradict the value.
        agree = max if value >= self.guessing else min
        needed = log10_up(agree(self.log_needed, math.log(self.n)))
        assumptions = FIXED_STEPS, REFERENCE, *([_ONE_DRAW] if passes else [])
        bound = make_bound(value, delta, self.profile.graph.classes, terms, *assumptions)
        return replace(bound, log10_uncapped=None, log10_samples_needed=needed)

    def _is_valid(self, choice: Sequence[float]) -> bool:
        """Whether the theorem covers a stored choice. Every choice that it covers is paid for."""
        if len(choice) != 4 + self.costs.last.layers or max(map(abs, choice[3:])) > 700:
            return False
        passes, threshold, epsilon, log_radius = choice[:4]
        on_grid = abs(float(log_round_up(np.array(log_radius - 1e-9))) - log_radius) < 1e-12
        usable = threshold > 0 and 0 < epsilon < 0.5 and (on_grid or not self.costs.early)
        return usable and passes in range(1, _MOST_PASSES + 1)

    def _posterior(self, noise: Sequence[float]) -> theorem.NoiseChoice:
        numbers = np.array(noise)
        return self.costs.posterior(numbers[0], numbers[1], numbers[2], numbers[3:])

    def _estimate(self) -> tuple[Floats, float, float]:
        """The best point of a grid, its value and ln of the rows needed, if noise moved nothing."""
        leads, norms = self.profile.margins, self.profile.input_norms
        radii = np.zeros(1)
        if self.costs.early:
            tops = np.quantile(norms, (0.9, 0.99, 1), method="higher")
            radii = np.unique(log_round_up(log_of(tops * SLACK)))
        thresholds = np.median(leads[leads > 0]) * _THRESHOLDS
        grid = np.stack(np.meshgrid(thresholds, _EPSILONS, radii)).reshape(3, -1)
        probe = self._enter(next(self.examples.batches(_PROBE_ROWS)).x)
        posteriors = self.costs.posterior(grid[0], grid[1], grid[2], self._log_sizes(probe))

        rows = np.linspace(0, self.n - 1, min(self.n, _ESTIMATE_ROWS)).astype(int)
        too_large = log_of(norms[rows]) > posteriors.log_radius[:, None]
        q = np.maximum(((leads[rows] <= grid[0][:, None]) | too_large).mean(1), 1 / self.n)
        budgets = theorem.nats(posteriors, self.n, self.delta) / self.n
        values = kl_inverse_estimate(q, np.log(budgets)) / posteriors.divisor
        p = self.guessing * posteriors.divisor
        room = np.where(q < p, rel_entr(q, p) + rel_entr(1 - q, 1 - p), 0)
        log_needed = float((np.log(budgets * self.n) - log_of(room)).min())
        return grid[:, np.argmin(values)], float(values.min()), log_needed

    def _refine(self, start: Floats) -> tuple[float, ...]:
        """A whole choice, tuned by running the noisy network on evenly spaced rows."""
        most = min(_SEARCH_ROWS, max(256, _SEARCH_NUMBERS // self.widest))
        x, y = spaced_rows(self.examples, most, batch_rows(self.widest, self.device), self._enter)
        log_sizes = self._log_sizes(x)
        quick, x, y = self.network.to(None, torch.float32), x.float(), y.to(self.device)

        def noise(point: Floats) -> tuple[float, ...]:
            return np.exp(point[0]), np.exp(np.clip(point[1], -12, -0.8)), start[2], *log_sizes

        def value(point: Floats) -> float:
            chosen = self._posterior(noise(point))
            generator = torch.Generator(self.device).manual_seed(0)
            q = float(noisy_losses(quick, x, y, chosen, generator, rough=True).double().mean())
            budget = float(theorem.nats(chosen, self.n, self.delta)) / self.n
            return kl_inverse(q, budget) / float(chosen.divisor)

        simplex = np.log(start[:2]) + np.array([[0, 0], [-0.5, 0], [0, 0.8]])
        options: Any = {"initial_simplex": simplex, "maxfev": 30, "xatol": math.inf, "fatol": 3e-4}
        found = minimize(value, simplex[0], method="Nelder-Mead", options=options)
        work = self.n * sum(x.parameters * x.positions for x in self.profile.graph.layers)
        passes = min(max(_PASS_WORK // work, 1), _MOST_PASSES)
        return (passes, *noise(found.x)) if found.fun < self.guessing else ()

    def _count(self, passes: int, seed: int) -> int:
        """The losses in `passes` over all rows, in float64.

        The stream is keyed by the weights and the choice, so that neither can have seen it.
        """
        network, key = self.network, hashlib.sha256(f"sharpness {seed} {passes}".encode())
        for numbers in (*self.posterior, *(x.weight.cpu().numpy() for x in network.layers)):
            key.update(np.ascontiguousarray(numbers).data)
        generator = torch.Generator(self.device).manual_seed(int(key.hexdigest()[:15], 16))
        kernels = [x.weight.numel() for x in network.layers if not sees_one_vector(x)]
        rows, losses = batch_rows(max([self.widest, *kernels]), self.device), 0
        batches = track(self.examples.batches(rows), "Sharpness", -(-self.n // rows))
        for batch, start in zip(batches, range(0, self.n, rows), strict=True):
            x, y = self._enter(batch.x), torch.from_numpy(batch.y).to(self.device)
            # The profile's margins allow for the model's own rounding, and so must these.
            lowered = x.new_tensor(self.profile.margins[start : start + rows])
            allowance = (margins(network.logits(x), y) - lowered).clamp_min(0)
            for _ in range(passes):
                lost = noisy_losses(network, x, y, self.posterior, generator, allowance)
                losses += int(lost.sum())
        return losses

    def _enter(self, x: Floats) -> Tensor:
        return self.network.enter(torch.from_numpy(x).to(self.device, torch.float64))

    def _log_sizes(self, entered: Tensor) -> Floats:
        """Typical norms of the inputs to the last layers."""
        sizes = noisy_logits(self.network, entered, [None] * len(self.network.layers))[1]
        means = [float(sizes[i].mean()) for i in range(-self.costs.last.layers, 0)]
        return np.maximum(log_of(means), LOG_TINY)


def noise_costs(network: Network, profile: Profile) -> theorem.NoiseCosts:
    """Each layer is measured from zero or from the reference, whichever is nearer."""
    ending = theorem.LastLayers()
    if last := last_rows(network, profile.graph):
        ending = theorem.dense_last_layers(last[0].numpy(), last[1], np)
    norms = [
        (norm.spectral, norm.bias, min(norm.distance, float(layer.parameter_norm()) * SLACK))
        for layer, norm in zip(network.layers, profile.norms, strict=True)
    ]
    logs = log_of(norms).T
    return theorem.NoiseCosts(profile.graph, ending, *np.where(logs == -np.inf, LOG_TINY, logs))


def noisy_losses(
    network: Network,
    entered: Tensor,
    y: Tensor,
    posterior: theorem.NoiseChoice,
    generator: torch.Generator,
    allowance: Tensor | float = 0.0,
    rough: bool = False,
) -> Tensor:
    """Whether each row is a loss under its own draw, with its margin lowered by `allowance`.

    `rough` leaves out the noise that is slow to draw.
    """
    sigmas = [
        None if rough and not sees_one_vector(layer) else sigma
        for layer, sigma in zip(network.layers, np.exp(posterior.log_sigmas).tolist(), strict=True)
    ]
    logits, sizes = noisy_logits(network, entered, sigmas, generator)
    threshold, *rates = np.exp(posterior.log_thetas).tolist()
    for rate, size in zip(reversed(rates), reversed(sizes), strict=False):
        threshold = threshold + rate * size
    rounding = allowance + (SLACK - 1) * logits.abs().amax(1)
    losses: Tensor = ~(margins(logits, y) > threshold + rounding)  # NaN is a loss.
    if posterior.log_radius < math.inf:
        norms = torch.linalg.vector_norm(entered.flatten(1), dim=1) * SLACK
        losses |= ~(norms.log() <= float(posterior.log_radius))
    return losses

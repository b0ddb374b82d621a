"""`pac-bayes-sharpness`: choose the noise, then count the noisy network's losses on the sample."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import rel_entr
from torch import Tensor

from genbound._analyze.subject import Applied, Subject
from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._network.layers import last_rows, noisy_logits, sees_one_vector
from genbound._network.margins import batch_rows, margins
from genbound._network.network import Network
from genbound._network.ops import SLACK
from genbound.theory._binomial import kl_inverse, kl_inverse_estimate
from genbound.theory._margins import Floats, log_of, log_round_up
from genbound.theory._profile import Bound, Profile
from genbound.theory._sharpness import (
    LastLayers,
    NoiseChoice,
    NoiseCosts,
    dense_last_layers,
    nats,
    sharpness_value,
)
from genbound.theory._summary import (
    FIXED_STEPS,
    LN10,
    LOG_TINY,
    REFERENCE,
    check_finite,
    check_profile,
    guessing,
    make_bound,
)

_ONE_DRAW = Note(
    "one-draw",
    "The Monte Carlo noise is as good as random, and no seed or model was picked for its luck "
    "with that noise.",
)
_THRESHOLDS = np.geomspace(0.002, 1.2, 14)  # Over the median positive margin.
_EPSILONS = np.array([0.003, 0.02, 0.08, 0.25])
_PROBE_ROWS, _ESTIMATE_ROWS, _SEARCH_ROWS = 16, 256, 8192
_SEARCH_NUMBERS = 2**23  # The most that the search's rows hold, in the widest step.
_MOST_PASSES, _PASS_WORK = 8, 2**34  # The second counts multiplications in all passes.


@dataclass(frozen=True)
class _Measured:
    """What was counted. It gives the bound at any δ, with no further pass."""

    n: int
    classes: int
    log_needed: float
    posterior: NoiseChoice | None = None
    """`None` where an estimate showed that counting could not beat guessing."""
    losses: int = 0
    passes: int = 0
    choice: tuple[float, ...] = ()
    """The passes, and the arguments that `posterior` was made from."""

    def bound(self, delta: float, parts: int) -> Bound:
        """The bound at δ, if `parts` counts share the δ for counting. It is 1 with no count."""
        value, chosen = 1.0, self.posterior
        terms: dict[str, float | None] = {"passes": self.passes}
        if chosen is not None:
            value = sharpness_value(chosen, self.losses, self.passes, self.n, delta, parts=parts)
            terms |= {
                "empirical_loss": self.losses / (self.passes * self.n),
                "log10_kl": float(log_of(chosen.kl)) / LN10,
                "price": float(chosen.price),
                "epsilon": 1 - float(chosen.divisor),
                "input_radius": float(np.exp(chosen.log_radius)),
            }
        agree = max if value >= guessing(self.classes) else min  # The number needed is an estimate.
        return make_bound(
            value,
            delta,
            self.classes,
            log_uncapped=None,
            log_needed=agree(self.log_needed, math.log(self.n)),
            terms=terms,
            assumptions=(FIXED_STEPS, REFERENCE, *((_ONE_DRAW,) if self.passes else ())),
        )


def sharpness_theorem(
    subject: Subject, delta: float, seed: int, choice: Sequence[float] | None = None, parts: int = 1
) -> Applied:
    """The bound at any δ, from one count with noise that suits this δ or that `choice` names."""
    measured = _measure(subject, delta, seed, choice)
    return Applied(lambda share: measured.bound(share, parts), measured.choice)


@torch.no_grad()
def _measure(
    subject: Subject, delta: float, seed: int, choice: Sequence[float] | None
) -> _Measured:
    """Choose the noise, and count its losses unless the bound could not beat guessing."""
    profile = subject.profile
    check_profile(profile, delta, None)
    check_finite(profile)
    n, classes = len(profile.margins), profile.graph.classes
    if not (profile.margins > 0).any():
        return _Measured(n, classes, math.inf)
    search = _Search(subject, delta)
    start, estimate, log_needed = search.estimate()
    if choice is None:
        if estimate < guessing(classes):
            choice, estimate = search.refine(start)
        if choice is None or not estimate < guessing(classes):
            return _Measured(n, classes, log_needed)
        work = n * sum(layer.parameters * layer.positions for layer in profile.graph.layers)
        choice = (min(max(_PASS_WORK // work, 1), _MOST_PASSES), *choice)
    elif not _is_valid(choice, search.costs):
        raise InputError("The record's choice for pac-bayes-sharpness is none that can be made.")
    passes, posterior = int(choice[0]), _posterior(search.costs, choice[1:])
    losses = search.count(posterior, passes, seed)
    return _Measured(n, classes, log_needed, posterior, losses, passes, tuple(map(float, choice)))


def _posterior(costs: NoiseCosts, choice: Sequence[float]) -> NoiseChoice:
    """The noise for a threshold, an ε, ln B and the sizes of the last layers' inputs."""
    numbers = np.array(choice)
    return costs.posterior(numbers[0], numbers[1], numbers[2], numbers[3:])


def _is_valid(choice: Sequence[float], costs: NoiseCosts) -> bool:
    """Whether the theorem covers a stored choice. Every choice that it covers is paid for."""
    if len(choice) != 4 + costs.last.layers or max(map(abs, choice[3:])) > 700:
        return False
    passes, threshold, epsilon, log_radius = choice[:4]
    on_grid = abs(float(log_round_up(np.array(log_radius - 1e-9))) - log_radius) < 1e-12
    usable = threshold > 0 and 0 < epsilon < 0.5 and (on_grid or not costs.early)
    return usable and passes in range(1, _MOST_PASSES + 1)


def noise_costs(network: Network, profile: Profile) -> NoiseCosts:
    """Each layer is measured from zero or from the reference, whichever is nearer."""
    last = last_rows(network, profile.graph)
    ending = LastLayers() if last is None else dense_last_layers(last[0].numpy(), last[1], np)
    norms = [
        (norm.spectral, norm.bias, min(norm.distance, float(layer.parameter_norm()) * SLACK))
        for layer, norm in zip(network.layers, profile.norms, strict=True)
    ]
    logs = log_of(norms).T
    return NoiseCosts(profile.graph, ending, *np.where(logs == -np.inf, LOG_TINY, logs))


def noisy_losses(
    network: Network,
    entered: Tensor,
    y: Tensor,
    posterior: NoiseChoice,
    generator: torch.Generator,
    *,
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


class _Search:
    """A choice is a threshold, an ε and ln B. Only `count` bears on soundness."""

    def __init__(self, subject: Subject, delta: float) -> None:
        network, profile, device = subject.network, subject.profile, subject.device
        assert network is not None
        self.costs = noise_costs(network, profile)
        self.network, self.examples, self.device = network.to(device), subject.examples, device
        self.profile, self.delta, self.n = profile, delta, len(profile.margins)
        self.widest = max(node.size for node in network.nodes)
        probe = self._enter(next(self._batches(_PROBE_ROWS))[0])
        self.log_sizes = self._log_sizes(probe)

    def estimate(self) -> tuple[Floats, float, float]:
        """The best choice, its value and ln of the examples needed, if noise changed no margin."""
        places = np.linspace(0, self.n - 1, min(self.n, _ESTIMATE_ROWS)).astype(int)
        leads, norms = self.profile.margins[places], self.profile.input_norms[places]
        radii = np.zeros(1)
        if self.costs.early:
            tops = np.quantile(self.profile.input_norms, (0.9, 0.99, 1), method="higher")
            radii = np.unique(log_round_up(log_of(tops * SLACK)))
        typical = np.median(self.profile.margins[self.profile.margins > 0])
        choices = np.stack(np.meshgrid(typical * _THRESHOLDS, _EPSILONS, radii)).reshape(3, -1)
        posteriors = self.costs.posterior(choices[0], choices[1], choices[2], self.log_sizes)

        lost = (leads <= choices[0][:, None]) | (log_of(norms) > posteriors.log_radius[:, None])
        q = np.maximum(lost.mean(1), 1 / self.n)
        budgets = nats(posteriors, self.n, self.delta) / self.n
        values = kl_inverse_estimate(q, np.log(budgets)) / posteriors.divisor
        p = guessing(self.profile.graph.classes) * posteriors.divisor
        room = np.where(q < p, rel_entr(q, p) + rel_entr(1 - q, 1 - p), 0)
        log_needed = float((np.log(budgets * self.n) - log_of(room)).min())
        return choices[:, np.argmin(values)], float(values.min()), log_needed

    def refine(self, start: Floats) -> tuple[tuple[float, ...], float]:
        """Improve a choice by running the noisy network on evenly spaced rows."""
        x, y = self._spaced_rows(min(_SEARCH_ROWS, max(256, _SEARCH_NUMBERS // self.widest)))
        self.log_sizes = self._log_sizes(x)
        quick, x = self.network.to(None, torch.float32), x.float()

        def choice(point: Floats) -> tuple[float, ...]:
            threshold, epsilon = np.exp(point[0]), np.exp(np.clip(point[1], -12, -0.8))
            return threshold, epsilon, start[2], *self.log_sizes

        def value(point: Floats) -> float:
            chosen = _posterior(self.costs, choice(point))
            noise = torch.Generator(self.device).manual_seed(0)
            q = float(noisy_losses(quick, x, y, chosen, noise, rough=True).double().mean())
            budget = float(nats(chosen, self.n, self.delta)) / self.n
            return kl_inverse(q, budget) / float(chosen.divisor)

        simplex = np.log(start[:2]) + np.array([[0, 0], [-0.5, 0], [0, 0.8]])
        options: Any = {"initial_simplex": simplex, "maxfev": 30, "xatol": math.inf, "fatol": 3e-4}
        found = minimize(value, simplex[0], method="Nelder-Mead", options=options)
        return choice(found.x), float(found.fun)

    def count(self, posterior: NoiseChoice, passes: int, seed: int) -> int:
        """The losses in `passes` over all rows, in float64.

        The stream is keyed by the weights and the choice, so that neither can have seen it.
        """
        key = hashlib.sha256(f"sharpness {seed} {passes}".encode())
        for numbers in (*posterior, *(layer.weight.cpu().numpy() for layer in self.network.layers)):
            key.update(np.ascontiguousarray(numbers).data)
        generator = torch.Generator(self.device).manual_seed(int(key.hexdigest()[:15], 16))
        kernels = [x.weight.numel() for x in self.network.layers if not sees_one_vector(x)]
        rows = batch_rows(max([self.widest, *kernels]), self.device)
        losses = seen = 0
        for x, y in track(self._batches(rows), "Sharpness", -(-self.n // rows)):
            entered = self._enter(x)
            # The profile's margins allow for the model's own rounding, and so must these.
            lowered = entered.new_tensor(self.profile.margins[seen : seen + len(x)])
            allowance = (margins(self.network.logits(entered), y) - lowered).clamp_min(0)
            for _ in range(passes):
                lost = noisy_losses(
                    self.network, entered, y, posterior, generator, allowance=allowance
                )
                losses += int(lost.sum())
            seen += len(x)
        return losses

    def _batches(self, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in self.examples.batches(rows):
            yield torch.from_numpy(batch.x), torch.from_numpy(batch.y).to(self.device)

    def _enter(self, x: Tensor) -> Tensor:
        return self.network.enter(x.to(self.device, torch.float64))

    def _log_sizes(self, entered: Tensor) -> Floats:
        """Typical norms of the inputs to the last layers."""
        sizes = noisy_logits(self.network, entered, [None] * len(self.network.layers))[1]
        means = [float(sizes[i].mean()) for i in range(-self.costs.last.layers, 0)]
        return np.maximum(log_of(means), LOG_TINY)

    def _spaced_rows(self, most: int) -> tuple[Tensor, Tensor]:
        stride, seen, inputs, labels = -(-self.n // most), 0, [], []
        for x, y in self._batches(batch_rows(self.widest, self.device)):
            picked = slice(-seen % stride, None, stride)
            if len(y[picked]):
                inputs.append(self._enter(x[picked].clone()))
                labels.append(y[picked])
            seen += len(x)
        return torch.cat(inputs), torch.cat(labels)

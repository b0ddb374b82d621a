"""A bound as the training loss."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from genbound._base.errors import InputError, check_choice, check_count, check_positive
from genbound._network.layers import head_difference, last_rows, noisy_logits
from genbound._network.margins import class_logits, margins
from genbound._network.network import Network
from genbound._train.regularizers import LiveNetwork, check_logits, logs
from genbound.theory import NotApplicable, _complexity
from genbound.theory._binomial import kl_inverse
from genbound.theory._complexity import has_bias
from genbound.theory._sharpness import SHARPNESS, LastLayers, NoiseCosts, dense_last_layers

_NOISY_EPSILON = 0.1  # The chance that the loss misses an error.
_THRESHOLD = 0.1  # The margin to reach, over a typical input's norm.
_NOISY_STEEPNESS = 6.0
_MEMORY = 0.98  # Of the running mean of the noisy loss.


class SharpnessLoss:
    """Holds the loss's threshold fixed, so that the weights set the noise that they must bear."""

    def __init__(self, live: LiveNetwork, n: int) -> None:
        self._live, self._n = live, n
        layers = len(live.graph.layers)
        self._shares = np.full(layers, 1 / layers)
        self._threshold, self._mean_loss = 0.0, 0.5

    def __call__(
        self, network: Network, entered: Tensor, logits: Tensor, y: Tensor, warm: float
    ) -> Tensor:
        """An estimate of the bound. Its gradient grows out of cross-entropy's as `warm` nears 1."""
        if not self._threshold:
            self._threshold = _THRESHOLD * (float(entered.flatten(1).norm(dim=1).mean()) or 1.0)
        shares = self._shares
        ending, log_sigmas, kl = self._noise(network, entered, self._threshold)
        early = len(shares) - ending.layers
        # The real effect of the early layers' noise is far below its worst case, and is left out.
        noisy, sizes = noisy_logits(network, entered, [None] * early + [*log_sigmas[early:].exp()])
        leads = margins(noisy, y) / self._threshold - shares[:early].sum()
        for i in range(-ending.layers, 0):
            leads = leads - sizes[i] / sizes[i].mean().clamp_min(1e-12) * shares[i]
        loss, budget = torch.sigmoid(-_NOISY_STEEPNESS * leads).mean(), kl / self._n
        if not (loss + budget).isfinite():
            return loss + budget
        if torch.is_grad_enabled():
            self._mean_loss += (1 - _MEMORY) * (loss.item() - self._mean_loss)

        smooth = functional.cross_entropy(2 * logits / self._threshold, y) / 2
        slope = torch.lerp(smooth, loss + budget / self._exchange_rate(budget.item()), warm)
        estimate = kl_inverse(loss.item(), budget.item()) / (1 - _NOISY_EPSILON)
        return slope - slope.detach() + estimate

    def log_complexity(self, network: Network, entered: Tensor) -> Tensor:
        """ln √(KL/2), for the noise that a margin of 1 can bear."""
        return logs(self._noise(network, entered, 0.5)[2] / 2) / 2

    def _exchange_rate(self, budget: float) -> float:
        """How much of c weighs as much as a unit of q in kl⁻¹(q, c), where training now stands."""
        q = min(max(self._mean_loss, 1e-3), 0.9)
        p = min(kl_inverse(q, budget), 0.99)
        return max(math.log(p * (1 - q) / (q * (1 - p))), 0.5)

    def _noise(
        self, network: Network, entered: Tensor, threshold: float
    ) -> tuple[LastLayers, Tensor, Tensor]:
        """The ending, each ln σᵢ that fills its layer's share of the threshold, and their KL."""
        live = self._live
        layers, last = live.layers(network), last_rows(network, live.graph)
        ending = LastLayers() if last is None else dense_last_layers(*last, torch)
        distances = logs([move.parameter_norm() for move in live.moves(layers)])
        norms = biases = radius = None
        if len(layers) > ending.layers:
            norms = logs(live.norm_estimates(layers, passes=2))
            biases = logs([layer.bias_norm() for layer in layers])
            radius = logs(entered.flatten(1).norm(dim=1).max())
        tolerance = NoiseCosts(live.graph, ending, norms, biases, distances, torch)
        sizes = noisy_logits(network, entered, [None] * len(layers))[1]
        typical = [logs(sizes[i].mean()) for i in range(-ending.layers, 0)]
        costs = tolerance.log_costs(radius, typical, _NOISY_EPSILON * self._shares)
        log_sigmas = costs.new_tensor(np.log(threshold * self._shares)) - costs
        counts = costs.new_tensor(tolerance.parameters)
        kl = counts @ functional.softplus(2 * (distances - log_sigmas) - counts.log()) / 2
        if torch.is_grad_enabled() and kl.isfinite():
            numbers = (values.detach().cpu().numpy() for values in (log_sigmas, distances))
            self._shares = tolerance.rebalanced(self._shares, *numbers)
        return ending, log_sigmas, kl


BOUNDS = ("frobenius", "pac-bayes-margin", "covering", SHARPNESS)

_STEEPNESS = 16.0
_EPSILON = 0.05  # The chance of failure that `pac-bayes-margin` allows its noise.


class BoundLoss:
    """A smooth stand-in for a norm bound, to minimise: `loss = criterion(x, y)`.

    It is the margin loss at γ = 1 plus the theorem's complexity term, from estimated norms and
    without the confidence term; for `pac-bayes-sharpness` it is the bound's estimate on the batch,
    with noise from torch's generator. It proves nothing itself: `analyze` confirms the result.

    Where no useful network has a bound below 1, the minimum is a constant network. Give a
    `strength` then: the loss becomes cross-entropy + `strength` · ln(complexity term).

    Args:
        model: The module being trained. Each call runs it on the batch.
        input_shape: The shape of one example, without the batch axis.
        n: The number of training examples.
        bound: `"pac-bayes-sharpness"`, `"frobenius"` (two classes), `"pac-bayes-margin"` or
            `"covering"`.
        init: A copy of the model before training, if `analyze` will be given it too.
        strength: Trades the complexity against cross-entropy. About 0.01 to 0.3.
        warmup: Training steps over which the loss changes from plain cross-entropy into the above.
            The margin loss is flat on errors, and would otherwise give up on whole classes.
    """

    def __init__(
        self,
        model: nn.Module,
        input_shape: Sequence[int],
        n: int,
        *,
        bound: str = "frobenius",
        init: nn.Module | None = None,
        strength: float | None = None,
        warmup: int = 500,
    ) -> None:
        self._bound = check_choice("bound", bound, BOUNDS)
        self._log_root_n = math.log(check_count("n", n, 1, 10**15)) / 2
        self._warmup = check_count("warmup", warmup, 0, 10**15)
        self._strength = None if strength is None else check_positive("strength", strength, True)
        self._model, self._live, self._steps = model, LiveNetwork(model, input_shape, init), 0
        self._sharpness = SharpnessLoss(self._live, n) if bound == SHARPNESS else None
        with self._live.up_to_date(), torch.no_grad():
            check_logits(self._live.network())
        if bound == "frobenius":
            try:
                self._log_constant = math.log(_complexity.frobenius_constant(self._live.graph))
            except NotApplicable as error:
                raise InputError(
                    f"frobenius does not apply: {error}. Choose {SHARPNESS} or covering."
                ) from None

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The loss on a batch of inputs and their output indices."""
        outputs = self._model(x)
        self._steps += torch.is_grad_enabled()
        warm = min(1.0, self._steps / self._warmup) if self._warmup else 1.0
        with self._live.up_to_date():
            logits, y, network = class_logits(outputs.float()), y.long(), self._live.network()
            with torch.no_grad():
                entered = network.enter(x.float())
                sizes = torch.linalg.vector_norm(entered.flatten(1), dim=1)
            if self._sharpness is None:
                log_term = self._log_complexity(network, sizes) - self._log_root_n
            elif self._strength is None:
                return self._sharpness(network, entered, logits, y, warm)
            else:
                log_term = self._sharpness.log_complexity(network, entered) - self._log_root_n
            if self._strength is not None:
                return functional.cross_entropy(logits, y) + warm * self._strength * log_term
            if self._bound == "frobenius":  # Its margins are over each example's own norm.
                sizes = (sizes.square() + has_bias(self._live.graph)).sqrt()
                logits = logits / sizes.clamp_min(1e-6)[:, None]
            bound = self._margin_loss(margins(logits, y)) + self._excess(log_term)
            return torch.lerp(functional.cross_entropy(4 * logits, y) / 4, bound, warm)

    def _margin_loss(self, leads: Tensor) -> Tensor:
        if self._bound == "pac-bayes-margin":
            return torch.sigmoid(_STEEPNESS * (1 - leads)).mean()
        ramp = functional.softplus(1 - leads, _STEEPNESS)
        return (ramp - functional.softplus(-leads, _STEEPNESS)).mean()

    def _excess(self, log_term: Tensor) -> Tensor:
        """What the theorem adds to the margin loss, continued as a logarithm far above 1."""
        term = log_term.clamp(max=5).exp() * (1 + functional.relu(log_term - 5))
        if self._bound != "covering":
            return term
        links = torch.arange(1, 20, device=term.device)
        return (torch.exp(-links) + links * term).min()

    def _log_complexity(self, network: Network, sizes: Tensor) -> Tensor:
        """ln of what 1/√n multiplies, for inputs with these norms."""
        live, graph = self._live, self._live.graph
        layers = live.layers(network)
        biases = logs([layer.bias_norm() for layer in layers])
        if self._bound == "frobenius":
            difference = head_difference(network)
            head = None if difference is None else logs(difference)
            frobenius = logs([layer.frobenius() for layer in layers])
            product: Tensor = _complexity.log_frobenius_product(
                graph, frobenius, biases, head, torch
            )
            return product + self._log_constant
        norms, moves = logs(live.norm_estimates(layers, passes=2)), live.moves(layers)
        if self._bound == "covering":
            rows, typical = logs([move.row_norms() for move in moves]), sizes.square().mean().sqrt()
            term: Tensor = _complexity.log_covering_complexity(
                graph, norms, biases, rows, logs(typical), torch
            )
            return term + math.log(2 * math.sqrt(2) * math.e)
        distances = logs([move.parameter_norm() for move in moves])
        root_kl: Tensor = _complexity.log_margin_complexity(
            graph, norms, biases, distances, logs(sizes.max()), _EPSILON, torch
        )
        return root_kl - math.log(2) / 2  # Pinsker's inequality: kl⁻¹(q, c) ≤ q + √(c/2).

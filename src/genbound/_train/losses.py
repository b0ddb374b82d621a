"""Losses for a user's own loop: a smoothed bound, and a loss for robustness."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from genbound._base.errors import InputError, check_choice, check_count, check_positive
from genbound._models.torch.zoo import shift_kernel
from genbound._network.layers import head_difference, last_rows, noisy_logits
from genbound._network.margins import class_logits, margins
from genbound._network.network import Network
from genbound._train.loop import Settings, are_photographs, augment, fit, mirror_keeps_class
from genbound._train.regularizers import LiveNetwork, logs
from genbound.theory import NotApplicable, _complexity
from genbound.theory._binomial import kl_inverse
from genbound.theory._complexity import has_bias, log_lipschitz
from genbound.theory._sharpness import SHARPNESS, LastLayers, NoiseCosts, dense_last_layers

_NOISY_EPSILON = 0.1  # The chance that the loss misses an error.
_THRESHOLD = 0.1  # The margin to reach, over a typical input's norm.
_NOISY_STEEPNESS = 6.0
_MEMORY = 0.98  # The decay of the running mean of the noisy loss.


class SharpnessLoss:
    """`BoundLoss` for sharpness. The margin is fixed, and the weights then decide the noise."""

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
        """The rise in c that raises kl⁻¹(q, c) as much as a rise of 1 in q does, at present."""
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


class _NormLoss:
    """A loss that reads the model's present layers, and changes over the first `warmup` steps."""

    def __init__(self, model: nn.Module, input_shape: Any, warmup: int, init: Any = None) -> None:
        self._warmup = check_count("warmup", warmup, 0, 10**15)
        self._model, self._live, self._steps = model, LiveNetwork(model, input_shape, init), 0
        with self._live.up_to_date(), torch.no_grad():
            self._check(self._live.network())

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The loss on a batch of inputs and their output indices."""
        logits = class_logits(self._model(x).float())
        self._steps += torch.is_grad_enabled()
        warm = min(1.0, self._steps / self._warmup) if self._warmup else 1.0
        with self._live.up_to_date():
            return self._loss(self._live.network(), x.float(), logits, y.long(), warm)

    def _loss(self, network: Network, x: Tensor, logits: Tensor, y: Tensor, warm: float) -> Tensor:
        raise NotImplementedError

    def _check(self, network: Network) -> None:
        """Refuse a model whose outputs do not differ from one another as its logits do."""
        logits = torch.linspace(1, 2, network.nodes[-1].size)[None]
        outputs = network.ending.function(logits) if network.ending else logits
        if not torch.allclose(class_logits(outputs).diff(), class_logits(logits).diff(), atol=1e-4):
            raise InputError(
                "The model ends in a softmax or sigmoid, which hides its margins. Return the "
                "logits while training."
            )


class BoundLoss(_NormLoss):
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
        self._strength = None if strength is None else check_positive("strength", strength, True)
        super().__init__(model, input_shape, warmup, init)
        self._sharpness = SharpnessLoss(self._live, n) if bound == SHARPNESS else None
        if bound == "frobenius":
            try:
                self._log_constant = math.log(_complexity.frobenius_constant(self._live.graph))
            except NotApplicable as error:
                raise InputError(
                    f"frobenius does not apply: {error}. Choose {SHARPNESS} or covering."
                ) from None

    def _loss(self, network: Network, x: Tensor, logits: Tensor, y: Tensor, warm: float) -> Tensor:
        with torch.no_grad():
            entered = network.enter(x)
            sizes = torch.linalg.vector_norm(entered.flatten(1), dim=1)
        if self._sharpness is None:
            log_term = self._log_complexity(network, sizes) - self._log_root_n
        elif self._strength is None:
            return self._sharpness(network, entered, logits, y, warm)
        else:
            log_term = self._sharpness.log_complexity(network, entered) - self._log_root_n
        if self._strength is not None:
            return functional.cross_entropy(logits, y) + warm * self._strength * log_term
        if self._bound == "frobenius":  # Its margins are divided by each example's own norm.
            sizes = (sizes.square() + has_bias(self._live.graph)).sqrt()
            logits = logits / sizes.clamp_min(1e-6)[:, None]
        bound = self._smoothed_bound(margins(logits, y), log_term)
        return torch.lerp(functional.cross_entropy(4 * logits, y) / 4, bound, warm)

    def _smoothed_bound(self, leads: Tensor, log_term: Tensor) -> Tensor:
        """The margin loss plus the complexity term, which goes on as a logarithm far above 1."""
        term = log_term.clamp(max=5).exp() * (1 + functional.relu(log_term - 5))
        if self._bound == "pac-bayes-margin":
            return torch.sigmoid(_STEEPNESS * (1 - leads)).mean() + term
        if self._bound == "covering":
            links = torch.arange(1, 20, device=term.device)
            term = (torch.exp(-links) + links * term).min()
        ramp = functional.softplus(1 - leads, _STEEPNESS) - functional.softplus(-leads, _STEEPNESS)
        return ramp.mean() + term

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
            terms = _complexity.log_covering_terms(graph, norms, biases, rows, logs(typical), torch)
            constant = math.log(2 * math.sqrt(2) * math.e)
        else:  # This comes to √(KL/2), by Pinsker's inequality: kl⁻¹(q, c) ≤ q + √(c/2).
            noise = _complexity.even_noise(graph, norms, biases, _EPSILON, torch)
            distances, constant = logs([move.parameter_norm() for move in moves]), 0.0
            terms = torch.stack(noise.log_weights(logs(sizes.max()))) + distances
        combined: Tensor = _complexity.log_combined(terms, torch)
        return combined + constant


_OVERSHOOT = 1.17
"""The loss asks for a little more than the radius, so that unseen rows reach the radius too."""
_TEMPERATURE = 0.027
"""The softmax's temperature, as a share of a typical input's distance from the mean input."""
_LAST_POWER = 0.25
"""The exponent q that the generalised cross-entropy ends at."""
_SPREAD = 0.25
"""The standard deviation that inputs are scaled to in training. The learning rate suits it."""


def robust_cross_entropy(
    logits: Tensor, x: Tensor, y: Tensor, rows: Tensor, radius: float, progress: float
) -> Tensor:
    """Cross-entropy on how far each row's certified distance to each class falls short of `radius`.

    The distance between two of the `rows` is the Lipschitz constant of the difference of their
    logits. As `progress` goes from 0 to 1, the loss turns into the bounded cross-entropy of Zhang
    and Sabuncu (2018), which spends less effort on rows that are out of reach.
    """
    logits, label = class_logits(logits), y[:, None]
    constants = torch.cdist(rows, rows)[y].clamp_min(1e-12).scatter(1, label, 1.0)
    distances = (logits.gather(1, label) - logits) / constants
    # The radius stands in where a batch has no spread, as one of a single row has none.
    spread = float(x.detach().var(0, correction=0).sum().sqrt()) or radius or 1.0
    shortfalls = (_OVERSHOOT * radius - distances).scatter(1, label, 0.0)
    losses = functional.cross_entropy(shortfalls / (_TEMPERATURE * spread), y, reduction="none")
    power = _LAST_POWER * progress
    return (-torch.expm1(-power * losses) / power if power else losses).mean()


class RobustLoss(_NormLoss):
    """A loss that trains for a small `robust-error[radius]`: `loss = criterion(x, y)`.

    It divides each row's margins by an estimate of their Lipschitz constants, and pushes the
    resulting distances past `radius`. It proves nothing itself: `holdout` does.

    Args:
        model: The module being trained. It must have a Lipschitz bound and end in a dense layer.
        input_shape: The shape of one example, without the batch axis.
        radius: An ℓ₂ distance between inputs, as the module takes them.
        warmup: The number of steps over which the loss comes to give less weight to rows that are
            far from being certified. The length of the whole run is a good choice.

    Examples:
        >>> model = nn.Linear(1, 2, bias=False)
        >>> _ = model.weight.data.copy_(torch.tensor([[-1.0], [1.0]]))
        >>> x, y = torch.tensor([[1.5], [-1.5]]), torch.tensor([1, 0])
        >>> bool(RobustLoss(model, (1,), 1.0)(x, y) < RobustLoss(model, (1,), 2.0)(x, y))
        True
    """

    def __init__(
        self, model: nn.Module, input_shape: Sequence[int], radius: float, *, warmup: int = 500
    ) -> None:
        self._radius = check_positive("radius", radius)
        super().__init__(model, input_shape, warmup)

    def _check(self, network: Network) -> None:
        super()._check(network)
        if network.stages:
            raise InputError(
                "The model normalises each example first, and that step has no Lipschitz constant. "
                "Take it out of the model."
            )
        if last_rows(network, self._live.graph) is None:
            raise InputError("Training for a radius needs a model that ends in a dense layer.")

    def _loss(self, network: Network, x: Tensor, logits: Tensor, y: Tensor, warm: float) -> Tensor:
        live, head = self._live, last_rows(network, self._live.graph)
        assert head is not None
        log_norms = logs(live.norm_estimates(live.layers(network), passes=2))
        before_head = log_lipschitz(live.graph, functional.pad(log_norms[:-1], (0, 1)), torch)
        return robust_cross_entropy(logits, x, y, head[0] * before_head.exp(), self._radius, warm)


def fit_orthogonal(
    network: nn.Module, x: Tensor, y: Tensor, radius: float, settings: Settings, **options: Any
) -> list[float]:
    """Train one of the zoo's orthogonal networks in place by `fit`, which gets the `options`.

    Its layers stay plain ones, and get their new weights at the end. Photographs are shifted and
    mirrored at random if the network is convolutional.
    """
    # Only the biases depend on the inputs' units, so the same settings serve bytes and floats.
    unit = float(x[:: 1 + len(x) // 4096].var(0).mean().sqrt().nan_to_num()) / _SPREAD or 1.0
    parts = list(network.to(settings.device).children())
    twins: dict[Any, _Reparametrized] = {
        part: _Reparametrized(part, unit, orthogonal=part is not parts[-1])
        for part in parts
        if isinstance(part, nn.Linear | nn.Conv2d)
    }
    model = nn.Sequential(*(twins.get(part, part) for part in parts))
    head = list(twins.values())[-1]
    steps, done = settings.steps(len(x)), itertools.count(1)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        logits = model(x / unit) * unit
        return robust_cross_entropy(logits, x, y, head.weight, radius, next(done) / steps)

    if isinstance(parts[0], nn.Conv2d) and are_photographs(x):
        options["augment"] = partial(augment, mirror=mirror_keeps_class(x.cpu(), y.cpu()))
    if losses := fit(model, x, y, settings, loss=loss, **options):
        for layer, twin in twins.items():
            twin.store_in(layer)
    return losses


class _Reparametrized(nn.Module):
    """A layer in training, with a free matrix that is made orthogonal at each call.

    It subtracts the running mean of its inputs. That changes no Lipschitz constant, ends up in the
    bias, and makes training several times faster. A 3 × 3 convolution of the zoo runs as its two
    factors, a shift and a 1 × 1 convolution, which is a ninth of the work.
    """

    mean: Tensor
    shift: Tensor | None

    def __init__(self, layer: nn.Linear | nn.Conv2d, unit: float, *, orthogonal: bool) -> None:
        super().__init__()
        weight, self.unit, self.orthogonal = layer.weight.detach(), unit, orthogonal
        self.convolution, shift = None, None
        if weight.shape[2:] == (3, 3):
            shift = shift_kernel(weight.shape[1]).to(weight)
            weight = weight.sum((2, 3), keepdim=True)
        if isinstance(layer, nn.Conv2d):
            padding = layer.padding if shift is None else 0
            self.convolution = partial(functional.conv2d, stride=layer.stride, padding=padding)
        self.shape = weight.shape
        self.weight = nn.Parameter(weight.flatten(1).clone())
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach() / unit)
        self.register_buffer("shift", shift)
        self.register_buffer("mean", weight.new_zeros(weight.shape[1]))
        self.batches = 0

    def forward(self, x: Tensor) -> Tensor:
        if self.shift is not None:
            x = functional.conv2d(x, self.shift, padding=1, groups=len(self.shift))
        self.batches += 1
        mean = x.detach().mean([0, *range(2, x.ndim)])
        self.mean.lerp_(mean, max(0.1, 1 / self.batches))
        return (self.convolution or functional.linear)(x, *self._weights(self.weight))

    @torch.no_grad()
    def store_in(self, layer: nn.Linear | nn.Conv2d) -> None:
        """Give the plain layer the weights that make it compute the same, in the data's units."""
        weight, bias = self._weights(self.weight.double())
        layer.weight.copy_(weight if self.shift is None else weight * self.shift[:, 0])
        if layer.bias is not None and bias is not None:
            layer.bias.copy_(bias * self.unit)

    def _weights(self, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = (orthogonalize(matrix) if self.orthogonal else matrix).reshape(self.shape)
        if self.bias is None:
            return weight, None
        per_channel = weight.reshape(*self.shape[:2], -1).sum(2)
        return weight, self.bias - per_channel @ self.mean.to(weight)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The rows made orthonormal by Gram–Schmidt, or the columns if those are fewer."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    result: Tensor = _OrthonormalRows.apply(matrix)  # type: ignore[no-untyped-call]
    return result


class _OrthonormalRows(torch.autograd.Function):
    """Q = L⁻¹W for the Cholesky factor L of WWᵀ (Hu, Leino, Wang and Fredrikson 2024).

    The gradient in closed form takes three matrix products, which is quicker than autograd's.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(matrix @ matrix.T).L
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        rows: Tensor = inverse @ matrix
        ctx.save_for_backward(inverse, rows)
        return rows

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (inverse, rows), (gradient,) = ctx.saved_tensors, gradients
        along = gradient @ rows.T
        result: Tensor = inverse.T @ (gradient - (along.tril() + along.tril(-1).T) @ rows)
        return result

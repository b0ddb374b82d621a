"""The quantities that measures are made of, each computed once and only if it is asked for.

They come from a model's graph or, if it has none, from the module itself. A quantity that has no
value for a model raises `NotApplicable` with the reason.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from torch import Tensor, nn

from genbound._analyze.evaluated import EvaluatedModel, some_rows
from genbound._analyze.operator_norms import own_margins, score_margins
from genbound._base.errors import InputError, argument, check_count, check_positive
from genbound._models.model import select
from genbound._models.torch.module import Arguments, TorchModule
from genbound._network.dense_norm import dense_norm
from genbound._network.found_layers import NO_LAYERS, FoundLayers, find_layers
from genbound._network.margins import batch_rows, margins
from genbound._network.network import Network, evaluate, rewrite
from genbound._network.ops import Activation, Affine, Conv, Diagonal
from genbound.theory._profile import Floats, NotApplicable

FLOOR = 1e-3
"""ε: the noise that a weight of zero still gets, where noise follows magnitude."""
_RISE = 0.1
"""The flatness measures seek the noise that raises the training error by this much."""
_DOUBLINGS = 24
_ASCENT_STEPS = 20
_LEAST_EIGENVALUES = 20
_LEAST_TAIL = 5
_MOST_CUTS = 2000


@dataclass(frozen=True, kw_only=True)
class FlatnessSettings:
    """The settings of the flatness measures and of sharpness."""

    radius: float = 0.25
    examples: int = 2000
    draws: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        check_positive("radius", self.radius)
        check_count("examples", self.examples, 1, 10**9)
        check_count("draws", self.draws, 1, 10_000)
        check_count("seed", self.seed, 0, 2**64 - 1)


@dataclass
class Weights:
    """Layers with their norms. Each array has an entry for each use of a layer."""

    layers: Sequence[Affine]
    evaluated: EvaluatedModel | None = None
    """The model that already has these layers' operator norms, if there is one."""

    @cached_property
    def frobenius(self) -> Floats:
        """‖W‖_F, of the kernel for a convolution."""
        return np.array([float(layer.weight.norm()) for layer in self.layers])

    @cached_property
    def spectral(self) -> Floats:
        """‖W‖₂."""
        if self.evaluated is not None:
            return np.array([layer.norm_upper for layer in self.evaluated.layers])
        return np.array([layer.norm().upper for layer in self.layers])

    @cached_property
    def reshaped(self) -> Floats:
        """`spectral`, with each kernel taken as a matrix of one row for each output channel."""
        norms = self.spectral.copy()
        for use, layer in enumerate(self.layers):
            if isinstance(layer, Conv):
                norms[use] = dense_norm(layer.weight.flatten(1)).upper
        return norms


class MeasuredModel:
    """A model's float64 layers, its n training rows and perhaps its initialisation.

    A subclass adds `w`, `offset`, `logits`, `data` and `landscape`.
    """

    w: Tensor
    """All the parameters as one vector."""
    offset: Tensor
    """w − w⁰, where w⁰ is zero if there is no initialisation."""
    logits: Callable[..., Tensor]
    """The model as a differentiable function of a vector of parameters and a batch."""
    data: Callable[..., tuple[Any, Tensor]]
    """Returns all the training inputs as `logits` takes them, and their output indices."""

    def __init__(
        self,
        evaluated: EvaluatedModel,
        options: FlatnessSettings,
        layers: Sequence[Affine],
        reference: Sequence[Affine | None],
    ) -> None:
        assert evaluated.data.train is not None
        self.evaluated, self.options, self.train = evaluated, options, evaluated.data.train
        self.layers, self._reference = layers, reference
        self.trained = Weights(layers, None if evaluated.network is None else evaluated)
        self.first_uses = [
            next(i for i, earlier in enumerate(layers) if i == use or _shared(earlier, layer))
            for use, layer in enumerate(layers)
        ]
        """For each use of a layer, the place of that layer's first use."""
        self.distinct = sorted(set(self.first_uses))

    @cached_property
    def margins(self) -> Floats:
        """The margin of each training row."""
        return self.graph.evaluated.profile.margins

    @cached_property
    def landscape(self) -> "Landscape":
        """The error around the weights, on the `chosen` rows."""
        raise NotImplementedError

    @property
    def graph(self) -> "MeasuredGraph":
        """This model, for a measure that needs its graph."""
        if not isinstance(self, MeasuredGraph):
            raise NotApplicable(f"it needs the whole graph ({self.evaluated.obstacle})")
        return self

    @cached_property
    def chosen(self) -> NDArray[np.bool_]:
        """A seeded choice of training rows, for the costly measures."""
        n, random = self.train.n, np.random.default_rng(self.options.seed)
        chosen = np.zeros(n, dtype=bool)
        chosen[random.choice(n, min(n, self.options.examples), replace=False)] = True
        return chosen

    @cached_property
    def margin(self) -> float:
        """γ: the tenth percentile of the training margins."""
        margin = float(np.quantile(self.margins, 0.1, method="inverted_cdf"))
        if margin <= 0:
            raise NotApplicable("a tenth or more of the training examples are wrong, so γ ≤ 0")
        return margin

    @cached_property
    def moved(self) -> Weights:
        """The layers W − W⁰."""
        self._need_init()
        return Weights([a.minus(b) for a, b in zip(self.layers, self._reference, strict=True)])

    @property
    def move(self) -> Tensor:
        """w − w⁰, for a measure that has no value without an initialisation."""
        self._need_init()
        return self.offset

    @cached_property
    def tails(self) -> dict[int, float]:
        """The tail exponent of each layer that has enough eigenvalues, by the layer's place."""
        matrices = [i for i in self.distinct if not isinstance(self.layers[i], Diagonal)]
        fits = {i: tail_exponent(eigenvalues(self.layers[i].weight)) for i in matrices}
        if not any(fits.values()):
            raise NotApplicable(f"no layer has {_LEAST_EIGENVALUES} eigenvalues to fit a tail to")
        return {i: alpha for i, alpha in fits.items() if alpha is not None}

    def _need_init(self) -> None:
        if not any(self._reference):
            raise NotApplicable(f"it needs the initialisation ({argument('init')})")


def _tensors(layers: Iterable[Affine]) -> list[Tensor]:
    return [x for layer in layers for x in (layer.weight, layer.bias) if x is not None]


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])


def _shared(first: Affine, second: Affine) -> bool:
    alike = (first.parameters, first.weight.shape) == (second.parameters, second.weight.shape)
    return (
        bool(first.parameters)
        and alike
        and _flat(_tensors([first])).equal(_flat(_tensors([second])))
    )


class MeasuredGraph(MeasuredModel):
    """`w` holds the layers' weights and biases, a shared layer's once."""

    def __init__(self, evaluated: EvaluatedModel, options: FlatnessSettings) -> None:
        assert evaluated.network is not None
        self._network = evaluated.network.to(evaluated.device)
        layers = self._network.layers
        reference = [start and start.to(evaluated.device, None) for start in evaluated.reference]
        super().__init__(evaluated, options, layers, reference)
        self._parts = _tensors(layers[i] for i in self.distinct)
        self.w = _flat(self._parts)
        self.offset = _flat(_tensors(layers[i].minus(reference[i]) for i in self.distinct))

    @cached_property
    def path_norm(self) -> float:
        """The sum of the logits for an input of ones, with squared weights and no activations."""
        nodes = rewrite(
            self._network_at(self.w.square()).nodes,
            lambda _, new: new.inputs[0] if isinstance(new.op, Activation) else new,
        )
        return float(evaluate(nodes, self.w.new_ones(1, *nodes[0].shape)).sum())

    @cached_property
    def landscape(self) -> "Landscape":
        x, y = self.data(self.chosen)
        size = batch_rows(max(node.size for node in self._network.nodes), x.device)
        with torch.no_grad():
            entered = [self._network.enter(rows).float() for rows in x.split(size)]

        def margins_at(vector: Tensor) -> Iterator[Tensor]:
            return map(margins, map(self._network_at(vector).logits, entered), y.split(size))

        return Landscape(self.w, margins_at, self.options)

    def logits(self, w: Tensor, x: Tensor) -> Tensor:
        return self._network_at(w)(x)

    def data(self, chosen: NDArray[np.bool_] | None = None) -> tuple[Tensor, Tensor]:
        examples = self.evaluated.examples
        if chosen is not None:
            examples = replace(examples, sample=some_rows(examples.sample, chosen))
        x, y = map(torch.from_numpy, examples.arrays())
        return x.to(self.w), y.to(self.w.device)

    def _network_at(self, vector: Tensor) -> Network:
        """The network whose parameters are `vector`, differentiably and in its precision."""
        pieces = _shaped_like(self._parts, vector)
        new = {
            i: (next(pieces), None if self.layers[i].bias is None else next(pieces))
            for i in self.distinct
        }
        uses = zip(self.layers, self.first_uses, strict=True)
        layers = [replace(layer, weight=new[i][0], bias=new[i][1]) for layer, i in uses]
        return self._network.with_layers(layers)


def _shaped_like(parts: Collection[Tensor], vector: Tensor) -> Iterator[Tensor]:
    pieces = vector.split([part.numel() for part in parts])
    return (piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True))


class MeasuredModule(MeasuredModel):
    """`w` holds every parameter as it is stored. Use it while the model is `running`."""

    def __init__(self, evaluated: EvaluatedModel, options: FlatnessSettings) -> None:
        assert evaluated.trained_on is not None and evaluated.trained_on.truth is not None
        self._predictor, self._truth = evaluated.predictor, evaluated.trained_on.truth
        module, init = evaluated.model.source, evaluated.init
        # `functional_call` runs a module's `forward`, and this one calls it as its predictor does.
        self._caller = nn.ModuleList([module])
        self._caller.forward = evaluated.model.call
        found = find_layers(module, evaluated.predictor.first_feed.example())
        if not found.sources:
            raise InputError(NO_LAYERS)
        layers, self.w = _weights(module, found, evaluated.device)
        reference: Sequence[Affine | None] = [None] * len(layers)
        self.offset = self.w
        if init is not None:
            if not isinstance(init, TorchModule) or _shapes(init.source) != _shapes(module):
                raise InputError(
                    f"{argument('init')} is not this model's initialisation: it must be a module, "
                    "or its weights, with the same names and shapes of parameters."
                )
            with init.running():
                reference, start = _weights(init.source, found, evaluated.device)
            self.offset = self.w - start
        super().__init__(evaluated, options, layers, reference)

    @cached_property
    def margins(self) -> Floats:
        self._need_scores()
        return own_margins(self._predictor, self.train, self._truth)

    @cached_property
    def landscape(self) -> "Landscape":
        self._need_scores()
        rows, truth = some_rows(self.train, self.chosen), self._truth[self.chosen]

        def margins_at(vector: Tensor) -> Iterator[Tensor]:
            return score_margins(self._predictor, rows, truth, partial(self._call_at, vector))

        return Landscape(self.w, margins_at, self.options)

    def logits(self, w: Tensor, x: Any) -> Tensor:
        args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        with torch.enable_grad():
            output = self._call_at(w, Arguments(args, kwargs))
        scores: Tensor = select(output, self._predictor.first_feed.output)
        return scores

    def data(self) -> tuple[Any, Tensor]:
        feed = self._predictor.feed(self.train)
        args, kwargs = feed.argument(feed.rows())
        x = args[0] if len(args) == 1 and isinstance(args[0], Tensor) else args or kwargs
        return x, torch.tensor(self._truth, dtype=torch.int64, device=self.w.device)

    def _need_scores(self) -> None:
        if not self._predictor.gives_scores:
            raise NotApplicable("the model gives labels, and no scores to take margins of")

    def _call_at(self, vector: Tensor, given: Arguments) -> Any:
        """The module's output if its parameters were `vector`. The module is not changed."""
        own = _parameters(self._caller)
        pieces = zip(own, _shaped_like(own.values(), vector), strict=True)
        values = {name: piece.to(own[name], copy=True) for name, piece in pieces}
        # cuDNN has no gradient for a recurrent layer in eval mode.
        cudnn = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = cudnn and not vector.requires_grad
        try:
            return torch.func.functional_call(self._caller, values, (given,))
        finally:
            torch.backends.cudnn.enabled = cudnn


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in module.named_parameters() if x.is_floating_point()}


def _shapes(module: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, x.shape) for name, x in _parameters(module).items()]


def _weights(
    module: nn.Module, found: FoundLayers, device: torch.device
) -> tuple[list[Affine], Tensor]:
    """A module's layers, and all its parameters as one vector."""
    layers = [layer.detached().to(device, None) for layer in found.layers(module, torch.float64)]
    return layers, _flat(x.to(device, torch.float64) for x in _parameters(module).values())


@contextmanager
def measuring(evaluated: EvaluatedModel, options: FlatnessSettings) -> Iterator[MeasuredModel]:
    """The model's quantities, for use inside the block. `NotApplicable` if it shows no layers."""
    if evaluated.network is not None:
        yield MeasuredGraph(evaluated, options)
        return
    model = evaluated.model
    if not isinstance(model, TorchModule) or model.batch:
        raise NotApplicable(evaluated.obstacle)
    with model.running():
        try:
            yield MeasuredModule(evaluated, options)
        finally:  # Pruning keeps the weights of the last call, which may have been noisy ones.
            model.call(evaluated.predictor.first_feed.example())


class Landscape:
    """The error on some training rows, as a function of the vector of parameters."""

    def __init__(
        self, w: Tensor, margins: Callable[[Tensor], Iterator[Tensor]], options: FlatnessSettings
    ) -> None:
        """`margins` gives the rows' margins at a vector of parameters, batch by batch."""
        self._w, self._margins, self._options = w.float(), margins, options
        self._rises: dict[tuple[bool, float], float] = {}
        self._error = _error(self._margins_at(self._w))

    def sigma(self, *, by_magnitude: bool = False) -> float:
        """The σ at which Gaussian noise raises the mean error by `_RISE`, to 1 %.

        The noise has deviation σ, or √(σ²wᵢ² + ε²). Every σ meets the same draws, which are made on
        the CPU so that they are the same on any device.
        """
        w, draws = self._w, range(self._options.draws)

        def excess(log2_sigma: float) -> float:
            if (key := (by_magnitude, log2_sigma)) not in self._rises:
                sigma, generator = 2**log2_sigma, torch.Generator().manual_seed(self._options.seed)
                spread = (sigma * w).square().add(FLOOR**2).sqrt() if by_magnitude else sigma
                noises = (torch.randn(len(w), generator=generator).to(w.device) for _ in draws)
                errors = [_error(self._margins_at(w + spread * noise)) for noise in noises]
                self._rises[key] = sum(errors) / len(errors) - self._error
            return self._rises[key] - _RISE

        here = 0.0 if by_magnitude else math.log2(float(w.square().mean().sqrt()) or 1)
        too_large = excess(here) >= 0
        step = -1 if too_large else 1
        for _ in range(_DOUBLINGS):
            if (excess(here + step) >= 0) != too_large:
                return float(2 ** brentq(excess, here, here + step, xtol=0.014))
            here += step
        if too_large:
            raise NotApplicable(f"the least noise already raises the error by {_RISE}")
        raise NotApplicable(f"no noise raises the error by {_RISE}: it is near chance")

    def sharpness(self) -> float:
        """The largest rise in the error that projected ascent finds within the radius.

        It climbs the mean of sigmoid(−margin/τ), with τ a quarter of the median margin's size.
        """
        temperature = float(self._margins_at(self._w).abs().median()) / 4 or 1.0
        radius, shift, worst = self._options.radius, torch.zeros_like(self._w), self._error
        for step in range(_ASCENT_STEPS):
            gradient, error = self._slope(self._w + shift, temperature)
            worst = max(worst, error)
            if not (length := gradient.norm()) > 0:
                break
            shift += gradient / length * radius * (1 - step / _ASCENT_STEPS)
            shift *= (radius / shift.norm()).clamp_max(1)
        return max(worst, _error(self._margins_at(self._w + shift))) - self._error

    @torch.no_grad()
    def _margins_at(self, vector: Tensor) -> Tensor:
        return torch.cat(list(self._margins(vector)))

    @torch.enable_grad()
    def _slope(self, vector: Tensor, temperature: float) -> tuple[Tensor, float]:
        vector, gradient, batches = vector.requires_grad_(), torch.zeros_like(vector), []
        for batch in self._margins(vector):
            errors = torch.sigmoid(-batch / temperature).sum()
            gradient += torch.autograd.grad(errors, vector)[0]
            batches.append(batch.detach())
        return gradient, _error(torch.cat(batches))


def _error(margins: Tensor) -> float:
    return 1 - int((margins > 0).sum()) / len(margins)


def eigenvalues(weight: Tensor) -> Floats:
    """The non-zero eigenvalues of WᵀW, ascending. A kernel's taps are matrices of their own."""
    taps = weight.double().reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    if taps.shape[1] > taps.shape[2]:
        taps = taps.mT
    values = np.sort(torch.linalg.eigvalsh(taps @ taps.mT).flatten().cpu().numpy())
    kept: Floats = values[values > 1e-12 * values[-1]]
    return kept


def tail_exponent(ascending: Floats) -> float | None:
    """α of a density ∝ λ^−α, by maximum likelihood on the tail that a power law fits best.

    The tail's start minimises the Kolmogorov–Smirnov distance (Clauset, Shalizi and Newman 2009).
    There is no α for too few values, or for equal ones.
    """
    if len(ascending) < _LEAST_EIGENVALUES:
        return None
    logs, last = np.log(ascending), len(ascending) - _LEAST_TAIL
    fits = []
    for start in np.linspace(0, last, min(last + 1, _MOST_CUTS)).round().astype(int):
        excess = logs[start:] - logs[start]
        if excess[-1] > 1e-6:
            rate = 1 / excess.mean()
            above = np.arange(1, len(excess) + 1) / len(excess) + np.expm1(-rate * excess)
            fits.append((max(above.max(), 1 / len(excess) - above.min()), 1 + rate))
    return float(min(fits)[1]) if fits else None

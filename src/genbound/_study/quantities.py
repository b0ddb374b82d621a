"""The quantities that measures are made of, each computed once and only if it is asked for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from torch import Tensor

from genbound._base.errors import argument, check_count, check_positive, summary
from genbound._network.affine import Affine, Conv, Diagonal
from genbound._network.network import Network
from genbound._network.norms.dense import dense_norm
from genbound.theory._profile import Profile

MOST_EXAMPLES, MOST_DRAWS = 10**9, 10_000


@dataclass(frozen=True, kw_only=True)
class FlatnessSettings:
    """The settings of the flatness measures and of sharpness."""

    radius: float = 0.25
    examples: int = 2000
    draws: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        check_positive("radius", self.radius)
        check_count("examples", self.examples, 1, MOST_EXAMPLES)
        check_count("draws", self.draws, 1, MOST_DRAWS)
        check_count("seed", self.seed, 0, 2**64 - 1)


class UndefinedError(Exception):
    """A measure has no value for this network. The message says why."""


class Parameters:
    """To and from the vector w."""

    def __init__(self, network: Network) -> None:
        self.network = network
        layers = network.layers
        self._owners = first_uses(layers)
        self.distinct = sorted(set(self._owners))
        self.vector = self.flatten(layers)

    def flatten(self, layers: Sequence[Affine]) -> Tensor:
        """The vector of layers that are shaped like the network's."""
        return torch.cat([part.flatten() for part in self._parts(layers)])

    def network_at(self, vector: Tensor) -> Network:
        """The network whose parameters are `vector`, differentiably and in its precision."""
        layers = self.network.layers
        parts = self._parts(layers)
        pieces = vector.split([part.numel() for part in parts])
        shaped = (piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True))
        new = {
            i: (next(shaped), None if layers[i].bias is None else next(shaped))
            for i in self.distinct
        }
        return self.network.with_layers(
            [
                replace(layer, weight=new[owner][0], bias=new[owner][1])
                for layer, owner in zip(layers, self._owners, strict=True)
            ]
        )

    def _parts(self, layers: Sequence[Affine]) -> list[Tensor]:
        pairs = ((layers[i].weight, layers[i].bias) for i in self.distinct)
        return [part for pair in pairs for part in pair if part is not None]


def first_uses(layers: Sequence[Affine]) -> list[int]:
    """For each use of a layer, the place of that layer's first use."""
    return [
        next(i for i, earlier in enumerate(layers) if i == use or _shared(earlier, layer))
        for use, layer in enumerate(layers)
    ]


def _shared(first: Affine, second: Affine) -> bool:
    if not first.parameters or first.parameters != second.parameters:
        return False
    if first.bias is None or second.bias is None:
        return first.bias is second.bias and torch.equal(first.weight, second.weight)
    return torch.equal(first.bias, second.bias) and torch.equal(first.weight, second.weight)


RISE = 0.1
"""The rise in the training error at which noise is as large as the network bears."""
FLOOR = 1e-3
"""ε: the noise that a weight of zero still gets, where noise follows magnitude."""
_DOUBLINGS = 24
_ASCENT_STEPS = 20


class Landscape:
    """The error on some training rows, as a function of the vector of parameters."""

    def __init__(
        self,
        w: Tensor,
        margins: Callable[[Tensor], Iterator[Tensor]],
        rows: int,
        options: FlatnessSettings,
    ) -> None:
        """`margins` gives those of all the `rows` at a vector of parameters, batch by batch."""
        self._w, self._margins, self._rows = w.float(), margins, rows
        self._seed, self._draws = options.seed, options.draws
        self._noisy_errors: dict[tuple[bool, float], float] = {}
        self._error = self._error_at(self._w)

    def tolerance(self, *, by_magnitude: bool) -> float:
        """The σ at which Gaussian noise raises the mean error by `RISE`, to 1 %.

        The noise has deviation σ, or √(σ²wᵢ² + ε²). Every σ meets the same draws, which are made on
        the CPU so that they are the same on any device.
        """
        w = self._w

        def noise() -> Iterator[Tensor]:
            generator = torch.Generator().manual_seed(self._seed)
            for _ in range(self._draws):
                yield torch.randn(len(w), generator=generator).to(w.device)

        def excess(log2_sigma: float) -> float:
            if (key := (by_magnitude, log2_sigma)) not in self._noisy_errors:
                sigma = 2**log2_sigma
                spread = (sigma * w).square().add(FLOOR**2).sqrt() if by_magnitude else sigma
                errors = [self._error_at(w + spread * draw) for draw in noise()]
                self._noisy_errors[key] = sum(errors) / len(errors)
            return self._noisy_errors[key] - self._error - RISE

        here = 0.0 if by_magnitude else math.log2(float(w.square().mean().sqrt()) or 1)
        too_large = excess(here) >= 0
        step = -1 if too_large else 1
        for _ in range(_DOUBLINGS):
            if (excess(here + step) >= 0) != too_large:
                return float(2 ** brentq(excess, here, here + step, xtol=0.014))
            here += step
        if too_large:
            raise UndefinedError(f"the least noise already raises the error by {RISE}")
        raise UndefinedError(f"no noise raises the error by {RISE}: it is near chance")

    def sharpness(self, radius: float) -> float:
        """The largest rise in the error that projected ascent finds within `radius`.

        It climbs the mean of sigmoid(−margin/τ), with τ a quarter of the median margin's size.
        """
        with torch.no_grad():
            temperature = float(torch.cat(list(self._margins(self._w))).abs().median()) / 4 or 1.0
        shift, worst = torch.zeros_like(self._w), self._error
        for step in range(_ASCENT_STEPS):
            gradient, error = self._slope(self._w + shift, temperature)
            worst = max(worst, error)
            if not (length := gradient.norm()) > 0:
                break
            shift += gradient / length * radius * (1 - step / _ASCENT_STEPS)
            shift *= (radius / shift.norm()).clamp_max(1)
        return max(worst, self._error_at(self._w + shift)) - self._error

    @torch.no_grad()
    def _error_at(self, vector: Tensor) -> float:
        return 1 - sum(int((batch > 0).sum()) for batch in self._margins(vector)) / self._rows

    @torch.enable_grad()
    def _slope(self, vector: Tensor, temperature: float) -> tuple[Tensor, float]:
        vector, gradient, right = vector.requires_grad_(), torch.zeros_like(vector), 0
        for batch in self._margins(vector):
            errors = torch.sigmoid(-batch / temperature).sum()
            try:
                gradient += torch.autograd.grad(errors, vector)[0]
            except RuntimeError as error:  # A module's gradient may be sparse, or absent.
                raise UndefinedError(f"it has no gradient to climb ({summary(error)})") from error
            right += int((batch > 0).sum())
        return gradient, 1 - right / self._rows


LEAST_EIGENVALUES = 20
_LEAST_TAIL = 5
_MOST_CUTS = 2000


def eigenvalues(weight: Tensor) -> NDArray[np.float64]:
    """The non-zero eigenvalues of WᵀW, ascending. A kernel's taps are matrices of their own."""
    taps = weight.double().reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    if taps.shape[1] > taps.shape[2]:
        taps = taps.mT
    values = np.sort(torch.linalg.eigvalsh(taps @ taps.mT).flatten().cpu().numpy())
    kept: NDArray[np.float64] = values[values > 1e-12 * values[-1]]
    return kept


def tail_exponent(ascending: NDArray[np.float64]) -> float | None:
    """α of a density ∝ λ^−α, by maximum likelihood on the tail that a power law fits best.

    The tail's start minimises the Kolmogorov–Smirnov distance (Clauset, Shalizi and Newman 2009).
    There is no α for too few values, or for equal ones.
    """
    if len(ascending) < LEAST_EIGENVALUES:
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


Floats = NDArray[np.float64]


class MeasuredModel(ABC):
    """A model's float64 layers, its n training rows and perhaps its initialisation.

    Arrays have an entry for each use of a layer. `w` holds all the parameters as one vector.
    """

    def __init__(
        self,
        layers: Sequence[Affine],
        reference: Sequence[Affine | None],
        w: Tensor,
        n: int,
        options: FlatnessSettings,
    ) -> None:
        self.layers, self._reference, self.w, self.n = layers, reference, w, n
        self.options, self.has_init = options, any(reference)
        self.distinct = sorted(set(first_uses(layers)))
        """The place of each layer's first use."""
        self.frobenius = _frobenius(layers)

    @property
    @abstractmethod
    def profile(self) -> Profile:
        """The graph and its norms, as the theorems see them."""

    @property
    @abstractmethod
    def spectral(self) -> Floats:
        """‖W‖₂."""

    @property
    @abstractmethod
    def margins(self) -> Floats:
        """That of each training row."""

    @property
    @abstractmethod
    def move(self) -> Tensor:
        """w − w⁰."""

    @property
    @abstractmethod
    def path_norm(self) -> float:
        """The sum over paths of the product of squared weights."""

    @property
    @abstractmethod
    def landscape(self) -> Landscape:
        """The error around the weights, on the `chosen` rows."""

    @abstractmethod
    def logits(self, w: Tensor, x: Any) -> Tensor:
        """The model as a differentiable function of its parameters and a batch."""

    @abstractmethod
    def data(self) -> tuple[Any, Tensor]:
        """All the training inputs as `logits` takes them, and their output indices."""

    @cached_property
    def chosen(self) -> NDArray[np.bool_]:
        """A seeded choice of training rows, for the costly measures."""
        random = np.random.default_rng(self.options.seed)
        chosen = np.zeros(self.n, dtype=bool)
        chosen[random.choice(self.n, min(self.n, self.options.examples), replace=False)] = True
        return chosen

    @cached_property
    def margin(self) -> float:
        """γ: the tenth percentile of the training margins."""
        margin = float(np.quantile(self.margins, 0.1, method="inverted_cdf"))
        if margin <= 0:
            raise UndefinedError("a tenth or more of the training examples are wrong, so γ ≤ 0")
        return margin

    def need_init(self) -> None:
        """Leave a measure of distance without a value, unless there is an initialisation."""
        if not self.has_init:
            raise UndefinedError(f"it needs the initialisation ({argument('init')})")

    @cached_property
    def moves(self) -> tuple[Affine, ...]:
        """The layers W − W⁰."""
        self.need_init()
        return tuple(a.minus(b) for a, b in zip(self.layers, self._reference, strict=True))

    @cached_property
    def move_frobenius(self) -> Floats:
        """‖W − W⁰‖_F."""
        return _frobenius(self.moves)

    @cached_property
    def move_spectral(self) -> Floats:
        """‖W − W⁰‖₂."""
        return np.array([layer.norm().upper for layer in self.moves])

    @cached_property
    def reshaped(self) -> Floats:
        """`spectral`, with each kernel taken as a matrix of one row for each output channel."""
        return _reshaped(self.layers, self.spectral)

    @cached_property
    def move_reshaped(self) -> Floats:
        """The same of W − W⁰."""
        return _reshaped(self.moves, self.move_spectral)

    @cached_property
    def tails(self) -> tuple[Floats, Floats]:
        """The tail exponent and the operator norm of each layer that has enough eigenvalues."""
        fits = [
            (alpha, self.spectral[i])
            for i in self.distinct
            if not isinstance(self.layers[i], Diagonal)
            if (alpha := tail_exponent(eigenvalues(self.layers[i].weight))) is not None
        ]
        if not fits:
            raise UndefinedError(f"no layer has {LEAST_EIGENVALUES} eigenvalues to fit a tail to")
        alphas, norms = np.array(fits).T
        return alphas, norms

    @property
    def sigma(self) -> float:
        """The deviation of the noise that the network bears."""
        return self.landscape.tolerance(by_magnitude=False)

    @property
    def magnitude_sigma(self) -> float:
        """The same, relative to each weight's magnitude."""
        return self.landscape.tolerance(by_magnitude=True)


def _frobenius(layers: Sequence[Affine]) -> Floats:
    return np.array([float(layer.weight.norm()) for layer in layers])


def _reshaped(layers: Sequence[Affine], norms: Floats) -> Floats:
    return np.array(
        [
            dense_norm(layer.weight.flatten(1)).upper if isinstance(layer, Conv) else norm
            for layer, norm in zip(layers, norms, strict=True)
        ]
    )

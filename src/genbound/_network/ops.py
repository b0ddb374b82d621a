"""Operations without weights. Each knows how to run and what the theorems may assume of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._network.norms.torus import PaddingMode
from genbound.theory._profile import Step

# Operations without weights. Each knows how to run and what the theorems may assume of it.
#
# A graph describes its source run on a batch of one example, so shapes keep the source's own batch
# axis wherever the source moves it. An operation runs on a stack of such tensors.


Shape = tuple[int, ...]

SLACK = 1 + 2.0**-30
"""Covers the rounding of a float64 sum of up to 2²² non-negative terms, or a pairwise one."""


class NoRuleError(Exception):
    """The model holds something that the norm bounds cannot cover. The message names it."""


class Op:
    """An operation of the graph."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def describe(self, step: Step, input_shape: Shape) -> Step:
        """Complete a `fixed` step, whose name, inputs and size are set, with this op's facts."""
        raise NotImplementedError


class Sum(Op):
    """The sum of tensors of one shape."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return sum(inputs[1:], inputs[0])

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, kind="sum")


@dataclass(frozen=True)
class Concat(Op):
    """Tensors side by side along a (negative) axis."""

    axis: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis)

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, kind="concat")


@dataclass(frozen=True)
class Reshape(Op):
    """The same numbers in the same order."""

    shape: Shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(inputs[0].shape[0], *self.shape)

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return step


@dataclass(frozen=True)
class Mapped(Op):
    """An operation given as a function of one example."""

    function: Callable[..., Tensor]

    def __call__(self, *inputs: Tensor) -> Tensor:
        result: Tensor = torch.vmap(self.function)(*inputs)
        return result


@dataclass(frozen=True)
class Mixing(Mapped):
    """A fixed linear map whose entries have one sign: a transpose, slice, padding or average."""

    def describe(self, step: Step, input_shape: Shape) -> Step:
        # ‖A‖₂² ≤ ‖A‖₁‖A‖_∞, and for such a matrix those are the largest entries of Aᵀ1 and A1.
        rows, pull = torch.func.vjp(self.function, torch.ones(input_shape, dtype=torch.float64))[:2]
        (columns,) = pull(torch.ones_like(rows))
        square = float(rows.abs().max() * columns.abs().max())
        return step if square == 1 else replace(step, lipschitz=math.sqrt(square) * SLACK)


@dataclass(frozen=True)
class Pad(Mixing):
    """Padding, which a convolution after it takes over. `widths` is in `F.pad`'s order."""

    widths: tuple[int, ...]
    mode: PaddingMode


@dataclass(frozen=True)
class MaxPool(Mapped):
    """The maximum over windows of at most `window` inputs, each in at most `overlap` windows."""

    window: int
    overlap: int

    def describe(self, step: Step, input_shape: Shape) -> Step:
        root = math.sqrt(self.overlap)
        return replace(
            step,
            lipschitz=root if root.is_integer() else root * SLACK,
            window=self.window,
            sign_tests=step.size * self.window * (self.window - 1) // 2,
        )


@dataclass(frozen=True)
class Opaque(Mapped):
    """A function with no Lipschitz constant that the theorems can use.

    It may stand in the normalisation of the input, in the spelling of a known activation, or, if
    it `ranks` its inputs as they were, at the very end. Anywhere else it ends the norm bounds.
    """

    what: str
    elementwise: bool = False
    ranks: bool = False


SOFTMAX = "an inner softmax, as in attention,"
"""What an `Opaque` softmax is called, in the one place where it has no rule."""

_SEAMLESS_THRESHOLD = 15
"""From here on, the jump of torch's softplus is below float32's rounding."""


@dataclass(frozen=True)
class Activation(Op):
    """A fixed function of each scalar. `kinks` is `None` unless it is piecewise linear."""

    function: Callable[[Tensor], Tensor]
    lipschitz: float = 1.0
    kinks: int | None = None
    homogeneous: bool = False
    slope: float | None = None
    rising: bool = False
    """Whether it never falls."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])

    def describe(self, step: Step, input_shape: Shape) -> Step:
        at_zero = abs(float(self.function(torch.zeros((), dtype=torch.float64))))
        return replace(
            step,
            lipschitz=self.lipschitz,
            offset=at_zero * math.sqrt(step.size) * SLACK,
            sign_tests=None if self.kinks is None else self.kinks * step.size,
            homogeneous=self.homogeneous,
            elementwise=True,
            slope=self.slope,
        )


RELU = Activation(torch.relu, kinks=1, homogeneous=True, slope=0.0, rising=True)
ABS = Activation(torch.abs, kinks=1, homogeneous=True, slope=-1.0)
NEGATE = Activation(torch.neg, kinks=0, homogeneous=True)
SIGMOID = Activation(torch.sigmoid, 0.25, rising=True)
TANH = Activation(torch.tanh, rising=True)
SOFTSIGN = Activation(functional.softsign, rising=True)
SILU = Activation(functional.silu, 1.1)
MISH = Activation(functional.mish, 1.09)
HARDSWISH = Activation(functional.hardswish, 1.5)
SELU = Activation(functional.selu, 1.7581, rising=True)
GELU = {
    form: Activation(partial(functional.gelu, approximate=form), 1.13) for form in ("none", "tanh")
}


def leaky_relu(slope: float) -> Activation:
    """x above zero and slope·x below."""
    function = partial(functional.leaky_relu, negative_slope=slope)
    return Activation(
        function, max(1.0, abs(slope)), kinks=1, homogeneous=True, slope=slope, rising=slope >= 0
    )


def elu(alpha: float, scale: float = 1.0, rate: float = 1.0) -> Activation:
    """scale·x above zero and scale·α(exp(rate·x) − 1) below."""
    if rate < 0:
        raise NoRuleError("an exponential unit that grows below zero has no Lipschitz constant")
    slope = abs(scale) * max(1.0, abs(alpha * rate))
    return Activation(
        lambda x: torch.ops.aten.elu(x, alpha, scale, rate),
        slope if slope == 1 else slope * SLACK,
        rising=min(alpha, scale) >= 0,
    )


def celu(alpha: float) -> Activation:
    """x above zero and α(exp(x/α) − 1) below."""
    if alpha == 0:
        raise NoRuleError("CELU with α = 0 divides by zero")
    return elu(alpha, rate=1 / alpha)


def softplus(beta: float = 1.0, threshold: float = math.inf) -> Activation:
    """ln(1 + exp(βx)) / β. torch jumps to x where βx passes `threshold`."""
    if beta == 0 or threshold < _SEAMLESS_THRESHOLD:
        raise NoRuleError("this softplus jumps, so it has no Lipschitz constant")
    return Activation(lambda x: -functional.logsigmoid(-beta * x) / beta, rising=True)


def swish(alpha: float) -> Activation:
    """x·sigmoid(αx), whose slopes are SiLU's for any α but 0."""
    return Activation(lambda x: x * torch.sigmoid(alpha * x), SILU.lipschitz)


def clip(low: float | None, high: float | None) -> Activation:
    """x held between two limits, as in ReLU6 and hard tanh."""
    limits = [limit for limit in (low, high) if limit is not None and math.isfinite(limit)]
    floor, ceiling = -math.inf if low is None else low, math.inf if high is None else high
    if (floor, ceiling) == (0, math.inf):
        return RELU
    return Activation(
        lambda x: x.clamp(floor, ceiling),
        kinks=len(limits),
        homogeneous=not any(limits),
        rising=True,
    )


def hard_sigmoid(slope: float, level: float) -> Activation:
    """slope·x + level, held between 0 and 1."""
    return Activation(
        lambda x: (slope * x + level).clamp(0, 1), abs(slope) * SLACK, kinks=2, rising=slope >= 0
    )


SPELT_OUT = (SILU, MISH, HARDSWISH, SOFTSIGN, *GELU.values(), softplus())
"""Activations that exporters spell out in several operations."""


_NUMPY_MODES: dict[str, Literal["constant", "wrap", "reflect", "edge"]] = {
    "zeros": "constant",
    "circular": "wrap",
    "reflect": "reflect",
    "replicate": "edge",
}


def taps(
    size: int,
    kernel: int,
    stride: int,
    dilation: int,
    padding: tuple[int, int],
    mode: str = "zeros",
) -> NDArray[np.int64]:
    """Along one axis, the input that each tap of each window reads, or −1 for a padded zero."""
    padded = np.pad(np.arange(1, size + 1), padding, _NUMPY_MODES[mode]) - 1
    starts = np.arange(0, len(padded) - dilation * (kernel - 1), stride)
    return np.asarray(padded[starts[:, None] + dilation * np.arange(kernel)])


def overlap(table: NDArray[np.int64]) -> int:
    """The most times that one input stands in a table of taps."""
    return int(np.bincount(table[table >= 0], minlength=1).max())


def max_pool(
    function: Callable[[Tensor], Tensor],
    sizes: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[tuple[int, int]],
    ceil_mode: bool,
) -> MaxPool:
    """Max-pooling over sliding windows, each argument given for each pooled axis."""
    tables = [
        taps(n, k, s, d, (before, after + (s - 1) * ceil_mode))
        for n, k, s, d, (before, after) in zip(
            sizes, kernel, stride, dilation, padding, strict=True
        )
    ]
    return MaxPool(function, math.prod(kernel), math.prod(map(overlap, tables)))


def adaptive_max_pool(
    function: Callable[[Tensor], Tensor], sizes: Sequence[int], outputs: Sequence[int]
) -> MaxPool:
    """Max-pooling of each axis to a given number of windows, which overlap where they must."""
    window = most = 1
    for size, count in zip(sizes, outputs, strict=True):
        spans = [np.arange(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        window *= max(map(len, spans))
        most *= overlap(np.concatenate(spans))
    return MaxPool(function, window, most)


def pad(widths: Sequence[int], mode: PaddingMode) -> Pad:
    """Padding with `widths` in `F.pad`'s order, in one of a convolution's padding modes."""
    kept = tuple(widths)
    while len(kept) > 2 and kept[-2:] == (0, 0):
        kept = kept[:-2]
    if mode == "zeros":
        return Pad(partial(functional.pad, pad=kept), kept, mode)

    def function(x: Tensor) -> Tensor:
        axes = len(kept) // 2  # These modes want exactly two axes before the padded ones.
        padded = functional.pad(x.reshape(1, -1, *x.shape[-axes:]), kept, mode)
        return padded.reshape(*x.shape[:-axes], *padded.shape[-axes:])

    return Pad(function, kept, mode)

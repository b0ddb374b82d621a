"""The operations of a graph. Each knows how to run and what the theorems may assume of it.

A graph describes its source run on a batch of one example, so shapes keep the source's own batch
axis wherever the source moves it. An operation runs on a stack of such tensors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from genbound._network.norms.torus import PaddingMode, most_copies, sliding
from genbound.theory._profile import Step

Shape = tuple[int, ...]

SLACK = 1 + 2.0**-30
"""Covers the rounding of a float64 sum of up to 2²² non-negative terms, or a pairwise one."""


class NoRuleError(Exception):
    """The model holds something that the norm bounds cannot cover. The message names it."""


class Op:
    """An operation of the graph."""

    def __call__(self, *inputs: Any, **_: Any) -> Tensor:
        raise NotImplementedError

    def describe(self, step: Step, input_shape: Shape) -> Step:
        """Complete a `fixed` step, whose name, inputs and size are set, with this op's facts."""
        raise NotImplementedError


class Sum(Op):
    """The sum of two tensors of one shape."""

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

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

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], *self.shape)

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return step


@dataclass(frozen=True)
class Mapped(Op):
    """An operation given as a function of one example."""

    function: Callable[..., Tensor]

    def __call__(self, *inputs: Tensor) -> Tensor:
        result: Tensor = torch.vmap(self.function)(*inputs)
        return result


class Mixing(Mapped):
    """A fixed linear map whose entries have one sign: a transpose, slice, padding or average."""

    def describe(self, step: Step, input_shape: Shape) -> Step:
        # ‖A‖₂² ≤ ‖A‖₁‖A‖_∞, and for such a matrix those are the largest entries of Aᵀ1 and A1.
        rows, pull = torch.func.vjp(self.function, torch.ones(input_shape, dtype=torch.float64))[:2]
        (columns,) = pull(torch.ones_like(rows))
        square = float(rows.abs().max() * columns.abs().max())
        return step if square == 1 else replace(step, lipschitz=math.sqrt(square) * SLACK)


class Selection(Mixing):
    """Each output is one of the inputs, or zero."""


@dataclass(frozen=True)
class Pad(Mixing):
    """Padding, which a convolution after it takes over. `widths` is in `F.pad`'s order."""

    widths: tuple[int, ...]
    mode: PaddingMode


def pad(widths: Sequence[int], mode: Any = None, value: float | None = None) -> Pad:
    """Padding, from the arguments of `F.pad`."""
    if value:
        raise NoRuleError("there is no rule for padding with a constant other than zero")
    kept = tuple(widths)
    while len(kept) > 2 and kept[-2:] == (0, 0):
        kept = kept[:-2]
    if mode in (None, "constant"):
        return Pad(partial(functional.pad, pad=kept), kept, "zeros")

    def function(x: Tensor) -> Tensor:
        axes = len(kept) // 2  # These modes want exactly two axes before the padded ones.
        padded = functional.pad(x.reshape(1, -1, *x.shape[-axes:]), kept, mode)
        return padded.reshape(*x.shape[:-axes], *padded.shape[-axes:])

    return Pad(function, kept, mode)


@dataclass(frozen=True)
class Ordering(Mapped):
    """A 1-Lipschitz function that orders values, as a sort does (Anil, Lucas and Grosse 2019)."""

    comparisons: float
    """How many comparisons decide it, for each output."""

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, sign_tests=int(step.size * self.comparisons))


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


def max_pool(
    function: Callable[[Tensor], Tensor], ceil_mode: bool, *settings: Sequence[Any]
) -> MaxPool:
    """Max-pooling, given each pooled axis's size, kernel, stride, padding and dilation."""
    window = overlap = 1
    for size, taps, stride, padding, dilation in zip(*settings, strict=True):
        before, after = padding if isinstance(padding, tuple) else (padding, padding)
        ends = before, after + (stride - 1 if ceil_mode else 0)
        window *= taps
        overlap *= most_copies(sliding(size, taps, stride, dilation, ends, "zeros").reads())
    return MaxPool(function, window, overlap)


@dataclass(frozen=True)
class Extreme(MaxPool):
    """The `largest` or else the least entry along some axes."""

    axes: tuple[int, ...]
    largest: bool


def extreme(shape: Shape, axes: Sequence[int], keep: bool, *, largest: bool) -> Extreme:
    """The maximum or minimum along these axes of a tensor of this shape."""
    along = tuple(_axis(shape, axis) for axis in axes)
    function = partial(torch.amax if largest else torch.amin, dim=along, keepdim=keep)
    return Extreme(function, math.prod(shape[axis] for axis in along), 1, along, largest)


def sort(shape: Shape, axis: int, *, descending: bool = False) -> Ordering:
    """Sorting along one axis of a tensor of this shape."""
    return Ordering(lambda x: x.sort(axis, descending).values, (shape[_axis(shape, axis)] - 1) / 2)


def _axis(shape: Shape, axis: int) -> int:
    if not shape:
        raise NoRuleError("there is no rule for ordering a single number")
    return axis % len(shape)


@dataclass(frozen=True)
class Opaque(Mapped):
    """A function with no Lipschitz constant that the theorems can use.

    It may stand in the normalisation of the input, in the spelling of a known activation, or, if
    it `keeps_order` among the outputs, at the very end. Anywhere else it ends the norm bounds.
    """

    what: str
    elementwise: bool = False
    keeps_order: bool = False


SOFTMAX = "an inner softmax, as in attention,"
"""What an `Opaque` softmax is called, in the one place where it has no rule."""


@dataclass(frozen=True)
class Activation(Op):
    """A fixed function of each scalar. `kinks` is `None` unless it is piecewise linear."""

    function: Callable[[Tensor], Tensor]
    lipschitz: float = 1.0
    kinks: int | None = None
    homogeneous: bool = False
    slope: float | None = None
    rising: bool = False
    """Whether it is non-decreasing."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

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
NEGATE = Activation(torch.neg, kinks=0, homogeneous=True)
SIGMOID = Activation(torch.sigmoid, 0.25, rising=True)
GELU = {
    form: Activation(partial(functional.gelu, approximate=form), 1.13) for form in ("none", "tanh")
}
ACTIVATIONS = {
    "relu": RELU,
    "neg": NEGATE,
    "sigmoid": SIGMOID,
    "abs": Activation(torch.abs, kinks=1, homogeneous=True, slope=-1.0),
    "tanh": Activation(torch.tanh, rising=True),
    "softsign": Activation(functional.softsign, rising=True),
    "silu": Activation(functional.silu, 1.1),
    "mish": Activation(functional.mish, 1.09),
    "hardswish": Activation(functional.hardswish, 1.5),
    "selu": Activation(functional.selu, 1.7581, rising=True),
}
"""The activations that take no settings, by their names in torch."""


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
    if beta == 0 or threshold < 15:  # From 15 on, the jump is below float32's rounding.
        raise NoRuleError("this softplus jumps, so it has no Lipschitz constant")
    return Activation(lambda x: -functional.logsigmoid(-beta * x) / beta, rising=True)


def swish(alpha: float) -> Activation:
    """x·sigmoid(αx), whose slopes are SiLU's for any α but 0."""
    return Activation(lambda x: x * torch.sigmoid(alpha * x), ACTIVATIONS["silu"].lipschitz)


def clip(low: float | None, high: float | None) -> Activation:
    """x held between two limits, as in ReLU6 and hard tanh."""
    ends = -math.inf if low is None else low, math.inf if high is None else high
    if ends == (0, math.inf):
        return RELU
    kinks = list(filter(math.isfinite, ends))
    return Activation(
        lambda x: x.clamp(*ends), kinks=len(kinks), homogeneous=not any(kinks), rising=True
    )


def hard_sigmoid(slope: float, level: float) -> Activation:
    """slope·x + level, held between 0 and 1."""
    return Activation(
        lambda x: (slope * x + level).clamp(0, 1), abs(slope) * SLACK, kinks=2, rising=slope >= 0
    )

"""The operations of a graph. Each knows how to run and what the theorems may assume of it.

A graph describes its source run on a batch of one example, so shapes keep the source's own batch
axis wherever the source moves it. An operation runs on a stack of such tensors.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from genbound._network.conv_norm import ConvGeometry, conv_norm, singular_values
from genbound._network.dense_norm import Interval, dense_norm
from genbound._network.torus import Indices, PaddingMode, most_copies, sliding
from genbound.theory._profile import LayerShape, Step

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
    along = tuple(axis % len(shape) for axis in axes)
    function = partial(torch.amax if largest else torch.amin, dim=along, keepdim=keep)
    return Extreme(function, math.prod(shape[axis] for axis in along), 1, along, largest)


def sort(shape: Shape, axis: int, *, descending: bool = False) -> Ordering:
    """Sorting along one axis of a tensor of this shape."""
    return Ordering(lambda x: x.sort(axis, descending).values, (shape[axis] - 1) / 2)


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


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero."""
    positive = squares > 0
    return torch.where(positive, squares, 1).sqrt() * positive


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """One use of a layer x ↦ Wx + b, with one entry of `bias` for each channel."""

    kind: ClassVar[str]
    channel_axis: ClassVar[int] = -1

    name: str
    weight: Tensor
    bias: Tensor | None
    input_shape: Shape
    parameters: tuple[str, ...] = ()
    """The source's parameters that its weight is a product of, in the order they are applied."""
    unfolded: "Affine | None" = None
    """The dense layer or convolution as it was before anything was folded into it."""

    def linear(self, x: Tensor) -> Tensor:
        """Wx, for a stack of inputs."""
        return replace(self, bias=None)(x)

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, kind="affine", layer=self.shape())

    def shape(self) -> LayerShape:
        channels, groups, positions, overlap = self._counts()
        return LayerShape(
            inputs=math.prod(self.input_shape),
            outputs=channels * positions,
            channels=channels,
            groups=groups,
            positions=positions,
            overlap=overlap,
            has_bias=self.bias is not None,
            parameters=self.weight.numel() + (0 if self.bias is None else self.bias.numel()),
        )

    def norm(self, *, tight: bool = False) -> Interval:
        """A proven upper and a witnessed lower bound on ‖W‖₂."""
        weight, geometry = self._operator()
        return dense_norm(weight) if geometry is None else conv_norm(weight, geometry, tight=tight)

    def singular_values(self) -> tuple[float, ...]:
        """Estimates of W's singular values, evenly spaced in rank."""
        return singular_values(*self._operator())

    def augmented_norm(self, spectral: float, *, last: bool) -> float:
        """An upper bound on ‖[[W, b], [0, 1]]‖₂, without the lower row if the layer is `last`."""
        blocks = [[spectral, float(self.bias_norm()) * SLACK], [0.0, float(not last)]]
        return dense_norm(torch.tensor(blocks, dtype=torch.float64)).upper

    def frobenius(self) -> Tensor:
        """‖W‖_F, or a bound on it where padding makes two taps read one input."""
        squares, counts = self._row_squares()
        return _root((squares * counts).sum())

    def bias_norm(self) -> Tensor:
        if self.bias is None:
            return self.weight.new_zeros(())
        return _root(self.bias.square().sum() * self._counts()[2])

    def row_norms(self) -> Tensor:
        """The sum of the Euclidean norms of the rows of [W, b]."""
        squares, counts = self._row_squares()
        if self.bias is not None:
            squares = squares + self.bias.reshape(-1, 1).square()
        return (_root(squares) * counts).sum()

    def parameter_norm(self) -> Tensor:
        """The Euclidean norm of the weight and bias as they are stored, not unrolled."""
        squares = self.weight.square().sum()
        return _root(squares if self.bias is None else squares + self.bias.square().sum())

    def minus(self, reference: "Affine | None") -> Self:
        """The layer W − W⁰, b − b⁰. No reference means zero."""
        if reference is None:
            return self
        bias = self.bias
        if bias is not None and reference.bias is not None:
            bias = bias - reference.bias
        return replace(self, weight=self.weight - reference.weight, bias=bias)

    def to(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Self:
        return self._converted(lambda tensor: tensor.to(device, dtype))

    def detached(self) -> Self:
        return self._converted(Tensor.detach)

    def _converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        bias = None if self.bias is None else convert(self.bias)
        unfolded = self.unfolded and self.unfolded._converted(convert)
        return replace(self, weight=convert(self.weight), bias=bias, unfolded=unfolded)

    def _operator(self) -> tuple[Tensor, ConvGeometry | None]:
        """A matrix, or a kernel with its geometry, that has the singular values of W."""
        return self.weight, None

    def _counts(self) -> tuple[int, int, int, int]:
        """Channels, groups, positions and overlap, as `LayerShape` defines them."""
        raise NotImplementedError

    def _row_squares(self) -> tuple[Tensor, Tensor | int]:
        """Squared row norms, as channels × kinds of position, and how often each kind occurs."""
        channels, _, positions, _ = self._counts()
        return self.weight.reshape(channels, -1).square().sum(1, keepdim=True), positions


class Dense(Affine):
    """A matrix applied along the last axis, at every position of the others."""

    kind = "dense"

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def _counts(self) -> tuple[int, int, int, int]:
        return len(self.weight), 1, math.prod(self.input_shape[:-1]), 1

    def augmented_norm(self, spectral: float, *, last: bool) -> float:
        if self.bias is None:
            return spectral if last else max(spectral, 1.0)
        # The unrolled bias couples only with inputs that are equal at all P positions, where it
        # acts as √P·b.
        column = self.bias[:, None] * math.sqrt(self._counts()[2])
        matrix = torch.cat([self.weight, column], 1)
        if not last:
            matrix = functional.pad(matrix, (0, 0, 0, 1))
            matrix[-1, -1] = 1
        return dense_norm(matrix).upper * SLACK


class Embedding(Dense):
    """A table of vectors, as the matrix that takes a one-hot token to its vector."""

    kind = "embedding"


@dataclass(frozen=True, eq=False)
class Diagonal(Affine):
    """A scale and shift of one shape, broadcast over the input: BatchNorm, a standardiser."""

    kind = "diagonal"

    shift_only: bool = False
    """Whether it came from an addition, so that its weight is all ones."""

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x)  # One inside a `Stage` does not move with its network.
        return x * weight if self.bias is None else torch.addcmul(self.bias.to(x), x, weight)

    def _counts(self) -> tuple[int, int, int, int]:
        channels = self.weight.numel()
        return channels, channels, math.prod(self.input_shape) // channels, 1

    def norm(self, *, tight: bool = False) -> Interval:
        largest = float(self.weight.abs().max())
        return Interval(largest, largest)

    def _operator(self) -> tuple[Tensor, None]:
        return self.weight.reshape(-1, 1, 1), None  # Each channel is a 1 × 1 block.


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Affine):
    """A convolution over the last two of four axes. One over a single axis has height 1."""

    kind = "conv"
    channel_axis = 1

    geometry: ConvGeometry

    def __call__(self, x: Tensor) -> Tensor:
        result = self.geometry.apply(x.flatten(0, 1), self.weight, self.bias)
        return result.reshape(*x.shape[:2], *result.shape[1:])

    def after_padding(self, widths: Sequence[int], mode: PaddingMode) -> Self | None:
        """The one convolution that also does an `F.pad` just before this one, if there is one."""
        g = self.geometry
        if isinstance(self, TransposedConv) or (mode != "zeros" and any(g.padding)):
            return None
        left, right, top, bottom = (*widths, 0, 0, 0, 0)[:4]
        size = g.size[0] - top - bottom, g.size[1] - left - right
        # A 1-D convolution's height falls below 1 here if its channels were padded.
        if any(widths[4:]) or min(widths, default=0) < 0 or min(size) < 1:
            return None
        padding = tuple(map(operator.add, g.padding, (top, bottom, left, right)))
        geometry = replace(g, size=size, padding=padding, padding_mode=mode)
        return replace(self, input_shape=(*self.input_shape[:2], *size), geometry=geometry)

    def _operator(self) -> tuple[Tensor, ConvGeometry]:
        return self.weight, self.geometry

    def _reads(self) -> list[Indices]:
        """Along each axis, the input that each output reads with each tap, or −1 for a zero."""
        return [axis.reads() for axis in self.geometry.axes(self.weight.shape[2:])]

    def _counts(self) -> tuple[int, int, int, int]:
        rows, columns = self._reads()
        positions = self.input_shape[0] * len(rows) * len(columns)
        overlap = most_copies(rows) * most_copies(columns)
        return len(self.weight), self.geometry.groups, positions, overlap

    def _row_squares(self) -> tuple[Tensor, Tensor | int]:
        # Where r taps read one input, their weights add: (Σw)² ≤ r·Σw² covers that.
        weights, counts = [], []
        for table in self._reads():
            repeats = (table[:, :, None] == table[:, None, :]).sum(2) * (table >= 0)
            kinds, count = np.unique(repeats, axis=0, return_counts=True)
            weights.append(torch.as_tensor(kinds).to(self.weight))
            counts.append(torch.as_tensor(count).to(self.weight))
        squares = weights[0] @ self.weight.square().sum(1) @ weights[1].T
        return squares.flatten(1), self.input_shape[0] * torch.outer(*counts).flatten()


class TransposedConv(Conv):
    """The transpose of the convolution with this `geometry`, whose size is thus the output's.

    As in every layer, the first axis of `weight` runs over the output channels.
    """

    kind = "transposed-conv"

    def __call__(self, x: Tensor) -> Tensor:
        kernel, g = self._operator()
        full = functional.conv_transpose2d(
            x.flatten(0, 1), kernel, None, g.stride, 0, 0, g.groups, g.dilation
        )
        top, _, left, _ = g.padding
        bottom, right = g.size[0] + top - full.shape[2], g.size[1] + left - full.shape[3]
        result = functional.pad(full, (-left, right, -top, bottom))
        result = result if self.bias is None else result + self.bias[:, None, None]
        return result.reshape(*x.shape[:2], *result.shape[1:])

    def _operator(self) -> tuple[Tensor, ConvGeometry]:
        return _channels_swapped(self.weight, self.geometry.groups), self.geometry

    def _reads(self) -> list[Indices]:
        tables = []
        for size, written in zip(self.geometry.size, super()._reads(), strict=True):
            table = np.full((size, written.shape[1]), -1)
            inputs, taps = np.nonzero(written >= 0)
            table[written[inputs, taps], taps] = inputs
            tables.append(table)
        return tables


def each_axis(values: Any, axes: int) -> list[Any]:
    """One of torch's arguments, which may be given once for all axes, as a list."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * axes if len(listed) == 1 else listed


def convolution(
    name: str,
    kernel: Tensor,
    bias: Tensor | None,
    input_shape: Shape,
    parameters: tuple[str, ...],
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | tuple[int, int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    output_padding: int | Sequence[int] | None = None,
) -> Conv:
    """The layer that torch's arguments mean. With `output_padding` it is a transposed convolution.

    An axis's padding may also be a pair, for its two ends.
    """
    axes = kernel.ndim - 2
    if axes not in (1, 2) or len(input_shape) != kernel.ndim:
        raise NoRuleError("there is a rule for 1-D and 2-D convolutions only")
    if axes == 1:
        kernel, input_shape = kernel[:, :, None], (*input_shape[:2], 1, input_shape[2])

    def both_axes(values: Any, for_height: int) -> tuple[Any, ...]:
        return (for_height, *each_axis(values, axes))[-2:]

    stride, dilation = both_axes(stride, 1), both_axes(dilation, 1)
    reaches = [d * (k - 1) for d, k in zip(dilation, kernel.shape[2:], strict=True)]
    if padding == "same":
        ends = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        given = both_axes(0 if padding == "valid" else padding, 0)
        ends = [x if isinstance(x, tuple) else (x, x) for x in given]
    if min(*ends[0], *ends[1]) < 0:
        raise NoRuleError("there is no rule for a convolution with negative padding")
    geometry = ConvGeometry(input_shape[2:], stride, (*ends[0], *ends[1]), dilation, groups)
    if output_padding is None:
        return Conv(name, kernel, bias, input_shape, parameters, geometry=geometry)
    extra = both_axes(output_padding, 0)
    if any(more >= step for more, step in zip(extra, stride, strict=True)):
        raise NoRuleError("there is no rule for output padding as large as the stride")
    each = zip(geometry.size, stride, reaches, ends, extra, strict=True)
    size = tuple((n - 1) * s + reach + 1 - sum(cut) + more for n, s, reach, cut, more in each)
    kernel, geometry = _channels_swapped(kernel, groups), replace(geometry, size=size)
    return TransposedConv(name, kernel, bias, input_shape, parameters, geometry=geometry)


def _channels_swapped(kernel: Tensor, groups: int) -> Tensor:
    """The kernel with inputs and outputs exchanged, in each group."""
    return torch.unflatten(kernel, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)

"""Operations with weights. All sizes are of the unrolled matrix, and differentiable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._network.norms.convolution import ConvGeometry, conv_norm, singular_values
from genbound._network.norms.dense import Interval, dense_norm
from genbound._network.norms.torus import PaddingMode
from genbound._network.ops import SLACK, NoRuleError, Op, Shape, overlap, taps
from genbound.theory._profile import LayerShape, Step

SPECTRUM_POINTS = 32


def _root(squares: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero."""
    positive = squares > 0
    return torch.where(positive, squares, 1).sqrt() * positive


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Op):
    """One use of a layer x ↦ Wx + b, with one entry of `bias` for each channel."""

    kind: ClassVar[str]

    name: str
    weight: Tensor
    bias: Tensor | None
    input_shape: Shape
    parameters: tuple[str, ...] = ()
    """The source's parameters that its weight is a product of, in the order they are applied."""
    unfolded: "Affine | None" = None
    """The dense layer or convolution as it was before anything was folded into it."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._apply(inputs[0], self.bias)

    def linear(self, x: Tensor) -> Tensor:
        """Wx, for a stack of inputs."""
        return self._apply(x, None)

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, kind="affine", layer=self.shape())

    def shape(self) -> LayerShape:
        """The layer's counts."""
        channels, groups, positions, most = self._counts()
        return LayerShape(
            inputs=math.prod(self.input_shape),
            outputs=channels * positions,
            channels=channels,
            groups=groups,
            positions=positions,
            overlap=most,
            has_bias=self.bias is not None,
            parameters=self.weight.numel() + (0 if self.bias is None else self.bias.numel()),
        )

    def norm(self, *, tight: bool = False) -> Interval:
        """A proven upper and a witnessed lower bound on ‖W‖₂."""
        raise NotImplementedError

    def singular_values(self) -> tuple[float, ...]:
        """Estimates of W's singular values, evenly spaced in rank."""
        raise NotImplementedError

    def augmented_norm(self, spectral: float, *, last: bool) -> float:
        """An upper bound on ‖[[W, b], [0, 1]]‖₂, without the lower row if the layer is `last`."""
        blocks = [[spectral, float(self.bias_norm()) * SLACK], [0.0, float(not last)]]
        return dense_norm(torch.tensor(blocks, dtype=torch.float64)).upper

    def frobenius(self) -> Tensor:
        """‖W‖_F, or a bound on it where padding makes two taps read one input."""
        squares, counts = self._row_squares()
        return _root((squares * counts).sum())

    def bias_norm(self) -> Tensor:
        """‖b‖."""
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
        """The layer on another device or in another precision."""
        bias = None if self.bias is None else self.bias.to(device, dtype)
        unfolded = self.unfolded and self.unfolded.to(device, dtype)
        return replace(self, weight=self.weight.to(device, dtype), bias=bias, unfolded=unfolded)

    def detached(self) -> Self:
        """The layer without gradients."""
        bias = None if self.bias is None else self.bias.detach()
        unfolded = self.unfolded and self.unfolded.detached()
        return replace(self, weight=self.weight.detach(), bias=bias, unfolded=unfolded)

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _counts(self) -> tuple[int, int, int, int]:
        """Channels, groups, positions and overlap."""
        raise NotImplementedError

    def _row_squares(self) -> tuple[Tensor, Tensor | int]:
        """Squared row norms, as channels × kinds of position, and how often each kind occurs."""
        channels, _, positions, _ = self._counts()
        return self.weight.reshape(channels, -1).square().sum(1, keepdim=True), positions


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Affine):
    """A matrix applied along the last axis, at every position of the others."""

    kind = "dense"

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self.weight, bias)

    def _counts(self) -> tuple[int, int, int, int]:
        return len(self.weight), 1, math.prod(self.input_shape[:-1]), 1

    def norm(self, *, tight: bool = False) -> Interval:
        return dense_norm(self.weight)

    def singular_values(self) -> tuple[float, ...]:
        return singular_values(self.weight, count=SPECTRUM_POINTS)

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


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedding(Dense):
    """A table of vectors, as the matrix that takes a one-hot token to its vector."""

    kind = "embedding"


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Affine):
    """A convolution over the last two of four axes. One over a single axis has height 1."""

    kind = "conv"

    geometry: ConvGeometry

    @property
    def reads_zeros(self) -> bool:
        """Whether some taps may read a zero in place of an input."""
        return self.geometry.padding_mode == "zeros" and any(self.geometry.padding)

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result = self.geometry.apply(x.flatten(0, 1), self.weight, bias)
        return result.reshape(*x.shape[:2], *result.shape[1:])

    def _taps(self) -> list[NDArray[np.int64]]:
        g = self.geometry
        sides = (g.padding[:2], g.padding[2:])
        axes = zip(g.size, self.weight.shape[2:], g.stride, g.dilation, sides, strict=True)
        return [taps(n, k, s, d, side, g.padding_mode) for n, k, s, d, side in axes]

    def _counts(self) -> tuple[int, int, int, int]:
        rows, columns = self._taps()
        positions = self.input_shape[0] * len(rows) * len(columns)
        return len(self.weight), self.geometry.groups, positions, overlap(rows) * overlap(columns)

    def _row_squares(self) -> tuple[Tensor, Tensor | int]:
        # Where r taps read one input, their weights add: (Σw)² ≤ r·Σw² covers that.
        weights, counts = [], []
        for table in self._taps():
            repeats = (table[:, :, None] == table[:, None, :]).sum(2) * (table >= 0)
            kinds, count = np.unique(repeats, axis=0, return_counts=True)
            weights.append(torch.as_tensor(kinds).to(self.weight))
            counts.append(torch.as_tensor(count).to(self.weight))
        squares = weights[0] @ self.weight.square().sum(1) @ weights[1].T
        return squares.flatten(1), self.input_shape[0] * torch.outer(*counts).flatten()

    def norm(self, *, tight: bool = False) -> Interval:
        return conv_norm(self.weight, self.geometry, tight=tight)

    def singular_values(self) -> tuple[float, ...]:
        return singular_values(self.weight, self.geometry, count=SPECTRUM_POINTS)


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagonal(Affine):
    """A scale and shift of one shape, broadcast over the input: BatchNorm, a standardiser."""

    kind = "diagonal"

    shift_only: bool = False
    """Whether it came from an addition, so that its weight is all ones."""

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.weight.to(x)  # One inside a `Stage` does not move with its network.
        return x * weight if bias is None else torch.addcmul(bias.to(x), x, weight)

    def _counts(self) -> tuple[int, int, int, int]:
        channels = self.weight.numel()
        return channels, channels, math.prod(self.input_shape) // channels, 1

    def norm(self, *, tight: bool = False) -> Interval:
        largest = float(self.weight.abs().max())
        return Interval(largest, largest)

    def singular_values(self) -> tuple[float, ...]:
        values = self.weight.abs().flatten().sort(descending=True).values
        ranks = torch.linspace(0, len(values) - 1, min(len(values), SPECTRUM_POINTS))
        return tuple(values[ranks.round().long()].tolist())


@dataclass(frozen=True, eq=False, kw_only=True)
class TransposedConv(Conv):
    """The transpose of the convolution with this `geometry`, whose size is thus the output's.

    As in every layer, the first axis of `weight` runs over the output channels.
    """

    kind = "transposed-conv"

    @property
    def reads_zeros(self) -> bool:
        return True

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        g = self.geometry
        full = functional.conv_transpose2d(
            x.flatten(0, 1), self._kernel(), None, g.stride, 0, 0, g.groups, g.dilation
        )
        top, _, left, _ = g.padding
        bottom, right = g.size[0] + top - full.shape[2], g.size[1] + left - full.shape[3]
        result = functional.pad(full, (-left, right, -top, bottom))
        result = result if bias is None else result + bias[:, None, None]
        return result.reshape(*x.shape[:2], *result.shape[1:])

    def _taps(self) -> list[NDArray[np.int64]]:
        tables = []
        for size, written in zip(self.geometry.size, super()._taps(), strict=True):
            table = np.full((size, written.shape[1]), -1)
            inputs, taps = np.nonzero(written >= 0)
            table[written[inputs, taps], taps] = inputs
            tables.append(table)
        return tables

    def norm(self, *, tight: bool = False) -> Interval:
        return conv_norm(self._kernel(), self.geometry, tight=tight)

    def singular_values(self) -> tuple[float, ...]:
        return singular_values(self._kernel(), self.geometry, count=SPECTRUM_POINTS)

    def _kernel(self) -> Tensor:
        return _channels_swapped(self.weight, self.geometry.groups)


@dataclass(frozen=True)
class Window:
    """How a convolution slides, with an entry for each of its axes."""

    stride: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dilation: Sequence[int]
    groups: int
    mode: PaddingMode = "zeros"
    output_padding: Sequence[int] | None = None
    """Given only for a transposed convolution."""

    def after_padding(self, widths: Sequence[int], mode: PaddingMode) -> "Window | None":
        """This window with an earlier `F.pad` taken over, if one convolution can do both."""
        axes = len(self.padding)
        pads_itself = any(side for pair in self.padding for side in pair)
        if self.output_padding is not None or (mode != "zeros" and pads_itself):
            return None
        if any(widths[2 * axes :]) or min(widths, default=0) < 0:
            return None
        extra = (*widths, *[0] * 2 * axes)
        padding = [
            (before + extra[2 * place], after + extra[2 * place + 1])
            for (before, after), place in zip(self.padding, reversed(range(axes)), strict=True)
        ]
        return Window(self.stride, padding, self.dilation, self.groups, mode)


def each_axis(values: int | Sequence[int], axes: int) -> list[int]:
    """One of torch's arguments, which may be given once for all axes, as a list."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * axes if len(listed) == 1 else listed


def torch_window(
    kernel: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    output_padding: int | Sequence[int] | None = None,
) -> Window:
    """The window that torch's arguments mean, for a kernel of these sizes."""
    axes = len(kernel)
    steps = each_axis(dilation, axes)
    if isinstance(padding, str):
        spans = [d * (k - 1) * (padding == "same") for d, k in zip(steps, kernel, strict=True)]
        sides = [(span // 2, span - span // 2) for span in spans]
    else:
        sides = [(side, side) for side in each_axis(padding, axes)]
    extra = None if output_padding is None else each_axis(output_padding, axes)
    return Window(each_axis(stride, axes), sides, steps, groups, output_padding=extra)


def convolution(
    name: str,
    kernel: Tensor,
    bias: Tensor | None,
    input_shape: Shape,
    window: Window,
    parameters: tuple[str, ...],
) -> Conv:
    """The layer for a kernel as torch and ONNX store it. One over a single axis gets height 1."""
    axes = kernel.ndim - 2
    if axes not in (1, 2) or len(input_shape) != kernel.ndim:
        raise NoRuleError("there is a rule for 1-D and 2-D convolutions only")
    if axes == 1:
        kernel, input_shape = kernel[:, :, None], (*input_shape[:2], 1, input_shape[2])
    stride, dilation = (1, *window.stride)[-2:], (1, *window.dilation)[-2:]
    padding, size = [(0, 0), *window.padding][-2:], input_shape[2:]
    if window.output_padding is not None:
        extra = (0, *window.output_padding)[-2:]
        if any(more >= step for more, step in zip(extra, stride, strict=True)):
            raise NoRuleError("there is no rule for output padding as large as the stride")
        kernel = _channels_swapped(kernel, window.groups)
        each = zip(size, kernel.shape[2:], stride, dilation, padding, extra, strict=True)
        size = tuple((n - 1) * s + d * (k - 1) + 1 - sum(p) + more for n, k, s, d, p, more in each)
    if min(*padding[0], *padding[1]) < 0:
        raise NoRuleError("there is no rule for a convolution with negative padding")
    geometry = ConvGeometry(
        size=(size[0], size[1]),
        stride=(stride[0], stride[1]),
        padding=(*padding[0], *padding[1]),
        dilation=(dilation[0], dilation[1]),
        groups=window.groups,
        padding_mode=window.mode,
    )
    return (Conv if window.output_padding is None else TransposedConv)(
        name=name,
        weight=kernel,
        bias=bias,
        input_shape=input_shape,
        parameters=parameters,
        geometry=geometry,
    )


def _channels_swapped(kernel: Tensor, groups: int) -> Tensor:
    """The kernel with inputs and outputs exchanged, in each group."""
    return kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)  # type: ignore[no-any-return]

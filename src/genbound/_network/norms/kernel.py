"""A convolution in the form that the proofs work on: which input each tap of each output reads."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import InputError
from genbound._network.norms.dense import largest_entry, normalized

PaddingMode = Literal["zeros", "circular", "reflect", "replicate"]


@dataclass(frozen=True)
class ConvGeometry:
    """A convolution on maps of `size` (height, width). A 1-D convolution has height 1.

    `padding` is (top, bottom, left, right).
    """

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    padding_mode: PaddingMode = "zeros"

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve a batch of shape (n, channels, height, width). Gradients flow."""
        top, bottom, left, right = self.padding
        if self.padding_mode == "zeros" and (top, left) == (bottom, right):
            padding = (top, left)
        else:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = functional.pad(x, (left, right, top, bottom), mode), (0, 0)
        return functional.conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)


Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Axis:
    """Tap t of output i reads position `start + i·stride + t·dilation`.

    Positions outside `range(size)` are padding.
    """

    size: int
    outputs: int
    taps: int
    start: int
    stride: int
    dilation: int
    mode: PaddingMode

    @property
    def reach(self) -> int:
        """The distance from an output's first tap to its last."""
        return (self.taps - 1) * self.dilation

    @property
    def stop(self) -> int:
        """One past the last position read."""
        return self.start + (self.outputs - 1) * self.stride + self.reach + 1

    @property
    def phases(self) -> int:
        """Taps this far apart read the same inputs, at different outputs."""
        return min(self.taps, self.stride // math.gcd(self.stride, self.dilation))

    @property
    def spacing(self) -> int:
        """How many outputs apart they do so."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def degree(self) -> int:
        """The degree of the convolution's symbol: 0 if no two outputs read one position."""
        return (self.taps - 1) // self.phases

    def sources(self) -> Indices:
        """The input whose value stands at each position from `start` to `stop`; −1 for zero."""
        positions = np.arange(self.start, self.stop)
        if self.mode == "zeros":
            return np.where((positions >= 0) & (positions < self.size), positions, -1)
        if self.mode == "circular":
            return positions % self.size
        if self.mode == "replicate":
            return positions.clip(0, self.size - 1)
        period = max(1, 2 * self.size - 2)
        return np.minimum(positions % period, -positions % period)

    def reads(self) -> Indices:
        """The input that each output (row) reads with each tap (column); −1 for zero."""
        windows = sliding_window_view(self.sources(), self.reach + 1)
        return windows[:: self.stride, :: self.dilation]

    def copies(self) -> int:
        """The most positions at which one input stands."""
        return 1 if self.mode == "zeros" else int(np.bincount(self.sources()).max())

    def live_taps(self) -> list[int]:
        """The taps that read an input at least once, and not only zeros."""
        if self.mode != "zeros":
            return list(range(self.taps))
        return [tap for tap in range(self.taps) if self._live_outputs(tap)]

    def undilated(self) -> "Axis":
        """An axis of the same norm without dilation, where there is one.

        The map falls apart into one for each residue of the dilation. If they all start alike,
        the first contains the others.
        """
        step = self.dilation
        if self.mode != "zeros" or self.stride > 1 or self.start % step:
            return self
        size, outputs = -(-self.size // step), -(-self.outputs // step)
        return replace(self, size=size, outputs=outputs, start=self.start // step, dilation=1)

    def trimmed(self) -> "Axis":
        """The same map without the taps and outputs, at either end, that read only zeros."""
        if self.mode != "zeros":
            return self
        taps = self.live_taps()
        first, last = self._live_outputs(taps[-1])[0], self._live_outputs(taps[0])[-1]
        start = self.start + first * self.stride + taps[0] * self.dilation
        return replace(self, outputs=last - first + 1, taps=taps[-1] - taps[0] + 1, start=start)

    def _live_outputs(self, tap: int) -> range:
        offset = self.start + tap * self.dilation
        end = (self.size - 1 - offset) // self.stride + 1
        return range(max(0, -(offset // self.stride)), min(self.outputs, end))


def axes_of(geometry: ConvGeometry, kernel: tuple[int, ...]) -> tuple[Axis, Axis]:
    """The vertical and horizontal axes of a convolution with a kernel of this height and width."""

    def along(index: int) -> Axis:
        size, stride = geometry.size[index], geometry.stride[index]
        taps, dilation = kernel[index], geometry.dilation[index]
        before, after = geometry.padding[2 * index : 2 * index + 2]
        room = size + before + after - (taps - 1) * dilation
        if min(size, stride, dilation, room) < 1 or min(before, after) < 0:
            raise InputError(f"A kernel of {kernel[0]} × {kernel[1]} does not fit {geometry}.")
        outputs = (room - 1) // stride + 1
        axis = Axis(size, outputs, taps, -before, stride, dilation, geometry.padding_mode)
        return axis if before or axis.stop > size else replace(axis, mode="zeros")

    return along(0), along(1)


@dataclass(frozen=True)
class Kernel:
    """Float64 `taps` of shape (height, width, groups, outputs, inputs), and where they read.

    `mass` is the sum of the taps' Frobenius norms, in the group where that is largest. Every
    allowance for rounding is measured in it.
    """

    taps: Tensor
    axes: tuple[Axis, Axis]
    mass: float

    @property
    def unsigned_norm(self) -> float:
        """Bounds the norm of the convolution with the moduli of the taps."""
        return self.mass * math.sqrt(self.axes[0].copies() * self.axes[1].copies())


def kernel_of(weight: Tensor, geometry: ConvGeometry) -> tuple[Kernel, int] | None:
    """The convolution divided by 2^exponent, and that exponent. None if no tap has any effect."""
    down, across = (axis.undilated() for axis in axes_of(geometry, weight.shape[2:]))
    largest = largest_entry(weight)
    taps = weight.detach().unflatten(0, (geometry.groups, -1)).permute(3, 4, 0, 1, 2)
    for dim, axis in enumerate((down, across)):
        live = axis.live_taps()
        if not live:
            return None
        if len(live) < axis.taps:
            dead = torch.ones(axis.taps, dtype=torch.bool, device=taps.device)
            dead[live] = False
            taps = taps.index_fill(dim, dead.nonzero()[:, 0], 0)
            taps = taps.narrow(dim, live[0], live[-1] - live[0] + 1)
            largest = largest_entry(taps)
    if largest == 0:
        return None
    taps, exponent = normalized(taps, largest)
    mass = torch.linalg.vector_norm(taps, dim=(3, 4)).sum((0, 1)).max()
    return Kernel(taps, (down.trimmed(), across.trimmed()), float(mass)), exponent

"""A convolution along one axis: which input each tap of each output reads."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._norms.geometry import ConvGeometry, PaddingMode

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

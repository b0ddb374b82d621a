"""A lower bound on a convolution's norm: the gain of its transpose on an actual vector."""

import cmath
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from genbound._network.norms.dense import gain, lanczos, noise, slack
from genbound._network.norms.kernel import Axis, Kernel
from genbound._network.norms.torus import Ring, Wave

FEW_STEPS, MOST_STEPS = 16, 200
MOST_ENTRIES = 2**26
FLOPS_PER_TAP = 1e6
"""The overhead of handling one tap, in floating-point operations."""
FLOPS_PER_PASS = 16
"""What reading and writing one number costs, in floating-point operations."""


class Operator:
    """A convolution as a linear map, made of plain matrix products, whose rounding is known.

    Its inputs and outputs have shape (groups, channels, height, width).
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._extent = tuple(axis.stop - axis.start for axis in kernel.axes)
        windows = itertools.product(*map(_slices, kernel.axes))
        self._taps = list(zip(kernel.taps.flatten(0, 1), windows, strict=True))
        # Only the inputs that are read take part, so they are numbered afresh.
        ranks = (np.unique(axis.sources(), return_inverse=True)[1] for axis in kernel.axes)
        self._sources = [torch.from_numpy(rank).to(kernel.taps.device) for rank in ranks]

    def __call__(self, x: Tensor) -> Tensor:
        for dim, axis, sources in zip((2, 3), self._kernel.axes, self._sources, strict=True):
            if axis.mode == "zeros":
                ends = (max(0, -axis.start), max(0, axis.stop - axis.size))
                x = functional.pad(x, (0, 0) * (3 - dim) + ends)
            else:
                x = x.index_select(dim, sources)
        down, across = (axis.outputs for axis in self._kernel.axes)
        y = x.new_zeros(*self._kernel.taps.shape[2:4], down * across)
        for tap, (rows, columns) in self._taps:
            y.baddbmm_(tap, x[:, :, rows, columns].flatten(2))
        return y.view(*y.shape[:2], down, across)

    def transposed(self, y: Tensor) -> Tensor:
        x = y.new_zeros(len(y), self._kernel.taps.shape[4], *self._extent)
        flat = y.flatten(2)
        for tap, (rows, columns) in self._taps:
            x[:, :, rows, columns].add_(torch.bmm(tap.mT, flat).unflatten(2, y.shape[2:]))
        for dim, axis, sources in zip((2, 3), self._kernel.axes, self._sources, strict=True):
            if axis.mode == "zeros":
                first = max(0, -axis.start)
                x = x.narrow(dim, first, min(axis.stop, axis.size) - axis.start - first)
            else:
                x = x.movedim(dim, 0)
                merged = x.new_zeros(int(sources.max()) + 1, *x.shape[1:])
                x = merged.index_put_((sources,), x, accumulate=True).movedim(0, dim)
        return x

    def witnessed(self, y: Tensor) -> float:
        """The lower bound that an output proves."""
        return gain(y, self.transposed(y), _allowance(self._kernel))


def _allowance(kernel: Kernel) -> float:
    """Bounds the rounding error of the transposed convolution, on an output of norm 1."""
    height, width, _, outputs, _ = kernel.taps.shape
    copies = math.prod(axis.copies() for axis in kernel.axes)
    return slack(outputs + height * width + copies) * kernel.unsigned_norm


class Witness(NamedTuple):
    """Lower bounds from the torus's best `wave`, on `density` outputs for each degree."""

    kernel: Kernel
    rings: tuple[Ring, Ring]
    wave: Wave
    density: int

    def plain(self) -> float:
        """What the wave itself proves, in its own group."""
        part = self._own_group(next(self._corners()))
        channels, planes = self._factors(part)
        # The wave lies in two directions of channel space, so only those need be convolved.
        image = Operator(replace(part, taps=channels.T @ part.taps)).transposed(planes[None])
        output = torch.tensordot(channels, planes, 1)
        spread = float(channels.norm() * planes.norm() / output.norm())
        return gain(output, image, 2 * spread * _allowance(part))

    def polished(self) -> float:
        """What the wave proves after one step of power iteration."""
        part = self._own_group(next(self._corners()))
        operator = Operator(part)
        output = operator(operator.transposed(self._output(part)[None]))
        return operator.witnessed(output) if output.any() else 0.0

    def refined(self, flops: float, tolerance: float, enough: float) -> float:
        """What Lanczos reaches from the wave, stopping once it has `enough`."""
        parts = list(self._corners())
        flops_each = flops / len(parts)
        too_dear = _affordable_steps(parts[0], flops_each) < FEW_STEPS
        if too_dear and len(parts) > 1 and self.density > 1:  # Edge modes fit in small corners.
            return self._replace(density=self.density // 2).refined(flops, tolerance, enough)
        return max(self._refined(part, flops_each, tolerance, enough) for part in parts)

    def _refined(self, part: Kernel, flops: float, tolerance: float, enough: float) -> float:
        group = self.wave.group
        if _affordable_steps(part, flops) < FEW_STEPS:
            part, group = self._own_group(part), 0
        if (steps := _affordable_steps(part, flops)) < 2:
            return 0.0
        # The noise reaches the other groups, and the modes that cling to a padded edge.
        output = self._output(part)
        start = noise(output.expand(part.taps.shape[2], -1, -1, -1))
        direction = functional.normalize(output.flatten(), dim=0).view_as(output)
        start[group] += 4 * start.norm() * direction
        operator = Operator(part)

        def square(y: Tensor) -> Tensor:
            return operator(operator.transposed(y))

        ritz = lanczos(square, start, steps, tolerance, enough**2)
        return operator.witnessed(ritz.vector)

    def _own_group(self, part: Kernel) -> Kernel:
        return replace(part, taps=part.taps[:, :, self.wave.group, None])

    def _corners(self) -> Iterator[Kernel]:
        """The convolution with only some of a large map's outputs: their norm is no larger."""
        for down, across in itertools.product(*map(self._ends, self.kernel.axes, self.rings)):
            yield replace(self.kernel, axes=(down, across))

    def _ends(self, axis: Axis, ring: Ring) -> list[Axis]:
        outputs = 3 + self.density * axis.degree * axis.spacing
        if axis.mode != "zeros":
            outputs += self.density + max(-axis.start, axis.stop - axis.size)
        if ring.closed or outputs >= axis.outputs:
            return [axis]
        first = replace(axis, outputs=outputs)
        last = replace(first, start=axis.start + (axis.outputs - outputs) * axis.stride)
        return [first] if axis.mode == "zeros" else [first, last]

    def _output(self, part: Kernel) -> Tensor:
        """The wave as a real output of one group, fading toward any edge."""
        wave: Tensor = torch.tensordot(*self._factors(part), 1)
        return wave

    def _factors(self, part: Kernel) -> tuple[Tensor, Tensor]:
        """That output as the product of channels × 2 and 2 × height × width."""
        profiles = []
        for axis, ring, step in zip(part.axes, self.rings, self.wave.steps, strict=True):
            places = torch.arange(axis.outputs, dtype=torch.float64, device=part.taps.device)
            profile = torch.exp(1j * step * (axis.stride // ring.axis.stride) * places)
            window = torch.sin((places + 1) * (math.pi / (axis.outputs + 1)))
            profiles.append(profile if ring.closed else profile * window)
        # Of all its complex multiples, take the one whose real part is largest.
        square = math.prod(complex(each.square().sum()) for each in (self.wave.channels, *profiles))
        channels = self.wave.channels * cmath.exp(-0.5j * cmath.phase(square))
        plane = torch.outer(*profiles)
        return torch.view_as_real(channels), torch.stack([plane.real, -plane.imag])


def _affordable_steps(kernel: Kernel, flops: float) -> int:
    height, width, groups, outputs, inputs = kernel.taps.shape
    positions = groups * math.prod(axis.outputs for axis in kernel.axes)
    per_tap = 4 * outputs * inputs + 4 * FLOPS_PER_PASS * (outputs + inputs)
    steps = int(flops / (height * width * (positions * per_tap + FLOPS_PER_TAP)))
    return min(steps, MOST_STEPS, MOST_ENTRIES // (positions * outputs))


def _slices(axis: Axis) -> list[slice]:
    """The positions that each tap reads, counted from the axis's start."""
    length = (axis.outputs - 1) * axis.stride + 1
    firsts = range(0, axis.reach + 1, axis.dilation)
    return [slice(first, first + length, axis.stride) for first in firsts]

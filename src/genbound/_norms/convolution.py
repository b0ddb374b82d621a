"""The norm of a convolution."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from genbound._norms.banded import affordable_plan, banded_bound
from genbound._norms.geometry import ConvGeometry
from genbound._norms.interval import Interval
from genbound._norms.kernel import Kernel, kernel_of
from genbound._norms.rounding import rescaled
from genbound._norms.torus import Ring, ring_around, torus_bound
from genbound._norms.witness import refined_bound, wave_bound


class Effort(NamedTuple):
    """How hard to try. No setting here can make a bound false."""

    gap: float
    """Stop once the upper end is within this fraction of the lower."""
    density: int
    """The most frequencies to test along an axis, for each degree of the symbol."""
    flops_per_percent: float
    """What it is worth to close one percent of the gap."""
    flops: float
    """The most to spend on any one optional step."""


DEFAULT = Effort(gap=0.01, density=24, flops_per_percent=2e9, flops=3e10)
TIGHT = Effort(gap=1e-4, density=96, flops_per_percent=1e12, flops=5e11)


@torch.no_grad()
def conv_norm(weight: Tensor, geometry: ConvGeometry, *, tight: bool = False) -> Interval:
    """Enclose the operator norm of a convolution at its real input size, rounding allowed for.

    The upper end comes from a torus (Sedghi, Gupta, Long 2019) or, where that is loose and the
    layer small, from the unrolled matrix itself. The lower end is the gain of an actual vector.
    `tight` spends seconds rather than milliseconds on closing the gap.

    >>> geometry = ConvGeometry(size=(32, 32), padding=(1, 1, 1, 1))
    >>> [round(end, 4) for end in conv_norm(torch.full((1, 1, 3, 3), 1 / 3), geometry)]
    [2.9819, 2.9819]
    """
    if not (found := kernel_of(weight, geometry)):
        return Interval(0.0, 0.0)
    kernel, exponent = found
    effort = TIGHT if tight else DEFAULT

    rings = _rings(kernel, effort)
    upper, wave = torus_bound(kernel, rings, every_twist=tight)
    lower = wave_bound(kernel, rings, wave, effort.density)
    if flops := _budget(lower, upper, effort):
        enough = upper / (1 + effort.gap)
        lower = max(
            lower,
            refined_bound(
                kernel,
                rings,
                wave,
                effort.density,
                flops=flops,
                tolerance=effort.gap / 50,
                enough=enough,
            ),
        )
    if flops := _budget(lower, upper, effort):
        worth = upper / (lower * (1 + effort.gap / 2)) if lower else math.inf
        if plan := affordable_plan(kernel, flops, worth):
            upper = banded_bound(plan, lower, effort.gap / 10, upper)
    return rescaled(lower, upper, exponent)


def _rings(kernel: Kernel, effort: Effort) -> tuple[Ring, Ring]:
    """The torus: under circular padding the input's own, unless it has too many frequencies."""
    down, across = (ring_around(axis, math.inf) for axis in kernel.axes)
    height, width, groups, outputs, inputs = kernel.taps.shape
    flops_per_output = groups * height * width * (outputs + 8) * (inputs + 8)
    if down.closed or across.closed:
        positions = math.prod(axis.outputs for axis in kernel.axes)
        if positions * flops_per_output <= effort.flops / 4:
            return down, across
    down, across = (ring_around(axis, effort.density) for axis in kernel.axes)
    return down, across


def _budget(lower: float, upper: float, effort: Effort) -> float:
    """The floating-point operations that the remaining gap is worth."""
    gap = upper / lower - 1 if lower else math.inf
    return min(effort.flops, 100 * gap * effort.flops_per_percent) if gap > effort.gap else 0.0

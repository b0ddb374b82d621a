"""The norm of a convolution, and estimates of a layer's singular values for drawing."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._network.norms.banded import affordable_plan, banded_bound
from genbound._network.norms.dense import (
    Interval,
    lanczos,
    largest_entry,
    noise,
    normalized,
    rescaled,
    times_power_of_two,
)
from genbound._network.norms.kernel import ConvGeometry, Kernel, kernel_of
from genbound._network.norms.torus import (
    Frequencies,
    Ring,
    angles,
    polyphase,
    ring_around,
    torus_bound,
)
from genbound._network.norms.witness import Witness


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

    def worth(self, lower: float, upper: float) -> float:
        """The floating-point operations that it is worth to close this gap."""
        percent = 100 * (upper / lower - 1) if lower else math.inf
        return min(self.flops, percent * self.flops_per_percent)


DEFAULT = Effort(gap=0.01, density=24, flops_per_percent=2e9, flops=3e10)
TIGHT = Effort(gap=1e-4, density=96, flops_per_percent=1e12, flops=5e11)


@torch.no_grad()
def conv_norm(weight: Tensor, geometry: ConvGeometry, *, tight: bool = False) -> Interval:
    """Enclose the operator norm of a convolution at its real input size, rounding allowed for.

    The upper end comes from a torus (Sedghi, Gupta, Long 2019) or, where that is loose and the
    layer small, from the unrolled matrix itself. The lower end is the gain of an actual vector.
    `tight` spends seconds rather than milliseconds on closing the gap.

    >>> geometry = ConvGeometry(size=(32, 32), padding=(1, 1, 1, 1))
    >>> [round(end, 2) for end in conv_norm(torch.full((1, 1, 3, 3), 1 / 3), geometry)]
    [2.98, 2.98]
    """
    if not (found := kernel_of(weight, geometry)):
        return Interval(0.0, 0.0)
    kernel, exponent = found
    effort = TIGHT if tight else DEFAULT

    rings = _rings(kernel, effort)
    upper, wave = torus_bound(kernel, rings, every_twist=tight)
    witness = Witness(kernel, rings, wave, effort.density)
    lower = witness.plain()
    if upper > lower * (1 + effort.gap):
        lower = max(lower, witness.polished())
    if upper > lower * (1 + effort.gap):
        flops = effort.worth(lower, upper) / 4
        lower = max(lower, witness.refined(flops, effort.gap / 5, upper / (1 + effort.gap)))
    if upper > lower * (1 + effort.gap):
        flops = effort.worth(lower * (1 + effort.gap), upper)
        plan = affordable_plan(kernel, flops, enough=1 + effort.gap / 2)
        if plan and lower * (plan.factor + effort.gap / 2) < upper:
            # Lanczos can rest on a plateau, and a low guess wastes factorisations.
            lower = max(lower, witness.refined(flops / 8, effort.gap / 200, upper))
            margin = max(effort.gap / 10, (plan.factor - 1) / 10)
            upper = banded_bound(plan, lower, margin, upper)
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


EXACT_WORK = 2**24
"""The most multiplications for which the eigenvalues are computed and not estimated."""
QUADRATURE_STEPS = 32


def singular_values(
    weight: Tensor, geometry: ConvGeometry | None = None, count: int = 32
) -> tuple[float, ...]:
    """Estimate up to `count` singular values, evenly spaced in rank from largest to smallest.

    A convolution is taken on a small torus, whatever its padding.

    >>> singular_values(torch.diag(torch.tensor([1.0, 4.0, 2.0, 3.0, 5.0])), count=3)
    (5.0, 3.0, 1.0)
    """
    if geometry is None:
        matrix, exponent = normalized(weight, largest_entry(weight))
        matrices = matrix[None]
    elif found := kernel_of(weight, geometry):
        matrices, exponent = _symbols(found[0]), found[1]
    else:
        return (0.0,) * count
    if matrices.shape[1] > matrices.shape[2]:
        matrices = matrices.mT
    squares = _eigenvalue_quantiles(matrices, min(count, math.prod(matrices.shape[:2])))
    return tuple(times_power_of_two(math.sqrt(max(0, square)), exponent) for square in squares)


def _symbols(kernel: Kernel) -> Tensor:
    """Every group's matrices at a few frequencies, and fewer if the matrices are large."""
    taps = polyphase(kernel.taps, kernel.axes)
    side = 2 * min(6, max(1, math.isqrt(2**16 // taps[0, 0].numel())))
    down, across = (side if size > 1 else 1 for size in taps.shape[:2])
    grid = torch.cartesian_prod(torch.arange(down), torch.arange(across)).to(taps.device)
    phase, flat = angles(Frequencies(grid, (down, across)), taps), taps.flatten(0, 1).flatten(1)
    symbols = phase.cos() @ flat
    if max(down, across) > 2:  # At 0 and π they are real.
        symbols = torch.complex(symbols, phase.sin() @ flat)
    return symbols.view(-1, *taps.shape[3:])


def _eigenvalue_quantiles(matrices: Tensor, count: int) -> NDArray[np.float64]:
    """Falling quantiles of the eigenvalues of all the `matrices @ matrices.mH` together."""
    size = matrices.shape[1]
    if size <= QUADRATURE_STEPS or matrices.numel() * size <= EXACT_WORK:
        values = torch.linalg.eigvalsh(matrices @ matrices.mH).flatten().sort().values.cpu().numpy()
        return np.asarray(values[np.linspace(len(values) - 1, 0, count).round().astype(int)])
    # Gauss quadrature of the spectrum as a random vector sees it.
    ritz = lanczos(
        lambda x: matrices @ (x.mH @ matrices).mH, noise(matrices[:, :, :1]), QUADRATURE_STEPS
    )
    ranks = ritz.shares.cumsum() - ritz.shares / 2
    return np.interp(np.linspace(1, 0, count), ranks, ritz.values)

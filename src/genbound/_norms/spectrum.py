"""Estimates of a layer's singular values, for drawing. No bound may use them."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._norms.geometry import ConvGeometry
from genbound._norms.kernel import Kernel, kernel_of
from genbound._norms.lanczos import lanczos, noise
from genbound._norms.rounding import largest_entry, normalized, times_power_of_two
from genbound._norms.symbol import Frequencies, angles, polyphase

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

"""The heavy tail of a layer's eigenvalues (Martin and Mahoney 2021)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LEAST_EIGENVALUES = 20
_LEAST_TAIL = 5
_MOST_CUTS = 2000


def eigenvalues(weight: Tensor) -> NDArray[np.float64]:
    """The non-zero eigenvalues of WᵀW, ascending. A kernel's taps are matrices of their own."""
    taps = weight.double().reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    if taps.shape[1] > taps.shape[2]:
        taps = taps.mT
    values = np.sort(torch.linalg.eigvalsh(taps @ taps.mT).flatten().cpu().numpy())
    kept: NDArray[np.float64] = values[values > 1e-12 * values[-1]]
    return kept


def tail_exponent(ascending: NDArray[np.float64]) -> float | None:
    """α of a density ∝ λ^−α, by maximum likelihood on the tail that a power law fits best.

    The tail's start minimises the Kolmogorov–Smirnov distance (Clauset, Shalizi and Newman 2009).
    There is no α for too few values, or for equal ones.
    """
    if len(ascending) < LEAST_EIGENVALUES:
        return None
    logs, last = np.log(ascending), len(ascending) - _LEAST_TAIL
    fits = []
    for start in np.linspace(0, last, min(last + 1, _MOST_CUTS)).round().astype(int):
        excess = logs[start:] - logs[start]
        if excess[-1] > 1e-6:
            rate = 1 / excess.mean()
            above = np.arange(1, len(excess) + 1) / len(excess) + np.expm1(-rate * excess)
            fits.append((max(above.max(), 1 / len(excess) - above.min()), 1 + rate))
    return float(min(fits)[1]) if fits else None

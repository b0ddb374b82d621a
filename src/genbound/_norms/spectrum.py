"""Estimates of a layer's singular values, for drawing."""

import torch
from torch import Tensor

from genbound._norms.geometry import ConvGeometry


def singular_values(
    weight: Tensor, geometry: ConvGeometry | None = None, count: int = 32
) -> tuple[float, ...]:
    """Estimate the `count` largest singular values, largest first."""
    return tuple(torch.linalg.svdvals(weight.detach().flatten(1).double())[:count].tolist())

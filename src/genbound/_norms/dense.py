"""The norm of a matrix."""

import torch
from torch import Tensor

from genbound._base.errors import InputError
from genbound._norms.interval import Interval


def dense_norm(weight: Tensor) -> Interval:
    """Enclose the largest singular value of a matrix."""
    if not weight.isfinite().all():
        raise InputError("The weight holds NaN or an infinity.")
    norm = float(torch.linalg.matrix_norm(weight.detach().double(), 2))
    return Interval(norm * (1 - 1e-9), norm * (1 + 1e-9))

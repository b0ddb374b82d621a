"""The norm of a matrix."""

import math

import torch
from torch import Tensor

from genbound._norms.gram import Search, gram, proven_level
from genbound._norms.interval import Interval
from genbound._norms.rounding import largest_entry, normalized, rescaled, slack


def dense_norm(weight: Tensor) -> Interval:
    """Enclose the largest singular value of a matrix, with rounding allowed for.

    The upper end is proved by a Cholesky factorisation (Rump 2006), and the lower end is the gain
    of an actual vector.

    >>> lower, upper = dense_norm(torch.tensor([[3.0, 0.0], [4.0, 0.0]]))
    >>> 4.999999 < lower <= 5 <= upper < 5.000001
    True
    """
    largest = largest_entry(weight)
    if largest == 0:
        return Interval(0.0, 0.0)
    matrix, exponent = normalized(weight, largest)
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.T
    size, terms = matrix.shape
    products = gram(matrix[None])
    mass = float(products[0].trace())

    search = Search(size, matrix.device)
    search.clear(0, matrix.new_full((1,), math.inf), lambda _: products)
    upper = math.sqrt(proven_level(search.level, size, size, slack(terms) * mass))
    lower = gain(search.vector, search.vector @ matrix, slack(size) * math.sqrt(mass))
    return rescaled(lower, upper, exponent)


def gain(vector: Tensor, image: Tensor, error: float) -> float:
    """A lower bound on `‖exact image‖ / ‖vector‖`, if `image` is within `error·‖vector‖` of it."""
    ratio = float(torch.linalg.vector_norm(image) / torch.linalg.vector_norm(vector))
    return max(0.0, ratio * (1 - slack(vector.numel() + image.numel())) - error)

"""Gram matrices, and the proof by Cholesky factorisation that their eigenvalues are small."""

from collections.abc import Callable

import torch
from torch import Tensor

from genbound._norms.lanczos import lanczos, noise
from genbound._norms.rounding import slack

PLAIN_PRODUCT_ROWS = 256
"""Up to this size, using a Gram matrix's symmetry costs more than it saves."""
PLAIN_EIGENSOLVER_ROWS = 64
"""Up to this size, a full eigensolver is quicker than Lanczos."""


def batch_entries(device: torch.device) -> int:
    """How many numbers to work on at once: a cache's worth on a CPU, and plenty on a GPU."""
    return 2**19 if device.type == "cpu" else 2**24


def gram(rows: Tensor, out: Tensor | None = None) -> Tensor:
    """`rows @ rows.mT` for a batch of real matrices, computing little more than one triangle."""
    size = rows.shape[1]
    if out is None:
        out = rows.new_empty(len(rows), size, size)
    if size <= PLAIN_PRODUCT_ROWS:
        return out.copy_(rows @ rows.mT)
    half = size // 2
    gram(rows[:, :half], out[:, :half, :half])
    gram(rows[:, half:], out[:, half:, half:])
    corner = rows[:, half:] @ rows[:, :half].mT
    out[:, half:, :half], out[:, :half, half:] = corner, corner.mT
    return out


def factor_below(matrices: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """Cholesky factors of `level·I − matrices`, and for which of the matrices there is one."""
    shifted = -matrices
    shifted.diagonal(dim1=-2, dim2=-1).add_(level)
    info = torch.empty(len(shifted), dtype=torch.int32, device=shifted.device)
    # LAPACK stores by columns, so on the transpose it works in place.
    factors = torch.linalg.cholesky_ex(shifted.mT, upper=True, out=(shifted.mT, info)).L.mT
    # Not every solver reports a NaN, and one anywhere in a row reaches its diagonal.
    return factors, (info == 0) & (factors.diagonal(dim1=-2, dim2=-1).real > 0).all(-1)


def proven_level(level: float, size: int, terms: int, error: float) -> float:
    """What a successful factorisation at `level` proves of the exact matrix's eigenvalues.

    The matrix has `size` rows and was computed to within `error` in norm, and the factorisation's
    inner products have at most `terms` terms (Rump 2006).
    """
    return (level + error) * (1 + (size + 1) * slack(terms))


class Search:
    """Raises `level` until it clears every positive semidefinite matrix that it is shown.

    `vector` is the best top eigenvector met on the way, and `where` is the family and index of
    its matrix.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.level = 2.0**-80
        self.vector = torch.empty(0)
        self.where = (0, 0)
        self._value = -float("inf")
        self._batch = max(1, batch_entries(device) // size**2)
        self._plain = size <= PLAIN_EIGENSOLVER_ROWS
        self._sample = max(1, 512 // size**2)
        self._margin = 1e-10 if self._plain else 1e-7

    def begin(self, family: int, ceilings: Tensor, matrices: Callable[[Tensor], Tensor]) -> None:
        """Take a first level, if there is none yet, from the matrices with the highest ceilings."""
        if not len(self.vector):
            first = ceilings.topk(min(self._sample, len(ceilings))).indices
            self._raise(family, first, matrices(first))

    def clear(self, family: int, ceilings: Tensor, matrices: Callable[[Tensor], Tensor]) -> None:
        """Clear `matrices(indices)` for every index whose known ceiling is above the level."""
        self.begin(family, ceilings, matrices)
        queue = (ceilings > self.level).nonzero()[:, 0]
        queue = queue[ceilings[queue].argsort(descending=True, stable=True)]
        for indices in queue.split(self._batch):
            indices = indices[ceilings[indices] > self.level]
            if not len(indices):
                return
            batch = matrices(indices)
            while (failed := ~factor_below(batch, self.level)[1]).any():
                indices, batch = indices[failed], batch[failed]
                step = -(-len(indices) // self._sample)
                spread = slice((step - 1) // 2, None, step)
                self._raise(family, indices[spread], batch[spread])

    def _raise(self, family: int, indices: Tensor, batch: Tensor) -> None:
        if self._plain:
            values, vectors = torch.linalg.eigh(batch)
            best = int(values[:, -1].argmax())
            value, vector = float(values[best, -1]), vectors[best, :, -1]
        else:
            best, matrix = 0, batch[0]
            ritz = lanczos(matrix.mv, noise(matrix[0]), steps=300, tolerance=2e-8)
            value, vector = float(ritz.values[-1]), ritz.vector
        if value > self._value:
            self._value, self.vector, self.where = value, vector, (family, int(indices[best]))
        if value <= self.level:  # The estimate does not explain the failure: it is too low.
            self._margin *= 8
        self.level = max(self.level, value) * (1 + self._margin)

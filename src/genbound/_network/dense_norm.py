"""The norm of a matrix, a Lipschitz bound for a chain of matrices, and the rounding in both.

Lanczos estimates guide the proofs, and no proof relies on them: a Cholesky factorisation shows that
a Gram matrix's eigenvalues are small. Proofs: docs/theory/norms.md and docs/theory/lipschitz.md.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from genbound._base.errors import InputError

STEPS_BETWEEN_CHECKS = 4
PLAIN_PRODUCT_ROWS = 256
"""Up to this size, using a Gram matrix's symmetry costs more than it saves."""
PLAIN_EIGENSOLVER_ROWS = 64
"""Up to this size, a full eigensolver is quicker than Lanczos."""


class Interval(NamedTuple):
    """`lower ≤ norm ≤ upper`, in exact arithmetic on the stored weights."""

    lower: float
    upper: float


def slack(terms: int) -> float:
    """Exceeds the relative error of a real or complex inner product of this many terms.

    It is 8 (terms + 8) unit roundoffs, so a few scalar operations around it are covered too.
    """
    return (terms + 8) * 2.0**-50


def largest_entry(weight: Tensor) -> float:
    """The largest modulus in a weight, which must be finite."""
    if weight.numel() == 0:
        return 0.0
    least, most = (float(end) for end in weight.detach().aminmax())
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError("The weight holds NaN or an infinity. Check whether training diverged.")
    return max(-least, most)


def normalized(weight: Tensor) -> tuple[Tensor, float]:
    """A float64 copy of `weight / unit` whose largest entry is in [1, 2), and that power of two."""
    unit = math.ldexp(0.5, math.frexp(largest_entry(weight))[1])
    copy = weight.detach().to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    return copy.div_(copy.new_tensor(unit)), unit


def rescaled(lower: float, upper: float, unit: float) -> Interval:
    """The interval times `unit`, rounded outward."""
    return Interval(math.nextafter(lower * unit, 0), math.nextafter(upper * unit, math.inf))


class Ritz(NamedTuple):
    """Approximate eigenvalues in rising order, the start's share in each, and the top vector."""

    values: NDArray[np.float64]
    shares: NDArray[np.float64]
    vector: Tensor


def noise(like: Tensor) -> Tensor:
    """A Gaussian tensor that is the same on every call and device."""
    generator = torch.Generator().manual_seed(0x6E6F726D)
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def lanczos(
    operator: Callable[[Tensor], Tensor],
    start: Tensor,
    steps: int,
    tolerance: float = -math.inf,
    enough: float = math.inf,
) -> Ritz:
    """Run Lanczos's method on a positive semidefinite operator.

    It stops after `steps` products, when the top value grows by less than the fraction
    `tolerance` between two checks, or when that value reaches `enough`.
    """
    basis = start.new_empty(min(steps, start.numel()), start.numel())
    vector = start.flatten() / torch.linalg.vector_norm(start)
    diagonal: list[Tensor] = []
    off_diagonal: list[Tensor] = []
    top = 0.0
    for step in range(1, len(basis) + 1):
        basis[step - 1] = vector
        image = operator(vector.view(start.shape)).flatten()
        diagonal.append(torch.vdot(vector, image).real)
        image = image - diagonal[-1] * vector
        if off_diagonal:
            image -= off_diagonal[-1] * basis[step - 2]
        # What rounding leaves of the earlier vectors would grow from step to step.
        image -= (basis[:step] @ image.conj()).conj() @ basis[:step]
        off_diagonal.append(torch.vdot(image, image).real.sqrt())
        vector = image / off_diagonal[-1]
        if step == len(basis) or step % STEPS_BETWEEN_CHECKS == 0:
            # Only here does a GPU have to catch up, so a run may have gone on past its end.
            main, off = torch.stack([*diagonal, *off_diagonal]).view(2, -1).cpu().numpy()
            spent = off <= 1e-7 * np.maximum.accumulate(np.abs(main))
            length = int(spent.argmax()) + 1 if spent.any() else step
            values, vectors = eigh_tridiagonal(main[:length], off[: length - 1])
            previous, top = top, float(values[-1])
            if spent.any() or top - previous <= tolerance * top or top >= enough:
                break
    mixture = torch.from_numpy(vectors[:, -1].copy()).to(basis)
    top_vector = (mixture @ basis[: len(mixture)]).view(start.shape)
    return Ritz(values.astype(np.float64), vectors[0] ** 2, top_vector)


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


def dense_norm(weight: Tensor) -> Interval:
    """Enclose the largest singular value of a matrix, with rounding allowed for.

    The upper end is proved by a Cholesky factorisation (Rump 2006), and the lower end is the gain
    of an actual vector.

    >>> lower, upper = dense_norm(torch.tensor([[3.0, 0.0], [4.0, 0.0]]))
    >>> 4.999999 < lower <= 5 <= upper < 5.000001
    True
    """
    matrix, unit = normalized(weight)
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.T
    size, terms = matrix.shape
    products = gram(matrix[None])
    if not (mass := float(products[0].trace())):
        return Interval(0.0, 0.0)

    search = Search(size, matrix.device)
    search.clear(0, matrix.new_full((1,), math.inf), lambda _: products)
    upper = math.sqrt(proven_level(search.level, size, size, slack(terms) * mass))
    lower = gain(search.vector, search.vector @ matrix, slack(size) * math.sqrt(mass))
    return rescaled(lower, upper, unit)


def gain(vector: Tensor, image: Tensor, error: float) -> float:
    """A lower bound on `‖exact image‖ / ‖vector‖`, if `image` is within `error·‖vector‖` of it."""
    ratio = float(torch.linalg.vector_norm(image) / torch.linalg.vector_norm(vector))
    return max(0.0, ratio * (1 - slack(vector.numel() + image.numel())) - error)


class ChainEnd(NamedTuple):
    """What a chain does to two inputs at distance 1.

    Their outputs differ by `exp(log_scale) · (matrix @ u + e)`, for some vectors with ‖u‖ ≤ 1 and
    ‖e‖ ≤ `error`.
    """

    log_scale: float
    matrix: Tensor
    error: float


def log_chain_bound(weights: Sequence[Tensor], stretch: float = 1.0) -> float:
    """ln of a Lipschitz bound of these layers, with activations of slopes in [0, 1] between them.

    It is infinite where the recursion of `chain_end` fails.

    >>> first, second = torch.diag(torch.tensor([2.0, 0.1])), torch.diag(torch.tensor([0.1, 2.0]))
    >>> round(math.exp(log_chain_bound([first, second])), 2)  # The product of the norms is 4.
    2.83
    """
    if (end := chain_end(weights, stretch)) is None:
        return math.inf
    log_norm = math.log(dense_norm(end.matrix).upper + end.error)
    return end.log_scale + log_norm + 2.0**-48 * (1 + abs(log_norm))


@torch.no_grad()
def chain_end(weights: Sequence[Tensor], stretch: float) -> ChainEnd | None:
    """The recursion of ECLipsE-Fast (Xu and Sivaranjani 2024), with rounding allowed for.

    Each multiplier is taken times `stretch`, which is below 2. A factorisation may fail.
    """
    # Two inputs at distance 1 give activations whose difference z has ‖factorᵀ z‖ ≤ g and
    # ‖z‖ ≤ reach·g, where ln g is the sum of `logs`.
    factor, reach, logs = None, 1.0, []
    for index, weight in enumerate(weights):
        matrix, unit = normalized(weight)
        logs.append(math.log(unit))
        error = 0.0
        if factor is not None:
            solved = torch.linalg.solve_triangular(factor, matrix.T, upper=False).T
            if not bool(solved.isfinite().all()):
                return None
            matrix, unit = normalized(solved)
            logs.append(math.log(unit))
            error = slack(len(factor)) * _frobenius(matrix) * _frobenius(factor) * reach
        if not (mass := _frobenius(matrix)):
            return None
        if index == len(weights) - 1:
            break
        size, terms = matrix.shape
        products = gram(matrix[None])
        top = lanczos(products[0].mv, noise(products[0, 0]), steps=100, tolerance=1e-4).values[-1]
        level = 2 * float(top) / stretch
        factors, exists = factor_below(products, level)
        if not exists.all():
            return None
        spill = slack(terms) * mass**2 + 2 * error * (2 * mass + error)
        half = proven_level(level, size, size, spill) / 2
        factor, reach = factors[0], 2 * (mass + error) / half
        logs.append(math.log(half))
    return ChainEnd(math.fsum(logs) + 2.0**-48 * sum(1 + abs(log) for log in logs), matrix, error)


def _frobenius(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix)) * (1 + slack(matrix.numel()))

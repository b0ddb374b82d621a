"""Rows as their user gave them, and the few things that can be done to any of them.

Rows are an array, a sparse matrix, a pandas frame or series, a list (of sentences or pictures,
say), or several of those side by side: a dictionary of named inputs, or a tuple of inputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError

Rows = Any


def parts(rows: Rows) -> list[Rows]:
    """Each of several inputs, or the only one."""
    if isinstance(rows, dict):
        return list(rows.values())
    return list(rows) if isinstance(rows, tuple) else [rows]


def each(function: Callable[[Rows], Any], rows: Rows) -> Any:
    """`function` of each input, in the same dictionary or tuple."""
    if isinstance(rows, dict):
        return {key: function(part) for key, part in rows.items()}
    return tuple(map(function, rows)) if isinstance(rows, tuple) else function(rows)


def count(rows: Rows) -> int:
    """How many rows there are."""
    first = parts(rows)[0]
    return len(first) if isinstance(first, list) else int(first.shape[0])


def take(rows: Rows, which: slice | NDArray[np.integer[Any]]) -> Rows:
    """The rows at these positions."""

    def from_one(part: Rows) -> Rows:
        if isinstance(part, list) and not isinstance(which, slice):
            return [part[position] for position in which.tolist()]
        return part.iloc[which] if hasattr(part, "iloc") else part[which]

    return each(from_one, rows)


def join(pieces: Sequence[Rows]) -> Rows:
    """Pieces of one form, one after the other."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if isinstance(first, dict):
        return {key: join([piece[key] for piece in pieces]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(join, zip(*pieces, strict=True)))
    if isinstance(first, list):
        return [row for piece in pieces for row in piece]
    if hasattr(first, "iloc"):
        import pandas as pd

        return pd.concat(pieces)
    if is_sparse(first):
        from scipy import sparse

        return sparse.vstack(pieces, format="csr")
    return np.concatenate(pieces)


def is_table(rows: Rows) -> bool:
    """Whether the rows are a pandas frame."""
    return hasattr(rows, "iloc") and rows.ndim == 2


def is_sparse(rows: Rows) -> bool:
    """Whether the rows are one of scipy's sparse matrices."""
    return hasattr(rows, "tocsr")


def is_numeric(rows: Rows) -> bool:
    """Whether the rows are one dense array of real numbers."""
    return isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"


def example_shape(rows: Rows) -> tuple[int, ...]:
    """The shape of one row. Sentences, pictures of mixed sizes and several inputs have none."""
    return tuple(map(int, getattr(rows, "shape", ())[1:]))


GIB = 2**30
MAX_VALUES = 2**26
MAX_ROWS = 10**9
MAX_CLASSES = 100_000
MAX_TABLE_BYTES = 4 * GIB
MAX_STREAM_BYTES = 16 * GIB
MAX_EXPANSION = 256
CHUNK_VALUES = 2**20


def check_size(name: str, n: int, shape: Sequence[int]) -> None:
    """Refuse data with no rows, no values, or too many of either."""
    values = math.prod(shape)
    if n <= 0:
        raise InputError(f"{name} holds no examples.")
    if n > MAX_ROWS:
        raise InputError(f"{name} claims {n:,} examples; the limit is {MAX_ROWS:,}.")
    if min(shape, default=1) <= 0:
        raise InputError(f"{name} holds no features: one example has shape {tuple(shape)}.")
    if values > MAX_VALUES:
        raise InputError(f"{name}: one example has {values:,} values; the limit is {MAX_VALUES:,}.")


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    """Refuse a small file that would unpack to a huge one."""
    if unpacked > max(GIB, MAX_EXPANSION * packed):
        raise InputError(
            f"{name} claims to unpack from {packed:,} to {unpacked:,} bytes. Beyond 1 GiB the "
            f"limit is {MAX_EXPANSION}-fold; if the data is real, store it uncompressed."
        )


def chunk_rows(shape: Sequence[int]) -> int:
    """How many examples of this shape to read at a time."""
    return max(1, CHUNK_VALUES // max(1, math.prod(shape)))

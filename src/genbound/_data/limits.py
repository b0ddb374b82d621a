"""Limits on what is read. Each lies above what real data needs, and is checked before reading."""

import math
from collections.abc import Sequence

from genbound._base.errors import InputError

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

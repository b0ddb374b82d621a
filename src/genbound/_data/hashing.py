"""Quick hashes of rows, for counting repeats. They are not cryptographic: see `Examples.digest`."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from genbound._data.labels import Array

_CACHED_VALUES = 2**16


def row_hashes(rows: Array) -> NDArray[np.uint64]:
    """A hash of each row's values rounded to float32, so that it is the same for any dtype.

    It is the sum of key × word modulo 2⁶⁴ over the row's 32-bit words, with fixed pseudo-random
    keys. Each word's high half is first folded into its low half: otherwise rows that differ
    only in signs and exponents would differ only in the sum's top bits.
    """
    keys = _keys(rows.shape[1])
    hashes = np.empty(len(rows), np.uint64)
    step = max(1, _CACHED_VALUES // len(keys))
    with np.errstate(over="ignore"):
        for start in range(0, len(rows), step):
            values = rows[start : start + step].astype(np.float32)
            values += 0.0  # −0.0 becomes 0.0
            words = values.view(np.uint32)
            words ^= words >> 16
            hashes[start : start + step] = np.einsum("ij,j->i", words.astype(np.uint64), keys)
    return hashes


@lru_cache(maxsize=2)
def _keys(width: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"genbound").digest(8 * width), "<u8")

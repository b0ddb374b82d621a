"""Rows as their user gave them, and `Sample`, in which every reader returns them.

Rows are an array, a sparse matrix, a pandas frame or series, a list (of sentences or pictures,
say), or several of those side by side: a dictionary of named inputs, or a tuple of inputs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.text import listing
from genbound._data.labels import Array, Place, check_spellings, encode, in_order

Rows = Any
Chunk = tuple[Rows, Array | None]

GIB = 2**30
MAX_VALUES = 2**26
MAX_ROWS = 10**9
MAX_TABLE_BYTES = 4 * GIB
MAX_STREAM_BYTES = 16 * GIB
MAX_EXPANSION = 256
CHUNK_VALUES = 2**20
_FIRST_ROWS = 5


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


def are_arrays(items: Iterable[Any]) -> bool:
    """Whether each item is an array or a tensor with at least one axis."""
    return all(len(getattr(item, "shape", ())) for item in items)


def channels_last(shape: Sequence[int]) -> bool:
    """Whether an image's shape can only be (H, W, C)."""
    return shape[-1] <= 4 < shape[0] or shape[-1] == 1 < shape[0]


def example_shape(rows: Rows) -> tuple[int, ...]:
    """The shape of one row. Sentences, pictures of mixed sizes and several inputs have none."""
    return tuple(map(int, getattr(rows, "shape", ())[1:]))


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


def check_names(name: str, names: Sequence[str]) -> None:
    """Refuse a table in which two columns have one name."""
    if repeated := [title for title, times in Counter(names).items() if title and times > 1]:
        raise InputError(f"{name} has several columns named {listing(repeated)}. Rename them.")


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


def numbered_row(row: int) -> str:
    """Where a row stands in data that has no lines."""
    return f"row {row} (counting from 0)"


def shifted(place: Place, start: int) -> Place:
    """`place` for a piece of the data that begins at row `start`."""
    return lambda row: place(start + row)


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows as they are stored. Every pass gives the same rows in the same order.

    `read` starts a pass, in chunks of (rows, labels). `known` holds the labels that are at hand
    without a pass: all of them, or for a loader those of its first batch. Unlabelled data has
    `None` for both. `place` says where a row stands, in the user's terms, and `notes` tell what was
    left out or assumed.
    """

    name: str
    n: int
    shape: tuple[int, ...]
    """Of one example as numbers. A table's does not count `row_numbers` and `aside`."""
    read: Callable[[], Iterator[Chunk]]
    known: Array | None
    columns: tuple[str, ...] | None = None
    """The tidied names of a table's features, without `row_numbers` and `aside`."""
    layout: str | None = None
    notes: tuple[Note, ...] = ()
    place: Place = numbered_row
    label: str | None = None
    """The column or key that holds the labels, if they have a name."""
    row_numbers: tuple[str, ...] = ()
    """Columns that only number the rows. They stay in the frames, for a model that names them."""
    aside: tuple[str, ...] = ()
    """Columns that say which subgroup or group a row is in. They too stay in the frames."""
    uneven: str | None = None
    """Why the rows do not make one array, where that is known without a pass."""
    table: Any = None
    """The table that it was read from, with its dropped columns."""
    origins: Array | None = None
    """For a Dataset, a key for each row's item in the dataset under any Subset or ConcatDataset."""
    decoded: bool = False
    """Whether genbound, and not the user, put the channels of these pictures first."""
    written: Callable[[str], Any] | None = None
    """For a text file, a whole column as it is written there, indexed as the frames are."""

    def __post_init__(self) -> None:
        check_size(self.name, self.n, self.shape)

    @property
    def natural_shape(self) -> tuple[int, ...]:
        """What a model built for this data takes: (C, H, W) for images, (d,) for tables."""
        shape = self.shape or (1,)
        if len(shape) == 2:
            return (1, *shape) if min(shape) > 1 else (max(shape),)
        if len(shape) == 3 and (self.layout == "nhwc" if self.layout else channels_last(shape)):
            return (shape[2], shape[0], shape[1])
        return shape

    @cached_property
    def first(self) -> Rows:
        """A few rows from the start, to see their form and to try a model on."""
        return take(next(self.chunks())[1], slice(_FIRST_ROWS))

    @property
    def all_known(self) -> bool:
        """Whether `known` holds every row's label."""
        return self.known is not None and len(self.known) == self.n

    @cached_property
    def known_labels(self) -> tuple[str, ...]:
        """The distinct labels among `known`."""
        return () if self.known is None else self._distinct([(0, None, self.known)])

    def labels(self) -> tuple[str, ...]:
        """The distinct labels, sorted, as text. For a loader this takes one pass."""
        return self.known_labels if self.known is None or self.all_known else self._all_labels

    @cached_property
    def _all_labels(self) -> tuple[str, ...]:
        return self._distinct(track(self.chunks(), "Reading labels"))

    def _distinct(self, chunks: Iterable[tuple[int, Rows, Any]]) -> tuple[str, ...]:
        found: dict[str, None] = {}
        for start, _, y in chunks:
            found |= dict.fromkeys(encode(y, self.name, shifted(self.place, start))[0])
        check_spellings(found, f"the labels of {self.name}")
        return in_order(found)

    def without_labels(self) -> "Sample":
        """The same rows as unlabelled data."""
        return replace(self, read=lambda: ((x, None) for x, _ in self.read()), known=None)

    def chunks(self) -> Iterator[tuple[int, Rows, Array | None]]:
        """One pass: each chunk with its first row's number. It yields exactly `n` rows or fails."""
        start = 0
        for x, y in self.read():
            rows = count(x)
            if (y is not None and len(y) != rows) or start + rows > self.n:
                break
            yield start, x, y
            start += rows
        else:
            if start == self.n:
                return
        raise InputError(
            f"{self.name} did not give the {self.n:,} examples that it holds. It changed while it "
            "was read, or a collate function drops or adds rows."
        )


def with_labels(pieces: Iterable[Rows], y: Array | None) -> Iterator[Chunk]:
    """Pair successive pieces of the rows with their labels."""
    start = 0
    for x in pieces:
        stop = start + count(x)
        yield x, None if y is None else y[start:stop]
        start = stop


def check_counts(name: str, examples: int, labels: int) -> None:
    """Refuse values and labels of different lengths."""
    if examples != labels:
        raise InputError(f"{name} has {examples:,} examples but {labels:,} labels.")

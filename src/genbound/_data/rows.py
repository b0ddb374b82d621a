"""Rows as their user gave them, and `Sample`, in which every reader returns them.

Rows are an array, a sparse matrix, a pandas frame or series, a list (of sentences or pictures,
say), or several of those side by side: a dictionary of named inputs, or a tuple of inputs.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.options import DataOptions
from genbound._base.progress import track
from genbound._base.text import listing, quote, tidy
from genbound._data.labels import (
    Array,
    Place,
    cell_number,
    check_spellings,
    encode,
    flat_labels,
    in_order,
    is_number,
    label_text,
)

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
_WORDS = {"": math.nan, "False": 0.0, "True": 1.0}
# Inspect grades an answer as correct, partly correct, incorrect or not given.
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}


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
    if repeated := [title for title, times in Counter(names).items() if times > 1]:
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
    """How a message names a row of data that has no lines."""
    return f"row {row} (counting from 0)"


def shifted(place: Place, start: int) -> Place:
    """`place` for a piece of the data that begins at row `start`."""
    return lambda row: place(start + row)


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows as they are stored. Every pass gives the same rows in the same order.

    `read` starts a pass, in chunks of (rows, labels). `known` holds the labels that are at hand
    without a pass: all of them, or for a loader those of its first batch. Unlabelled data has
    `None` for both. `place` says where the user can find a row, and `notes` tell what was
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
            found |= dict.fromkeys(encode(y, self.name, shifted(self.place, start)).values)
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


_LABEL_KEYS = ("y", "label", "labels", "target")
_EXAMPLES = re.compile(r"(?i)(?<![a-z])(x(?=$|[^a-z]|tr|te|val)|images)")


def read_pair(x: Any, y: Any, name: str, label: str | None = None) -> Sample:
    """Examples and their labels, matched by position. With `y=None` they are unlabelled."""
    labels = None if y is None else flat_labels(to_array(y, name), name, numbered_row)
    whole = as_rows(x, name, None if labels is None else len(labels))
    n, shape, columns = count(whole), example_shape(whole), None
    check_counts(name, n, n if labels is None else len(labels))
    check_index_order(f"The labels of {name}", y, x)
    if is_table(whole) and any(isinstance(title, str) for title in whole.columns):
        columns = tuple(tidy(str(title)) for title in whole.columns)
        check_names(name, columns)

    def read() -> Iterator[Chunk]:
        step = min(chunk_rows(example_shape(part)) for part in parts(whole))
        pieces = (take(whole, slice(at, at + step)) for at in range(0, n, step))
        return with_labels((off_device(piece, name) for piece in pieces), labels)

    if label is None and hasattr(y, "iloc") and y.ndim == 1 and y.name is not None:
        label = str(y.name)
    return Sample(name, n, shape, read, labels, columns, label=label)


def check_index_order(what: str, column: Any, rows: Any, resampled: bool = False) -> None:
    """Doubt a pandas column that has the index of the rows, but in another order.

    With `resampled`, it may also have only a part of that index.
    """
    if not (hasattr(column, "iloc") and hasattr(rows, "iloc")) or column.index.equals(rows.index):
        return
    own, other = set(column.index), set(rows.index)
    if len(column) == len(rows) and (own == other or (resampled and own < other)):
        doubt(
            "index-order",
            f"{what} have the examples' index in another order, and are paired by position.",
            "Pass column.loc[x.index] to pair them by index, or column.to_numpy() to pair them by "
            "position.",
        )


def split_dictionary(
    item: Mapping[Any, Any], name: str, label: str | None, labelled: bool
) -> tuple[Any, Any, str | None]:
    """A dictionary's inputs, its labels and their key. A lone input comes without its key."""
    named = label in item or (label is not None and labelled and len(item) > 2)
    keys = [key for key in item if key in ((label,) if named else _LABEL_KEYS)]
    if labelled and (len(keys) != 1 or len(item) < 2):
        raise InputError(
            f"{name} gives a dictionary of {listing(map(str, item))}, and it is not clear which "
            f"key holds the labels. Name it with {argument('label')}."
        )
    inputs = {key: part for key, part in item.items() if key not in keys}
    x = next(iter(inputs.values())) if len(inputs) == 1 else inputs
    return (x, item[keys[0]], keys[0]) if labelled else (x, None, None)


def choose_arrays(
    name: str, keys: Sequence[str], options: DataOptions, labelled: bool, main: bool
) -> tuple[str, str | None]:
    """The keys of the examples and of their labels: x and y, or x_test and y_test, and so on."""
    sheet, label = options.get("sheet"), options.get("label")
    # Beside a lone pair of arrays, `label` is meant for a table that the call also reads.
    if label is not None and label not in keys and main and len(keys) > 2:
        raise InputError(f"{argument('label', label)} is none of {listing(keys)} in {name}.")
    folded = {key.lower(): key for key in keys}
    pairs = {}
    for key in filter(_EXAMPLES.search, keys):
        partner = _EXAMPLES.sub(lambda x: "y" if len(x[0]) == 1 else "labels", key, 1).lower()
        partner = label.lower() if label and label in keys and label != key else partner
        if partner in folded or not labelled:
            pairs[key] = folded[partner] if labelled else None
    if not pairs:
        raise InputError(
            f"{name} needs {'arrays named x and y' if labelled else 'an array named x'}; it has "
            f"{listing(keys) or 'none'}. Save it with numpy.savez(file, x=…, y=…)."
        )
    if sheet in pairs:
        return sheet, pairs[sheet]
    if len(pairs) > 1 or (sheet is not None and main):
        raise InputError(
            f"{name} holds examples in {listing(pairs)}. Choose with {argument('sheet')}."
        )
    return next(iter(pairs.items()))


def as_rows(x: Any, name: str, n: int | None = None) -> Rows:
    """`x` in one of the forms of `Rows`, but for tensors. `n` is how many rows it should hold."""
    several = isinstance(x, tuple | list) and x and are_arrays(x)
    # A list of arrays holds examples, unless only the reading as several inputs fits the labels.
    if several and len(x) != n and all(part.shape[0] == n for part in x):
        x = tuple(x)
    elif isinstance(x, Mapping) and x:
        x = dict(x)
    else:
        return _one_input(x, name)
    rows = each(lambda part: _one_input(part, name), x)
    if len(counts := {count(part) for part in parts(rows)}) > 1:
        raise InputError(f"The inputs of {name} have {min(counts):,} and {max(counts):,} rows.")
    return rows


def _one_input(x: Any, name: str) -> Rows:
    if is_frame(x) or hasattr(x, "iloc"):
        return as_frame(x)
    if is_sparse(x):
        return x.tocsr()
    if isinstance(x, list | tuple) and x and not _is_grid(x):
        return list(x)
    if not hasattr(x, "shape"):
        x = to_array(x, name)
    if not len(x.shape):
        raise InputError(f"{name}: the examples must be an array with one example in each row.")
    return x


def _is_grid(items: Any) -> bool:
    """Whether a list holds numbers, or lists and arrays of numbers that are all of one shape."""
    if hasattr(items[0], "shape") and not isinstance(items[0], str):
        return len({getattr(item, "shape", None) for item in items}) == 1
    try:
        cells = np.asarray(items)
    except ValueError:  # The lists differ in length.
        return False
    return is_numeric(cells) or all(isinstance(x, int | float | None) for x in cells.flat)


def off_device(rows: Rows, name: str) -> Rows:
    """The rows with their tensors, and other array types, as numpy arrays."""

    def convert(part: Rows) -> Rows:
        kept = isinstance(part, list) or hasattr(part, "iloc") or is_sparse(part)
        return part if kept else to_array(part, name)

    return each(convert, rows)


def is_frame(data: object) -> bool:
    """Whether `data` is a table of pandas, Arrow or Polars."""
    return hasattr(data, "columns") and (hasattr(data, "iloc") or hasattr(data, "to_pandas"))


def as_frame(table: Any) -> Any:
    """A table as a pandas frame."""
    return table if hasattr(table, "iloc") else table.to_pandas()


def column_numbers(column: Any, name: str, place: Place, *, words: bool = False) -> Array:
    """A pandas column as floats, with NaN where a cell is missing. Other text is refused.

    With `words`, blank text is missing too, and truth values and Inspect's grades are numbers.
    """
    if column.dtype.kind in "biuf":
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    title = f"column {quote(str(column.name))}"
    drop = "" if words else f", or leave it out with {argument('drop', str(column.name))}"
    with reraise(f"{name}, {title} holds lists or dictionaries. Write it as numbers{drop}"):
        codes, cells = column.factorize()
    known = {}
    if words:
        cells = [label_text(cell) for cell in cells]
        # Without a C or an I, the letters P and N are more likely to mean positive and negative.
        known = _WORDS | _GRADES if {"C", "I"} & set(cells) else _WORDS
    values = [known[cell] if cell in known else cell_number(cell) for cell in cells]
    if strays := [at for at, value in enumerate(values) if value is None]:
        # One stray cell leaves numbers such as 1,5 as text, and they are not the cause.
        stray = min(strays, key=lambda at: is_number(str(cells[at])))
        raise InputError(
            f"{name}, {place(int((codes == stray).argmax()))}, {title}: {quote(str(cells[stray]))} "
            f"is not a number. Write the column as numbers{drop}."
        )
    return np.array([*values, math.nan], np.float64).take(np.asarray(codes))


def to_array(data: Any, name: str) -> Array:
    """Any array-like as a numpy array, with NaN or `None` where a value is missing."""
    with reraise(f"{name} cannot be read as an array"):
        if is_frame(data) or hasattr(data, "iloc"):
            data = as_frame(data)
            if data.isna().to_numpy().any():
                return np.where(data.isna(), np.array(None), data.astype(object))
        elif isinstance(data, list | tuple) and data and hasattr(data[0], "detach"):
            return np.stack([to_array(item, name) for item in data])
        elif isinstance(data, list | tuple) and any(isinstance(item, str) for item in data):
            return np.array(data, dtype=object)  # Otherwise a NaN would become the label "nan".
        elif hasattr(data, "detach"):
            data = data.detach().cpu().to_dense()
            data = data.float() if data.is_floating_point() and data.itemsize < 4 else data
            return np.asarray(data.numpy())
        elif hasattr(data, "toarray"):
            data = data.toarray()
        elif np.ma.is_masked(data):
            data = data.astype(float if data.dtype.kind in "biuf" else object).filled(np.nan)
        return np.asarray(data)


def numbers(rows: Rows, name: str, place: Place = numbered_row) -> Array:
    """Rows as one array of real numbers, with NaN where one is missing."""
    if is_table(rows):
        dtypes = set(rows.dtypes)
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
            return np.asarray(rows.to_numpy(np.result_type(bool, *dtypes)))
        return np.column_stack([column_numbers(column, name, place) for _, column in rows.items()])
    if isinstance(rows, dict | tuple):
        raise InputError(f"{name} has {len(rows)} inputs, where one array of numbers is needed.")
    if isinstance(rows, list) and len(shapes := [*dict.fromkeys(map(np.shape, rows))]) > 1:
        raise InputError(
            f"{name} has examples of shapes {shapes[0]} and {shapes[1]}. All need one shape."
        )
    x = to_array(rows, name)
    if x.dtype.kind not in "biufO":
        found = listing(map(str, x.flat[:3]))
        raise InputError(f"{name}: the examples must be real numbers, not {x.dtype} ({found}).")
    with reraise(f"{name}: the examples must be numbers, all of one shape"):
        return x.astype(np.float64) if x.dtype == object else x

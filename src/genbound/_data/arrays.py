"""Data in memory: arrays, tensors, sparse matrices and frames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from genbound._base.errors import InputError, blame
from genbound._data.columns import check_names, choose_label, is_index, left_out
from genbound._data.labels import Array, Place, flat_labels
from genbound._data.limits import chunk_rows
from genbound._data.source import Chunk, Sample, check_counts, numbered_row, with_labels
from genbound._data.text import listing, quote, tidy


@dataclass(frozen=True, eq=False)
class Values:
    """Something with a shape and rows, converted only a slice at a time."""

    name: str
    whole: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of all the examples together."""
        return tuple(map(int, self.whole.shape))

    def rows(self, start: int, stop: int) -> Array:
        """These rows, as an array of real numbers."""
        with blame(f"{self.name} cannot be read as an array"):
            return numbers(self.whole[start:stop], self.name)


def read_pair(x: object, y: object, name: str) -> Sample:
    """Examples and their labels, matched by position."""
    values, columns = open_values(x, name)
    labels = flat_labels(to_array(y, name), name, numbered_row)
    n, shape = values.shape[0], values.shape[1:]
    check_counts(name, n, len(labels))

    def read() -> Iterator[Chunk]:
        step = chunk_rows(shape)
        return with_labels((values.rows(at, at + step) for at in range(0, n, step)), labels)

    return Sample(name, n, shape, read, labels, columns)


def read_frame(frame: Any, name: str, label: str | None) -> Sample:
    """One table that holds both features and labels."""
    frame = as_frame(frame)
    names = [tidy(str(column)) for column in frame.columns]
    check_names(name, names)
    index = int(bool(names) and is_index(names[0], frame.iloc[:, 0].tolist(), label))
    kept = list(range(index, len(names)))
    text = [dtype.kind not in "biuf" for dtype in frame.dtypes.iloc[index:]]
    chosen, notes = choose_label(name, [names[position] for position in kept], text, label)
    y = frame.iloc[:, kept.pop(chosen)]
    sample = read_pair(frame.iloc[:, kept], y, name)
    return replace(sample, notes=(*left_out(name, names[:index]), *notes))


def open_values(x: Any, name: str) -> tuple[Values, tuple[str, ...] | None]:
    """The examples in `x`, and the names of their columns if they have any."""
    columns = None
    if is_frame(x):
        frame = as_frame(x)
        if any(isinstance(column, str) for column in frame.columns):
            columns = tuple(tidy(str(column)) for column in frame.columns)
            check_names(name, columns)
        x = frame_values(frame, name, numbered_row)
    elif hasattr(x, "tocsr"):
        x = x.tocsr()
    elif not hasattr(x, "shape") or hasattr(x, "iloc"):
        x = to_array(x, name)
    if not len(x.shape):
        raise InputError(f"{name}: the examples must be an array with one example in each row.")
    values = Values(name, x)
    values.rows(0, 1)  # Refuses what is not numbers now, not in the middle of the work.
    return values, columns


def is_frame(data: object) -> bool:
    """Whether `data` is a table of pandas, Arrow or Polars."""
    return hasattr(data, "columns") and (hasattr(data, "iloc") or hasattr(data, "to_pandas"))


def as_frame(table: Any) -> Any:
    """A table as a pandas frame."""
    return table if hasattr(table, "iloc") else table.to_pandas()


def frame_values(frame: Any, name: str, place: Place) -> Array:
    """A frame's numbers, with NaN where one is missing. Text that is no number is refused."""
    import pandas as pd

    dtypes = set(frame.dtypes)
    if dtypes and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return np.asarray(frame.to_numpy(np.result_type(*dtypes)))
    values = np.empty(frame.shape, np.float64)
    for position, (title, column) in enumerate(frame.items()):
        if column.dtype.kind not in "biuf":
            cells = column.astype(object)
            column = pd.to_numeric(cells, errors="coerce")
            wrong = (column.isna() & cells.notna()).to_numpy()
            if wrong.any() or column.dtype.kind not in "biuf":
                row = int(wrong.argmax())
                raise InputError(
                    f"{name}, {place(row)}, column {quote(str(title))}: "
                    f"{quote(str(cells.iloc[row]))} is not a number. Encode the column as numbers "
                    "or remove it."
                )
        values[:, position] = column.to_numpy(values.dtype, na_value=np.nan)
    return values


def to_array(data: Any, name: str) -> Array:
    """Any array-like as a numpy array, with NaN or `None` where a value is missing."""
    with blame(f"{name} cannot be read as an array"):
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


def numbers(data: Any, name: str) -> Array:
    """Any array-like as a numpy array of real numbers."""
    x = to_array(data, name)
    if x.dtype.kind == "O":
        with blame(f"{name}: the examples must be numbers, all of one shape"):
            return x.astype(np.float64)
    if x.dtype.kind not in "biuf":
        found = listing(map(str, x.flat[:3]))
        raise InputError(f"{name}: the examples must be real numbers, not {x.dtype} ({found}).")
    return x

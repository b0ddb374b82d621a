"""Examples and labels that are held in memory, in any of the forms of `Rows`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import doubt
from genbound._base.options import DataOptions
from genbound._base.text import listing, quote, tidy
from genbound._data.labels import Array, Place, cell_number, flat_labels, is_number
from genbound._data.rows import (
    Chunk,
    Rows,
    Sample,
    are_arrays,
    check_counts,
    check_names,
    chunk_rows,
    count,
    each,
    example_shape,
    is_numeric,
    is_sparse,
    is_table,
    numbered_row,
    parts,
    take,
    with_labels,
)

_LABEL_KEYS = ("y", "label", "labels", "target")
_EXAMPLES = re.compile(r"(?i)(?<![a-z])(x(?=$|[^a-z]|tr|te|val)|images)")


def read_pair(x: Any, y: Any, name: str, label: str | None = None) -> Sample:
    """Examples and their labels, matched by position. With `y=None` they are unlabelled."""
    labels = None if y is None else flat_labels(to_array(y, name), name, numbered_row)
    whole = as_rows(x, name, None if labels is None else len(labels))
    n, shape, columns = count(whole), example_shape(whole), None
    check_counts(name, n, n if labels is None else len(labels))
    indexed = hasattr(x, "iloc") and hasattr(y, "iloc")
    if indexed and not x.index.equals(y.index) and set(x.index) == set(y.index):
        doubt(
            "index-order",
            f"The examples and the labels of {name} have the same index in different orders, and "
            "are paired by position.",
            "Pass y.loc[x.index] to pair them by index, or y.to_numpy() to pair them by position.",
        )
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


def _frame_values(frame: Any, name: str, place: Place) -> Array:
    """A frame's numbers, with NaN where one is missing. Text that is no number is refused."""
    dtypes = set(frame.dtypes)
    if dtypes and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return np.asarray(frame.to_numpy(np.result_type(*dtypes)))
    values = np.empty(frame.shape, np.float64)
    for position, (title, column) in enumerate(frame.items()):
        if column.dtype.kind in "biuf":
            values[:, position] = column.to_numpy(values.dtype, na_value=np.nan)
            continue
        cells = column.astype(object).to_numpy(na_value=np.nan)
        read = [cell_number(cell) for cell in cells]
        if strays := [row for row, value in enumerate(read) if value is None]:
            # One stray cell leaves numbers such as 1,5 as text, and they are not the cause.
            row = min(strays, key=lambda row: is_number(str(cells[row])))
            raise InputError(
                f"{name}, {place(row)}, column {quote(str(title))}: {quote(str(cells[row]))} is "
                "not a number. Write the column as numbers, or leave it out with "
                f"{argument('drop', str(title))}."
            )
        values[:, position] = read
    return values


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
        return _frame_values(rows, name, place)
    if isinstance(rows, dict | tuple):
        raise InputError(f"{name} has {len(rows)} inputs, where one array of numbers is needed.")
    if isinstance(rows, list) and len(shapes := [*dict.fromkeys(map(np.shape, rows))]) > 1:
        raise InputError(
            f"{name} has examples of shapes {shapes[0]} and {shapes[1]}. All need one shape."
        )
    x = to_array(rows, name)
    if x.dtype.kind == "O":
        with reraise(f"{name}: the examples must be numbers, all of one shape"):
            return x.astype(np.float64)
    if x.dtype.kind not in "biuf":
        found = listing(map(str, x.flat[:3]))
        raise InputError(f"{name}: the examples must be real numbers, not {x.dtype} ({found}).")
    return x

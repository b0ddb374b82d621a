"""Arrays: in memory, in any of the forms of `Rows`, or in .npz and IDX files.

A file's header is checked against its size, and its values are streamed.
"""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import in_use
from genbound._base.notes import Note, doubt
from genbound._base.options import DataOptions
from genbound._base.text import listing, quote, tidy
from genbound._data.labels import Array, Place, cell_number, flat_labels, is_number
from genbound._data.rows import (
    Chunk,
    Rows,
    Sample,
    check_counts,
    check_expansion,
    check_size,
    chunk_rows,
    count,
    each,
    example_shape,
    is_sparse,
    is_table,
    numbered_row,
    parts,
    take,
    with_labels,
)
from genbound._data.tables import check_names

_LABEL_KEYS = ("y", "label", "labels", "target")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_EXAMPLES = re.compile(r"(?i)(?<![a-z])(x(?=$|[^a-z]|tr|te|val)|images)")


def read_pair(x: object, y: object, name: str) -> Sample:
    """Examples and their labels, matched by position. With `y=None` they are unlabelled."""
    labels = None if y is None else flat_labels(to_array(y, name), name, numbered_row)
    whole = as_rows(x, name, None if labels is None else len(labels))
    n, shape, columns = count(whole), example_shape(whole), None
    check_counts(name, n, n if labels is None else len(labels))
    if hasattr(x, "iloc") and hasattr(y, "iloc"):
        _check_indexes(x, y, name)
    if is_table(whole) and any(isinstance(title, str) for title in whole.columns):
        columns = tuple(tidy(str(title)) for title in whole.columns)
        check_names(name, columns)

    def read() -> Iterator[Chunk]:
        step = min(chunk_rows(example_shape(part)) for part in parts(whole))
        pieces = (take(whole, slice(at, at + step)) for at in range(0, n, step))
        return with_labels((off_device(piece, name) for piece in pieces), labels)

    title = getattr(y, "name", None) if hasattr(y, "iloc") and hasattr(y, "dtype") else None
    label = None if title is None else str(title)
    return Sample(name, n, shape, read, labels, columns, label=label)


def _check_indexes(x: Any, y: Any, name: str) -> None:
    if not x.index.equals(y.index) and set(x.index) == set(y.index):
        doubt(
            "index-order",
            f"The examples and the labels of {name} have the same index in different orders, and "
            "are paired by position.",
            "Pass y.loc[x.index] to pair them by index, or y.to_numpy() to pair them by position.",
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
    several = isinstance(x, tuple | list) and x and all(len(getattr(p, "shape", ())) for p in x)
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
    if hasattr(items[0], "shape"):
        return len({getattr(item, "shape", None) for item in items}) == 1 and not isinstance(
            items[0], str
        )
    try:
        return np.asarray(items).dtype.kind in "biuf" or _holds_gaps(items)
    except ValueError:  # Ragged.
        return False


def _holds_gaps(items: Any) -> bool:
    return all(cell is None or isinstance(cell, int | float) for cell in np.ravel(items).tolist())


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


def frame_values(frame: Any, name: str, place: Place) -> Array:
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
        try:
            values[:, position] = cells
        except (TypeError, ValueError, OverflowError):
            read = [cell_number(cell) for cell in cells]
            if strays := [row for row, value in enumerate(read) if value is None]:
                # One stray cell leaves numbers such as 1,5 as text, and they are not the cause.
                row = min(strays, key=lambda row: is_number(str(cells[row])))
                raise InputError(
                    f"{name}, {place(row)}, column {quote(str(title))}: {quote(str(cells[row]))} "
                    "is not a number. Write the column as numbers, or leave it out with "
                    f"{argument('drop', str(title))}."
                ) from None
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
    if hasattr(rows, "iloc"):
        return frame_values(rows, name, place) if rows.ndim == 2 else numbers(rows.to_numpy(), name)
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


@dataclass(frozen=True)
class _Stored:
    """An array that stands `offset` bytes into a stream."""

    name: str
    open: Callable[[], AbstractContextManager[Any]]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool = False

    @property
    def size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def check(self, held: int) -> None:
        if held != self.size:
            amount = "more" if held > self.size else f"only {held:,}"
            raise InputError(
                f"{self.name} is truncated or damaged: its header claims {self.size:,} bytes "
                f"(shape {self.shape}), but it holds {amount}."
            )
        if not self.shape:
            raise InputError(f"{self.name} is a single value, not one row per example.")
        check_size(self.name, self.shape[0], self.shape[1:])

    def pieces(self) -> Iterator[Array]:
        n, shape = self.shape[0], self.shape[1:]
        # In Fortran order every row is spread over the whole file.
        step = n if self.fortran else chunk_rows(shape)
        with reraise(f"{self.name} is truncated or damaged"), self.open() as stream:
            stream.read(self.offset)
            for start in range(0, n, step):
                rows = min(step, n - start)
                data = stream.read(rows * math.prod(shape) * self.dtype.itemsize)
                if start + rows == n:
                    stream.read(1)  # Reaching the end verifies the checksum.
                piece = np.frombuffer(data, self.dtype)
                yield piece.reshape((rows, *shape), order="F" if self.fortran else "C")


def _sample(name: str, x: _Stored, y: _Stored | None, notes: tuple[Note, ...] = ()) -> Sample:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{x.name} must hold real numbers, not {x.dtype}.")
    labels = None
    if y is not None:
        check_counts(name, x.shape[0], y.shape[0])
        labels = flat_labels(np.concatenate(list(y.pieces())), name, numbered_row)
    return Sample(
        name, x.shape[0], x.shape[1:], lambda: with_labels(x.pieces(), labels), labels, notes=notes
    )


def read_npz(path: Path, options: DataOptions, labelled: bool, main: bool) -> Sample:
    """The arrays `x` and, if `labelled`, `y` of an .npz file. Nothing is unpickled."""
    with reraise(f"{path} is truncated, or is not an .npz file"), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        x_key, y_key = choose_arrays(str(path), list(members), options, labelled, main)
        x = _npy(path, x_key, members.pop(x_key))
        y = None if y_key is None else _npy(path, y_key, members.pop(y_key))
    message = f"The arrays {listing(members)} of {path} were not read."
    unused = members and labelled and options.get("sheet") is None
    return _sample(str(path), x, y, (Note("unused-arrays", message),) if unused else ())


def _npy(path: Path, key: str, member: zipfile.ZipInfo) -> _Stored:
    name = f"{key} in {path}"

    @contextmanager
    def opened() -> Iterator[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(member.filename) as stream:
            yield stream

    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{name} is not compressed as numpy.savez_compressed would. Save it so.")
    check_expansion(name, min(member.compress_size, path.stat().st_size), member.file_size)
    with opened() as stream:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        stored = _Stored(name, opened, stream.tell(), shape, dtype, fortran)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds Python objects, and loading those could run code. Save it as numbers "
            f"or strings, as with {key}.astype(float) or {key}.astype(str)."
        )
    stored.check(member.file_size)
    return stored


def is_idx(path: Path) -> bool:
    """Whether a file begins as an IDX file does."""
    with reraise(f"Cannot read {path}"), _open_idx(path) as stream:
        magic = stream.read(4)
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES


def read_idx(path: Path, labelled: bool) -> Sample:
    """An IDX images file, with the labels file that stands beside it."""
    x = _idx(path)
    if len(x.shape) == 1:
        raise InputError(f"{path} is an IDX labels file. Give the images file beside it.")
    if not labelled:
        return _sample(str(path), x, None)
    stem = re.sub(r"idx\d", "idx1", path.name.removesuffix(".gz"))
    stem = "labels".join(stem.rsplit("images", 1))
    names = [f"{stem}.gz", stem] if path.suffix == ".gz" else [stem, f"{stem}.gz"]
    for labels in map(path.with_name, names):
        if "images" in path.name and labels.is_file():
            return _sample(str(path), x, _idx(in_use(labels)))
    expected = names[0] if "images" in path.name else "named with 'labels' in place of 'images'"
    raise InputError(f"{path} needs its labels file beside it, {expected}.")


def _open_idx(path: Path) -> AbstractContextManager[Any]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _idx(path: Path) -> _Stored:
    if not is_idx(path):
        raise InputError(f"{path} is not an IDX file.")
    with reraise(f"{path} is truncated or damaged"), _open_idx(path) as stream:
        _, _, kind, rank = stream.read(4)
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_IDX_TYPES[kind])
        stored = _Stored(str(path), lambda: _open_idx(path), 4 + 4 * rank, shape, dtype)
        held = path.stat().st_size
        if isinstance(stream, gzip.GzipFile):
            check_expansion(str(path), held, stored.size)
            # A gzip file ends with its size modulo 2³². Only if that disagrees is it unpacked here.
            agrees = _last_word(path) == stored.size % 2**32
            held = stored.size if agrees else stream.seek(stored.size + 1)
    stored.check(held)
    return stored


def _last_word(path: Path) -> int:
    with path.open("rb") as stream:
        stream.seek(-4, 2)
        return int.from_bytes(stream.read(4), "little")

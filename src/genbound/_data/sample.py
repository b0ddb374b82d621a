"""`open_sample` and `table_of`: the ways in for data, and the groups that its rows are in."""

import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, check_choice, reraise
from genbound._base.files import existing
from genbound._base.notes import Note
from genbound._base.options import DataOptions
from genbound._base.text import fold, listing, quote
from genbound._data.files import (
    is_idx,
    parquet_parts,
    read_idx,
    read_images,
    read_npz,
    read_sheet,
    read_utf8,
    upright,
)
from genbound._data.labels import Array, flat_labels, in_order, label_text
from genbound._data.rows import (
    Chunk,
    Sample,
    are_arrays,
    as_frame,
    choose_arrays,
    is_frame,
    numbered_row,
    read_pair,
    split_dictionary,
    with_labels,
)
from genbound._data.tables import (
    LABEL_NAMES,
    FrameTable,
    JsonTable,
    ParquetTable,
    Table,
    check_no_sheet,
)

__all__ = ["Sample", "check_layout", "open_sample", "table_of"]

_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".data")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOK = (".xlsx", ".xlsm")
_CONVERT = {
    ".eval": " Convert it with `inspect log convert FILE --to json --output-dir FOLDER`.",
    ".xls": " Save it as .xlsx.",
    ".ods": " Save it as .xlsx.",
    ".npy": " Save it with numpy.savez(file, x=…, y=…).",
}


def open_sample(
    data: Any,
    options: DataOptions | None = None,
    *,
    name: str = "the data",
    labelled: bool = True,
    aside: Sequence[str] = (),
    inputs: Sequence[str] | None = None,
    main: bool = True,
) -> Sample:
    """Open a path, a pair (x, y), a frame, a dictionary, a Dataset, a DataLoader or a stream.

    Messages call a file by its path and all else by `name`. With `labelled=False` the rows may
    stand alone, and labels beside them are not read. The columns `aside` and the `inputs` that a
    model names are not the labels. One call's options serve all its data, so `drop` and `sheet`
    need only apply to the `main` labelled data.
    """
    options = options or {}
    layout, main = check_layout(options.get("layout")), main and labelled
    drop = options.get("drop") or ()
    drop = [drop] if isinstance(drop, str) else list(drop)

    def among(table: Table) -> list[str]:
        return [column for column in drop if main or table.find(column) is not None]

    if isinstance(data, Sample):
        sample = data
    elif (table := table_of(data, options, name=name, main=main)) is not None:
        sample = _table_sample(table, options.get("label"), labelled, aside, among(table), inputs)
    else:
        if drop and isinstance(data, tuple | list) and len(data) == 2 and is_frame(data[0]):
            table = FrameTable(frame := as_frame(data[0]), name)
            dropped = [frame.columns[table.position(column)] for column in among(table)]
            data = (frame.drop(columns=dropped), data[1])
        elif drop and main:
            raise InputError(f"{argument('drop')} names a column, but {name} is not a table.")
        sample = _read(data, options, name, labelled, main)
    if not labelled and sample.known is not None:
        sample = sample.without_labels()
    if layout and (sample.layout is None or (sample.decoded and layout == sample.layout)):
        sample = replace(sample, layout=layout, decoded=False)
    return sample


def table_of(
    data: Any, options: DataOptions | None = None, *, name: str = "the data", main: bool = True
) -> Table | None:
    """A file or a frame as a table. `None` for arrays, pairs, images and loaders."""
    options = options or {}
    label, sheet, encoding = options.get("label"), options.get("sheet"), options.get("encoding")
    if isinstance(data, Table):
        return data
    if is_frame(data):
        check_no_sheet(name, sheet, main)
        table = FrameTable(frame := as_frame(data), name)
        table.check_rows(frame)
        return table
    if not isinstance(data, str | os.PathLike):
        return None
    path = existing(data)
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not an ordinary file. Data is read more than once: save it.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if parts := parquet_parts(path):
        check_no_sheet(path, sheet, main)
        return ParquetTable(path, parts)
    if path.is_dir() or suffix == ".npz":
        return None
    if suffix in _JSON:
        return JsonTable(str(path), read_utf8(path, encoding), suffix != ".json", sheet, main)
    if suffix in (*_DELIMITED, *_WORKBOOK):
        from genbound._data.delimited import DelimitedTable, Workbook  # Imports pandas.

        if suffix in _WORKBOOK:
            return Workbook(str(path), read_sheet(path, sheet, main), label)
        check_no_sheet(path, sheet, main)
        return DelimitedTable(str(path), read_utf8(path, encoding), label)
    if is_idx(path):
        return None
    raise InputError(
        f"{path} is not in a format that genbound reads.{_CONVERT.get(suffix, '')} It reads tables "
        "in .csv, .tsv, .json, .jsonl, .xlsx and .parquet files, arrays in .npz and IDX files, and "
        "folders of images."
    )


def check_layout(layout: str | None) -> str | None:
    """Return "nchw", "nhwc" or `None`."""
    return None if layout is None else check_choice("layout", str(layout).lower(), ("nchw", "nhwc"))


def _read(data: Any, options: DataOptions, name: str, labelled: bool, main: bool) -> Sample:
    """Any data but a table."""
    label, sheet, rotate = options.get("label"), options.get("sheet"), options.get("rotate")
    if rotate is not None:
        rotate = check_choice("rotate", str(rotate).lower(), ("exif", "none"))
    path = existing(data) if isinstance(data, str | os.PathLike) else None
    if path and path.suffix.lower() == ".npz":
        return read_npz(path, options, labelled, main)
    arrays = isinstance(data, Mapping) and "x" in data and "y" in data
    if not arrays:
        check_no_sheet(path or name, sheet, main)
    if path:
        return read_images(path, rotate, labelled) if path.is_dir() else read_idx(path, labelled)
    array = hasattr(data, "shape") and not hasattr(data, "column_names")  # Not a datasets.Dataset.
    stream = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    listed_examples = isinstance(data, list) and not (data and _is_batch(data[0]))
    if arrays:
        x_key, key = choose_arrays(name, list(map(str, data)), options, labelled, main)
        with reraise(f"Cannot read {name}"):
            x, y = data[x_key], None if key is None else data[key]
    elif isinstance(data, Mapping):
        x, y, key = split_dictionary(data, name, label, labelled)
    elif not labelled and (array or listed_examples):
        x, y, key = data, None, None
    elif isinstance(data, tuple | list) and len(data) == 2 and not all(map(_is_batch, data)):
        x, y, key = data[0], data[1] if labelled else None, None
        if labelled and y is None:
            raise InputError(f"{name} has None for its labels.")
    elif array or isinstance(data, bytes) or not stream:
        raise InputError(
            f"{name} must be a pair (x, y) of examples and labels, a frame, a Dataset, a "
            f"DataLoader or a path, not a lone {type(data).__name__}."
        )
    else:
        from genbound._data.loaders import read_loader  # Imports torch.

        return read_loader(data, name, label, labelled, rotate)
    return read_pair(upright(x, rotate, name), y, name, key)


def _is_batch(item: object) -> bool:
    """Whether an item of a list is itself a pair of arrays."""
    return isinstance(item, tuple | list) and len(item) == 2 and are_arrays(item)


def _table_sample(
    table: Table,
    label: str | None,
    labelled: bool,
    aside: Sequence[str],
    drop: Sequence[str],
    inputs: Collection[str] | None,
) -> Sample:
    """The examples in a table. Chunks are frames of every column but the label's and `drop`.

    In a file, a single column of lists gives arrays. Unless `labelled`, no labels are read, and a
    column that `label` or its own name shows to hold them is left out if it is not among `inputs`.
    """
    index = table.row_numbers(label)
    if labelled and len(table.stored) - len(index) < 2:
        raise InputError(
            f"{table.name} has only one column of data: its columns are {listing(table.columns)}. "
            "It needs labels and features. In a text file, separate them by commas or tabs."
        )
    if labelled:
        label = table.label_column(label, [*aside, *drop], inputs)
        unseen = {table.position(label)}
    else:
        names = LABEL_NAMES if label is None else [fold(str(label))]
        candidates = table.unused_columns([*aside, *drop], inputs)
        label, unseen = None, {table.position(x) for x in candidates if fold(x) in names}
    unseen |= set(map(table.position, drop))
    kept = [at for at in table.stored if at not in unseen]
    index = [at for at in index if at in kept]
    apart = [at for at in dict.fromkeys(map(table.position, aside)) if at in kept]
    data = [at for at in kept if at not in index]
    features = [at for at in data if at not in apart] or data
    titles = table.columns
    if not features:
        raise InputError(f"{table.name} holds no features: its columns are {listing(titles)}.")
    notes = table.notes + table.review(features, None if label is None else table.position(label))
    if index:
        message = (
            f"The column {listing(titles[at] for at in index)} of {table.name} only numbers the "
            "rows, so a model gets it only if it names it."
        )
        notes += (Note("index-column", message),)
    y = None if label is None else flat_labels(table.labels(label), table.name, table.place)
    lists = table.in_file and len(features) == 1 and not apart and table.holds_lists(features[0])

    def read() -> Iterator[Chunk]:
        if lists:
            return with_labels((_stacked(x, table.name) for x in table.frames(features)), y)
        return with_labels(table.model_frames(kept), y)

    return Sample(
        table.name,
        table.n,
        next(read())[0].shape[1:] if lists else (len(features),),
        read,
        y,
        tuple(titles[at] for at in features) if table.has_names(features) and not lists else None,
        notes=notes,
        place=table.place,
        label=label,
        row_numbers=() if lists else tuple(titles[at] for at in index),
        aside=tuple(titles[at] for at in apart if at not in features),
        table=table,
        written=table.written if table.typeless else None,
    )


def _stacked(frame: Any, name: str) -> Array:
    """A frame's one column of lists, or of lists of lists, as one array."""
    import pyarrow as pa

    name = f"{name}, column {quote(str(frame.columns[0]))}"
    with reraise(f"{name} must hold numbers or lists of numbers"):
        column, shape = pa.array(frame.iloc[:, 0]), [len(frame)]
    while hasattr(column, "value_lengths"):
        lengths = column.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise InputError(f"{name}: the lists differ in length, or one is empty or missing.")
        shape.append(lengths[0])
        column = column.flatten()
    values = np.asarray(column.to_numpy(zero_copy_only=False))
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers or lists of numbers, not {column.type}.")
    return values.reshape(shape)


MOST_SUBGROUPS = 10_000


@dataclass(frozen=True, eq=False)
class Membership:
    """The different values of a column, as text, and each row's place among them."""

    name: str
    values: tuple[str, ...]
    codes: Array


def open_subgroups(by: Any, table: Table | None, n: int) -> Membership:
    """The subgroups that `by` names."""
    name, cells = _given_cells("by", by, table, n)
    if (found := distinct(cells, MOST_SUBGROUPS)) is None:
        raise InputError(
            f"{name} has over {MOST_SUBGROUPS:,} different values, too many for subgroups. Put "
            f"them in bands or, if they identify people, use {argument('group')}."
        )
    return Membership(name, *found)


def open_groups(group: Any, table: Table | None, n: int) -> Membership:
    """The groups that `group` names. Every row needs one."""
    name, cells = _given_cells("group", group, table, n)
    found = distinct(cells, n)
    assert found is not None
    values, codes = found
    if "" in values:
        place = (table.place if table else numbered_row)(int((codes == values.index("")).argmax()))
        raise InputError(f"{name} is missing in {place}, so that row's group is not known.")
    return Membership(name, values, codes)


def check_order(keyword: str, given: Any, data: Any) -> None:
    """Refuse a pandas column of the data's own rows in another order. Values go by position."""
    if hasattr(data, "sampler") and given is not None and not isinstance(given, str):
        from genbound._data.loaders import check_sampler_order  # Imports torch.

        check_sampler_order(keyword, data)
    rows = data[0] if isinstance(data, tuple | list) and data else data
    if not (hasattr(given, "iloc") and hasattr(rows, "iloc")) or len(given) != len(rows):
        return
    if not given.index.equals(rows.index) and given.index.isin(rows.index).all():
        raise InputError(
            f"{argument(keyword)} has the data's index in another order. Put it in the data's "
            "order with .loc or, if it matches row by row, pass its .to_numpy()."
        )


def _given_cells(keyword: str, given: Any, table: Table | None, n: int) -> tuple[str, Array]:
    if isinstance(given, str):
        if table is None:
            raise InputError(
                f"{argument(keyword, given)} names a column, and the data is not a table. In "
                "Python, give an array with a value for each row instead."
            )
        return table.columns[table.position(given)], table.labels(given)
    cells = np.asarray(given, dtype=object if isinstance(given, list | tuple) else None)
    kinds = set(map(type, cells.flat)) if cells.dtype == object else set()
    if cells.shape != (n,) or not all(issubclass(kind, Hashable) for kind in kinds):
        raise InputError(
            f"{argument(keyword)} takes one column's name, or one value for each of the {n:,} rows."
        )
    name = getattr(given, "name", None)
    return name if isinstance(name, str) else keyword, cells


def split(codes: Array) -> list[Array]:
    """The places of each code that occurs, from the least code up."""
    counts = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    return np.split(order, np.cumsum(counts[counts > 0])[:-1])


def distinct(cells: Any, most: int) -> tuple[tuple[str, ...], Array] | None:
    """The different values as sorted text, and each cell's place among them.

    A missing cell is the empty string. `None` if there are more than `most`.
    """
    import pandas as pd

    codes, values = pd.factorize(cells)
    if len(values) > most:
        return None
    texts = [label_text(value) for value in values] + [""] * bool((codes < 0).any())
    ordered = in_order(texts)
    places = {text: place for place, text in enumerate(ordered)}
    return ordered, np.array([places[text] for text in texts])[codes]

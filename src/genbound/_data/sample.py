"""`open_sample` and `table_of`: the ways in for data, and the groups that its rows are in."""

import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, check_choice, reraise
from genbound._base.files import existing
from genbound._base.notes import Note
from genbound._base.options import DataOptions
from genbound._base.text import fold, listing, quote
from genbound._data import files
from genbound._data.labels import Array, Membership, flat_labels
from genbound._data.rows import (
    Chunk,
    Sample,
    are_arrays,
    as_frame,
    check_index_order,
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

__all__ = ["Membership", "Sample", "open_sample", "table_of"]

_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".data")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOK = (".xlsx", ".xlsm")
_FROM_EVAL = " Convert it with `inspect log convert FILE --to json --output-dir FOLDER`."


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
    layout, main = _choice(options, "layout", ("nchw", "nhwc")), main and labelled
    drop = options.get("drop") or ()
    drop = [drop] if isinstance(drop, str) else list(drop)

    def among(table: Table) -> list[str]:
        return [table.named(x) for x in drop if main or table.find(x) is not None]

    if isinstance(data, Sample):
        sample = data
    elif (table := table_of(data, options, name=name, main=main)) is not None:
        sample = _table_sample(table, options.get("label"), labelled, aside, among(table), inputs)
    else:
        if drop and isinstance(data, tuple | list) and len(data) == 2 and is_frame(data[0]):
            table = FrameTable(frame := as_frame(data[0]), name)
            data = (frame.loc[:, ~np.isin(table.columns, among(table))], data[1])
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
    if parts := files.parquet_parts(path):
        check_no_sheet(path, sheet, main)
        return ParquetTable(path, parts)
    if path.is_dir() or suffix == ".npz":
        return None
    if suffix in _JSON:
        return JsonTable(str(path), files.read_utf8(path, encoding), suffix != ".json", sheet, main)
    if suffix in (*_DELIMITED, *_WORKBOOK):
        from genbound._data.delimited import DelimitedTable, Workbook  # Imports pandas.

        if suffix in _WORKBOOK:
            return Workbook(str(path), files.read_sheet(path, sheet, main), label)
        check_no_sheet(path, sheet, main)
        return DelimitedTable(str(path), files.read_utf8(path, encoding), label)
    if files.is_idx(path):
        return None
    raise InputError(
        f"{path} is not in a format that genbound reads.{_FROM_EVAL if suffix == '.eval' else ''} "
        "It reads tables in .csv, .tsv, .json, .jsonl, .xlsx and .parquet files, arrays named x "
        "and y in .npz files, IDX files, and folders of images."
    )


def _choice(options: Mapping[str, Any], name: str, choices: Sequence[str]) -> str | None:
    given = options.get(name)
    return None if given is None else check_choice(name, str(given).lower(), choices)


def _read(data: Any, options: DataOptions, name: str, labelled: bool, main: bool) -> Sample:
    """Any data but a table."""
    label, rotate = options.get("label"), _choice(options, "rotate", ("exif", "none"))
    path = existing(data) if isinstance(data, str | os.PathLike) else None
    if path and path.suffix.lower() == ".npz":
        return files.read_npz(path, options, labelled, main)
    arrays = isinstance(data, Mapping) and "x" in data and "y" in data
    if not arrays:
        check_no_sheet(path or name, options.get("sheet"), main)
    if path and path.is_dir():
        return files.read_images(path, rotate, labelled)
    if path:
        return files.read_idx(path, labelled)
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
    return read_pair(files.upright(x, rotate, name), y, name, key)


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
    if labelled:
        label = table.label_column(label, [*aside, *drop], inputs)
        unseen = [label, *drop]
    else:
        names = LABEL_NAMES if label is None else [fold(str(label))]
        candidates = table.unused_columns([*aside, *drop], inputs)
        label, unseen = None, [*drop, *(x for x in candidates if fold(x) in names)]
    kept = [x for x in table.columns if x not in unseen]
    index = [x for x in index if x in kept]
    apart = [x for x in dict.fromkeys(map(table.named, aside)) if x in kept]
    data = [x for x in kept if x not in index]
    if not (features := [x for x in data if x not in apart] or data):
        raise InputError(f"{table.name} holds no features. {table.suggest_columns()}")
    notes = table.notes + table.review(features, label)
    if index:
        message = (
            f"The column {listing(index)} of {table.name} only numbers the rows, so a model gets "
            "it only if it names it."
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
        tuple(features) if table.has_names(features) and not lists else None,
        notes=notes,
        place=table.place,
        label=label,
        row_numbers=() if lists else tuple(index),
        aside=tuple(x for x in apart if x not in features),
        table=table,
        written=table.written if table.typeless else None,
    )


def _stacked(frame: Any, name: str) -> Array:
    """A frame's one column of lists, or of lists of lists, as one array."""
    import pyarrow as pa

    fault = f"{name}, column {quote(str(frame.columns[0]))} must hold equally long lists of numbers"
    with reraise(fault):
        column, shape = pa.array(frame.iloc[:, 0]), [len(frame)]
    while hasattr(column, "value_lengths") and len(lengths := column.value_lengths().unique()) == 1:
        shape.append(lengths[0].as_py())
        column = column.flatten()
    values = np.asarray(column.to_numpy(zero_copy_only=False))
    if values.dtype.kind not in "biuf" or not all(shape):
        raise InputError(f"{fault}, and none of them may be empty or missing.")
    return values.reshape(shape)


def open_groups(given: Any, table: Table | None, n: int, keyword: str = "group") -> Membership:
    """Each row's group, or with the keyword `by` its subgroup. Only a subgroup may be blank."""
    if isinstance(given, str) and table is not None:
        found = Membership.of(table.named(given), table.labels(given))
    else:
        cells = np.asarray(given, dtype=object if isinstance(given, list | tuple) else None)
        kinds = set(map(type, cells.flat)) if cells.dtype == object else set()
        if cells.shape != (n,) or not all(issubclass(kind, Hashable) for kind in kinds):
            raise InputError(
                f"{argument(keyword)} takes a column's name if the data is a table. In Python, it "
                f"also takes an array with one value for each of the {n:,} rows."
            )
        name = getattr(given, "name", None)
        found = Membership.of(name if isinstance(name, str) else keyword, cells)
    if keyword == "group" and found.filled is not None:
        place = (table.place if table else numbered_row)(int(found.filled.argmin()))
        raise InputError(f"{found.name} is missing in {place}, so that row's group is not known.")
    return found


def check_order(keyword: str, given: Any, data: Any) -> None:
    """Refuse a value for each row, if those values may be in another order than the rows."""
    if hasattr(data, "sampler") and given is not None and not isinstance(given, str):
        from genbound._data.loaders import check_sampler_order  # Imports torch.

        check_sampler_order(keyword, data)
    rows = data[0] if isinstance(data, tuple | list) and data else data
    check_index_order(f"The values of {argument(keyword)}", given, rows, resampled=True)


def split(codes: Array) -> list[Array]:
    """The places of each code that occurs, from the least code up."""
    counts = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    return np.split(order, np.cumsum(counts[counts > 0])[:-1])

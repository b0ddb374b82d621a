"""Tables, from files of any format or in memory, and the samples that they hold."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, blame
from genbound._base.files import PathLike, existing
from genbound._base.text import listing, quote
from genbound._data.arrays import as_frame, is_frame
from genbound._data.labels import Array, flat_labels
from genbound._data.source import Chunk, Sample, with_labels
from genbound._data.tables import FrameTable, Table, choose_label, left_out, named_label

__all__ = ["Table", "check_ordinary", "is_table", "open_table", "table_sample"]

_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".data")
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")


def is_table(path: Path) -> bool:
    """Whether a path is named as a table is, or is a folder of Parquet parts."""
    if path.is_dir():
        return bool(_parquet_parts(path))
    return path.suffix.lower() in (*_PARQUET, ".xlsx") or _text_suffix(path) in (
        *_DELIMITED,
        *_JSON_LINES,
    )


def check_ordinary(path: Path) -> None:
    """Refuse a pipe or a device."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not an ordinary file. Data is read more than once: save it.")


def open_table(path: PathLike, *, encoding: str | None = None, label: str | None = None) -> Table:
    """Open a table. `label` may settle that a first line with numbers in it is the header."""
    path = existing(path)
    check_ordinary(path)
    if not is_table(path):
        raise InputError(f"{path} is not a table. Give a .csv, .tsv, .jsonl, .xlsx or .parquet.")
    # Each reader imports pandas and pyarrow, which other data does not need.
    if path.is_dir() or path.suffix.lower() in _PARQUET:
        from genbound._data.readers.parquet import ParquetTable

        return ParquetTable(path, _parquet_parts(path) if path.is_dir() else [path])
    if path.suffix.lower() == ".xlsx":
        from genbound._data.readers.workbook import read_workbook

        return read_workbook(path, label)
    from genbound._data.readers.delimited import DelimitedTable, outline, read_utf8
    from genbound._data.readers.json_lines import JsonLinesTable

    if _text_suffix(path) in _JSON_LINES:
        return JsonLinesTable(str(path), read_utf8(path, encoding))
    return DelimitedTable(outline(str(path), read_utf8(path, encoding), label))


def table_sample(
    table: Any,
    label: str | None = None,
    *,
    name: str = "the data",
    labelled: bool = True,
    aside: Collection[str] = (),
    inputs: Collection[str] | None = None,
) -> Sample:
    """The examples in a `Table`, or in a frame of pandas, Arrow or Polars that is called `name`.

    Chunks are frames of every column but the label's; one column of lists in a file gives arrays.
    The columns `aside` are never guessed to be the labels. Unless `labelled`, no labels are read,
    and a column that `label` or its own name shows to hold them is left out, unless it is among
    the columns that are known to be `inputs`.
    """
    if not isinstance(table, Table):
        table = FrameTable(as_frame(table), name)
    names = table.columns
    index = table.row_numbers(label)
    apart = list(dict.fromkeys(map(table.position, aside)))
    reserved = {*index, *apart}
    candidates = [at for at in range(len(names)) if at not in reserved]
    if labelled and len(names) - len(index) < 2:
        raise InputError(
            f"{table.name} has only one column of data: its columns are {listing(names)}. It needs "
            "labels and features, with commas, semicolons or tabs between them in a text file."
        )
    chosen, notes = (
        choose_label(table, candidates, label)
        if labelled
        else (named_label(table, candidates, label), ())
    )
    if not labelled and chosen is not None and names[chosen] in (inputs or ()):
        chosen = None
    index = [at for at in index if at != chosen]
    kept = [at for at in range(len(names)) if at != chosen]
    features = [at for at in kept if at not in reserved] or [at for at in kept if at not in index]
    if not features:
        raise InputError(f"{table.name} holds no features: its columns are {listing(names)}.")
    notes += table.review(features, chosen if labelled else None)
    labels = _labels(table, chosen) if labelled and chosen is not None else None
    lists = len(features) == 1 and not apart and table.holds_lists(features[0])

    def read() -> Iterator[Chunk]:
        if lists:
            return with_labels((_stacked(x, table.name) for x in table.frames(features)), labels)
        return with_labels(table.frames(kept), labels)

    return Sample(
        table.name,
        table.n,
        next(read())[0].shape[1:] if lists else (len(features),),
        read,
        labels,
        tuple(names[at] for at in features) if table.has_names(features) and not lists else None,
        notes=(*table.notes, *left_out(table.name, [names[at] for at in index]), *notes),
        place=table.place,
        label=None if labels is None else names[chosen],
        row_numbers=() if lists else tuple(names[at] for at in index),
        written=table.written if type(table).written is not Table.written else None,
        aside=tuple(names[at] for at in apart if at in kept and at not in features),
    )


def _text_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parquet_parts(folder: Path) -> list[Path]:
    """A folder's Parquet files, in the order in which pandas reads them.

    They may stand in partitions, such as `year=2024`. Other folders are not searched.
    """
    parts = []
    for entry in sorted(folder.glob("[!._]*")):
        if entry.is_dir() and "=" in entry.name and not entry.is_symlink():
            parts += _parquet_parts(entry)
        elif entry.suffix.lower() in _PARQUET:
            parts.append(entry)
    return parts


def _labels(table: Table, position: int) -> Array:
    title = table.columns[position]
    if table.holds_lists(position):
        raise InputError(
            f"{table.name}: column {quote(title)} holds lists, not labels. Name the column with "
            f"the labels by {argument('label')}."
        )
    return flat_labels(table.labels(title), table.name, table.place)


def _stacked(frame: Any, name: str) -> Array:
    """A frame's one column of lists, or of lists of lists, as one array."""
    import pyarrow as pa

    name = f"{name}, column {quote(str(frame.columns[0]))}"
    with blame(f"{name} must hold numbers or lists of numbers"):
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


def table_of(data: Any, name: str, label: str | None, encoding: str | None) -> Table | None:
    """A file or a frame as a table. `None` for arrays, pairs, images and loaders."""
    if isinstance(data, str | os.PathLike):
        path = existing(data)
        return open_table(path, encoding=encoding, label=label) if is_table(path) else None
    if is_frame(data):
        return FrameTable(data if hasattr(data, "iloc") else data.to_pandas(), name)
    return None

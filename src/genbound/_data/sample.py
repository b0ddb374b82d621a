"""`open_sample`: the one way in for data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from genbound._base.errors import InputError, check_choice
from genbound._base.files import existing
from genbound._base.options import DataOptions
from genbound._data.arrays import as_frame, is_frame, read_pair, split_dictionary
from genbound._data.readers.binary import is_idx, read_idx, read_npz
from genbound._data.readers.tables import Table, check_ordinary, is_table, open_table, table_sample
from genbound._data.source import Sample
from genbound._data.tables import FrameTable

__all__ = ["Sample", "check_layout", "open_sample", "table_of"]


def open_sample(
    data: Any,
    options: DataOptions | None = None,
    *,
    label: str | None = None,
    layout: str | None = None,
    name: str = "the data",
    encoding: str | None = None,
    labelled: bool = True,
    aside: Sequence[str] = (),
    inputs: Sequence[str] | None = None,
) -> Sample:
    """Open a path, a pair (x, y), a frame, a dictionary, a Dataset, a DataLoader or a stream.

    `label` names a table's label column, and `layout` says how arrays of images are stored; data
    that has no use for one ignores it. Messages call a file by its path and all else by `name`.
    With `labelled=False` the rows may stand alone, and labels beside them are not read. A
    column among `inputs` is then no label, whatever its name.
    """
    options = options or {}
    label, encoding = label or options.get("label"), encoding or options.get("encoding")
    layout = check_layout(layout or options.get("layout"))
    if isinstance(data, str | os.PathLike):
        data = _open_path(existing(data), label, encoding, labelled)
    if isinstance(data, Table) or is_frame(data):
        data = table_sample(data, label, name=name, labelled=labelled, aside=aside, inputs=inputs)
    sample = data if isinstance(data, Sample) else _read(data, label, name, labelled)
    if not labelled and sample.known is not None:
        sample = sample.without_labels()
    return replace(sample, layout=layout) if layout and not sample.layout else sample


def table_of(
    data: Any, options: DataOptions | None = None, *, name: str = "the data"
) -> Table | None:
    """A file or a frame as a table. `None` for arrays, pairs, images and loaders."""
    options = options or {}
    if isinstance(data, str | os.PathLike):
        if not is_table(path := existing(data)):
            return None
        return open_table(path, encoding=options.get("encoding"), label=options.get("label"))
    return FrameTable(as_frame(data), name) if is_frame(data) else None


def check_layout(layout: str | None) -> str | None:
    """Return "nchw", "nhwc" or `None`."""
    return None if layout is None else check_choice("layout", str(layout).lower(), ("nchw", "nhwc"))


def _read(data: Any, label: str | None, name: str, labelled: bool) -> Sample:
    if isinstance(data, Mapping):
        if "x" in data and "y" in data:
            data = {"x": data["x"], "y": data["y"]}
        x, y, key = split_dictionary(data, name, label, labelled)
        return replace(read_pair(x, y, name), label=key)
    if not labelled and not isinstance(data, tuple) and _is_bare(data):
        return read_pair(data, None, name)
    if isinstance(data, tuple | list) and len(data) == 2 and not all(map(_is_batch, data)):
        if labelled and data[1] is None:
            raise InputError(f"{name} has None for its labels.")
        return read_pair(data[0], data[1] if labelled else None, name)
    stream = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    array = hasattr(data, "shape") and not hasattr(data, "column_names")
    if not stream or array or isinstance(data, bytes):
        raise InputError(
            f"{name} must be a pair (x, y) of examples and labels, a frame, a Dataset, a "
            f"DataLoader or a path, not a lone {type(data).__name__}."
        )
    from genbound._data.loaders import read_loader  # Imports torch.

    return read_loader(data, name, label, labelled)


def _is_bare(data: Any) -> bool:
    """Whether unlabelled data is its rows alone: an array, or a list of examples."""
    if isinstance(data, list):
        return not (data and _is_batch(data[0]))
    return hasattr(data, "shape") and not hasattr(data, "column_names")


def _is_batch(item: object) -> bool:
    """Whether an item of a list is itself a pair of arrays."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    return all(len(getattr(part, "shape", ())) for part in item)


def _open_path(
    path: Path, label: str | None, encoding: str | None, labelled: bool
) -> Sample | Table:
    if is_table(path):
        return open_table(path, encoding=encoding, label=label)
    if path.is_dir():
        from genbound._data.readers.images import read_images  # Imports Pillow.

        return read_images(path, labelled=labelled)
    check_ordinary(path)
    if path.suffix.lower() == ".npz":
        return read_npz(path, labelled=labelled)
    if is_idx(path):
        return read_idx(path, labelled=labelled)
    raise InputError(
        f"{path} is not in a format that genbound reads. Give an .npz with x and y; a .csv, .tsv, "
        ".jsonl, .xlsx or .parquet table; an IDX images file; or a folder of class folders."
    )

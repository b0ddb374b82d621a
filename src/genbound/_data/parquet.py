"""Parquet files, streamed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from genbound._base.errors import InputError, blame
from genbound._data.arrays import frame_values, to_array
from genbound._data.columns import check_names, choose_label, is_index, left_out, may_be_index
from genbound._data.labels import Array, flat_labels
from genbound._data.limits import check_expansion, check_size, chunk_rows
from genbound._data.source import Sample, numbered_row, shifted, with_labels
from genbound._data.text import quote, tidy


def read_parquet(path: Path, label: str | None) -> Sample:
    """A table whose features are columns of numbers, or one column of equally long lists."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    name, damaged = str(path), f"{path} is truncated, or is not a Parquet file"
    with blame(damaged), pq.ParquetFile(path) as file:
        schema, n = file.schema_arrow, file.metadata.num_rows
        check_size(name, n, [len(schema)])
        check_expansion(name, path.stat().st_size, _unpacked_size(file.metadata))
        check_names(name, [tidy(title) for title in schema.names])

        def column(title: str) -> Array:
            return to_array(file.read([title]).column(title).to_pandas(), name)

        stored = (schema.pandas_metadata or {}).get("index_columns", [])
        index = [title for title in schema.names if title in stored and title != label]
        kept = [title for title in schema.names if title not in index]
        if (
            kept
            and may_be_index(kept[0], label)
            and is_index(kept[0], list(column(kept[0])), label)
        ):
            index.append(kept.pop(0))
        types = [schema.field(title).type for title in kept]
        text = [pa.types.is_dictionary(kind) or "string" in str(kind) for kind in types]
        chosen, notes = choose_label(name, [tidy(title) for title in kept], text, label)
        if pa.types.is_nested(types.pop(chosen)):
            raise InputError(f"{name}: column {quote(kept[chosen])} holds lists, not labels.")
        labels = flat_labels(column(kept.pop(chosen)), name, numbered_row)
        lists = len(kept) == 1 and pa.types.is_nested(types[0])

    def pieces(step: int) -> Iterator[Array]:
        start = 0
        with blame(damaged), pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            for batch in file.iter_batches(step, columns=kept, use_threads=False):
                if lists:
                    yield _stacked(batch.column(0), f"{name}, column {quote(kept[0])}")
                else:
                    frame = batch.select(kept).to_pandas(ignore_metadata=True, use_threads=False)
                    yield frame_values(frame, name, shifted(numbered_row, start))
                start += len(batch)

    shape = next(pieces(1)).shape[1:]
    return Sample(
        name,
        n,
        shape,
        lambda: with_labels(pieces(4 * chunk_rows(shape)), labels),
        labels,
        None if lists or kept == list(map(str, range(len(kept)))) else tuple(map(tidy, kept)),
        notes=(*left_out(name, index), *notes),
    )


def _unpacked_size(metadata: Any) -> int:
    """At least a byte for each value: runs of equal values take no room even when unpacked."""
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    return sum(
        max(chunk.total_uncompressed_size, chunk.num_values)
        for group in groups
        for chunk in map(group.column, range(group.num_columns))
    )


def _stacked(column: Any, name: str) -> Array:
    """A column of lists, or of lists of lists, as one array."""
    shape = [len(column)]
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

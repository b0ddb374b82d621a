"""Tables whose files keep their own types: JSON, which is held in memory, and Parquet.

JSON holds one record to a line, an array of records, or such an array inside a document. Parquet
files and folders of parts are streamed.
"""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pydantic_core import from_json

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import doubt
from genbound._base.text import listing
from genbound._data.rows import check_expansion
from genbound._data.tables import FrameTable, Table, check_no_sheet

# Where the logs of Inspect and promptfoo keep their records, each after a key that marks the log.
_LOGS = {"eval": "samples", "evalId": "results.results", "config": "results.results"}


class JsonTable(FrameTable):
    """The keys of the records are the columns. A key that a record lacks is a missing value.

    `sheet` is the path of the records in a document that holds several arrays of them.
    """

    in_file = True

    def __init__(self, name: str, data: bytes, lines: bool, sheet: str | None, main: bool) -> None:
        self._data, self._by_line = data, lines and not data.lstrip().startswith(b"[")
        if not self._by_line:
            with reraise(f"{name} is not valid JSON"):
                text = data.decode().strip()
                document, end = json.JSONDecoder().raw_decode(text)
            self._by_line = end < len(text)  # Spark and others give JSON Lines the suffix .json.
        if self._by_line or isinstance(document, list):
            check_no_sheet(name, sheet, main)
            rows = self._lines(name) if self._by_line else document
        else:
            rows = _records(name, document, sheet, main)
        if set(map(type, rows)) - {dict}:
            stray = next(row for row, record in enumerate(rows) if type(record) is not dict)
            raise InputError(
                f'{name}, {self.place(stray)} is not a JSON object, such as {{"label": 1}}.'
            )
        check_expansion(name, len(data), 8 * len(rows) * len(set().union(*rows)))
        with reraise(f"{name} cannot be read as a table"):
            frame = pd.DataFrame(rows)
        super().__init__(frame, name)
        self.check_rows()

    def place(self, row: int) -> str:
        if not self._by_line:
            return f"record {row + 1}"
        lines = [line for line, text in enumerate(self._data.splitlines(), 1) if text.strip()]
        return f"line {lines[row]}"

    def _lines(self, name: str) -> list[Any]:
        # One call is several times as fast as one for each line, which can name the faulty line.
        with suppress(ValueError):
            body = self._data.strip()
            rows: list[Any] = from_json(b"[%b]" % body.replace(b"\n", b",\n"))
            if len(rows) == body.count(b"\n") + 1:
                return rows
        rows = []
        for row, text in enumerate(filter(bytes.strip, self._data.splitlines())):
            try:
                rows.append(json.loads(text))
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{name}, {self.place(row)} is not a JSON object: "
                    f"{getattr(error, 'msg', error)}. Each line must hold one whole record."
                ) from None
        return rows


def _records(name: str, document: Any, sheet: str | None, main: bool) -> list[Any]:
    arrays = dict(_arrays(document, ""))
    if sheet in arrays:
        return arrays[sheet]
    if not arrays:
        raise InputError(
            f"{name} holds no array of records. Save one object for each row, as with "
            "frame.to_json(file, orient='records')."
        )
    logs = [path for key, path in _LOGS.items() if key in document and path in arrays]
    if "eval" in document and "plan" in document and not logs:
        raise InputError(f"{name} is an Inspect log that was saved without its samples.")
    if (sheet is not None and main) or not (logs or len(arrays) == 1):
        raise InputError(
            f"{name} holds records under {listing(arrays)}. Choose with {argument('sheet')}."
        )
    if logs == ["samples"] and document.get("status", "success") != "success":
        doubt(
            "unfinished-log",
            f"{name} is the log of a run that did not finish, so it lacks the samples that took "
            "longest or failed.",
            "Finish the run with `inspect eval-retry`.",
        )
    return arrays[logs[0]] if logs else next(iter(arrays.values()))


def _arrays(value: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    """Each array of objects in a document, with its dotted path."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _arrays(part, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield path, value


class ParquetTable(Table):
    """A table with the types that `pandas.read_parquet` gives. A stored index is a column."""

    def __init__(self, path: Path, parts: list[Path]) -> None:
        self._path, self._parts = path, parts
        n, unpacked, self._schemas, self._gapless = 0, 0, [], []
        for part in parts:
            with _damaged(part), pq.ParquetFile(part) as file:
                chunks = list(_column_chunks(file.metadata))
                self._schemas.append(file.schema_arrow)
                self._gapless.append({c.path_in_schema for c in chunks} - _with_gaps(chunks))
                n += file.metadata.num_rows
                # Runs of equal values take no room even when unpacked, so count a byte for each.
                unpacked += sum(max(c.total_uncompressed_size, c.num_values) for c in chunks)
            if odd := set(self._schemas[-1].names) ^ set(self._schemas[0].names):
                raise InputError(
                    f"{parts[0]} and {part} are not parts of one table: only one of them has "
                    f"{listing(sorted(odd))}."
                )
        check_expansion(str(path), sum(part.stat().st_size for part in parts), unpacked)
        super().__init__(str(path), n, self._schemas[0].names)
        with _damaged(path):
            self._dataset = ds.dataset(
                list(map(str, parts)),
                format="parquet",
                partitioning=ds.HivePartitioning.discover(infer_dictionary=True),
                partition_base_dir=str(path),
            )
            self._schema = self._dataset.schema
            self._pandas = self._schema.pandas_metadata or {}
            stored = self._pandas.get("index_columns", [])
        super().__init__(str(path), n, self._schema.names)  # With the partitions' columns.
        self._index = [at for at, title in enumerate(self._schema.names) if title in stored]

    def holds_lists(self, position: int) -> bool:
        if position not in self.stored:
            return super().holds_lists(position)
        return bool(pa.types.is_nested(self._schema.field(position).type))

    def row_numbers(self, label: str | None) -> list[int]:
        others = [at for at in self.stored if at not in self._index]
        first = others[:1] if len(others) > 1 and self._is_index(others[0], label) else []
        return [*self._index, *first]

    def _column(self, position: int) -> "pd.Series[Any]":
        return self._whole([self._schema.field(position).name]).iloc[:, 0]

    def _frames(self, positions: list[int], step: int) -> Iterator[pd.DataFrame]:
        titles = [self._schema.field(at).name for at in positions]
        streamed = [title for title in titles if title in self._steady]
        held = [title for title in titles if title not in self._steady]
        order = pd.Index([*streamed, *held]).get_indexer(pd.Index(titles))
        whole = self._whole(held) if held else pd.DataFrame(index=range(self.n))
        if not streamed:
            yield from (whole.iloc[start : start + step] for start in range(0, self.n, step))
            return
        start = 0
        for frame in self._stream(streamed, step):
            frame.index = pd.RangeIndex(start, start := start + len(frame))
            if start > self.n:
                break
            yield frame.join(whole.loc[frame.index]).take(order, axis=1) if held else frame
        if start != self.n:
            raise self._miscounted()

    @cached_property
    def _steady(self) -> set[str]:
        """The columns that have the same pandas type in any slice, and so can be streamed.

        Categories differ between slices, and a gap turns whole numbers or truth values into floats
        or objects.
        """

        def steady(field: Any, gapless: set[str]) -> bool:
            exact = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
            return (
                field.type == self._schema.field(field.name).type
                and not pa.types.is_dictionary(field.type)
                and (field.name in gapless or not exact)
            )

        parts = zip(self._schemas, self._gapless, strict=True)
        return set.intersection(
            *({f.name for f in schema if steady(f, gapless)} for schema, gapless in parts)
        )

    def _stream(self, titles: list[str], step: int) -> Iterator[pd.DataFrame]:
        for part in self._parts:
            with _damaged(part), pq.ParquetFile(part, buffer_size=2**16, pre_buffer=False) as file:
                for batch in file.iter_batches(step, columns=titles, use_threads=False):
                    yield self._to_pandas(batch.select(titles))

    def _whole(self, titles: list[str]) -> pd.DataFrame:
        with _damaged(self._path):
            frame = self._to_pandas(self._dataset.to_table(columns=titles, use_threads=False))
        if len(frame) != self.n:
            raise self._miscounted()
        return frame

    def _miscounted(self) -> InputError:
        return InputError(
            f"{self._path} is damaged: it does not hold the {self.n:,} rows it claims."
        )

    def _to_pandas(self, rows: Any) -> pd.DataFrame:
        rows.validate(full=True)  # Reading checks neither text nor the codes of categories.
        types: dict[str, Any] = self._pandas | {"index_columns": [], "column_indexes": []}
        rows = rows.replace_schema_metadata({"pandas": json.dumps(types)} if self._pandas else None)
        frame: pd.DataFrame = rows.to_pandas(use_threads=False)
        return frame.set_axis(rows.schema.names, axis=1)


def _damaged(path: Path) -> AbstractContextManager[None]:
    return reraise(f"{path} is truncated, or is not a Parquet file")


def _column_chunks(metadata: Any) -> Iterator[Any]:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        yield from map(group.column, range(group.num_columns))


def _with_gaps(chunks: list[Any]) -> set[str]:
    """The columns that may have missing values."""
    return {c.path_in_schema for c in chunks if not c.is_stats_set or c.statistics.null_count != 0}

"""`Table`, which every reader of a table returns, and the tables that keep their own types.

Those are frames, JSON and Parquet. pandas and pyarrow are imported only where they are used,
because a bound from two counts needs neither.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic_core import from_json

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.text import fold, listing, quote, tidy
from genbound._data.labels import Array, is_number, label_text, number_values
from genbound._data.rows import (
    check_expansion,
    check_names,
    check_size,
    chunk_rows,
    column_numbers,
    join,
    numbered_row,
)

if TYPE_CHECKING:
    import pandas as pd


LABEL_NAMES = ("label", "labels", "class", "target", "ytrue", "truelabel", "groundtruth")

_NAMELESS = re.compile(r"|unnamed:0(\.\d+)?|indexlevel\d+")
_INDEX_NAMES = ("index", "idx", "id", "row", "rowid", "rownames", "no", "no.", "nr", "nr.", "#")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_SUMMARY = re.compile(
    r"(?i)\W*((grand |sub-?)?total\w*|sum(me|a)?|gesamt|mean|average|avg|overall|all)\b"
)
_NESTED = (list, tuple, dict, np.ndarray)
_NUMBERS = (int, float, np.number, np.bool_)
# Where the logs of Inspect and promptfoo keep their records, each after a key that marks the log.
_LOGS = {"eval": "samples", "evalId": "results.results", "config": "results.results"}


class Table:
    """Named columns of `n` cells. Every pass gives the same rows in the same order.

    `columns` are the names with their spaces and accents tidied. Frames keep the names as pandas
    would read them. A value inside cells that are dictionaries or lists is named by its path, such
    as `scores.match.value` or `answers.0`. It becomes a column only when it is first asked for,
    because a log can have more paths than rows.
    """

    in_file = True
    typeless = False
    """Whether the file keeps no types, so that they are inferred from the text of its cells."""
    counts_as_text = True
    """Whether the file writes pandas's default column names as the texts 0, 1, 2 and so on."""

    def __init__(
        self, name: str, n: int, titles: Sequence[Any], notes: tuple[Note, ...] = ()
    ) -> None:
        self.name, self.n, self.notes = name, n, notes
        self.columns = tuple(tidy(str(title)) for title in titles)
        self._titles = dict(zip(self.columns, titles, strict=True))
        self._paths: dict[str, pd.Series[Any]] = {}
        self._saved_index: list[str] = []
        check_size(name, n, [len(titles)])
        check_names(name, self.columns)

    def place(self, row: int) -> str:
        """Where the user can find a row, such as on line 12."""
        return numbered_row(row)

    def find(self, name: str) -> str | None:
        """The column or path of this name, whatever its letter case, spaces and hyphens."""
        found = find_column((*self.columns, *self._paths), name)
        return self._add_path(str(name)) if found is None else found

    def named(self, name: str) -> str:
        """As `find`, but a name that is no column's is refused."""
        if (found := self.find(name)) is None:
            raise InputError(
                f"{self.name} has no column {quote(str(name))}. {self.suggest_columns(str(name))}"
            )
        return found

    def frames(self, names: Sequence[str] | None = None) -> Iterator["pd.DataFrame"]:
        """One pass over these columns, or all columns and paths, in frames with pandas's types."""
        names = [*self.columns, *self._paths] if names is None else list(names)
        read = self._joined_columns if self._paths.keys() & names else self._frames
        return read(names, 4 * chunk_rows([len(names)]))

    def model_frames(self, names: Sequence[str]) -> Iterator["pd.DataFrame"]:
        """These columns as a model gets them. Only a workbook's differ from its `frames`."""
        return self.frames(names)

    def column(self, name: str) -> "pd.Series[Any]":
        """One whole column, with pandas's type."""
        return self._series(self.named(name))

    def labels(self, name: str) -> Array:
        """One whole column as labels, for `labels.encode`. In a text file, `NA` is a label too."""
        return self._labels(self._flat(name))

    def numbers(self, name: str) -> Array:
        """One whole column of outcomes or scores as floats, with NaN where a cell is blank."""
        return column_numbers(self.column(self._flat(name)), self.name, self.place, words=True)

    def written(self, name: str) -> "pd.Series[Any]":
        """One whole column. In a text file it is the text of each cell, or NaN if that is empty."""
        return self.column(name)

    def take(self, rows: Array) -> "Table":
        """The rows at these positions. Messages still name each by its place in the whole."""
        return _SomeRows(self, rows)

    def label_column(
        self, label: str | None, skip: Collection[str] = (), inputs: Collection[str] | None = None
    ) -> str:
        """The name of the column of labels, which is never guessed.

        It is `label`, or the one column with a name such as label, or the one column that is not
        among the `inputs` that a model names. The columns `skip` have other uses.
        """
        if label is not None:
            return self.named(label)
        candidates = self.unused_columns(skip, inputs)
        names = LABEL_NAMES if find_column(self.columns, "x") else (*LABEL_NAMES, "y")
        named = [title for title in candidates if fold(title) in names]
        if len(named) == 1 or (inputs and len(candidates) == 1):
            return (named or candidates)[0]
        choices = f"It could be {listing(named or candidates, 30)}."
        raise InputError(
            f"Which column of {self.name} holds the true labels? Name it with {argument('label')}. "
            + (choices if len(candidates) > 1 else self.suggest_columns())
            + "".join(f" {note.message}" for note in self.notes)
        )

    def unused_columns(self, skip: Collection[str], inputs: Collection[str] | None) -> list[str]:
        """The columns that are neither `skip`, nor a model's `inputs`, nor the rows' numbers."""
        used = {*map(self.named, skip), *self.row_numbers(None)}
        used_by_model = {find_column(self.columns, name) for name in inputs or ()}
        return [name for name in self.columns if name not in used and name not in used_by_model]

    def suggest_columns(self, name: str = "") -> str:
        """A sentence on the columns that the user may have meant by `name`."""
        root = self.find(name) or self.find(name.partition(".")[0])
        if root and self.holds_lists(root):
            cells = (x for x in self.column(root) if isinstance(x, _NESTED) and len(x))
            paths = listing(_paths_in(next(cells, ()), root)) or "it is empty"
            return f"Name a value inside {quote(root)}: {paths}."
        spaces = " If it has more, separate them by commas or tabs, not by spaces."
        hint = spaces if len(self.columns) == 1 else ""
        return f"Its columns are {listing(self.columns, 30)}.{hint}"

    def has_names(self, names: Sequence[str]) -> bool:
        """Whether these columns have real names, as opposed to pandas's 0, 1, 2 and so on."""
        counted = self.counts_as_text and list(names) == list(map(str, range(len(names))))
        return not counted and any(isinstance(self._titles[name], str) for name in names)

    def holds_lists(self, name: str) -> bool:
        """Whether a column has a list or a dictionary in any cell."""
        return is_nested(self.column(name))

    def row_numbers(self, label: str | None) -> list[str]:
        """The columns that only number the rows."""
        others = [name for name in self.columns if name not in self._saved_index]
        first = others[:1] if len(others) > 1 and self._is_index(others[0], label) else []
        return [*self._saved_index, *first]

    def review(self, features: Sequence[str], label: str | None) -> tuple[Note, ...]:
        """Refuse, or remark on, what this choice of columns leaves in doubt."""
        return ()

    def check_rows(self, written: "pd.DataFrame") -> None:
        """Doubt a row that is no example: the header again, or a row of totals."""
        if len(self.columns) > 1 and self.has_names(self.columns):
            for row in _rows_with(written.iloc[:, -1], self.columns[-1])[:1].tolist():
                same = sum(map(str.__eq__, map(tidy, _row_texts(written, row)), self.columns))
                if same >= max(2, len(self.columns) - 1):
                    evidence = f"{self.name}, {self.place(row)} repeats the header."
                    doubt("repeated-header", evidence, "If files were joined, keep only the first.")
        usual = _row_texts(written, self.n // 2)
        for row in sorted({0, *range(max(0, self.n - 5), self.n)}):
            if self._is_summary(written, row, usual):
                evidence = f"{self.name}, {self.place(row)} looks like a row of totals or averages."
                doubt("summary-row", evidence, "Remove such rows, or they count as examples.")

    def _is_summary(self, written: "pd.DataFrame", row: int, usual: list[str]) -> bool:
        """Whether a row is headed by a word such as Total, or most of its numbers are sums."""
        cells = _row_texts(written, row)
        at = next((at for at, cell in enumerate(cells) if cell.strip()), 0)
        # The word may also be a category or begin a sentence, so it is not enough by itself.
        word = len(cells[at]) < 25 and bool(_SUMMARY.match(cells[at]))
        word = word and len(_rows_with(written.iloc[:, at], cells[at])) == 1
        gaps = any(not x.strip() and y.strip() for x, y in zip(cells, usual, strict=True))
        if word and (is_number(usual[at]) or (gaps and len(cells[at].split()) < 3)):
            return True
        numbers = {at: max(x) for at, cell in enumerate(cells) if (x := number_values(cell))}
        large = [at for at, x in numbers.items() if x > max([1, *number_values(usual[at])])]
        if not (word or (row == self.n - 1 and 2 * len(large) >= len(numbers))):
            return False
        columns = (self._floats(self.columns[at]) for at in (numbers if word else large))
        sums = sum(_sums_up(values, row, or_mean=word) for values in columns)
        return sums > 0 and 2 * sums + word > len(numbers)

    def _floats(self, name: str) -> Array:
        column = self._column(name)
        numeric = column.dtype.kind in "biuf"
        return column.to_numpy(float, na_value=np.nan) if numeric else np.zeros(self.n)

    def _is_index(self, name: str, label: str | None) -> bool:
        """Whether a column is nameless, or is named like an index and has no fraction or repeat."""
        if label is not None and fold(str(label)) == fold(name):
            return False
        if fold(name) not in _INDEX_NAMES:
            return bool(_NAMELESS.fullmatch(fold(name)))
        if (cells := self._labels(name)).dtype.kind in "iu":
            return bool(np.diff(np.sort(cells)).all())
        texts = {str(cell).strip() for cell in cells}
        return len(texts) == len(cells) and not any(map(_FRACTION.fullmatch, texts))

    def _add_path(self, path: str) -> str | None:
        import pandas as pd

        for root in self.columns:
            if path.casefold().startswith(f"{root}.".casefold()) and self.holds_lists(root):
                column = self._column(root)
                cells = [_follow(cell, path[len(root) + 1 :]) for cell in column]
                if any(cell is not None for cell in cells):
                    self._paths[tidy(path)] = pd.Series(cells, column.index, name=path)
                    return tidy(path)
        return None

    def _flat(self, name: str) -> str:
        """As `named`, for a column that must hold one value in each cell."""
        if self.holds_lists(name := self.named(name)):
            raise InputError(
                f"The column {quote(name)} of {self.name} holds lists or dictionaries. "
                + self.suggest_columns(name)
            )
        return name

    def _series(self, name: str) -> "pd.Series[Any]":
        return self._paths[name] if name in self._paths else self._column(name)

    def _labels(self, name: str) -> Array:
        column = self._series(name)
        return column.to_numpy(object, na_value=np.nan) if column.hasnans else column.to_numpy()

    def _column(self, name: str) -> "pd.Series[Any]":
        raise NotImplementedError

    def _joined_columns(self, names: list[str], step: int) -> Iterator["pd.DataFrame"]:
        import pandas as pd

        # Slicing arrays of numbers is several times as quick as joining series, if there are many.
        series = [self._series(name) for name in names]
        columns = [x.to_numpy() if x.dtype in (np.int64, np.float64) else x for x in series]
        titles = pd.Index([x.name for x in series])
        for start in range(0, self.n, step):
            cut = {at: column[start : start + step] for at, column in enumerate(columns)}
            frame = pd.DataFrame(cut, index=series[0].index[start : start + step])
            yield frame.set_axis(titles, axis=1)

    _frames = _joined_columns
    """Frames of `step` rows. A subclass may know a way that reads no whole columns."""


class FrameTable(Table):
    """A pandas frame in memory."""

    in_file = counts_as_text = False

    def __init__(self, frame: "pd.DataFrame", name: str) -> None:
        super().__init__(name, len(frame), list(frame.columns))
        self._frame, self._places = frame, {name: at for at, name in enumerate(self.columns)}

    def _column(self, name: str) -> "pd.Series[Any]":
        return self._frame.iloc[:, self._places[name]]

    def _frames(self, names: list[str], step: int) -> Iterator["pd.DataFrame"]:
        places = [self._places[name] for name in names]
        for start in range(0, self.n, step):
            yield self._frame.iloc[start : start + step].take(places, axis=1)


class _SomeRows(Table):
    """Some rows of a table. Each column keeps the type that it has in the whole table."""

    def __init__(self, whole: Table, rows: Array) -> None:
        super().__init__(whole.name, len(rows), list(whole._titles.values()), whole.notes)
        self._whole, self._rows = whole, rows
        self.in_file, self.typeless = whole.in_file, whole.typeless
        self.counts_as_text = whole.counts_as_text

    def place(self, row: int) -> str:
        return self._whole.place(int(self._rows[row]))

    def find(self, name: str) -> str | None:
        return self._whole.find(name)

    def frames(self, names: Sequence[str] | None = None) -> Iterator["pd.DataFrame"]:
        return FrameTable(self._cut(join(list(self._whole.frames(names)))), self.name).frames()

    def model_frames(self, names: Sequence[str]) -> Iterator["pd.DataFrame"]:
        frame = join(list(self._whole.model_frames(names)))
        return FrameTable(self._cut(frame), self.name).frames()

    def column(self, name: str) -> Any:
        return self._cut(self._whole.column(name))

    def labels(self, name: str) -> Array:
        return np.asarray(self._whole.labels(name)[self._rows])

    def written(self, name: str) -> Any:
        return self._cut(self._whole.written(name))

    def row_numbers(self, label: str | None) -> list[str]:
        return self._whole.row_numbers(label)

    def _cut(self, cells: Any) -> Any:
        cells = cells.iloc[self._rows].reset_index(drop=True)
        # A path into nested records has no type of its own, so it takes that of the rows kept.
        paths = {str(path.name) for path in self._whole._paths.values()}
        if cells.ndim == 1:
            return cells.infer_objects() if cells.name in paths else cells
        return cells.assign(**{x: cells[x].infer_objects() for x in paths & set(cells)})


def check_no_sheet(name: object, sheet: str | None, main: bool) -> None:
    """Refuse `sheet` for a call's main data if that has no parts to choose from."""
    if main and sheet is not None:
        raise InputError(f"{name} has no sheets or arrays for {argument('sheet')} to choose from.")


def find_column(names: Sequence[str], name: object) -> str | None:
    """The column of this name, or else the only one that is spelt alike."""
    if (name := tidy(str(name))) in names:
        return name
    folded = fold(name)
    alike = [title for title in names if fold(title) == folded]
    return alike[0] if len(alike) == 1 else None


def is_nested(column: "pd.Series[Any]") -> bool:
    """Whether a column has a list or a dictionary in any cell."""
    kinds = set(map(type, column.to_numpy())) if column.dtype == object else set()
    return any(issubclass(kind, _NESTED) for kind in kinds)


def _sums_up(values: Array, row: int, *, or_mean: bool) -> bool:
    """Whether a cell is the sum of the rest of its column, and hardly by chance."""
    rest = np.nan_to_num(np.delete(values, row))
    with np.errstate(all="ignore"):
        if np.count_nonzero(rest) < 5 or rest.min() < 0 or not rest.sum() > 2 * rest.max():
            return False
        wanted = [rest.sum(), rest.mean()] if or_mean and np.ptp(rest) else [rest.sum()]
        return bool(np.isclose(values[row], wanted, 1e-6, 0).any())


def _row_texts(frame: "pd.DataFrame", row: int) -> list[str]:
    """A row's cells as text. A cell that is neither text nor a number is empty."""
    cells = (label_text(x) if isinstance(x, _NUMBERS) else x for x in frame.iloc[row])
    return [cell if isinstance(cell, str) else "" for cell in cells]


def _rows_with(column: "pd.Series[Any]", text: str) -> Array:
    if is_nested(column):
        return np.zeros(0, int)
    return np.flatnonzero((column == text).to_numpy(bool, na_value=False))


def _follow(cell: Any, path: str) -> Any:
    """The value at a dotted path inside a cell, or `None`. A key may have dots of its own."""
    if isinstance(cell, dict):
        if path in cell:
            return cell[path]
        key = next((key for key in cell if path.startswith(f"{key}.")), None)
        return None if key is None else _follow(cell[key], path[len(str(key)) + 1 :])
    step, _, rest = path.partition(".")
    if isinstance(cell, _NESTED) and step.isdecimal() and int(step) < len(cell):
        return _follow(cell[int(step)], rest) if rest else cell[int(step)]
    return None


def _paths_in(cell: Any, path: str) -> Iterator[str]:
    for key, value in cell.items() if isinstance(cell, dict) else enumerate(cell):
        if isinstance(value, _NESTED):
            yield from _paths_in(value, f"{path}.{key}")
        else:
            yield f"{path}.{key}"


class JsonTable(FrameTable):
    """The keys of the records are the columns. A key that a record lacks is a missing value."""

    in_file = True

    def __init__(self, name: str, data: bytes, lines: bool, sheet: str | None, main: bool) -> None:
        import pandas as pd

        self._data, self._by_line = data, lines and not data.lstrip().startswith(b"[")
        if not self._by_line:
            with reraise(f"{name} is not valid JSON"):
                text = data.decode().strip()
                document, end = json.JSONDecoder().raw_decode(text)
            self._by_line = end < len(text)  # Spark and others give JSON Lines the suffix .json.
        if self._by_line or isinstance(document, list):
            check_no_sheet(name, sheet, main)
            rows = _json_lines(data) if self._by_line else document
        else:
            rows = _records(name, document, sheet, main)
        if set(map(type, rows)) - {dict}:
            stray = next(row for row, record in enumerate(rows) if type(record) is not dict)
            raise InputError(
                f"{name}, {self.place(stray)} is not a JSON object. Each record must be one, such "
                'as {"label": 1}, and in JSON Lines it must fill exactly one line.'
            )
        check_expansion(name, len(data), 8 * len(rows) * len(set().union(*rows)))
        with reraise(f"{name} cannot be read as a table"):
            frame = pd.DataFrame(rows)
        super().__init__(frame, name)
        self.check_rows(frame)

    def place(self, row: int) -> str:
        if not self._by_line:
            return f"record {row + 1}"
        lines = [line for line, text in enumerate(self._data.splitlines(), 1) if text.strip()]
        return f"line {lines[row]}"


def _json_lines(data: bytes) -> list[Any]:
    """The value on each line. The first line that is no JSON gives `None`, and ends the list."""
    body = data.strip()
    with suppress(ValueError):  # One call is several times as fast as one for each line.
        rows: list[Any] = from_json(b"[%b]" % body.replace(b"\n", b",\n"))
        if len(rows) == body.count(b"\n") + 1:
            return rows
    rows = []
    try:
        for line in filter(bytes.strip, body.splitlines()):
            rows.append(json.loads(line))
    except (ValueError, RecursionError):
        rows.append(None)
    return rows


def _records(name: str, document: Any, sheet: str | None, main: bool) -> list[Any]:
    """The array of records that `sheet` names by its path, or a log's, or the only one."""
    if not (arrays := dict(_arrays(document, ""))):
        raise InputError(
            f"{name} holds no array of records. Save one object for each row, as with "
            "frame.to_json(file, orient='records')."
        )
    if sheet in arrays:
        return arrays[sheet]
    logs = [path for key, path in _LOGS.items() if key in document and path in arrays]
    if "eval" in document and "plan" in document and not logs:
        raise InputError(f"{name} is an Inspect log that was saved without its samples.")
    if logs == ["samples"] and document.get("status", "success") != "success":
        doubt(
            "unfinished-log",
            f"{name} is the log of a run that did not finish, so it lacks the samples that took "
            "longest or failed.",
            "Finish the run with `inspect eval-retry`.",
        )
    if (sheet is not None and main) or not (logs or len(arrays) == 1):
        raise InputError(
            f"{name} holds records under {listing(arrays)}. Choose with {argument('sheet')}."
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
    """A table with the types that `pandas.read_parquet` gives. A saved index is a column.

    A column is streamed if it has the same pandas type in any slice, and otherwise read whole.
    """

    def __init__(self, path: Path, parts: list[Path]) -> None:
        import pyarrow as pa
        import pyarrow.dataset as ds
        import pyarrow.parquet as pq

        self._parts, n, unpacked = parts, 0, 0
        for part in parts:
            with _damaged(part), pq.ParquetFile(part) as file:
                schema, n = file.schema_arrow, n + file.metadata.num_rows
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
                # Runs of equal values take no room even when unpacked, so count a byte for each.
                unpacked += sum(max(c.total_uncompressed_size, c.num_values) for c in chunks)
                steady = _steady_columns(schema, chunks)
            if part == parts[0]:
                names, streamed = schema.names, steady
            if odd := set(schema.names) ^ set(names):
                raise InputError(
                    f"{parts[0]} and {part} are not parts of one table: only one of them has "
                    f"{listing(sorted(odd))}."
                )
            streamed &= steady
        check_expansion(str(path), sum(part.stat().st_size for part in parts), unpacked)
        check_names(str(path), names)
        with _damaged(path):
            self._dataset = ds.dataset(
                list(map(str, parts)),
                format="parquet",
                partitioning=ds.HivePartitioning.discover(infer_dictionary=True),
                partition_base_dir=str(path),
            )
            fields = list(self._dataset.schema)  # With the columns that the folders' names hold.
            self._pandas = self._dataset.schema.pandas_metadata or {}
            index = self._pandas.get("index_columns", [])
        super().__init__(str(path), n, [field.name for field in fields])
        self._saved_index = [tidy(x.name) for x in fields if x.name in index]
        self._streamed = {tidy(x.name) for x in fields if (x.name, x.type) in streamed}
        self._nested = {tidy(x.name) for x in fields if pa.types.is_nested(x.type)}

    def holds_lists(self, name: str) -> bool:
        return super().holds_lists(name) if name in self._paths else name in self._nested

    def _column(self, name: str) -> "pd.Series[Any]":
        return self._whole([self._titles[name]]).iloc[:, 0]

    def _frames(self, names: list[str], step: int) -> Iterator["pd.DataFrame"]:
        import pyarrow.parquet as pq

        streamed = [self._titles[name] for name in names if name in self._streamed]
        held = self._whole([self._titles[name] for name in names if name not in self._streamed])
        if not streamed:
            yield from FrameTable(held, self.name).frames()
            return
        start = 0
        for part in self._parts:
            with _damaged(part), pq.ParquetFile(part, buffer_size=2**16, pre_buffer=False) as file:
                for batch in file.iter_batches(step, columns=streamed, use_threads=False):
                    rows = range(start, start := start + len(batch))
                    self._check_count(max(start, self.n))
                    frame = self._to_pandas(batch.select(streamed)).set_axis(rows)
                    yield frame.join(held[rows.start : start])[[self._titles[x] for x in names]]
        self._check_count(start)

    def _whole(self, titles: list[str]) -> "pd.DataFrame":
        with _damaged(self.name):
            rows = self._dataset.to_table(columns=titles, use_threads=False)
            self._check_count(len(rows))
            return self._to_pandas(rows)

    def _check_count(self, rows: int) -> None:
        if rows != self.n:
            claimed = f"the {self.n:,} rows it claims"
            raise InputError(f"{self.name} is damaged: it does not hold {claimed}.")

    def _to_pandas(self, rows: Any) -> "pd.DataFrame":
        rows.validate(full=True)  # Reading checks neither text nor the codes of categories.
        types: dict[str, Any] = self._pandas | {"index_columns": [], "column_indexes": []}
        rows = rows.replace_schema_metadata({"pandas": json.dumps(types)} if self._pandas else None)
        frame: pd.DataFrame = rows.to_pandas(use_threads=False)
        return frame.set_axis(rows.schema.names, axis=1)


def _damaged(path: Path | str) -> AbstractContextManager[None]:
    return reraise(f"{path} is truncated, or is not a Parquet file")


def _steady_columns(schema: Any, chunks: list[Any]) -> set[tuple[str, Any]]:
    """The name and type of each column whose pandas type is the same in any slice of a file.

    Categories differ between slices, and a missing value turns whole numbers or truth values into
    floats or objects.
    """
    from pyarrow.types import is_boolean, is_dictionary, is_integer

    gaps = {c.path_in_schema for c in chunks if not c.is_stats_set or c.statistics.null_count != 0}
    exact = {field.name for field in schema if is_integer(field.type) or is_boolean(field.type)}
    changing = gaps & exact | {field.name for field in schema if is_dictionary(field.type)}
    return {(field.name, field.type) for field in schema if field.name not in changing}

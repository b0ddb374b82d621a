"""Text tables as people save them, and Excel sheets, which are read in the same way.

`_Outline` finds a file's separator, titles and header with Python's `csv` module, and lets Arrow
split the rest into columns of text. `DelimitedTable` gives each column its type. Arrow parses the
numbers, each to the nearest float.
"""

import copy
import csv
import datetime
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import dropwhile, islice, takewhile
from statistics import multimode
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pandas.arrays import ArrowExtensionArray

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt
from genbound._base.text import fold, listing, quote, tidy
from genbound._data.labels import GROUP_MARKS, NUMBER_FORMS, Array, check_zeros, is_number
from genbound._data.rows import chunk_rows
from genbound._data.tables import LABEL_NAMES, FrameTable, Table

Record = tuple[int, list[str]]  # The number of its first line, and its cells.
Cells = Any  # A column of Arrow strings.
Readings = dict[str, "pd.Series[Any]"]  # A column of numbers, by each decimal mark that fits it.

_HEAD = 100
_HEAD_CELLS = 20_000
_LINE_END = re.compile(rb"\r\n?|\n")
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
# What pandas.read_csv takes for a missing value.
_MISSING = pa.array([
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
])  # fmt: skip
_TRUTH = pa.array(["false", "true"])
_FRACTION = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")  # Its point cannot group thousands.
_FIRST = 50  # Cells that are tried before a whole column is.
_SHEET_ERRORS = ["#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"]


class DelimitedTable(Table):
    """A text table in UTF-8, held in memory. A column is typed when it is first read.

    Types are those that pandas gives, but numbers may also have decimal commas and grouped
    thousands. Where a column fits either decimal mark, as 1,234 does, the other columns show which
    is meant. `label` may settle that a first line with numbers in it is the header.
    """

    typeless = True

    def __init__(self, name: str, data: bytes, label: str | None, separators: str = "\t;,|"):
        self._outline = outline = _Outline(name, data, label, separators)
        self._header, self._separator = outline.header, outline.separator
        names = outline.names()
        columns = outline.columns(len(names))
        named = [bool(self._header and title.strip()) for title in names]
        kept = [at for at, x in enumerate(columns) if named[at] or not _all_blank(x)]
        titles = [names[at] if names[at].strip() else f"Unnamed: {at}" for at in kept]
        if titles and not names[kept[0]].strip() and "Unnamed: 0" not in titles:
            titles[0] = "Unnamed: 0"
        n = len(columns[0])
        super().__init__(name, n, titles if self._header else list(map(int, titles)), outline.notes)
        self._places = dict(zip(self.columns, kept, strict=True))
        self._nameless = [x for x, at in self._places.items() if not names[at].strip()]
        self._cells = {x: columns[at] for x, at in self._places.items()}
        self._readings: dict[str, Readings] = {}
        self._typed: dict[str, pd.Series[Any]] = {}
        self.check_rows(pd.DataFrame({x: ArrowExtensionArray(y) for x, y in self._cells.items()}))
        self._check_units()

    def place(self, row: int) -> str:
        return f"line {next(islice(self._outline.body(), row, None))[0]}"

    def written(self, name: str) -> "pd.Series[Any]":
        cells = self._cells[self.named(name)]
        return _series(pc.if_else(pc.equal(cells, ""), None, cells))

    def row_numbers(self, label: str | None) -> list[str]:
        def numbers_rows(name: str) -> bool:
            leaves_two = name not in self.columns[-2:]
            return name in self._nameless or (leaves_two and self._is_index(name, label))

        return list(takewhile(numbers_rows, self.columns[:-1]))

    def holds_lists(self, name: str) -> bool:
        return False

    def review(self, features: Sequence[str], label: str | None) -> tuple[Note, ...]:
        if self._header and (nameless := [x for x in self._nameless if x in (*features, label)]):
            raise InputError(
                f"{self.name}, line {self._header[0]}, column {self._places[nameless[0]] + 1} has "
                "no name in the header. Name the column or remove it."
            )
        if label is not None and not self._header:
            self._check_first_label(label)
        notes = []
        first = self._column(features[0]).to_numpy()
        counts = self.n >= 10 and first.dtype.kind in "iuf" and first[0] in (0, 1)
        if counts and (np.diff(first) == 1).all():
            message = (
                f"The column {quote(features[0])} of {self.name} counts the rows, but is a "
                f"feature. To leave it out, pass {argument('drop', features[0])}."
            )
            notes.append(Note("row-numbers", message))
        text = [name for name in features if not self._read(name)]
        for name in text:
            if not self._is_mostly_text(name) and (row := self._first_misfit(name, ".,")) >= 0:
                message = f"{self._cell(row, name)} is not a number, so the whole column is text."
                notes.append(Note("numbers-as-text", message))
        # A model that takes text may have learnt these cells as text, which they are to pandas.
        if text and (styled := list(filter(self._is_styled, features))):
            message = (
                f"In {self.name}, the columns {listing(styled)} were read as numbers, though they "
                "have decimal commas or thousands separators."
            )
            notes.append(Note("number-format", message))
        return tuple(notes)

    def _cell(self, row: int, name: str) -> str:
        return f"{self.name}, {self.place(row)}, column {quote(name)}"

    def _check_first_label(self, name: str) -> None:
        """In a file that seems to have no header, refuse a first row that may be one after all."""
        first, others = self._cells[name][0].as_py(), self._cells[name][1:].unique().to_pylist()
        if _is_text(first) and first not in others and self.n > 2 * len(others) + 3:
            raise InputError(
                f"{self._cell(0, name)}: {quote(first)} could be a label that occurs once, or the "
                f"column's name. If the line is a header, give that name as {argument('label')}; "
                "if not, add a header."
            )

    def _check_units(self) -> None:
        """Doubt a first row that has text above each column of numbers, as a row of units has."""
        head = (cells[:_HEAD].to_pylist() for cells in self._cells.values())
        above = [first for first, *rest in head if len(rest) > 9 and all(map(is_number, rest))]
        if len(above) > 1 and not any(map(is_number, above)) and any(map(_is_text, above)):
            evidence = f"{self.name}, {self.place(0)} has text above each column of numbers."
            doubt("summary-row", evidence, "If it is a second line of the header, remove it.")

    def _is_mostly_text(self, name: str) -> bool:
        first = self._cells[name][:_HEAD].to_pylist()
        return sum(map(_is_text, first)) > sum(map(is_number, first))

    def _floats(self, name: str) -> Array:
        found = self._read(name)
        return next(iter(found.values())).to_numpy(float) if found else np.zeros(self.n)

    def _labels(self, name: str) -> Array:
        if (whole := _integers(cells := self._cells[name])) is not None:
            long = pc.greater(pc.binary_length(cells), 1)
            if pc.any(long).as_py() and pc.any(pc.and_(long, pc.starts_with(cells, "0"))).as_py():
                check_zeros(cells.unique().to_pylist(), f"the column {quote(name)} of {self.name}")
            return np.asarray(whole)
        coded = cells.dictionary_encode()
        texts = ["" if x in _SHEET_ERRORS else x for x in coded.chunks[-1].dictionary.to_pylist()]
        # A label such as 1,0 is a number only in a table that writes its other numbers so.
        if any("," in text and is_number(text) for text in texts):
            others = [x for x in self.columns if x != name]
            european = self._separator == ";" or any(map(self._is_styled, others))
            if european and ["."] not in (list(self._read(x)) for x in others):
                texts = [text.replace(",", ".") if is_number(text) else text for text in texts]
        return np.array(texts, object).take(np.concatenate([x.indices for x in coded.chunks]))

    def _column(self, name: str) -> "pd.Series[Any]":
        if name not in self._typed:
            self._typed[name] = self._as_typed(name)
        return self._typed[name]

    def _as_typed(self, name: str) -> "pd.Series[Any]":
        """A column as numbers, by the decimal mark that the table uses, or else as text."""
        found, cells = self._read(name), self._cells[name]
        european = self._separator == ";"
        if len(found) == 2 and not found["."].equals(found[","]):
            if len(self._marks) == 1:
                return found[min(self._marks)]
            # Beside semicolons, 1.234 may well be a thousand and more.
            in_doubt = found["."].count() and (european or not _are_floats(cells))
            if in_doubt and name not in self._index:
                point, comma = (column.to_numpy(float) for column in found.values())
                row = int(((point != comma) & ~np.isnan(point)).argmax())
                low, high = sorted((point[row], comma[row]), key=abs)
                raise InputError(
                    f"{self._cell(row, name)}: the number could be {low:g} or {high:.0f}, and "
                    "no other cell shows which mark is the decimal one. Save the table with commas "
                    "between cells, decimal points and no thousands separators."
                )
        if "." in found:
            return found["."]
        if found and (european or "." not in self._marks):
            return found[","]
        mixed = not found and self._separator != "," and not self._is_mostly_text(name)
        if mixed and name not in self._index and self._first_misfit(name, ".,") < 0:
            row = max(self._first_misfit(name, mark) for mark in ".,")
            raise InputError(
                f"{self._cell(row, name)}: {quote(cells[row].as_py())} has another decimal "
                "mark than the cells before it. Use only one."
            )
        return _series(_with_gaps(cells)).rename(self._titles[name])

    def _first_misfit(self, name: str, marks: str) -> int:
        """The first row that is neither missing nor a number by one of the marks, or −1."""
        cells = _with_gaps(self._cells[name])
        return int(pc.index(pc.or_(_fits(cells, marks[0]), _fits(cells, marks[-1])), False).as_py())

    def _is_styled(self, name: str) -> bool:
        """Whether a column holds numbers with decimal commas or grouped thousands."""
        numbers = any(column.dtype.kind in "iuf" for column in self._read(name).values())
        return numbers and not _are_floats(self._cells[name])

    def _read(self, name: str) -> Readings:
        if name not in self._readings:
            found, title = _readings(self._cells[name]), self._titles[name]
            self._readings[name] = {mark: x.rename(title) for mark, x in found.items()}
        return self._readings[name]

    @cached_property
    def _index(self) -> list[str]:
        return self.row_numbers(None)

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that some column of data cannot do without."""
        found = (self._read(x) for x in self.columns if x not in self._index)
        return {mark for marks in found if len(marks) == 1 for mark in marks}


class Workbook(DelimitedTable):
    """The rows of a sheet, which are spelt out as a CSV file and then read as one."""

    def __init__(self, name: str, rows: list[list[Any]], label: str | None) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(map(_spelt, row) for row in rows)
        super().__init__(name, text.getvalue().encode(), label, ",")
        body = rows[self._outline.start - 1 :]
        dates = {at for row in body for at, x in enumerate(row) if type(x) is datetime.datetime}
        self._dates = [self._titles[name] for name, at in self._places.items() if at in dates]

    def model_frames(self, names: Sequence[str]) -> Iterator[pd.DataFrame]:
        """As `pandas.read_excel` gives them: dates are dates, and errors are missing values.

        `frames` keeps both as text, since stored records hold a hash of that.
        """
        frame = pd.concat(self._without_errors.frames(names))
        for title in (title for title in self._dates if title in frame):
            dates = pd.to_datetime(frame[title], format="ISO8601", errors="coerce")
            if dates.count() == frame[title].count():
                frame[title] = dates
        return FrameTable(frame, self.name).frames()

    def review(self, features: Sequence[str], label: str | None) -> tuple[Note, ...]:
        return DelimitedTable.review(self._without_errors, features, label)

    @cached_property
    def _without_errors(self) -> "Workbook":
        clean, errors = copy.copy(self), pa.array(_SHEET_ERRORS)
        clean._cells = {
            name: pc.if_else(pc.is_in(x, errors), "", x) for name, x in self._cells.items()
        }
        clean._readings, clean._typed = {}, {}
        return clean


def _spelt(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


class _Outline:
    """A text table's `separator`, its `header` if any, and the line at which its rows `start`."""

    def __init__(self, name: str, data: bytes, label: str | None, separators: str) -> None:
        self.name, self._data = name, data
        self.separator, head = self._top(separators)
        rows = [cells for _, cells in head]
        width = max(multimode(_filled(cells) for cells in rows if len(cells) > 1), default=1)
        top = 0
        while top < len(rows) - 1 and _is_title(rows[top], rows[top + 1 :], width):
            top += 1
        # A stray quotation mark up here would swallow rows. Only a strict reading refuses it.
        if any({"\r", "\n"} & set(cell) for cells in rows[: top + 1] for cell in cells):
            list(islice(self._records(self.separator, strict=True), top + 1))
        self.header = head[top] if _is_header(rows[top], rows[top + 1 :], label) else None
        self._head = head[top + bool(self.header) :]
        if not self._head:
            raise InputError(f"{name} holds no examples below its header, line {head[top][0]}.")
        self.start = self._head[0][0]
        self.notes = tuple(self._notes(titled=top > 0))

    def names(self) -> list[str]:
        """A name for each cell of a row, which may be blank. Without a header, numbers from 1."""
        widths = [_width(cells) for _, cells in self._head]
        if not self.header:
            return [str(at) for at in range(1, max(multimode(widths)) + 1)]
        line, header = self.header
        unpadded = self._records(self.separator, strict=False, padded=False)
        written = next((cells for at, cells in unpadded if at >= line), header)
        if [cell.lstrip(" ") for cell in written] == header:
            header = written  # pandas keeps the spaces before a name, and so a model expects them.
        names = header[: _width(header)]
        if tidy(names[0]).startswith("# "):  # numpy.savetxt writes its header as a comment.
            names[0] = tidy(names[0])[2:]
        first = [cells[0].strip().strip('"') for _, cells in self._head]
        if len(header) == len(names) and set(widths) == {len(names) + 1} and _counts_up(first):
            return ["", *names]  # R's write.table gives row numbers no cell in the header.
        return names + [""] * (min(max(multimode(widths)), len(header)) - len(names))

    def columns(self, width: int) -> list[Cells]:
        """The cells below the header, without the blank rows."""
        columns, empty = self._by_arrow(width) or self._by_line(width), pa.scalar(True)
        for column in columns:
            empty = pc.and_(empty, _blank(column))
            if not pc.any(empty).as_py():
                return columns
        return [column.filter(pc.invert(empty)) for column in columns]

    def body(self) -> Iterator[Record]:
        """The records of data. Text keeps its spaces, unless some stand before quotation marks."""
        padded = b' "' in self._data and any(
            cell.startswith(" ") and cell.lstrip(" ").startswith('"')
            for line, cells in self._records(self.separator, strict=False, padded=False)
            if line >= self.start
            for cell in cells
        )
        records = self._records(self.separator, strict=True, padded=padded)
        return dropwhile(lambda record: record[0] < self.start, records)

    def _records(self, separator: str, strict: bool, padded: bool = True) -> Iterator[Record]:
        """Each record that is not blank. If `padded`, spaces at the start of a cell are skipped."""
        line = 1
        stream = io.TextIOWrapper(io.BytesIO(self._data), "utf-8", newline="")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=padded, strict=strict)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.name}, line {line}: {error}. Is a quotation mark astray?"
            ) from error

    def _top(self, separators: str) -> tuple[str, list[Record]]:
        """The separator that splits the first records most evenly, and those records."""
        heads: dict[str, list[Record]] = {}
        failures = []
        for separator in separators:
            head, size = [], 0
            try:  # By a wrong separator, a wide row is too long a cell.
                for record in islice(self._records(separator, strict=False), _HEAD):
                    head.append(record)
                    if (size := size + len(record[1])) > _HEAD_CELLS and len(head) >= 10:
                        break
                heads[separator] = head
            except InputError as error:
                failures.append(error)
        count = min(map(len, heads.values()), default=0)
        scores = {separator: _evenness(head[:count]) for separator, head in heads.items()}
        if failures and not any(score[0] for score in scores.values()):
            raise failures[0]
        separator = max(scores, key=scores.__getitem__)
        if not (head := heads[separator]):
            raise InputError(f"{self.name} holds no examples.")
        if not scores[separator][0] and len(head[0][1]) == 1 and not scores[","][1]:
            separator = ","  # It has one column, of sentences or predictions.
        return separator, heads[separator]

    def _notes(self, titled: bool) -> Iterator[Note]:
        if titled:
            line = self.header[0] if self.header else self.start
            message = f"The table in {self.name} starts at line {line}. The text above is left out."
            yield Note("title-lines", message)
        if not self.header:
            message = f"{self.name} has no header, so its columns are named by position, from 1."
            yield Note("no-header", message)
        elif _numbers(self.header[1]):
            message = f"Line {self.header[0]} of {self.name} is the header, though it has numbers."
            yield Note("numeric-header", message)

    def _by_arrow(self, width: int) -> list[Cells]:
        """The columns of a regular file, quickly. For any other file, none."""
        data, (line, first) = self._data, self._head[0]
        if len(first) < width:
            return []
        start = next(islice(_LINE_END.finditer(data), line - 2, None)).end() if line > 1 else 0
        keys, quoted = [str(at) for at in range(len(first))], b'"' in data
        try:
            columns: list[Cells] = pyarrow.csv.read_csv(
                pa.py_buffer(data)[start:],
                pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=2**21),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=quoted),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(keys, "string")
                ),
            ).columns
        except pa.ArrowInvalid:
            return []
        # Arrow lets a stray quotation mark swallow lines, so it must have made a row of each.
        if quoted:
            lines = data.count(b"\n", start) + (not data.endswith(b"\n"))
            if b"\r" in data:
                lines += data.count(b"\r", start) - data.count(b"\r\n", start)
            if lines != len(columns[0]) or data.count(b'"', start) % 2 or b' "' in data:
                return []
        return columns[:width] if all(map(_all_blank, columns[width:])) else []

    def _by_line(self, width: int) -> list[Cells]:
        """The columns of a file with ragged or blank lines, or the line that is at fault."""
        records, pieces = self.body(), []
        spanning: list[Record] = []
        while some := list(islice(records, chunk_rows([width]))):
            for line, cells in some:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    spaces = " Columns must be separated by commas or tabs, not by spaces."
                    raise InputError(
                        f"{self.name}, line {line}: the row has {len(cells)} cells, but the table "
                        f"has {width} columns. It begins {quote(self.separator.join(cells))}."
                        + (spaces if width == 1 else " Mend or remove the line.")
                    )
            spanning += [record for record in some if "\n" in "".join(record[1])]
            columns = zip(*(cells[:width] for _, cells in some), strict=True)
            pieces.append([pa.array(column, pa.string()) for column in columns])
        self._check_quotes(spanning)
        return [pa.chunked_array([x[at] for x in pieces], pa.string()) for at in range(width)]

    def _check_quotes(self, spanning: list[Record]) -> None:
        """Doubt records of several lines if, in most of them, each line would be a whole row."""
        rows = [
            line
            for line, cells in spanning
            if len(cells) > 1
            and {x.count(self.separator) for x in self.separator.join(cells).split("\n")}
            == {len(cells) - 1}
        ]
        if rows and (self.separator == "\t" or 2 * len(rows) > len(spanning)):
            doubt(
                "stray-quote",
                f"{self.name}, line {rows[0]}: a quotation mark joins this row and the next ones "
                "into one cell.",
                "Save the table with a library that quotes its cells, as pandas's to_csv does.",
            )


def _evenness(head: Sequence[Record]) -> tuple[bool, int, int]:
    """Whether the records below any titles are all split, how many alike, and their numbers."""
    split = [cells for _, cells in head if len(cells) > 1]
    throughout = all(len(cells) > 1 for _, cells in head[len(head) // 2 :])
    alike = max(Counter(map(len, split)).values(), default=0)
    return throughout, alike, sum(map(_numbers, split))


def _width(cells: Sequence[str]) -> int:
    return max(at for at, cell in enumerate(cells, 1) if cell.strip())


def _numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _counts_up(cells: list[str]) -> bool:
    return cells in ([str(start + step) for step in range(len(cells))] for start in (0, 1))


def _is_title(cells: list[str], below: list[list[str]], width: int) -> bool:
    """Whether a record above the table is prose: it begins with text and is not a full row."""
    filled = [cell for cell in cells if cell.strip()]
    if is_number(filled[0]) or _numbers(filled) > 1:
        return False
    if len(filled) < width and any(_filled(row) >= width and not _numbers(row) for row in below):
        return True  # The header is yet to come.
    if not cells[0].strip() and len(filled) > 1:
        return False  # It is a header that gives its index columns no names.
    if len(filled) == width - 1 and len(cells) > 1:
        # It is a header or a row that lacks one cell, unless it is one word at the left.
        return width == 2 and bool(cells[0].strip())
    return len(filled) < width


def _is_header(cells: list[str], below: list[list[str]], label: str | None) -> bool:
    """Whether a table's first record names its columns, which some do by numbers."""
    columns = [[row[at] for row in below if at < len(row)] for at in range(len(cells))]
    if not _numbers(cells):
        # It is a row if the labels are chosen by position, and its own label recurs below.
        at = int(str(label)) - 1 if str(label).isdecimal() else -1
        return not (0 <= at < len(cells) and cells[at] in columns[at])
    pairs = list(zip(cells, columns, strict=True))
    words = [fold(cell) for cell, column in pairs if _is_text(cell) and cell not in column]
    if {*LABEL_NAMES, "y", fold(str(label))} & set(words):
        return True
    if 2 * len(words) > len(cells):
        # It is a row if its words all stand above text, and its numbers all recur below.
        return not all(x in column if is_number(x) else not _numbers(column) for x, column in pairs)
    run = [tidy(cell) for cell in cells if is_number(cell)]
    return _counts_up(run) and len(run) >= 3 and len(run) + len(words) == _filled(cells)


def _is_text(cell: str) -> bool:
    """Whether a cell is neither a number nor a way to say that there is none."""
    return not is_number(cell) and cell.strip().lower() not in _GAPS


def _blank(cells: Cells) -> Any:
    """Which cells hold nothing but spaces."""
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))


def _all_blank(cells: Cells) -> bool:
    """Whether a column holds nothing but spaces."""
    return bool(pc.all(_blank(cells)).as_py())


def _with_gaps(cells: Cells) -> Cells:
    """The cells, with null where pandas would see a missing value."""
    missing = pc.is_in(cells, _MISSING)
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells


def _integers(cells: Cells) -> Any:
    """A column of nothing but digits as 64-bit integers, or else `None`."""
    return _cast(cells, pa.int64()) if _all(pc.ascii_is_decimal, cells) else None


def _readings(cells: Cells) -> Readings:
    """A column's numbers by each decimal mark that fits all its cells. Text has none."""
    first = cells[0].as_py()
    if _FRACTION.fullmatch(first) and (floats := _cast(cells, pa.float64())) is not None:
        return {".": _series(floats)}  # The usual case, in which one cell settles the rest.
    plain = _plain_numbers(cells)
    if plain is not None and plain.dtype.kind != "f":
        return {".": plain, ",": plain}
    if plain is not None and not _all(lambda some: _fits(_with_gaps(some), ","), cells):
        return {".": plain}
    cells = _with_gaps(cells)
    plain = _plain_numbers(cells)
    found = {
        ".": _styled_numbers(cells, ".") if plain is None else plain,
        ",": _styled_numbers(cells, ","),
    }
    return {mark: column for mark, column in found.items() if column is not None}


def _are_floats(cells: Cells) -> bool:
    """Whether a program would read every cell that is not missing as a float."""
    return _cast(pc.utf8_trim_whitespace(_with_gaps(cells)), pa.float64()) is not None


def _plain_numbers(cells: Cells) -> "pd.Series[Any] | None":
    """A column of numbers as programs write them, with pandas's type for it, or else `None`."""
    if (whole := _integers(cells)) is not None:
        return _series(whole)
    floats = _cast(cells, pa.float64())
    if floats is None:
        return _truths(cells)
    if floats.null_count or not _all(lambda x: pc.match_substring_regex(x, r"^[+-]?\d+$"), cells):
        return _series(floats)
    unsigned = pc.utf8_ltrim(cells, "+")
    for kind in (pa.int64(), pa.uint64()):
        if (whole := _cast(unsigned, kind)) is not None:
            return _series(whole)
    if pc.max(pc.binary_length(cells)).as_py() > 300:
        return _series(floats)
    return pd.Series([int(cell) for cell in cells.to_pylist()], dtype=object)


def _styled_numbers(cells: Cells, decimal: str) -> "pd.Series[Any] | None":
    """A column of numbers as people write them, or else `None`.

    `decimal` is the decimal mark, and the other mark groups thousands.

    >>> _styled_numbers(pa.chunked_array([["1.234,5", " −2", "True"]]), ",").tolist()
    [1234.5, -2.0, 1.0]
    """
    if not _all(lambda some: _fits(some, decimal), cells):
        return None
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    if (truths := _truths(cells)) is not None:
        return truths
    cells = pc.coalesce(pc.index_in(cells, _TRUTH).cast(cells.type), cells)
    cells = pc.replace_substring_regex(cells, f"[{'.,'.replace(decimal, '')}{GROUP_MARKS}]", "")
    return _plain_numbers(pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-"))


def _fits(cells: Cells, decimal: str) -> Any:
    """Which cells are numbers with this decimal mark."""
    return pc.match_substring_regex(pc.utf8_trim_whitespace(cells), NUMBER_FORMS[decimal])


def _truths(cells: Cells) -> "pd.Series[Any] | None":
    spelt = _all(lambda some: pc.or_(pc.is_in(pc.ascii_lower(some), _TRUTH), some.is_null()), cells)
    return _series(cells.cast(pa.bool_())) if spelt else None


def _series(values: Any) -> "pd.Series[Any]":
    """An Arrow column as pandas would have read it."""
    column: pd.Series[Any] = values.to_pandas()
    return column.mask(column.isna(), np.nan) if column.dtype == object else column


def _all(test: Any, cells: Cells) -> bool:
    return all(pc.all(test(some), min_count=0).as_py() for some in (cells[:_FIRST], cells))


def _cast(cells: Cells, kind: Any) -> Any:
    try:
        cells[:_FIRST].cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None

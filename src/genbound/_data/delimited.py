"""CSV and TSV files as people save them, and Excel workbooks, which are read in the same way.

Python's `csv` module reads the top of a file, to find its separator, titles and header. Arrow then
splits the rest into columns of text, and `cells.py` gives each column its type.
"""

import copy
import csv
import datetime
import gzip
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from statistics import multimode
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.text import fold, listing, quote, tidy
from genbound._data import rows as limits
from genbound._data.cells import SHEET_ERRORS, Cells, TextTable, all_blank, blank, is_text
from genbound._data.labels import is_number
from genbound._data.tables import LABEL_NAMES, FrameTable

Record = tuple[int, list[str]]  # The number of its first line, and its cells.

_HEAD_RECORDS = 100
_HEAD_CELLS = 20_000
_LINE_END = re.compile(rb"\r\n?|\n")


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """A text file, plain or gzipped, as UTF-8 without a byte-order mark."""
    pieces: list[bytes] = []
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reraise(f"Cannot read {path}"), opener(path, "rb") as stream:
        stored = path.stat().st_size
        while piece := stream.read(2**26):
            pieces.append(piece)
            limits.check_expansion(str(path), stored, size := sum(map(len, pieces)))
            if max(stored, size) > limits.MAX_TABLE_BYTES:
                raise InputError(
                    f"{path} holds over {limits.MAX_TABLE_BYTES // limits.GIB} GiB, the limit for "
                    "text tables. Save it as Parquet or .npz, which are streamed."
                )
    data = b"".join(pieces)
    if encoding is None and data.isascii() and b"\0" not in data[:8]:
        return data
    try:
        text = data.decode(encoding or "utf-8").removeprefix("\ufeff")
        if "\0" not in text[:8]:  # UTF-16 often passes for UTF-8 with these between letters.
            return text.encode()
    except LookupError:
        raise InputError(
            f"{argument('encoding', encoding)} is not an encoding. Try cp1252, utf-16 or utf-8."
        ) from None
    except UnicodeError:
        pass
    raise InputError(
        f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, as in "
        f"{argument('encoding', 'cp1252')} or {argument('encoding', 'utf-16')}, or save it as "
        "'CSV UTF-8'."
    )


class DelimitedTable(TextTable):
    """A text table in UTF-8, which is held in memory.

    `label` may settle that a first line with numbers in it is the header.
    """

    def __init__(self, name: str, data: bytes, label: str | None, separators: str = "\t;,|"):
        self.name, self._data = name, data
        self._separator, head = self._top(separators)
        rows = [cells for _, cells in head]
        width = max(multimode(_filled(cells) for cells in rows if len(cells) > 1), default=1)
        top = 0
        while top < len(rows) - 1 and _is_title(rows[top], rows[top + 1 :], width):
            top += 1
        # A stray quotation mark up here would swallow rows. Only a strict reading refuses it.
        if any({"\r", "\n"} & set(cell) for cells in rows[: top + 1] for cell in cells):
            list(islice(self._records(self._separator, strict=True), top + 1))
        self._header = head[top] if _is_header(rows[top], rows[top + 1 :], label) else None
        self._head = head[top + bool(self._header) :]
        if not self._head:
            raise InputError(f"{name} holds no examples below its header, line {head[top][0]}.")
        names = self._names()
        columns = _without_blank_rows(self._by_arrow(len(names)) or self._by_line(len(names)))
        named = [bool(self._header and title.strip()) for title in names]
        kept = [at for at, cells in enumerate(columns) if named[at] or not all_blank(cells)]
        titles = [names[at] if names[at].strip() else f"Unnamed: {at}" for at in kept]
        if titles and not names[kept[0]].strip() and "Unnamed: 0" not in titles:
            titles[0] = "Unnamed: 0"
        self._kept = kept
        self._nameless = {place for place, at in enumerate(kept) if not names[at].strip()}
        super().__init__(
            name,
            [columns[at] for at in kept],
            titles if self._header else list(map(int, titles)),
            self._separator,
            tuple(self._top_notes(head[:top])),
        )

    def place(self, row: int) -> str:
        return f"line {next(islice(self._body(), row, None))[0]}"

    def has_names(self, positions: Sequence[int]) -> bool:
        return bool(self._header) and super().has_names(positions)

    def row_numbers(self, label: str | None) -> list[int]:
        count = 0
        while len(self.columns) - count > 1 and (
            count in self._nameless
            or (len(self.columns) - count > 2 and self._is_index(count, label))
        ):
            count += 1
        return list(range(count))

    def review(self, features: Sequence[int], label: int | None) -> tuple[Note, ...]:
        if self._header and (nameless := self._nameless & {*features, label}):
            raise InputError(
                f"{self.name}, line {self._header[0]}, column {self._kept[min(nameless)] + 1} has "
                "no name in the header. Name the column or remove it."
            )
        if label is not None and not self._header:
            self._check_first_label(label)
        return super().review(features, label)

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

    def _body(self) -> Iterator[Record]:
        """The records of data. Text keeps its spaces, unless some stand before quotation marks."""
        padded = b' "' in self._data and any(
            cell.startswith(" ") and cell.lstrip(" ").startswith('"')
            for line, cells in self._records(self._separator, strict=False, padded=False)
            if line >= self._head[0][0]
            for cell in cells
        )
        records = self._records(self._separator, strict=True, padded=padded)
        return dropwhile(lambda record: record[0] < self._head[0][0], records)

    def _top(self, separators: str) -> tuple[str, list[Record]]:
        """The separator that splits the first records most evenly, and those records."""
        heads: dict[str, list[Record]] = {}
        failures = []
        for separator in separators:
            head, size = [], 0
            try:  # By a wrong separator, a wide row is too long a cell.
                for record in islice(self._records(separator, strict=False), _HEAD_RECORDS):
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

    def _names(self) -> list[str]:
        """A name for each cell of a row, which may be blank. Without a header, numbers from 1."""
        widths = [_width(cells) for _, cells in self._head]
        if not self._header:
            return [str(at) for at in range(1, max(multimode(widths)) + 1)]
        line, header = self._header
        unpadded = self._records(self._separator, strict=False, padded=False)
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

    def _top_notes(self, titles: list[Record]) -> Iterator[Note]:
        if titles:
            start = (self._header or self._head[0])[0]
            message = (
                f"The table in {self.name} starts at line {start}. The text above is left out."
            )
            yield Note("title-lines", message)
        if not self._header:
            message = f"{self.name} has no header, so its columns are named by position, from 1."
            yield Note("no-header", message)
        elif _numbers(self._header[1]):
            message = f"Line {self._header[0]} of {self.name} is the header, though it has numbers."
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
                pyarrow.csv.ParseOptions(delimiter=self._separator, newlines_in_values=quoted),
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
        return columns[:width] if all(map(all_blank, columns[width:])) else []

    def _by_line(self, width: int) -> list[Cells]:
        """The columns of a file with ragged or blank lines, or the line that is at fault."""
        records, pieces = self._body(), []
        spanning: list[Record] = []
        while some := list(islice(records, limits.chunk_rows([width]))):
            for line, cells in some:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    spaces = " Columns must be separated by commas or tabs, not by spaces."
                    raise InputError(
                        f"{self.name}, line {line}: the row has {len(cells)} cells, but the table "
                        f"has {width} columns. It begins {quote(self._separator.join(cells))}."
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
            and {x.count(self._separator) for x in self._separator.join(cells).split("\n")}
            == {len(cells) - 1}
        ]
        if rows and (self._separator == "\t" or 2 * len(rows) > len(spanning)):
            doubt(
                "stray-quote",
                f"{self.name}, line {rows[0]}: a quotation mark joins this row and the next ones "
                "into one cell.",
                "Save the table with a library that quotes its cells, as pandas's to_csv does.",
            )

    def _check_first_label(self, position: int) -> None:
        """In a file that seems to have no header, refuse a first row that may be one after all."""
        column = self._cells[position]
        first, others = column[0].as_py(), column[1:].unique().to_pylist()
        if is_text(first) and first not in others and self.n > 2 * len(others) + 3:
            raise InputError(
                f"{self._cell(0, position)}: {quote(first)} could be a label that occurs once, or "
                f"the column's name. If the line is a header, give that name as {argument('label')}"
                "; if not, add a header."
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
    words = [fold(cell) for cell, column in pairs if is_text(cell) and cell not in column]
    if {*LABEL_NAMES, "y", fold(str(label))} & set(words):
        return True
    if 2 * len(words) > len(cells):
        # It is a row if its words all stand above text, and its numbers all recur below.
        return not all(x in column if is_number(x) else not _numbers(column) for x, column in pairs)
    run = [tidy(cell) for cell in cells if is_number(cell)]
    return _counts_up(run) and len(run) >= 3 and len(run) + len(words) == _filled(cells)


def _without_blank_rows(columns: list[Cells]) -> list[Cells]:
    empty = pa.scalar(True)
    for column in columns:
        empty = pc.and_(empty, blank(column))
        if not pc.any(empty).as_py():
            return columns
    return [column.filter(pc.invert(empty)) for column in columns]


class Workbook(DelimitedTable):
    """The one sheet that holds a table, or `sheet`. Formulas give their saved values."""

    def __init__(self, path: Path, label: str | None, sheet: str | None, main: bool) -> None:
        import openpyxl

        with reraise(f"{path} is truncated, or is not an .xlsx workbook"), path.open("rb") as file:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            limits.check_expansion(str(path), path.stat().st_size, unpacked)
            with (
                warnings.catch_warnings(action="ignore", category=UserWarning),  # About styles.
                closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
            ):
                rows = list(_sheet_rows(_choose_sheet(path, book.worksheets, sheet, main)))
        width = max(map(len, rows), default=0)
        if width * len(rows) > limits.MAX_VALUES:
            raise InputError(
                f"{path} spans {width * len(rows):,} cells; the limit is {limits.MAX_VALUES:,}. "
                "Remove stray cells, or save the table as CSV."
            )
        text = io.StringIO()
        csv.writer(text).writerows([*map(_spelt, row), *[""] * (width - len(row))] for row in rows)
        super().__init__(str(path), text.getvalue().encode(), label, ",")
        body = rows[self._head[0][0] - 1 :]
        dates = {at for row in body for at, x in enumerate(row) if type(x) is datetime.datetime}
        self._dates = [self._titles[place] for place, at in enumerate(self._kept) if at in dates]

    def model_frames(self, positions: Sequence[int]) -> Iterator[pd.DataFrame]:
        """As `pandas.read_excel` gives them: dates are dates, and errors are missing values.

        `frames` keeps both as text, since stored records hold a hash of that.
        """
        frame = pd.concat(self._without_errors.frames(positions))
        for title in (title for title in self._dates if title in frame):
            dates = pd.to_datetime(frame[title], format="ISO8601", errors="coerce")
            if dates.count() == frame[title].count():
                frame[title] = dates
        return FrameTable(frame, self.name).frames()

    def review(self, features: Sequence[int], label: int | None) -> tuple[Note, ...]:
        return DelimitedTable.review(self._without_errors, features, label)

    @cached_property
    def _without_errors(self) -> "Workbook":
        clean, errors = copy.copy(self), pa.array(SHEET_ERRORS)
        clean._cells = [pc.if_else(pc.is_in(cells, errors), "", cells) for cells in self._cells]
        clean._readings = {}
        return clean


def _choose_sheet(path: Path, sheets: list[Any], wanted: str | None, main: bool) -> Any:
    if named := [sheet for sheet in sheets if sheet.title.casefold() == str(wanted).casefold()]:
        return named[0]
    filled = [sheet for sheet in sheets if any(_sheet_rows(sheet))]
    tables = [sheet for sheet in filled if not _is_prose(sheet)] or filled or sheets[:1]
    hidden = [sheet.title for sheet in tables if sheet.sheet_state != "visible"]
    if len(tables) > 1 or hidden or (wanted is not None and main):
        raise InputError(
            f"{path} has the sheets {listing(sheet.title for sheet in filled)}"
            + (f" (hidden: {listing(hidden)})" if hidden else "")
            + f". Choose one of them with {argument('sheet')}."
        )
    return tables[0]


def _is_prose(sheet: Any) -> bool:
    """Whether a sheet, such as a cover, is short and lacks even two rows of two cells."""
    rows = list(islice(filter(None, _sheet_rows(sheet)), 20))
    return len(rows) < 20 and sum(len(row) - row.count(None) > 1 for row in rows) < 2


def _sheet_rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, and rows would be lost.
    for values in sheet.iter_rows(values_only=True):
        row = list(values)
        while row and row[-1] in (None, ""):
            row.pop()
        yield row


def _spelt(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)

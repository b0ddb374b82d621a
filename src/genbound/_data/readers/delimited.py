"""CSV and TSV files, as people save them."""

import csv
import gzip
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import dropwhile, islice
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from genbound._base.errors import InputError, argument, blame
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.text import fold, listing, quote, tidy
from genbound._data import rows as limits
from genbound._data.labels import Array
from genbound._data.readers import cells as typed_cells
from genbound._data.readers.cells import Cells, is_number, is_text
from genbound._data.rows import chunk_rows
from genbound._data.tables import LABEL_NAMES, Table, is_index, may_be_index


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """A text file, plain or gzipped, as UTF-8 without a byte-order mark."""
    with blame(f"Cannot read {path}"):
        size = path.stat().st_size
        _check_size(path, size)
        data = _unpacked(path, size) if path.suffix.lower() == ".gz" else path.read_bytes()
    try:
        text = data.decode(encoding or "utf-8").removeprefix("\ufeff")
        if "\0" not in text[:1000]:  # UTF-16 often passes for UTF-8 with these between letters.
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


def _unpacked(path: Path, packed: int) -> bytes:
    pieces, size = [], 0
    with gzip.open(path) as stream:
        while piece := stream.read(2**24):
            pieces.append(piece)
            size += len(piece)
            limits.check_expansion(str(path), packed, size)
            _check_size(path, size)
    return b"".join(pieces)


def _check_size(path: Path, size: int) -> None:
    if size > limits.MAX_TABLE_BYTES:
        raise InputError(
            f"{path} holds over {limits.MAX_TABLE_BYTES // limits.GIB} GiB, the limit for text "
            "tables. Save it as Parquet or .npz, which are streamed."
        )


Record = tuple[int, list[str]]  # The number of its first line, and its cells.

_SEPARATORS = "\t;,|"
_HEAD_RECORDS = 100
_HEAD_CELLS = 20_000


@dataclass(frozen=True, eq=False)
class Outline:
    """`data` is the file in UTF-8. `header` may be `None`, and `head` holds the first rows."""

    name: str
    data: bytes
    separator: str
    titles: list[Record]
    header: Record | None
    head: list[Record]

    @cached_property
    def names(self) -> list[str]:
        """A name for each cell of a row, which may be blank. Without a header, numbers from 1."""
        widths = [_width(cells) for _, cells in self.head]
        if not self.header:
            return [str(at) for at in range(1, max(multimode(widths)) + 1)]
        header = self._header_as_written()
        names = header[: _width(header)]
        if tidy(names[0]).startswith("# "):  # As numpy.savetxt writes it.
            names[0] = tidy(names[0])[2:]
        first = [cells[0].strip().strip('"') for _, cells in self.head]
        counted = first in ([str(start + at) for at in range(len(first))] for start in (0, 1))
        if len(header) == len(names) and set(widths) == {len(names) + 1} and counted:
            return ["", *names]  # R's write.table gives row numbers no cell in the header.
        return names + [""] * (min(max(multimode(widths)), len(header)) - len(names))

    @property
    def notes(self) -> tuple[Note, ...]:
        """What was left out or assumed."""
        name, notes = self.name, []
        if self.titles:
            (line, cells), last = self.titles[0], self.titles[-1][0]
            which = f"Lines {line}–{last} of {name} were"
            which = f"Line {line} of {name} was" if last == line else which
            title = quote(self.separator.join(cells).strip(self.separator))
            notes.append(Note("title-lines", f"{which} left out as a title: {title}."))
        if not self.header:
            message = (
                f"{name} has no header, so line {self.head[0][0]} is an example and columns count "
                "by position, from 1."
            )
            notes.append(Note("no-header", message))
        elif _numbers(self.header[1]):
            message = f"Line {self.header[0]} of {name} was taken as the header"
            notes.append(Note("numeric-header", f"{message}, though it has numbers."))
        return tuple(notes)

    def body(self) -> Iterator[Record]:
        """The records of data. Text keeps its spaces, unless they stand before quotation marks."""
        return self._body(strict=True, padded=self._padded)

    def rows(self) -> Iterator[list[str]]:
        """Every row of data, with as many cells as there are names."""
        width = len(self.names)
        for line, cells in self.body():
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{self.name}, line {line}: the row has {len(cells)} cells, but the table has "
                    f"{width} columns. It begins {quote(self.separator.join(cells))}. "
                    "Mend or remove the line."
                )
            yield cells[:width]

    @cached_property
    def _padded(self) -> bool:
        return b' "' in self.data and any(
            any(map(_is_padded, cells)) for _, cells in self._body(strict=False, padded=False)
        )

    def _body(self, **dialect: bool) -> Iterator[Record]:
        everything = _records(self.name, self.data, self.separator, **dialect)
        return dropwhile(lambda record: record[0] < self.head[0][0], everything)

    def _header_as_written(self) -> list[str]:
        assert self.header
        line, header = self.header
        everything = _records(self.name, self.data, self.separator, strict=False, padded=False)
        written = next((cells for at, cells in everything if at >= line), header)
        return written if [cell.lstrip(" ") for cell in written] == header else header


def outline(name: str, data: bytes, label: str | None, separators: str = _SEPARATORS) -> Outline:
    """Read the top of a file. The separator splits every row, and yields the most numbers."""
    heads = _heads(name, data, separators)
    count = min(map(len, heads.values()))
    scores = {separator: _score(head[:count]) for separator, head in heads.items()}
    separator = max(scores, key=scores.__getitem__)
    if not (head := heads[separator]):
        raise InputError(f"{name} holds no examples.")
    if not scores[separator][0] and len(head[0][1]) == 1 and not _score(heads.get(",", head))[2]:
        separator, head = ",", heads.get(",", head)  # One column, of sentences or predictions.
    rows = [cells for _, cells in head]
    width = max(multimode(_filled(cells) for cells in rows if len(cells) > 1), default=1)
    top = 0
    while top < len(rows) - 1 and _is_title(rows[top], rows[top + 1 :], width):
        top += 1
    if any({"\r", "\n"} & set(cell) for cells in rows[: top + 1] for cell in cells):
        # A stray quotation mark up here would swallow rows. Only a strict reading refuses it.
        list(islice(_records(name, data, separator, strict=True, padded=True), top + 1))
    if not _is_header(rows[top], rows[top + 1 :], label):
        return Outline(name, data, separator, head[:top], None, head[top:])
    if top + 1 == len(head):
        raise InputError(f"{name} holds no examples below its header, line {head[top][0]}.")
    return Outline(name, data, separator, head[:top], head[top], head[top + 1 :])


def _records(
    name: str, data: bytes, separator: str, *, strict: bool, padded: bool
) -> Iterator[Record]:
    """Each record that is not blank. If `padded`, spaces at the start of a cell are skipped."""
    line = 1
    stream = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=padded, strict=strict)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Is a quotation mark astray?") from error


def _heads(name: str, data: bytes, separators: str) -> dict[str, list[Record]]:
    """The first records by each separator. By a wrong one, a wide row is too long a cell."""
    heads, failures = {}, []
    for separator in separators:
        try:
            heads[separator] = _head(name, data, separator)
        except InputError as error:
            failures.append(error)
    if failures and not any(_score(head)[0] for head in heads.values()):
        raise failures[0]
    return heads


def _head(name: str, data: bytes, separator: str) -> list[Record]:
    head, cells = [], 0
    for record in islice(_records(name, data, separator, strict=False, padded=True), _HEAD_RECORDS):
        head.append(record)
        cells += len(record[1])
        if cells > _HEAD_CELLS and len(head) >= 10:
            break
    return head


def _score(head: Sequence[Record]) -> tuple[bool, int, int]:
    """Whether the records below any titles are all split, their numbers, and how many are split."""
    split = [cells for _, cells in head if len(cells) > 1]
    throughout = all(len(cells) > 1 for _, cells in head[len(head) // 2 :])
    return throughout, sum(map(_numbers, split)), len(split)


def _is_padded(cell: str) -> bool:
    return cell.startswith(" ") and cell.lstrip(" ").startswith('"')


def _width(cells: Sequence[str]) -> int:
    return max(at for at, cell in enumerate(cells, 1) if cell.strip())


def _numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_title(cells: list[str], below: list[list[str]], width: int) -> bool:
    """Whether a record above the table is prose: it begins with text and is not a full row."""
    filled = [cell for cell in cells if cell.strip()]
    if is_number(filled[0]) or _numbers(filled) > 1:
        return False
    if len(filled) < width and any(_filled(row) >= width and not _numbers(row) for row in below):
        return True  # The header is yet to come.
    if not cells[0].strip() and len(filled) > 1:
        return False  # A header that gives its index columns no names.
    if len(filled) == width - 1 and len(cells) > 1:
        # A header or a row that lacks one cell, unless it is one word at the left.
        return width == 2 and bool(cells[0].strip())
    return len(filled) < width


def _is_like(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a record's words all stand above text, and its numbers all recur below."""
    columns = ([row[at] for row in below if at < len(row)] for at in range(len(cells)))
    return all(
        cell in column if is_number(cell) else not _numbers(column)
        for cell, column in zip(cells, columns, strict=True)
    )


def _is_header(cells: list[str], below: list[list[str]], label: str | None) -> bool:
    """Whether a table's first record names its columns, which some do by numbers."""
    if not _numbers(cells):
        return True
    words = [
        fold(cell)
        for position, cell in enumerate(cells)
        if is_text(cell) and not any(row[position : position + 1] == [cell] for row in below)
    ]
    if {*LABEL_NAMES, "y", fold(str(label))} & set(words):
        return True
    if 2 * len(words) > len(cells):
        return not _is_like(cells, below)
    run = [tidy(cell) for cell in cells if is_number(cell)]
    counting = run in ([str(start + step) for step in range(len(run))] for start in (0, 1))
    return counting and len(run) >= 3 and len(run) + len(words) == _filled(cells)


_LINE_END = re.compile(rb"\r\n?|\n")


def split(top: Outline) -> list[Cells]:
    """A column for each of the outline's names, without blank rows."""
    return _without_blank_rows(_split_by_arrow(top) or _split_by_line(top))


def _split_by_arrow(top: Outline) -> list[Cells]:
    """The columns of a regular file, quickly. For any other, none."""
    width, first = len(top.names), top.head[0]
    if len(first[1]) < width:
        return []
    ends = (end.end() for end in _LINE_END.finditer(top.data))
    start = next(islice(ends, first[0] - 2, None)) if first[0] > 1 else 0
    keys, quoted = [str(at) for at in range(len(first[1]))], b'"' in top.data
    try:
        columns = pyarrow.csv.read_csv(
            pa.py_buffer(top.data)[start:],
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=2**21),
            pyarrow.csv.ParseOptions(delimiter=top.separator, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(keys, "string")
            ),
        ).columns
    except pa.ArrowInvalid:
        return []
    if quoted and not _quotes_are_plain(top.data, start, len(columns[0])):
        return []
    return columns[:width] if all(map(typed_cells.all_blank, columns[width:])) else []


def _quotes_are_plain(data: bytes, start: int, rows: int) -> bool:
    """Whether no quotation mark is open, stands after a space, or has joined lines to one row."""
    lines = data.count(b"\n", start) + (not data.endswith(b"\n"))
    if b"\r" in data:
        lines += data.count(b"\r", start) - data.count(b"\r\n", start)
    return lines == rows and data.count(b'"', start) % 2 == 0 and data.find(b' "', start) < 0


def _split_by_line(top: Outline) -> list[Cells]:
    """The columns of a file with ragged or blank lines, or the line that is at fault."""
    rows = iter(track(top.rows(), f"Reading {top.name}"))
    step, pieces = chunk_rows([len(top.names)]), []
    while some := list(islice(rows, step)):
        pieces.append([pa.array(column, pa.string()) for column in zip(*some, strict=True)])
    return [
        pa.chunked_array([piece[at] for piece in pieces], pa.string())
        for at in range(len(top.names))
    ]


def _without_blank_rows(columns: list[Cells]) -> list[Cells]:
    blank = pa.scalar(True)
    for column in columns:
        blank = pc.and_(blank, typed_cells.blank(column))
        if not pc.any(blank).as_py():
            return columns
    return [column.filter(pc.invert(blank)) for column in columns]


class DelimitedTable(Table):
    """A text table. It is held in memory, and each column is typed when it is first read."""

    def __init__(self, top: Outline) -> None:
        columns = split(top)
        named = [bool(top.header and title.strip()) for title in top.names]
        stored = [
            at
            for at, column in enumerate(columns)
            if named[at] or not typed_cells.all_blank(column)
        ]
        titles = [top.names[at] if top.names[at].strip() else f"Unnamed: {at}" for at in stored]
        if titles and not top.names[stored[0]].strip() and "Unnamed: 0" not in titles:
            titles[0] = "Unnamed: 0"
        super().__init__(top.name, len(columns[0]), titles, top.notes)
        self._top, self._stored, self._cells = top, stored, [columns[at] for at in stored]
        self._titles = titles if top.header else list(map(int, titles))
        self._readings: dict[int, typed_cells.Readings] = {}

    def place(self, row: int) -> str:
        return f"line {next(islice(self._top.body(), row, None))[0]}"

    def written(self, name: str) -> "pd.Series[Any]":
        cells = self._cells[at := self.position(name)]
        text = typed_cells.series(pc.if_else(pc.equal(cells, ""), None, cells))
        return text.rename(self._titles[at])

    def has_names(self, positions: Sequence[int]) -> bool:
        return bool(self._top.header) and super().has_names(positions)

    def holds_text(self, position: int) -> bool:
        first = self._cells[position][: len(self._top.head)].to_pylist()
        return sum(map(is_text, first)) > sum(map(is_number, first))

    def row_numbers(self, label: str | None) -> list[int]:
        count = 0
        while len(self.columns) - count > 1 and (
            self._is_nameless(count)
            or (len(self.columns) - count > 2 and self._is_index(count, label))
        ):
            count += 1
        return list(range(count))

    def review(self, features: Sequence[int], label: int | None) -> tuple[Note, ...]:
        for at in [*features, label]:
            if at is not None and self._top.header and self._is_nameless(at):
                raise InputError(
                    f"{self.name}, line {self._top.header[0]}, column {self._stored[at] + 1} has "
                    "no name in the header. Name the column or remove it."
                )
        if label is not None:
            self._check_labels(label)
        return tuple(self._remarks(features))

    def _remarks(self, features: Sequence[int]) -> Iterator[Note]:
        first = self._typed(features, features)[0].to_numpy()
        counts = self.n >= 10 and first.dtype.kind in "iuf" and first[0] in (0, 1)
        if counts and (np.diff(first) == 1).all():
            yield Note(
                "row-numbers",
                f"The column {quote(self.columns[features[0]])} of {self.name} counts the rows, "
                "but was kept as a feature. To leave it out, remove it or name it 'index'.",
            )
        text = [at for at in features if not self._read(at)]
        for at in text:
            if not self.holds_text(at) and (stray := typed_cells.first_text(self._cells[at])) >= 0:
                yield Note(
                    "numbers-as-text",
                    f"{self._cell(stray, at)}: {quote(self._cells[at][stray].as_py())} is not a "
                    "number, so the whole column was read as text.",
                )
        # A model that takes text may have learnt these cells as text, which they are to pandas.
        if text and (styled := [at for at in features if self._is_styled(at)]):
            yield Note(
                "number-format",
                f"In {self.name}, the columns {listing(self.columns[at] for at in styled)} were "
                "read as numbers, in spite of their commas or other marks. If the model takes "
                "them as text, give a frame or a Parquet file.",
            )

    def _is_styled(self, position: int) -> bool:
        numbers = any(column.dtype.kind in "iuf" for column in self._read(position).values())
        return numbers and not typed_cells.are_floats(self._cells[position])

    def _column(self, position: int) -> "pd.Series[Any]":
        return self._typed([position], range(len(self.columns)))[0].rename(self._titles[position])

    def _frames(self, positions: list[int], step: int) -> Iterator[pd.DataFrame]:
        columns = [
            column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
            for column in self._typed(positions, positions)
        ]
        titles = pd.Index([self._titles[at] for at in positions])
        for start in range(0, self.n, step):
            rows = pd.RangeIndex(start, min(start + step, self.n))
            cut = {at: column[start : start + step] for at, column in enumerate(columns)}
            yield pd.DataFrame(cut, index=rows).set_axis(titles, axis=1)

    def _labels(self, position: int) -> Array:
        if (whole := typed_cells.integers(self._cells[position])) is not None:
            return np.asarray(whole)
        coded = self._cells[position].dictionary_encode()
        texts = coded.chunks[-1].dictionary.to_pylist()
        if any("," in text and is_number(text) for text in texts):
            others = [at for at in self._voters(range(len(self.columns))) if at != position]
            plain = all(typed_cells.are_floats(self._cells[at]) for at in others if self._read(at))
            if "." not in self._marks(others) and (self._top.separator == ";" or not plain):
                texts = [text.replace(",", ".") if is_number(text) else text for text in texts]
        return np.array(texts, object).take(np.concatenate([x.indices for x in coded.chunks]))

    def _typed(self, positions: Sequence[int], among: Sequence[int]) -> list["pd.Series[Any]"]:
        """These columns. Where either decimal mark fits one, the columns `among` show which."""
        marks = cache(lambda: self._marks(self._voters(among)))
        return [self._one(at, marks) for at in positions]

    def _one(self, position: int, marks: Callable[[], set[str]]) -> "pd.Series[Any]":
        found, european = self._read(position), self._top.separator == ";"
        if len(found) == 2 and not found["."].equals(found[","]):
            if len(marks()) == 1:
                return found[next(iter(marks()))]
            # Beside semicolons, 1.234 may well be a thousand and more.
            doubtful = european or not typed_cells.are_floats(self._cells[position])
            if doubtful and self._voters([position]):
                raise self._either_mark(position)
        if "." in found:
            return found["."]
        return found[","] if found and (european or "." not in marks()) else self._text(position)

    def _voters(self, among: Sequence[int]) -> list[int]:
        """Those columns that have a say in the decimal mark, which an index has not."""
        return [at for at in among if at not in self._index]

    @cached_property
    def _index(self) -> list[int]:
        return self.row_numbers(None)

    def _is_index(self, position: int, label: str | None) -> bool:
        title, column = self.columns[position], self._cells[position]
        if not may_be_index(title, label):
            return False
        whole = typed_cells.integers(column)
        return (whole is not None and is_index(title, np.asarray(whole))) or is_index(
            title, column.to_numpy()
        )

    def _read(self, position: int) -> typed_cells.Readings:
        if position not in self._readings:
            self._readings[position] = typed_cells.readings(self._cells[position])
        return self._readings[position]

    def _marks(self, among: Sequence[int]) -> set[str]:
        """The decimal marks that some column cannot do without."""
        return {mark for at in among for mark in self._read(at) if len(self._read(at)) == 1}

    def _text(self, position: int) -> "pd.Series[Any]":
        column = typed_cells.with_gaps(self._cells[position])
        row = None if self._top.separator == "," else typed_cells.other_mark(column)
        if row is not None and self._voters([position]):
            raise InputError(
                f"{self._cell(row, position)}: {quote(column[row].as_py())} has another decimal "
                "mark than the cells before it. Use one only."
            )
        return typed_cells.series(column)

    def _either_mark(self, position: int) -> InputError:
        point, comma = (column.to_numpy(float) for column in self._read(position).values())
        row = int(((point != comma) & ~np.isnan(point)).argmax())
        low, high = sorted((point[row], comma[row]), key=abs)
        return InputError(
            f"{self._cell(row, position)}: the number could be {low:g} or {high:.0f}, and no other "
            "cell shows which mark is the decimal one. Save the table with commas between cells, "
            "decimal points and no thousands separators."
        )

    def _check_labels(self, position: int) -> None:
        """Refuse a gap, and a first row that may as well be a header of numbers."""
        column = self._cells[position]
        if pc.any(gaps := typed_cells.blank(column)).as_py():
            raise InputError(
                f"{self._cell(pc.index(gaps, True).as_py(), position)}: the label is missing. "
                "Fill it in or remove the row."
            )
        first = column[0].as_py()
        if self._top.header or not is_text(first):
            return
        others = column[1:].unique().to_pylist()
        if first not in others and self.n > 2 * len(others) + 3:
            raise InputError(
                f"{self._cell(0, position)}: {quote(first)} could be a label that occurs once, or "
                f"the column's name. If the line is a header, give that name as {argument('label')}"
                "; if not, add a header."
            )

    def _is_nameless(self, position: int) -> bool:
        return not self._top.names[self._stored[position]].strip()

    def _cell(self, row: int, position: int) -> str:
        title = quote(self.columns[position]) if self._top.header else self.columns[position]
        return f"{self.name}, {self.place(row)}, column {title}"

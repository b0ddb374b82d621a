"""A table whose cells are all text, and the types that its columns get.

Arrow parses the numbers, each to the nearest float.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt
from genbound._base.text import listing, quote
from genbound._data.labels import GROUP_MARKS, NUMBER_FORMS, Array, is_number
from genbound._data.tables import Table

Cells = Any  # A column of Arrow strings.
Readings = dict[str, "pd.Series[Any]"]  # A column of numbers, by each decimal mark that fits it.

_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
# What pandas.read_csv takes for a missing value.
_MISSING = pa.array([
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
])  # fmt: skip
_TRUTH = pa.array(["false", "true"])
_FRACTION = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")  # Its point cannot group thousands.
_FIRST = 50  # Cells that are tried before a whole column is.
_HEAD = 100
SHEET_ERRORS = ["#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"]


class TextTable(Table):
    """Columns of text. Each is typed when it is first read, as pandas would type it.

    Numbers may also have decimal commas and grouped thousands. Where a column's cells fit either
    decimal mark, as 1,234 does, the other columns show which is meant.
    """

    typeless = True

    def __init__(
        self,
        name: str,
        cells: list[Cells],
        titles: Sequence[str | int],
        separator: str,
        notes: tuple[Note, ...],
    ) -> None:
        super().__init__(name, len(cells[0]) if cells else 0, titles, notes)
        self._cells, self._titles, self._separator = cells, titles, separator
        self._readings: dict[int, Readings] = {}
        self.check_rows()

    def written(self, name: str) -> "pd.Series[Any]":
        cells = self._cells[at := self.position(name)]
        return series(pc.if_else(pc.equal(cells, ""), None, cells)).rename(self._titles[at])

    def holds_text(self, position: int) -> bool:
        first = self._cells[position][:_HEAD].to_pylist()
        return sum(map(is_text, first)) > sum(map(is_number, first))

    def holds_lists(self, position: int) -> bool:
        return False

    def review(self, features: Sequence[int], label: int | None) -> tuple[Note, ...]:
        notes = []
        first, title = self._column(features[0]).to_numpy(), self.columns[features[0]]
        counts = self.n >= 10 and first.dtype.kind in "iuf" and first[0] in (0, 1)
        if counts and (np.diff(first) == 1).all():
            message = (
                f"The column {quote(title)} of {self.name} counts the rows, but is a feature. To "
                f"leave it out, pass {argument('drop', title)}."
            )
            notes.append(Note("row-numbers", message))
        text = [at for at in features if not self._read(at)]
        for at in text:
            if not self.holds_text(at) and (row := self._first_misfit(at, ".,")) >= 0:
                message = f"{self._cell(row, at)} is not a number, so the whole column is text."
                notes.append(Note("numbers-as-text", message))
        # A model that takes text may have learnt these cells as text, which they are to pandas.
        if text and (styled := [self.columns[at] for at in features if self._is_styled(at)]):
            message = (
                f"In {self.name}, the columns {listing(styled)} were read as numbers, though they "
                "have decimal commas or thousands separators."
            )
            notes.append(Note("number-format", message))
        return tuple(notes)

    def check_rows(self) -> None:
        super().check_rows()
        head = (cells[:_HEAD].to_pylist() for cells in self._cells)
        above = [first for first, *rest in head if len(rest) > 9 and all(map(is_number, rest))]
        if len(above) > 1 and not any(map(is_number, above)) and any(map(is_text, above)):
            evidence = f"{self.name}, {self.place(0)} has text above each column of numbers."
            doubt("summary-row", evidence, "If it is a second line of the header, remove it.")

    def _rows_with(self, position: int, text: str) -> Array:
        return np.asarray(pc.indices_nonzero(pc.equal(self._cells[position], text)))

    def _codes(self, position: int) -> list[str]:
        cells = self._cells[position]
        if not pc.any(long := pc.greater(pc.binary_length(cells), 1)).as_py():
            return []
        padded = pc.and_(pc.starts_with(cells, "0"), long)
        return cells.unique().to_pylist() if pc.any(padded).as_py() else []

    def _floats(self, position: int) -> Array:
        found = self._read(position)
        return next(iter(found.values())).to_numpy(float) if found else np.zeros(self.n)

    def _row(self, row: int) -> list[str]:
        return [column[row].as_py() for column in self._cells]

    def _cell(self, row: int, position: int) -> str:
        return f"{self.name}, {self.place(row)}, column {quote(self.columns[position])}"

    def _frames(self, positions: list[int], step: int) -> Iterator[pd.DataFrame]:
        columns = [
            column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
            for column in map(self._typed, positions)
        ]
        titles = pd.Index([self._titles[at] for at in positions])
        for start in range(0, self.n, step):
            rows = pd.RangeIndex(start, min(start + step, self.n))
            cut = {at: column[start : start + step] for at, column in enumerate(columns)}
            yield pd.DataFrame(cut, index=rows).set_axis(titles, axis=1)

    def _column(self, position: int) -> "pd.Series[Any]":
        return self._typed(position).rename(self._titles[position])

    def _labels(self, position: int) -> Array:
        if (whole := integers(self._cells[position])) is not None:
            return np.asarray(whole)
        coded = self._cells[position].dictionary_encode()
        texts = ["" if x in SHEET_ERRORS else x for x in coded.chunks[-1].dictionary.to_pylist()]
        # A label such as 1,0 is a number only in a table that writes its other numbers so.
        if any("," in text and is_number(text) for text in texts):
            others = [at for at in self.stored if at != position]
            european = self._separator == ";" or any(map(self._is_styled, others))
            if european and ["."] not in (list(self._read(at)) for at in others):
                texts = [text.replace(",", ".") if is_number(text) else text for text in texts]
        return np.array(texts, object).take(np.concatenate([x.indices for x in coded.chunks]))

    def _typed(self, position: int) -> "pd.Series[Any]":
        found, cells = self._read(position), self._cells[position]
        european = self._separator == ";"
        if len(found) == 2 and not found["."].equals(found[","]):
            if len(self._marks) == 1:
                return found[min(self._marks)]
            # Beside semicolons, 1.234 may well be a thousand and more.
            if (european or not are_floats(cells)) and position not in self._index:
                point, comma = (column.to_numpy(float) for column in found.values())
                row = int(((point != comma) & ~np.isnan(point)).argmax())
                low, high = sorted((point[row], comma[row]), key=abs)
                raise InputError(
                    f"{self._cell(row, position)}: the number could be {low:g} or {high:.0f}, and "
                    "no other cell shows which mark is the decimal one. Save the table with commas "
                    "between cells, decimal points and no thousands separators."
                )
        if "." in found:
            return found["."]
        if found and (european or "." not in self._marks):
            return found[","]
        mixed = not found and self._separator != "," and not self.holds_text(position)
        if mixed and position not in self._index and self._first_misfit(position, ".,") < 0:
            row = max(self._first_misfit(position, mark) for mark in ".,")
            raise InputError(
                f"{self._cell(row, position)}: {quote(cells[row].as_py())} has another decimal "
                "mark than the cells before it. Use only one."
            )
        return series(with_gaps(cells))

    def _first_misfit(self, position: int, marks: str) -> int:
        """The first row that is neither missing nor a number by one of the marks, or −1."""
        cells = with_gaps(self._cells[position])
        return int(pc.index(pc.or_(_fits(cells, marks[0]), _fits(cells, marks[-1])), False).as_py())

    def _is_styled(self, position: int) -> bool:
        numbers = any(column.dtype.kind in "iuf" for column in self._read(position).values())
        return numbers and not are_floats(self._cells[position])

    def _read(self, position: int) -> Readings:
        if position not in self._readings:
            self._readings[position] = readings(self._cells[position])
        return self._readings[position]

    @cached_property
    def _index(self) -> list[int]:
        return self.row_numbers(None)

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that some column of data cannot do without."""
        found = (self._read(at) for at in self.stored if at not in self._index)
        return {mark for marks in found if len(marks) == 1 for mark in marks}


def is_text(cell: str) -> bool:
    """Whether a cell is neither a number nor a way to say that there is none."""
    return not is_number(cell) and cell.strip().lower() not in _GAPS


def blank(cells: Cells) -> Any:
    """Which cells hold nothing but spaces."""
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))


def all_blank(cells: Cells) -> bool:
    """Whether a column holds nothing but spaces."""
    return bool(pc.all(blank(cells)).as_py())


def with_gaps(cells: Cells) -> Cells:
    """The cells, with null where pandas would see a missing value."""
    missing = pc.is_in(cells, _MISSING)
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells


def integers(cells: Cells) -> Any:
    """A column of nothing but digits as 64-bit integers, or else `None`."""
    return _cast(cells, pa.int64()) if _all(pc.ascii_is_decimal, cells) else None


def readings(cells: Cells) -> Readings:
    """A column's numbers by each decimal mark that fits all its cells. Text has none."""
    first = cells[0].as_py()
    if _FRACTION.fullmatch(first) and (floats := _cast(cells, pa.float64())) is not None:
        return {".": series(floats)}  # The usual case, in which one cell settles the rest.
    plain = _plain_numbers(cells)
    if plain is not None and plain.dtype.kind != "f":
        return {".": plain, ",": plain}
    if plain is not None and not _all(lambda some: _fits(with_gaps(some), ","), cells):
        return {".": plain}
    cells = with_gaps(cells)
    plain = _plain_numbers(cells)
    found = {".": _numbers(cells, ".") if plain is None else plain, ",": _numbers(cells, ",")}
    return {mark: column for mark, column in found.items() if column is not None}


def are_floats(cells: Cells) -> bool:
    """Whether a program would read every cell that is not missing as a float."""
    return _cast(pc.utf8_trim_whitespace(with_gaps(cells)), pa.float64()) is not None


def _plain_numbers(cells: Cells) -> "pd.Series[Any] | None":
    """A column of numbers as programs write them, with pandas's type for it, or else `None`."""
    if (whole := integers(cells)) is not None:
        return series(whole)
    floats = _cast(cells, pa.float64())
    if floats is None:
        return _truths(cells)
    if floats.null_count or not _all(_matches(r"^[+-]?\d+$"), cells):
        return series(floats)
    unsigned = pc.utf8_ltrim(cells, "+")
    for kind in (pa.int64(), pa.uint64()):
        if (whole := _cast(unsigned, kind)) is not None:
            return series(whole)
    if pc.max(pc.binary_length(cells)).as_py() > 300:
        return series(floats)
    return pd.Series([int(cell) for cell in cells.to_pylist()], dtype=object)


def _numbers(cells: Cells, decimal: str) -> "pd.Series[Any] | None":
    """A column of numbers as people write them, or else `None`.

    `decimal` is the decimal mark, and the other mark groups thousands.

    >>> _numbers(pa.chunked_array([["1.234,5", " −2", "True"]]), ",").tolist()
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
    return _matches(NUMBER_FORMS[decimal])(pc.utf8_trim_whitespace(cells))


def _truths(cells: Cells) -> "pd.Series[Any] | None":
    spelt = _all(lambda some: pc.or_(pc.is_in(pc.ascii_lower(some), _TRUTH), some.is_null()), cells)
    return series(cells.cast(pa.bool_())) if spelt else None


def series(values: Any) -> "pd.Series[Any]":
    """An Arrow column as pandas would have read it."""
    column: pd.Series[Any] = values.to_pandas()
    return column.mask(column.isna(), np.nan) if column.dtype == object else column


def _matches(pattern: str) -> Any:
    return lambda cells: pc.match_substring_regex(cells, pattern)


def _all(test: Any, cells: Cells) -> bool:
    return all(pc.all(test(some), min_count=0).as_py() for some in (cells[:_FIRST], cells))


def _cast(cells: Cells, kind: Any) -> Any:
    try:
        cells[:_FIRST].cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None

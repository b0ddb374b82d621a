"""Columns of text as typed columns. Arrow parses the numbers, each to the nearest float."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from genbound._data.labels import GROUP_MARKS, NUMBER_FORMS, is_number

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


def other_mark(cells: Cells) -> int | None:
    """If all cells are numbers, but by no one decimal mark, the row at which the mark changes."""
    if not _all(_fits_either, cells):
        return None
    rows = [int(pc.index(_fits(cells, mark), False).as_py()) for mark in ".,"]
    return max(rows) if min(rows) >= 0 else None


def first_text(cells: Cells) -> int:
    """The first row that is neither a number nor missing, or −1."""
    return int(pc.index(_fits_either(with_gaps(cells)), False).as_py())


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


def _fits_either(cells: Cells) -> Any:
    return pc.or_(_fits(cells, "."), _fits(cells, ","))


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

"""Excel workbooks. The first sheet is read as a text table is, with its titles and header."""

import csv
import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from genbound._base.errors import InputError, blame
from genbound._base.notes import Note
from genbound._base.text import listing, quote
from genbound._data.readers.delimited import DelimitedTable, outline
from genbound._data.rows import MAX_VALUES, check_expansion


def read_workbook(path: Path, label: str | None) -> DelimitedTable:
    """The values on the first sheet that holds a table. Formulas give their saved values."""
    with blame(f"{path} is truncated, or is not an .xlsx workbook"), path.open("rb") as file:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_expansion(str(path), path.stat().st_size, unpacked)
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # Of styles.
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            sheets = [sheet for sheet in book.worksheets if any(_rows(sheet))]
            sheets.sort(key=_is_prose)
            rows = list(_rows(sheets[0])) if sheets else []
    width = max(map(len, rows), default=0)
    if width * len(rows) > MAX_VALUES:
        raise InputError(
            f"{path} spans {width * len(rows):,} cells; the limit is {MAX_VALUES:,}. Remove stray "
            "cells, or save the table as CSV."
        )
    text = io.StringIO()
    csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
    table = DelimitedTable(outline(str(path), text.getvalue().encode(), label, ","))
    if len(sheets) > 1:
        first, *others = (sheet.title for sheet in sheets)
        message = f"Only the sheet {quote(first)} of {path} was read, not {listing(others)}."
        table.notes += (Note("unused-sheets", message),)
    return table


def _is_prose(sheet: Any) -> bool:
    """Whether a sheet, such as a cover, lacks even two rows of two cells."""
    return len(list(islice((row for row in _rows(sheet) if sum(map(bool, row)) > 1), 2))) < 2


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, and rows would be lost.
    for values in sheet.iter_rows(values_only=True):
        row = list(map(_text, values))
        while row and not row[-1]:
            row.pop()
        yield row


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)

"""The outline of a delimited file: its separator, its title lines and its header."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode

from genbound._base.errors import InputError, summary
from genbound._data.cells import is_number, is_text
from genbound._data.columns import LABEL_NAMES
from genbound._data.text import fold, quote, tidy

Record = tuple[int, list[str]]

_SEPARATORS = "\t;,|"
_HEAD_RECORDS = 100
_HEAD_CELLS = 20_000


@dataclass(frozen=True)
class Outline:
    """`header` is `None` if there is none. `head` holds the first records of data."""

    separator: str
    titles: list[Record]
    header: Record | None
    head: list[Record]


def records(path: Path, separator: str, *, strict: bool = True) -> Iterator[Record]:
    """The cells of each record that is not blank, with the number of its first line."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quotation mark astray?") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {summary(error)}.") from error


def outline(path: Path, label: str | None) -> Outline:
    """Read the top of a file. The separator is the one that yields the most numbers."""
    heads = {separator: _head(path, separator) for separator in _SEPARATORS}
    count = min(map(len, heads.values()))
    separator = max(heads, key=lambda mark: _score(heads[mark][:count]))
    head = heads[separator]
    if not head:
        raise InputError(f"{path} holds no examples.")
    if any("\0" in cell for cell in head[0][1]):
        raise _not_utf8(path)
    if all(len(cells) < 2 for _, cells in head):
        raise InputError(
            f"{path} has only one column, beginning {quote(head[0][1][0])}. Separate features and "
            "labels by commas, semicolons or tabs."
        )
    width = max(multimode(_filled(cells) for _, cells in head if len(cells) > 1))
    rows = [cells for _, cells in head]
    top = 0
    while top < len(rows) - 1 and _is_title(rows[top], rows[top + 1 :], width):
        top += 1
    if not _is_header(rows[top], rows[top + 1 :], label):
        return Outline(separator, head[:top], None, head[top:])
    if top + 1 == len(head):
        raise InputError(f"{path} holds no examples below its header, line {head[top][0]}.")
    return Outline(separator, head[:top], head[top], head[top + 1 :])


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it with that encoding, as 'CSV UTF-8'.")


def _head(path: Path, separator: str) -> list[Record]:
    head, cells = [], 0
    for record in islice(records(path, separator, strict=False), _HEAD_RECORDS):
        head.append(record)
        cells += len(record[1])
        if cells > _HEAD_CELLS and len(head) >= 10:
            break
    return head


def _score(head: Sequence[Record]) -> tuple[int, int]:
    split = [cells for _, cells in head if len(cells) > 1]
    return sum(map(_numbers, split)), len(split)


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


def _is_header(cells: list[str], below: list[list[str]], label: str | None) -> bool:
    """Whether a table's first record names its columns, which some do by numbers."""
    if not _numbers(cells):
        return True
    words = [
        fold(cell)
        for position, cell in enumerate(cells)
        if is_text(cell) and not any(row[position : position + 1] == [cell] for row in below)
    ]
    if {*LABEL_NAMES, "y", fold(str(label))} & set(words) or 2 * len(words) > len(cells):
        return True
    run = [tidy(cell) for cell in cells if is_number(cell)]
    counting = run in ([str(start + step) for step in range(len(run))] for start in (0, 1))
    return counting and len(run) >= 3 and len(run) + len(words) == _filled(cells)

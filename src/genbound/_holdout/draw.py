"""Drawing the rows to label, and recognising that draw when the file comes back filled in.

The file holds every row in the order of the draw. One column gives each row's place in that order,
as text that a spreadsheet leaves alone, so the draw survives sorting and reformatting. Why its
first rows are a fair sample: docs/theory/few-labels.md.
"""

import io
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import PathLike, write_output
from genbound._base.text import quote
from genbound._data.delimited import DelimitedTable
from genbound._data.labels import Array
from genbound._data.sample import Membership
from genbound._data.tables import Table, find_column
from genbound.theory._metrics import keyed_order

TO_LABEL, PLACE = "to_label", "genbound_draw"

_MARK = re.compile(
    r"row-(\d{1,12})-of-(\d{1,12})-pool-(\d{1,12})-budget-(\d{1,12})(-extended)?(-paired)?",
    re.ASCII,
)
# A spreadsheet may run a cell that starts with one of these signs, unless the cell is a number or
# only the sign. Such a cell with apostrophes before it gets one more, so that this can be undone.
_FORMULA = re.compile(r"'*(?![+-]?[\d.]*([eE][+-]?\d+)?\Z|-inf\Z)\s*[=+@-]")
_is_formula = np.vectorize(_FORMULA.match, [bool])
_ESCAPED = "-escaped"
_SHEET_ROWS, _CELL_CHARACTERS = 2**20 - 1, 2**15 - 1


@dataclass(frozen=True)
class Draw:
    """A draw of `budget` rows from a pool: all `rows`, or those on which two models differ."""

    rows: int
    pool: int
    budget: int
    fixed_size: bool
    """Whether the number of labels was fixed before any came in. If not, looks must be paid for."""
    paired: bool = False
    """Whether it was made for two models. They may differ on every row, so `pool` cannot tell."""

    @property
    def among_differing(self) -> bool:
        """Whether the labels serve only the difference between two models."""
        return self.paired or self.pool < self.rows


def draw_rows(
    table: Table, budget: int, label: str, answers: tuple[str, str] | None
) -> tuple[pd.DataFrame, Draw]:
    """The table to fill in, and its draw. A table that already holds a draw extends it.

    `answers` names the columns of two models, if only the rows on which they differ need labels.
    """
    table = unescaped(table)
    frame = _flattened(_cells(table))
    label = find_column(table.columns, label) or label
    labels = frame.pop(label) if label in frame else pd.Series("", frame.index, dtype=object)
    differ = None
    if answers is not None:
        first, second = (Membership.of(name, table.labels(name)).cells() for name in answers)
        if (first == "").any() or (second == "").any():
            raise InputError(f"Both models need an answer in every row of {table.name}.")
        differ = first != second
    if (earlier := _read_marks(table)) is not None:
        places, draw = earlier
        _check_complete(table, places, draw, differ)
        if label not in table.columns:
            raise InputError(
                f"{table.name} holds a draw, but no column {quote(label)}. Name its column of "
                f"labels with {argument('label')}."
            )
        order, pool = np.argsort(places), draw.pool
        frame = frame.drop(columns=[TO_LABEL, PLACE], errors="ignore")
    else:
        order, pool = _new_order(table.name, frame, differ)
    blank = Membership.of(label, labels.to_numpy()).has("")
    budget, done = min(budget, pool), np.flatnonzero(~blank[order])
    if len(done) and done[-1] >= budget:
        raise InputError(
            f"The column {quote(label)} of {table.name} already has labels on rows that this draw "
            f"does not pick. Name a new column for the labels with {argument('label')} or, to "
            f"extend an earlier draw, give its filled-in file and a larger {argument('budget')}."
        )
    # Labels for an earlier draw may stand in any column, so a new budget counts as a second look.
    unchanged = earlier is None or (earlier[1].fixed_size and earlier[1].budget == budget)
    fixed_size = unchanged and not len(done)
    frame[label] = labels
    frame = frame.iloc[order].reset_index(drop=True)
    frame[TO_LABEL] = np.where(frame.index < budget, "yes", "no")
    ending = f"of-{table.n}-pool-{pool}-budget-{budget}{'' if fixed_size else '-extended'}"
    paired = earlier[1].among_differing if earlier else answers is not None
    ending += "-paired" if paired else ""
    frame[PLACE] = [f"row-{at + 1:0{len(str(table.n))}}-{ending}" for at in range(table.n)]
    return frame, Draw(table.n, pool, budget, fixed_size, paired)


def _cells(table: Table) -> pd.DataFrame:
    cells = {name: table.written(name).to_numpy(object) for name in table.columns}
    return pd.DataFrame(cells, dtype=object)


def _flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """Give each value inside a dictionary its own column, named by its path, as a log's are."""
    columns = []
    for name, cells in frame.items():
        if any(isinstance(cell, dict) and cell for cell in cells):
            inside = [cell if isinstance(cell, dict) else {} for cell in cells]
            columns.append(_flattened(pd.DataFrame(inside, dtype=object).add_prefix(f"{name}.")))
        else:
            columns.append(pd.DataFrame({name: [_plain(cell) for cell in cells]}, dtype=object))
    return pd.concat(columns, axis=1)


def _plain(cell: Any) -> Any:
    if isinstance(cell, bytes):
        raise InputError("A table to label cannot hold raw bytes. Give file names instead.")
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list) else cell


def _new_order(name: str, frame: pd.DataFrame, differ: Array | None) -> tuple[Array, int]:
    """All rows in a keyed random order, with the pool's rows first, and the size of the pool."""
    if TO_LABEL in frame:
        raise InputError(f"{name} has a column {quote(TO_LABEL)}, which plan writes. Rename it.")
    if frame.empty:
        raise InputError(f"{name} needs a column besides the labels, to tell its rows apart.")
    order = keyed_order(pd.util.hash_pandas_object(frame.astype(str), index=False))
    if differ is None:
        return order, len(order)
    if not differ.any():
        raise InputError(f"The two models agree on every row of {name}, so no row needs a label.")
    return np.append(order[differ[order]], order[~differ[order]]), int(differ.sum())


def recognise_draw(table: Table, labelled: Array, differ: Array | None = None) -> Draw | None:
    """The draw of `plan` that picked the `labelled` rows, or `None` if the table holds no draw.

    `differ` marks the rows on which two models differ, if two are compared. Labels on other rows
    than the first of the draw are refused, and so are rows that were added or lost.
    """
    if (found := _read_marks(table)) is None:
        return None
    places, draw = found
    if labelled.all() and (len(places) == draw.rows or not draw.among_differing):
        # No row is left blank, so the table is a plain sample if it is the start of the draw.
        whole = draw.budget == draw.pool and len(places) == draw.rows
        budget = draw.rows if whole else draw.budget
        draw = Draw(len(places), len(places), budget, draw.fixed_size, draw.paired and whole)
    _check_complete(table, places, draw, differ)
    count = int(np.count_nonzero(labelled & (places <= draw.pool)))
    if (skipped := ~labelled & (places <= max(count, 1))).any():
        row = int(np.flatnonzero(skipped)[places[skipped].argmin()])
        raise InputError(
            f"{table.name}, {table.place(row)}: this row was drawn, but has no label yet. Skipping "
            "rows, or labelling others, makes the sample unfair. Label exactly the rows that have "
            f"'yes' under {quote(TO_LABEL)}."
        )
    return replace(draw, fixed_size=draw.fixed_size and count == draw.budget)


def _read_marks(table: Table) -> tuple[Array, Draw] | None:
    """Each row's place in the draw, counted from 1, and the draw as `plan` wrote it."""
    if PLACE not in table.columns:
        return None
    places, ending = [], None
    for row, cell in enumerate(table.labels(PLACE)):
        found = _MARK.fullmatch(str(cell).strip().removesuffix(_ESCAPED))
        if found is None or (ending := ending or found.groups()[1:]) != found.groups()[1:]:
            raise InputError(
                f"{table.name}, {table.place(row)}: {quote(PLACE)} is not what plan wrote for "
                "this draw. Fill in only the labels, and add no rows."
            )
        places.append(int(found[1]))
    assert ending is not None
    rows, pool, budget = map(int, ending[:3])
    return np.array(places), Draw(rows, pool, budget, not ending[3], bool(ending[4]))


def _check_complete(table: Table, places: Array, draw: Draw, differ: Array | None) -> None:
    if len(places) != draw.rows or (np.sort(places) != np.arange(1, len(places) + 1)).any():
        raise InputError(
            f"{table.name} no longer holds each row of its draw exactly once: rows were removed or "
            "repeated. Keep every row that plan wrote, also those that need no label."
        )
    if differ is not None and (differ & (places > draw.pool)).any():
        raise InputError(
            f"The models differ on rows of {table.name} on which those given to plan agreed. "
            "Compare the same two models, or draw again for these."
        )


def unescaped(table: Table) -> Table:
    """The table without the apostrophes that `write_draw` added, so that its text is as it was."""
    if PLACE not in table.columns or not str(table.labels(PLACE)[0]).strip().endswith(_ESCAPED):
        return table
    texts, at = _with_header(_cells(table)), table.columns.index(PLACE)
    added = _is_formula(texts) & np.vectorize(str.startswith, [bool])(texts, "'")
    texts[added] = [text[1:] for text in texts[added]]
    texts[1:, at] = [text.strip().removesuffix(_ESCAPED) for text in texts[1:, at]]
    return DelimitedTable(table.name, _csv(texts).encode(), None, ",")


def _with_header(frame: pd.DataFrame) -> Array:
    """The names and then the cells, all as text."""
    cells = np.vstack([frame.columns, frame.astype(object).where(frame.notna(), "")])
    return np.asarray(np.frompyfunc(str, 1, 1)(cells))


def _csv(texts: Array) -> str:
    return pd.DataFrame(texts).to_csv(header=False, index=False, lineterminator="\r\n")


def write_draw(frame: pd.DataFrame, out: PathLike) -> int:
    """Write the table, and return how many cells got an apostrophe to keep them from running."""
    path, suffix = Path(out).expanduser(), Path(out).suffix.lower()
    if suffix not in (".csv", ".xlsx"):
        raise InputError(f"Cannot write {out}: end its name in .csv or .xlsx.")
    texts, escaped = _with_header(frame), 0
    if suffix == ".xlsx":
        content = _workbook(texts, out)
    else:
        risky = _is_formula(texts)
        texts[risky], escaped = "'" + texts[risky], int(risky.sum())
        if escaped:
            texts[1:, -1] += _ESCAPED
        text = _csv(texts)
        # Excel reads a file as UTF-8 only if it starts with a byte order mark.
        content = text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
    with reraise(f"Cannot write {out}"):
        if path.is_file() and path.read_bytes() != content:
            raise InputError(
                f"{out} exists and may hold labels, so it is not replaced. Choose another name."
            )
    write_output(path, content)
    return escaped


def _workbook(texts: Any, out: PathLike) -> bytes:
    """A workbook in which every cell is stored as text, so that none is a formula."""
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    unfit = (len(x) > _CELL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(x) for x in texts.flat)
    if len(texts) > _SHEET_ROWS or any(unfit):
        raise InputError(
            f"Cannot write {out}: a workbook cannot hold so many rows, so long a cell, or a "
            "control character. End the name in .csv."
        )
    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet("to label")
    for row in texts:
        cells = [WriteOnlyCell(sheet, text) for text in row]
        for cell in cells:
            cell.data_type = "s"
        sheet.append([cell if cell.value else None for cell in cells])
    book.save(file)
    return file.getvalue()

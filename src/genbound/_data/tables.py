"""`Table`, which every reader of a table returns, and the choice of its label column."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.text import fold, listing, quote, tidy
from genbound._data.labels import Array, label_text
from genbound._data.rows import check_size, chunk_rows
from genbound._data.source import numbered_row

if TYPE_CHECKING:
    import pandas as pd


LABEL_NAMES = ("label", "labels", "class", "target")

_NAMELESS = re.compile(r"|unnamed:0(\.\d+)?|indexlevel\d+")
_INDEX_NAMES = ("index", "idx", "id", "row", "rowid", "rownames", "no", "no.", "nr", "nr.", "#")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


def check_names(name: str, names: Sequence[str]) -> None:
    """Refuse a table in which two columns have one name."""
    if repeated := [title for title, times in Counter(names).items() if title and times > 1]:
        raise InputError(f"{name} has several columns named {listing(repeated)}. Rename them.")


def find_column(names: Sequence[str], name: object) -> int | None:
    """The position of the column of this name, or else of the only one that is spelt alike."""
    name = tidy(str(name))
    if name in names:
        return names.index(name)
    alike = [position for position, title in enumerate(names) if fold(title) == fold(name)]
    return alike[0] if len(alike) == 1 else None


def may_be_index(title: str, label: str | None) -> bool:
    """Whether a first column of this name could be an index."""
    if label is not None and fold(str(label)) == fold(title):
        return False
    return bool(_NAMELESS.fullmatch(fold(title))) or fold(title) in _INDEX_NAMES


def is_index(title: str, cells: Array) -> bool:
    """Whether a column named like an index is one: nameless, or with no fraction and no repeat."""
    if _NAMELESS.fullmatch(fold(title)):
        return True
    if cells.dtype.kind in "iu":
        return bool(np.diff(np.sort(cells)).all())
    texts = {str(cell).strip() for cell in cells}
    return len(texts) == len(cells) and not any(map(_FRACTION.fullmatch, texts))


def left_out(name: str, titles: Sequence[str]) -> tuple[Note, ...]:
    """The note that index columns are not features."""
    if not titles:
        return ()
    message = (
        f"The column {listing(titles)} of {name} is an index, and is left out unless the model "
        "names it. Rename it to keep it."
    )
    return (Note("index-column", message),)


def named_label(table: "Table", candidates: Sequence[int], label: str | None) -> int | None:
    """The position of the column `label`, or without one of that named label, class or so."""
    if label is not None:
        return find_column(table.columns, label)
    named = [at for at in candidates if fold(table.columns[at]) in LABEL_NAMES]
    if len(named) > 1:
        raise _ambiguous(table, named)
    return named[0] if named else None


def choose_label(
    table: "Table", candidates: Sequence[int], label: str | None
) -> tuple[int, tuple[Note, ...]]:
    """The position of the label column.

    It is `label`; or else, among `candidates`, the one named label, labels, class or target; or
    else the only column of text, unless the last column could be labels too; or else y, unless
    there is also an x; or else the last, with a note.
    """
    name, names = table.name, table.columns
    if (named := named_label(table, candidates, label)) is not None:
        return named, ()
    if label is not None:
        raise InputError(
            f"{argument('label', label)} does not name one column of {name}. "
            f"Its columns are {listing(names, 30)}."
        )
    if not candidates:
        raise InputError(f"Name the column of {name} with the labels by {argument('label')}.")
    last = candidates[-1]
    text = [at for at in candidates if table.holds_text(at)]
    if len(text) == 1:
        if text != [last] and _could_be_labels(table, last):
            raise _ambiguous(table, [*text, last])
        return text[0], ()
    folded = {fold(names[at]): at for at in reversed(candidates)}
    if "y" in folded and "x" not in folded:
        return folded["y"], ()
    if text:
        raise InputError(
            f"In {name}, the columns {listing(names[at] for at in text)} all hold text. Name the "
            f"column with the labels by {argument('label')}."
        )
    message = (
        f"The last column of {name}, {quote(names[last])}, was taken as the labels. "
        f"Choose another with {argument('label')}."
    )
    return last, (Note("label-column", message),)


def _could_be_labels(table: "Table", position: int) -> bool:
    """Whether a column of numbers holds only 0 and 1, or whole numbers that mostly repeat."""
    if table.holds_lists(position):
        return False
    values = {label_text(value) for value in table.column(table.columns[position]).unique()}
    values -= {"", "<NA>"}
    if values <= {"0", "1", "False", "True"}:
        return bool(values)
    return 2 * len(values) <= table.n and all(text.lstrip("-").isdigit() for text in values)


def _ambiguous(table: "Table", positions: Sequence[int]) -> InputError:
    return InputError(
        f"In {table.name}, any of {listing(table.columns[at] for at in positions)} could hold the "
        f"labels. Choose with {argument('label')}."
    )


class Table(ABC):
    """Named columns of `n` cells. Every pass gives the same rows in the same order.

    `columns` are the names with their spaces and accents tidied. Frames keep the names as pandas
    would read them, in the same order.
    """

    def __init__(
        self, name: str, n: int, titles: Sequence[object], notes: tuple[Note, ...] = ()
    ) -> None:
        self.name, self.n, self.notes = name, n, notes
        self.columns = tuple(tidy(str(title)) for title in titles)
        check_size(name, n, [len(titles)])
        check_names(name, self.columns)

    def place(self, row: int) -> str:
        """Where a row stands, in the user's terms."""
        return numbered_row(row)

    def position(self, name: str) -> int:
        """Where the column of this name stands, whatever its letter case, spaces and hyphens."""
        found = find_column(self.columns, name)
        if found is None:
            raise InputError(
                f"{quote(str(name))} does not name one column of {self.name}. "
                f"Its columns are {listing(self.columns, 30)}."
            )
        return found

    def frames(self, positions: Sequence[int] | None = None) -> Iterator["pd.DataFrame"]:
        """One pass over all columns, or these, in frames with pandas's types."""
        positions = range(len(self.columns)) if positions is None else positions
        return self._frames(list(positions), 4 * chunk_rows([len(positions)]))

    def column(self, name: str) -> "pd.Series[Any]":
        """One whole column, with pandas's type."""
        return self._column(self.position(name))

    def labels(self, name: str) -> Array:
        """One whole column as labels, for `labels.encode`. In a text file, `NA` is a label too."""
        return self._labels(self.position(name))

    def written(self, name: str) -> "pd.Series[Any]":
        """One whole column. In a text file it is the text of each cell, or NaN if empty."""
        return self.column(name)

    def has_names(self, positions: Sequence[int]) -> bool:
        """Whether these columns have real names, as opposed to pandas's 0, 1, 2 and so on."""
        return [self.columns[at] for at in positions] != list(map(str, range(len(positions))))

    def holds_text(self, position: int) -> bool:
        """Whether a column is of another type than numbers."""
        return self._column(position).dtype.kind not in "biuf"

    def holds_lists(self, position: int) -> bool:
        """Whether a column of a file holds an array in each cell."""
        return False

    def row_numbers(self, label: str | None) -> list[int]:
        """The positions of the columns that only number the rows."""
        return [0] if len(self.columns) > 1 and self._is_index(0, label) else []

    def review(self, features: Sequence[int], label: int | None) -> tuple[Note, ...]:
        """Refuse, or remark on, what this choice of columns leaves in doubt."""
        return ()

    def _is_index(self, position: int, label: str | None) -> bool:
        title = self.columns[position]
        return may_be_index(title, label) and is_index(title, self._labels(position))

    def _labels(self, position: int) -> Array:
        column = self._column(position)
        return column.to_numpy(object, na_value=np.nan) if column.hasnans else column.to_numpy()

    @abstractmethod
    def _column(self, position: int) -> "pd.Series[Any]": ...

    @abstractmethod
    def _frames(self, positions: list[int], step: int) -> Iterator["pd.DataFrame"]: ...


class FrameTable(Table):
    """A pandas frame in memory."""

    def __init__(self, frame: "pd.DataFrame", name: str) -> None:
        super().__init__(name, len(frame), list(frame.columns))
        self._frame = frame

    def has_names(self, positions: Sequence[int]) -> bool:
        return any(isinstance(self._frame.columns[at], str) for at in positions)

    def _column(self, position: int) -> "pd.Series[Any]":
        return self._frame.iloc[:, position]

    def _frames(self, positions: list[int], step: int) -> Iterator["pd.DataFrame"]:
        for start in range(0, self.n, step):
            yield self._frame.iloc[start : start + step].take(positions, axis=1)

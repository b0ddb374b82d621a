"""One pass over rows in any form, which keeps what the checks on rows need."""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from genbound._base.errors import InputError
from genbound._base.text import tidy
from genbound._data.digests import row_hashes
from genbound._data.groups import Membership
from genbound._data.labels import Array
from genbound._data.rows import (
    Rows,
    Sample,
    count,
    example_shape,
    is_numeric,
    is_sparse,
    is_table,
    parts,
    take,
)
from genbound._data.tables import Table, find_column, is_nested

Data = Sample | Table
Names = tuple[str, ...]

_HEAD, _MOST_ROWS, _MOST_VALUES, _MOST_COLUMNS = 5000, 100_000, 2**23, 128
_ENTITY = (
    "(patient|person|participant|customer|client|user|speaker|author|writer|respondent|student"
    "|employee|household|account|session|encounter)"
)
_ITEM = (
    "(subject|member|visit|doc|document|question|prompt|problem|sample|example|case|test|item"
    "|image|clip|row)"
)
_ID = "(id|idx|uid|uuid|guid|no|nr|number|key|hash)"
_SURE_ID = re.compile(
    rf"id|uu?id|guid|mrn|(file|image|img) ?(name|path)|{_ENTITY}( ?{_ID})?"
    rf"|{_ITEM} ?(id|idx|uu?id|hash)"
)
SPLIT = re.compile(
    r"(data ?)?(split|set|subset|partition|fold|phase|stage|usage|source|tag)( name| type)?"
)
_CATEGORY = re.compile(r"class|label|target|categ|type|region|country|state|model|run|token|input")
_PLACE = re.compile("product|store|shop|merchant|zip|city|brand")
_PERHAPS_ID = re.compile(
    rf"{_ENTITY}|subj|cust|mail$|video|recording|slide|scan|^group$|\b(p?id|path|file|image|img)\b"
)


class Columns:
    """Data, with the role of each of its columns if it has any.

    `label` and `answers` name a table's columns of labels and of predictions.
    """

    def __init__(
        self,
        data: Data,
        label: str | None = None,
        answers: Sequence[str] = (),
        groups: Membership | None = None,
    ) -> None:
        self.data, self.groups = data, groups
        self.table: Table | None = data if isinstance(data, Table) else data.table
        self.first = first = _uncoded(_first_rows(data) if isinstance(data, Table) else data.first)
        self.names = names = tuple(tidy(str(x)) for x in first.columns) if is_table(first) else ()
        if isinstance(data, Table):
            found = [find_column(names, x) for x in (label or "label", *answers)]
            label, *named = (None if at is None else names[at] for at in found)
            answers = [name for name in named if name]
            apart = {label, *answers, *(data.columns[at] for at in data.row_numbers(label))}
            apart |= {name for at, name in enumerate(names) if is_nested(first.iloc[:, at])}
        else:
            label, apart = data.label, {*data.row_numbers, *data.aside}
        self.label, self.answers = label, tuple(answers)
        features = tuple(x for x in names if x not in apart)
        without_ids = tuple(x for x in features if not _SURE_ID.fullmatch(title_words(x)))
        self.features = without_ids if without_ids or answers else features
        self._scans: dict[Names, Scan] = {}

    @classmethod
    def of(cls, data: Data, label: str | None, answers: Sequence[str]) -> "Columns":
        return cls(data, label, answers)

    def scan(self, names: Names) -> "Scan | None":
        """The scan of these columns, if there are any. Data without columns is scanned whole."""
        if names not in self._scans and (names or not is_table(self.first)):
            self._scans[names] = Scan(self, names)
        return self._scans.get(names)

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[Rows, Array | None]]:
        """One pass over these columns, or over whole rows if no column is named."""
        if isinstance(self.data, Table):
            frames = self.data.frames([self.data.columns.index(name) for name in names])
            return ((_uncoded(frame), None) for frame in frames)
        positions = [self.names.index(name) for name in names]
        return (
            (_uncoded(x.iloc[:, positions] if names else x), y) for _, x, y in self.data.chunks()
        )

    @cached_property
    def marks(self) -> tuple[str, ...]:
        """The names that could mark a row's id or split, with dropped, nested and index columns."""
        table = self.table
        if table is None and not self.names:
            return ()
        first = self.first if table in (None, self.data) else _first_rows(table)
        found = [name for name in first.index.names if isinstance(name, str)]
        for title, column in first.items():
            if not is_nested(column):
                found.append(tidy(str(title)))
            elif table and isinstance(cell := column.iloc[0], dict):
                found += [f"{title}.{key}" for key, x in cell.items() if isinstance(x, str | int)]
        return tuple(dict.fromkeys(x for x in found if x not in (self.label, *self.answers)))

    def cells(self, name: str) -> Array:
        """One whole column, or one level of the index."""
        table = self.table
        if table is not None and table.find(name) is not None:
            return table.labels(name)
        if name in self.names:
            return np.concatenate([x.iloc[:, 0].to_numpy() for x, _ in self.chunks([name])])
        frames = table.frames([0]) if table else (x for x, _ in self.chunks(()))
        return np.concatenate([x.index.get_level_values(name).to_numpy() for x in frames])

    def outcomes(self) -> list[Array]:
        """A number for each row's label and, in a table of predictions, for each of its answers."""
        if isinstance(self.data, Table):
            columns = [self.cells(name) for name in (self.label, *self.answers) if name]
        else:
            known = self.data.known
            columns = [known] if known is not None and self.data.all_known else []
        return [codes for cells in columns if (codes := _classes([cells])) is not None]

    def distinguishing(self) -> Names:
        """The columns that tell one row from another."""
        if not self.answers:
            return self.features
        # Beside predictions there may be only a few categories, which repeat by design.
        column = {name: self.first.iloc[:, at] for at, name in enumerate(self.names)}
        fine = tuple(x for x in (*self.features, *self.answers) if _is_fine(column[x]))
        wide = len(self.features) > 5 or set(fine) - set(self.answers)
        return (*self.features, *(x for x in self.answers if x in fine)) if wide else fine

    def common(self, other: "Columns") -> tuple[Names, Names]:
        """The features that both have, as each of the two names them."""
        names = [name for name in self.features if not SPLIT.fullmatch(title_words(name))]
        found = ((name, find_column(other.features, name)) for name in names)
        shared = [(name, other.features[at]) for name, at in found if at is not None]
        by_position = not (shared or self.answers) and len(self.features) == len(other.features)
        if by_position or not (self.names and other.names):
            return self.features, other.features
        # Dates or codes that one side holds as text would make every row differ.
        shared = [(one, two) for one, two in shared if self._kind(one) == other._kind(two)]
        return tuple(name for name, _ in shared), tuple(name for _, name in shared)

    def _kind(self, name: str) -> str:
        kind = str(self.first.dtypes.iloc[self.names.index(name)].kind)
        return "f" if kind in "biuf" else kind

    def ids(self) -> dict[str, str]:
        """The columns named like ids. The name makes that "sure", "likely" or "possible"."""
        found = {}
        for name in self.marks:
            words, inner = title_words(name), title_words(name.rpartition(".")[2])
            if name not in self.names and inner != "id":
                words = inner
            if _SURE_ID.fullmatch(words):
                found[name] = "sure"
            elif _PERHAPS_ID.search(words) and not _CATEGORY.search(words):
                likely = words.endswith((" id", "uid")) and not _PLACE.search(words)
                found[name] = "likely" if likely else "possible"
        return found


def title_words(title: str) -> str:
    """A name such as `patientID` or `patient_id` as its words, `patient id`."""
    return " ".join(re.findall(r"[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).lower()))


def _first_rows(table: Table) -> Any:
    """The start of a table. A column that nobody asked for may be unreadable, and is left out."""
    with suppress(InputError):
        return next(table.frames()).iloc[:_HEAD]
    readable = []
    for at in range(len(table.columns)):
        with suppress(InputError):
            next(table.frames([at]))
            readable.append(at)
    return next(table.frames(readable or None)).iloc[:_HEAD]


def _uncoded(rows: Rows) -> Rows:
    """The rows with each categorical column as its values, which is how a text file gives it."""
    if not is_table(rows):
        return rows
    coded = {name: x.categories.dtype for name, x in rows.dtypes.items() if x == "category"}
    types = {name: float if dtype.kind in "biuf" else object for name, dtype in coded.items()}
    return rows.astype(types) if types else rows


def _plain_text(rows: Rows) -> Rows:
    """The rows without the letter case and spacing of their text, which copies often lose."""
    import pandas as pd

    if _is_text(rows):
        rows = pd.DataFrame({0: list(rows)})
    if not is_table(rows):
        return rows
    rows = rows.copy(deep=False)
    for at in (at for at, dtype in enumerate(rows.dtypes) if dtype.kind == "O"):
        codes, texts = rows.iloc[:, at].astype(str).factorize(use_na_sentinel=False)
        plain = texts.str.lower().str.replace(r"[\s.,!?]+(\D|$)", r"\1", regex=True).str.strip()
        rows.isetitem(at, pd.Series(plain.fillna("").to_numpy(object)[codes], rows.index, object))
    return rows


def _is_text(rows: Rows) -> bool:
    """Whether each row is one string."""
    flat = isinstance(rows, list) or getattr(rows, "ndim", 0) == 1
    return flat and isinstance(next(iter(rows), 0), str)


def _is_fine(column: Any) -> bool:
    """Whether a column holds fractions or sentences, which seldom repeat by chance."""
    if column.dtype.kind == "f":
        return _has_fractions(column.to_numpy(float, na_value=0))
    return bool(column.dtype.kind == "O" and _sentences(column.iloc[:100].to_numpy()).mean() > 0.5)


def _has_fractions(values: Array) -> bool:
    return bool((np.floor(values) < values).any())


def _sentences(cells: Array) -> Array:
    found = [isinstance(cell, str) and cell.count(" ") >= 4 for cell in cells.flat]
    return np.array(found, bool).reshape(cells.shape)


class Scan:
    """What one pass over some columns keeps for the tests.

    `hashes` has a hash of each row, without the repeats inside a group. In all else, a group is
    represented by its first row. Evenly spaced rows give `kept` (their hashes), `values` (their
    numeric columns), `codes` (a number for each text in the other columns), `wordy` (whether they
    hold a sentence or a picture) and `labels`. `head` describes the first rows, for
    `neighbour_ratios`. `titles` names the columns of `values`, and then those of `codes`.
    """

    def __init__(self, columns: Columns, names: Names) -> None:
        import pandas as pd

        data, groups = columns.data, columns.groups
        self.name, self.of_answers = data.name, bool(columns.answers)
        self.width = len(names) or sum(math.prod(example_shape(x)) for x in parts(columns.first))
        rows = np.arange(data.n)
        if groups:
            rows = np.sort(np.unique(groups.codes, return_index=True)[1])
        most = min(_MOST_ROWS, _MOST_VALUES // min(self.width, _MOST_COLUMNS))
        spaced = rows[:: math.ceil(len(rows) / (_HEAD if columns.answers else most))]
        wanted = np.union1d(rows[:_HEAD], spaced)
        head, body = np.isin(wanted, rows[:_HEAD]), np.isin(wanted, spaced)

        hashes, pieces, labels, start = [], [], [], 0
        for x, y in columns.chunks(names):
            here = wanted[slice(*np.searchsorted(wanted, [start, start + count(x)]))] - start
            hashes.append(row_hashes(_plain_text(x)))
            pieces.append(_thinned(take(x, here)))
            labels += [] if y is None else [y[here]]
            start += count(x)
        if isinstance(data, Table) and columns.label:
            labels = [data.labels(columns.label)[wanted]]
        frame, every = pd.concat([x for x in pieces if len(x)]), np.concatenate(hashes)
        numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes], bool)
        values = frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan)
        values = np.clip(np.nan_to_num(values), -1e100, 1e100)
        texts = frame.loc[:, ~numeric].astype(str).fillna("").to_numpy(object)
        classes = _classes(labels)

        self.hashes, self.kept = _once_in_each_group(every, groups), every[spaced]
        self.values, self.labels = values[body], None if classes is None else classes[body]
        codes = pd.util.hash_array(texts[body].ravel()) >> 12  # A float holds 52 bits exactly.
        self.codes = codes.astype(float).reshape(texts[body].shape)
        self.wordy = _sentences(texts[body]).any(axis=1) | (frame.shape[1] == 0)
        orders = [pd.factorize(x, sort=sort)[0] for x in texts[head].T for sort in (True, False)]
        first_labels = np.zeros(head.sum(), int) if classes is None else classes[head]
        self.head = values[head], orders, first_labels
        titles = (*frame.columns[numeric], *frame.columns[~numeric]) if names else ()
        self.titles = [tidy(str(title)) for title in titles]

    def cells(self) -> Array:
        """The numeric columns and the codes of the others, side by side."""
        return np.column_stack([self.values, self.codes])

    def without(self, columns: Array) -> "Scan":
        """The evenly spaced rows alone, without these numeric columns."""
        rest = copy.copy(self)
        rest.values = np.delete(self.values, columns, axis=1)
        rest.hashes = rest.kept = row_hashes(rest.cells())
        return rest


def _thinned(rows: Rows) -> Any:
    """Rows in any form as a frame of a few of their columns. Pictures of mixed sizes have none."""
    import pandas as pd

    first = parts(rows)[0]
    if is_numeric(first):
        first = first.reshape(len(first), math.prod(first.shape[1:]))
    elif not is_table(first) and not is_sparse(first):
        return pd.DataFrame({0: list(first)} if _is_text(first) else None, range(len(first)))
    chosen = np.sort(np.random.default_rng(0).permutation(first.shape[1])[:_MOST_COLUMNS])
    if is_table(first):
        return first.iloc[:, chosen]
    return pd.DataFrame(first[:, chosen].toarray() if is_sparse(first) else first[:, chosen])


def _classes(labels: list[Array]) -> Array | None:
    """A number for each row's class, unless there are no labels or they are measurements."""
    import pandas as pd

    if not labels:
        return None
    cells = np.concatenate(labels)
    if cells.dtype.kind == "f" and _has_fractions(cells):
        return None
    return np.asarray(pd.factorize(cells, sort=True, use_na_sentinel=False)[0])


def _once_in_each_group(hashes: Array, groups: Membership | None) -> Array:
    if groups is None:
        return hashes
    order = np.lexsort((hashes, groups.codes))
    hashes, codes = hashes[order], groups.codes[order]
    return np.asarray(hashes[np.append(True, (np.diff(hashes) != 0) | (np.diff(codes) != 0))])

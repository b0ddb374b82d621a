"""One pass over rows in any form, which keeps what the checks on rows need."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from genbound._base.errors import InputError
from genbound._base.text import tidy
from genbound._data.digests import row_hashes
from genbound._data.groups import Membership
from genbound._data.labels import Array
from genbound._data.rows import Rows, Sample, count, is_numeric, is_sparse, is_table, parts, take
from genbound._data.tables import Table, find_column

Data = Sample | Table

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


@dataclass(frozen=True)
class Columns:
    """Data, with the role of each column if it has columns."""

    data: Data
    first: Rows
    names: tuple[str, ...]
    features: tuple[str, ...]
    label: str | None
    answers: tuple[str, ...]

    @classmethod
    def of(cls, data: Data, label: str | None, answers: Sequence[str]) -> "Columns":
        if isinstance(data, Table):
            first = _first_rows(data)
            names = tuple(tidy(str(x)) for x in first.columns)
            found = [find_column(names, x) for x in (label or "label", *answers)]
            label, *named = (None if at is None else names[at] for at in found)
            answers = [name for name in named if name]
            apart = {label, *answers, *(data.columns[at] for at in data.row_numbers(label))}
            apart |= {name for at, name in enumerate(names) if _is_nested(first.iloc[:, at])}
        else:
            first, label = data.first, data.label
            names = tuple(tidy(str(x)) for x in first.columns) if is_table(first) else ()
            apart = {*data.row_numbers, *data.aside}
        features = [x for x in names if x not in apart]
        without_ids = [x for x in features if not _SURE_ID.fullmatch(title_words(x))]
        features = without_ids if without_ids or answers else features
        return cls(data, _uncoded(first), names, tuple(features), label, tuple(answers))

    def chunks(self, names: Sequence[str] | None) -> Iterator[tuple[Rows, Array | None]]:
        if isinstance(self.data, Table):
            frames = self.data.frames([self.data.columns.index(name) for name in names or ()])
            return ((_uncoded(frame), None) for frame in frames)
        positions = [self.names.index(name) for name in names or ()]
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
            if not _is_nested(column):
                found.append(tidy(str(title)))
            elif table and isinstance(cell := column.iloc[0], dict):
                found += [f"{title}.{key}" for key, x in cell.items() if isinstance(x, str | int)]
        return tuple(dict.fromkeys(x for x in found if x not in (self.label, *self.answers)))

    @property
    def table(self) -> Table | None:
        """The table that the rows were read from, if any."""
        return self.data if isinstance(self.data, Table) else self.data.table

    def cells(self, name: str) -> Array:
        """One whole column, or one level of the index."""
        table = self.table
        if table is not None and table.find(name) is not None:
            return table.labels(name)
        if name in self.names:
            return np.concatenate([x.iloc[:, 0].to_numpy() for x, _ in self.chunks([name])])
        frames = table.frames([0]) if table else (x for x, _ in self.chunks(None))
        return np.concatenate([x.index.get_level_values(name).to_numpy() for x in frames])

    def outcomes(self) -> list[Array]:
        """A number for each row's label and, in a table of predictions, for each of its answers."""
        if isinstance(self.data, Table):
            columns = [self.cells(name) for name in (self.label, *self.answers) if name]
        else:
            known = self.data.known
            columns = [known] if known is not None and self.data.all_known else []
        return [codes for cells in columns if (codes := _classes([cells])) is not None]

    def telling(self) -> Sequence[str] | None:
        """The columns that tell rows apart. `None` stands for whole rows that have no columns."""
        if not self.answers:
            return self.features if self.names else None
        # Beside predictions there may be only a few categories, which repeat by design.
        column = {name: self.first.iloc[:, at] for at, name in enumerate(self.names)}
        fine = [x for x in (*self.features, *self.answers) if _is_fine(column[x])]
        wide = len(self.features) > 5 or set(fine) - set(self.answers)
        return (*self.features, *(x for x in self.answers if x in fine)) if wide else fine

    def common(self, other: "Columns") -> tuple[Sequence[str] | None, Sequence[str] | None]:
        """The features that both have, as each of the two names them."""
        if not (self.names and other.names):
            return self.features if self.names else None, other.features if other.names else None
        names = [name for name in self.features if not SPLIT.fullmatch(title_words(name))]
        pairs = [(name, find_column(other.features, name)) for name in names]
        shared = [(name, other.features[at]) for name, at in pairs if at is not None]
        # Dates or codes that one side holds as text would make every row differ.
        shared = [(one, two) for one, two in shared if self._kind(one) == other._kind(two)]
        if (
            not any(at is not None for _, at in pairs)
            and not self.answers
            and len(self.features) == len(other.features)
        ):
            return self.features, other.features
        return [name for name, _ in shared], [name for _, name in shared]

    def _kind(self, name: str) -> str:
        kind = str(self.first.dtypes.iloc[self.names.index(name)].kind)
        return "f" if kind in "biuf" else kind

    def ids(self) -> dict[str, Literal["sure", "likely", "possible"]]:
        """The columns that are named like ids, and how strongly each name suggests it."""
        found: dict[str, Literal["sure", "likely", "possible"]] = {}
        for name in self.marks:
            words = title_words(name)
            if name not in self.names and title_words(name.rpartition(".")[2]) != "id":
                words = title_words(name.rpartition(".")[2])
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
    return next(table.frames(readable)).iloc[:_HEAD]


def _uncoded(rows: Rows) -> Rows:
    """The rows with each categorical column as its values, which is how a text file gives it."""
    if not is_table(rows):
        return rows
    coded = {name: x.categories.dtype for name, x in rows.dtypes.items() if x == "category"}
    return (
        rows.astype({name: float if x.kind in "biuf" else object for name, x in coded.items()})
        if coded
        else rows
    )


def _plain_text(rows: Rows) -> Rows:
    """The rows without the letter case and spacing of their text, which copies often lose."""
    import pandas as pd

    if (isinstance(rows, list | np.ndarray) or hasattr(rows, "str")) and isinstance(
        next(iter(rows), 0), str
    ):
        rows = pd.DataFrame({0: list(rows)})
    if not is_table(rows):
        return rows
    rows = rows.copy(deep=False)
    for at in (at for at, dtype in enumerate(rows.dtypes) if dtype.kind == "O"):
        codes, texts = rows.iloc[:, at].astype(str).factorize(use_na_sentinel=False)
        plain = texts.str.lower().str.replace(r"[\s.,!?]+(\D|$)", r"\1", regex=True).str.strip()
        rows.isetitem(at, pd.Series(plain.fillna("").to_numpy(object)[codes], rows.index, object))
    return rows


def _is_nested(column: Any) -> bool:
    nested = (list, tuple, dict, np.ndarray)
    return column.dtype == object and any(isinstance(cell, nested) for cell in column)


def _is_fine(column: Any) -> bool:
    """Whether a column holds fractions or sentences, which seldom repeat by chance."""
    if column.dtype.kind == "f":
        return _has_fractions(column.to_numpy(float, na_value=0))
    return bool(column.dtype.kind == "O" and _sentences(column.iloc[:100].tolist()).mean() > 0.5)


def _has_fractions(values: Array) -> bool:
    return bool((np.floor(values) < values).any())


def _sentences(cells: Sequence[Any]) -> Array:
    return np.array([isinstance(x, str) and x.count(" ") >= 4 for x in cells], bool)


@dataclass(frozen=True)
class Scan:
    """What one pass keeps: a hash of each row, and some of the rows and columns as numbers.

    A group is represented by its first row in all but `hashes`.
    """

    name: str
    width: int
    of_answers: bool
    hashes: Array
    """Without the repeats inside a group."""
    kept: Array
    """The hashes of the rows in `values`, which are evenly spaced."""
    values: Array
    codes: Array
    """The columns of text, with a number for each text."""
    wordy: Array
    """The rows that hold a sentence or a picture."""
    labels: Array | None
    head: tuple[Array, Array, Array]
    """The values, the columns of text in their sorted order, and the labels of the first rows."""
    titles: tuple[str, ...]
    text_titles: tuple[str, ...]

    @classmethod
    def of(
        cls, columns: Columns, names: Sequence[str] | None, groups: Membership | None
    ) -> "Scan | None":
        import pandas as pd

        if names is not None and not names:
            return None
        data = columns.data
        rows = np.arange(data.n)
        if groups:
            rows = np.sort(np.unique(groups.codes, return_index=True)[1])
        width = len(names) if names else sum(map(_width, parts(columns.first)))
        most = (
            _HEAD if columns.answers else min(_MOST_ROWS, _MOST_VALUES // min(width, _MOST_COLUMNS))
        )
        spaced = rows[:: math.ceil(len(rows) / most)]
        wanted = np.union1d(rows[:_HEAD], spaced)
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
        texts = [
            cells.astype(str).fillna("").to_numpy(object)
            for _, cells in frame.loc[:, ~numeric].items()
        ]
        classes = _classes(labels)
        head, body = np.isin(wanted, rows[:_HEAD]), np.isin(wanted, spaced)
        orders = [pd.factorize(x[head], sort=sort)[0] for x in texts for sort in (True, False)]
        wordy = np.full(len(wanted), frame.shape[1] == 0)
        for cells in texts:
            wordy |= _sentences(cells.tolist())
        titles = np.array([tidy(str(x)) for x in frame.columns] if names else [], object)
        return cls(
            name=data.name,
            width=width,
            of_answers=bool(columns.answers),
            hashes=_once_in_each_group(every, groups),
            kept=every[spaced],
            values=values[body],
            codes=_matrix([pd.util.hash_array(x[body]) >> 12 for x in texts], len(spaced)),
            wordy=wordy[body],
            labels=None if classes is None else classes[body],
            head=(
                values[head],
                _matrix(orders, int(head.sum())),
                np.zeros(head.sum(), int) if classes is None else classes[head],
            ),
            titles=tuple(titles[numeric]) if names else (),
            text_titles=tuple(titles[~numeric]) if names else (),
        )


def _width(rows: Rows) -> int:
    return math.prod(getattr(rows, "shape", (0,))[1:])


def _matrix(columns: list[Array], rows: int) -> Array:
    return np.array(columns, float).reshape(len(columns), rows).T


def _thinned(rows: Rows) -> Any:
    """Rows in any form as a frame of a few of their columns. Pictures of mixed sizes have none."""
    import pandas as pd

    first = parts(rows)[0]
    if is_numeric(first):
        first = first.reshape(len(first), _width(first))
    elif not is_table(first) and not is_sparse(first):
        texts = len(first) and isinstance(next(iter(first)), str)
        return pd.DataFrame({0: list(first)} if texts else None, range(len(first)))
    width = first.shape[1]
    chosen = np.sort(np.random.default_rng(0).permutation(width)[:_MOST_COLUMNS])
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

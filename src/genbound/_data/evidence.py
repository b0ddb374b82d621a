"""Evidence that rows are not independent draws. docs/codes.md describes each kind.

`Columns` gives each column its role, and a `Scan` keeps what the statistical tests need of one
pass over the rows. The tests look for mistakes and prove nothing. They ask for an effect that is
significant and mostly also large, so honest data trips them far less than once in a thousand runs.
"""

import copy
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from genbound._base.errors import InputError
from genbound._base.text import tidy
from genbound._data.digests import row_hashes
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
from genbound._data.sample import Membership
from genbound._data.tables import Table, find_column, is_nested
from genbound.theory._binomial import binomial_upper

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

PERSON = re.compile(rf"{_ENTITY} ?(name|e ?mail)|e ?mail( address)?")
_QUESTION = re.compile(r"(question|prompt|problem|query|instruction|input)( text| raw)?")

_FALSE_ALARM = 1e-5
_LAG = 20
_NEIGHBOURS, _QUERIES = 30, 400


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
            label = find_column(names, label or "label")
            answers = [name for x in answers if (name := find_column(names, x))]
            apart = {label, *answers, *data.row_numbers(label)}
            apart |= {name for at, name in enumerate(names) if is_nested(first.iloc[:, at])}
        else:
            label, apart = data.label, {*data.row_numbers, *data.aside}
        self.label, self.answers = label, tuple(answers)
        features = tuple(x for x in names if x not in apart)
        without_ids = tuple(x for x in features if not _SURE_ID.fullmatch(title_words(x)))
        self.features = without_ids if without_ids or answers else features
        self._scans: dict[Names, Scan] = {}

    def scan(self, names: Names) -> "Scan | None":
        """The scan of these columns, if there are any. Data without columns is scanned whole."""
        if names not in self._scans and (names or not is_table(self.first)):
            self._scans[names] = Scan(self, names)
        return self._scans.get(names)

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[Rows, Array | None]]:
        """One pass over these columns, or over whole rows if no column is named."""
        if isinstance(self.data, Table):
            return ((_uncoded(frame), None) for frame in self.data.frames(names))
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
        frames = table.frames(table.columns[:1]) if table else (x for x, _ in self.chunks(()))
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
        fine = tuple(x for x in (*self.features, *self.answers) if _seldom_repeats(column[x]))
        wide = len(self.features) > 5 or set(fine) - set(self.answers)
        return (*self.features, *(x for x in self.answers if x in fine)) if wide else fine

    def common(self, other: "Columns") -> tuple[Names, Names]:
        """The features that both have, as each of the two names them."""
        names = [name for name in self.features if not SPLIT.fullmatch(title_words(name))]
        shared = [(one, two) for one in names if (two := find_column(other.features, one))]
        by_position = not (shared or self.answers) and len(self.features) == len(other.features)
        if by_position or not (self.names and other.names):
            return self.features, other.features
        # Dates or codes that one side holds as text would make every row differ.
        shared = [(one, two) for one, two in shared if self._kind(one) == other._kind(two)]
        return tuple(name for name, _ in shared), tuple(name for _, name in shared)

    def _kind(self, name: str) -> str:
        kind = str(self.first.dtypes.iloc[self.names.index(name)].kind)
        return "f" if kind in "biuf" else kind

    @cached_property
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

    def questions(self) -> dict[str, "pd.Series[Any]"]:
        """The columns of a log that are named like its question, with each cell as text."""
        found: dict[str, pd.Series[Any]] = {}
        if not isinstance(self.data, Table):
            return found
        for name in dict.fromkeys((*self.marks, *self.names)):
            titles = (title_words(x) for x in (name, name.rpartition(".")[2]))
            if name not in (self.label, *self.answers) and any(map(_QUESTION.fullmatch, titles)):
                with suppress(InputError):  # A column that nobody asked for may be unreadable.
                    found[name] = as_text(self.data.column(name))
        # Under a name such as `problem`, words or numbers alone are a category.
        asked = any(re.search("question|prompt", name, re.IGNORECASE) for name in found)
        return found if asked or any(map(_is_wordy, found.values())) else {}


def as_text(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """Cells of any type as text, which can be counted. Blank ones are missing."""
    if cells.dtype != object:
        return cells
    if pd.api.types.infer_dtype(cells) != "string":  # Going cell by cell is slow.
        cells = cells.map(
            lambda x: str(x.tolist() if hasattr(x, "tolist") else x), na_action="ignore"
        )
    return cells.where(cells != "").astype("string")


def _is_wordy(cells: "pd.Series[Any]") -> bool:
    return bool(_sentences(cells.iloc[:100].to_numpy(object)).mean() > 0.5)


def title_words(title: str) -> str:
    """A name such as `patientID` or `patient_id` as its words, `patient id`."""
    return " ".join(re.findall(r"[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).lower()))


def _first_rows(table: Table) -> Any:
    """The start of a table. A column that nobody asked for may be unreadable, and is left out."""
    with suppress(InputError):
        return next(table.frames()).iloc[:_HEAD]
    readable = []
    for name in table.columns:
        with suppress(InputError):
            next(table.frames([name]))
            readable.append(name)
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


def _seldom_repeats(column: Any) -> bool:
    """Whether a column holds fractions or sentences, which seldom repeat by chance."""
    if column.dtype.kind == "f":
        return bool(_has_fractions(column.to_numpy(float, na_value=0)))
    return column.dtype.kind == "O" and _is_wordy(column)


def _has_fractions(values: Array) -> Any:
    """For each column, whether any of its values is not a whole number."""
    return (np.floor(values) < values).any(axis=0)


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


def _rarer_than(events: Array, chance: float) -> bool:
    """Whether significantly fewer of these independent events happened than `chance` would give."""
    n = len(events)
    return bool(n and binomial_upper(int(events.sum()), n, _FALSE_ALARM) < chance)


def common_multiplicity(hashes: Array) -> bool:
    """Whether, for some j, more rows occur exactly j times than chance explains.

    Let f(j) values occur j times. For independent draws from any distribution, the means obey
    f(j)² ≤ f(j − 1) f(j + 1) (j + 1)/j, nearly. Each count is allowed four standard deviations.
    """
    roots = np.sqrt(np.bincount(np.unique(hashes, return_counts=True)[1], minlength=3))
    times = np.arange(2, len(roots))
    allowed = np.sqrt((times + 1) / times) * (roots[1:-1] + 2) * (np.append(roots[3:], 0) + 2)
    return bool((np.maximum(roots[2:] - 2, 0) ** 2 > allowed).any())


def too_mixed(train: Array, held_out: Array) -> bool:
    """Whether more rows occur on both sides than a random split of all the rows would leave."""
    both = np.concatenate([held_out, train])
    _, places, counts = np.unique(both, return_inverse=True, return_counts=True)
    held = np.bincount(places[: len(held_out)], minlength=len(counts))
    share = len(held_out) / len(both)
    chances = 1 - share**counts - (1 - share) ** counts
    telling = (counts > 1) & (chances < 0.95)
    apart = (held == 0) | (held == counts)
    return bool(telling.any()) and _rarer_than(apart[telling], 1 - chances[telling].mean())


def same_sequence(train: Array, held_out: Array) -> bool:
    """Whether the held-out rows are the start or the end of the training rows, in their order."""
    n = len(held_out)
    runs = np.flatnonzero(held_out[1:] != held_out[:-1])
    # Sorted rows, and rows that take turns, are in the same order by design.
    irregular = len(runs) >= 30 and len(np.unique(np.diff(runs))) > 2
    distinct = len(np.unique(held_out))
    ends = train[:n], train[-n:]
    return irregular and len(runs) > 2 * distinct and any(np.array_equal(x, held_out) for x in ends)


def repetitions(columns: list[Any]) -> int:
    """How many times one irregular run of rows makes up these series, as in an appended file."""
    n = len(columns[0])

    def repeat(period: int, rows: int) -> bool:
        return all(x.array[period : period + rows].equals(x.array[:rows]) for x in columns)

    for times in (k for k in range(20, 1, -1) if n % k == 0):
        period = n // times
        if repeat(period, min(100, period)) and repeat(period, n - period):
            # Rows that follow a pattern repeat by design, and they compress to almost nothing.
            starts = (x.iloc[: min(period, 2000)].astype(str).factorize()[0] for x in columns)
            block = np.column_stack(list(starts)).astype(np.uint8)
            return times if len(zlib.compress(block.tobytes(), 9)) > 70 + block.size / 50 else 1
    return 1


def too_detailed(values: Array, hashes: Array) -> Array:
    """The rows whose values are too particular for two independent draws to agree on them all."""
    _, first, places = np.unique(hashes, return_index=True, return_inverse=True)
    surprise, measured = np.zeros(len(first)), np.zeros(len(first), int)
    for column in values[first].T:
        _, at, counts = np.unique(column, return_inverse=True, return_counts=True)
        surprise += np.log(len(first) / counts[at])
        measured += (counts[at] == 1) & (column % 1 > 0)
    # Columns depend on each other, so the surprise must far exceed that of one unique value.
    return np.asarray((measured >= 2) | (surprise > 3 * math.log(len(first)) + 20))[places]


def neighbour_ratios(values: Array, keys: list[Array], labels: Array) -> tuple[Array, float]:
    """How much each column varies between neighbours, over how much it does at a distance.

    Independent rows give about 1, and a ratio below the returned limit is evidence against them.
    Sorting must not count, so the columns that a sort explains get NaN, second differences remove
    a trend, and only rows of one class are compared. `keys` holds further columns to sort by.
    """
    live = ~_sorted_by(np.column_stack([values, *keys]), labels)[: values.shape[1]]
    changed = np.append(True, (np.diff(values, axis=0) != 0).any(axis=1))
    order = np.flatnonzero(changed)[np.argsort(labels[changed], kind="stable")]
    values, labels = values[order], labels[order]
    centres = _LAG + np.flatnonzero(labels[: -2 * _LAG] == labels[2 * _LAG :])
    ratios = np.full(values.shape[1], np.nan)
    for at in np.flatnonzero(live) if len(centres) >= 50 else ():
        _, places, counts = np.unique(values[:, at], return_inverse=True, return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2)[places]
        near, far = (
            np.abs(ranks[centres - lag] - 2 * ranks[centres] + ranks[centres + lag])
            for lag in (1, _LAG)
        )
        if np.count_nonzero(far) >= len(centres) / 4 and not _regular(values[:, at]):
            ratios[at] = near.sum() / far.sum()
    return ratios, 0.68 - 3 / math.sqrt(max(1, len(centres)))


def sorted_by_class(rows: Array, train: Array, labels: Array) -> bool:
    """Whether unlabelled neighbours are no more alike than training rows of one class are."""
    spread = np.where(np.ptp(train, axis=0) > 0, train.std(axis=0), np.inf)
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    near, within = (
        np.linalg.norm(np.diff(x, axis=0) / spread, axis=1) for x in (rows, train[order])
    )
    within = within[np.diff(labels[order]) == 0]
    return bool(len(within) and np.median(near) > 0.6 * np.median(within))


def _sorted_by(columns: Array, labels: Array) -> Array:
    """The columns that the rows are sorted by, with or without the label, and those they fix."""
    steps = np.sign(np.diff(np.column_stack([columns, labels]), axis=0))
    explained, tied = np.zeros(steps.shape[1], bool), np.ones(len(steps), bool)
    while tied.sum() > len(steps) / 20:
        # A key that is not among the columns makes the later ones start again now and then.
        up, down = (steps[tied] > 0).sum(axis=0), (steps[tied] < 0).sum(axis=0)
        monotone = np.minimum(up, down) <= 2 + np.maximum(up, down) / 2
        if not (new := monotone & ~explained).any():
            break
        # The coarsest key comes first, since a finer one would leave no ties to judge it by.
        new &= up + down == (up + down)[new].min()
        explained |= new
        tied &= (steps[:, new] == 0).all(axis=1)
    return explained[:-1]


def _regular(column: Array) -> bool:
    """Whether a column is a counter, is sorted in blocks, or is a smooth function of the order."""
    steps = np.diff(column)
    steps = steps[steps != 0]
    turns = np.count_nonzero(np.diff(np.sign(steps)))
    commonest = np.unique(steps, return_counts=True)[1].max(initial=0)
    # Within blocks, a sorted column takes many small steps one way and a few large ones back.
    one_way = abs(np.sign(steps).sum()) > 3 * math.sqrt(len(steps))
    return bool(one_way or turns < max(20, len(steps) / 20) or commonest > 0.6 * len(steps))


def nearly_copied(rows: Array, others: Array | None, class_sizes: Array) -> bool:
    """Whether many rows are rounded, noisy or interpolated copies of others.

    Without `others`, the rows are compared with each other. `class_sizes` tells for each row how
    many of the searched rows are of its class.
    """
    searched = rows if others is None else others
    if len(searched) < 100 or not (varied := np.ptp(searched, axis=0) > 0).any():
        return False
    # Flags and categories put rows in cells that are far apart, so gaps count only in measurements.
    some = searched[:: max(1, len(searched) // 1000)]
    counts = (np.unique(column, return_counts=True)[1] for column in some.T)
    measured = np.array([len(x) > len(some) / 2 and x.max() < len(some) / 20 for x in counts])
    solid = measured.sum() >= 3 and np.linalg.eigvalsh(np.corrcoef(some[:, measured].T))[-3] > 1e-3
    if not solid and not any(_has_fractions(x).any() for x in (some, rows[:1000])):
        return False  # Whole numbers, such as pixels, cannot have been rounded.
    varied = measured if solid else varied
    centre, spread = searched[:, varied].mean(0), searched[:, varied].std(0)
    asked = slice(None, None, math.ceil(len(rows) / _QUERIES))
    queries, searched = ((x[:, varied] - centre) / spread for x in (rows[asked], searched))
    if len(np.unique(searched @ np.sqrt(np.arange(2, 2 + len(centre))))) < 0.98 * len(searched):
        return False  # On a coarse grid, rows are equal by chance and all others are far.
    most, itself = min(_NEIGHBOURS, len(searched) // 20), int(others is None)
    squares = (queries**2).sum(1)[:, None] - 2 * queries @ searched.T + (searched**2).sum(1)
    near = np.argpartition(squares, most + 1, axis=1)[:, : most + 2]
    near = np.take_along_axis(near, np.take_along_axis(squares, near, 1).argsort(axis=1), 1)
    offsets = searched[near[:, itself : most + 1 + itself]] - queries[:, None]
    distances = np.maximum(np.linalg.norm(offsets, axis=2), 1e-9)
    jumps = distances[:, 1:] / distances[:, :-1]
    # For a smooth density, a tenfold jump has a chance of at most 1/9, which one dimension reaches.
    # In many dimensions the further rows are all about equally far, and a smaller jump is as rare.
    gaps = (jumps > 10) | ((jumps > 2.5) & (distances[:, -1:] < 1.5 * distances[:, 1:]))
    # A small class that lies far from the others is no copy.
    gaps &= 5 * np.arange(2, most + 2) <= class_sizes[asked, None]
    rounded = (jumps[:, 0] > 1000) & (distances[:, 0] > 1e-9)
    signs = [(rounded, 0.003)]
    if solid:
        signs += [(gaps.any(axis=1), 0.15), (_in_line(offsets[:, :12]), 0.01)]
    return any(_rarer_than(~seen, 1 - honest) for seen, honest in signs)


def _in_line(offsets: Array) -> Array:
    """The rows that lie exactly on a line with two of their neighbours, as SMOTE puts them."""
    units = offsets / np.maximum(np.linalg.norm(offsets, axis=2, keepdims=True), 1e-300)
    pairs = np.triu_indices(offsets.shape[1], 1)
    cosines = np.abs(units @ units.transpose(0, 2, 1))[:, *pairs]
    # Two neighbours that are equal, or columns that all follow one quantity, are in line too.
    cosines[np.abs(offsets[:, pairs[0]] - offsets[:, pairs[1]]).max(axis=2) < 1e-9] = 0
    return np.asarray((cosines.max(axis=1) > 1 - 1e-9) & (np.median(cosines, axis=1) < 0.7))


def clustered(codes: Array, outcomes: Array) -> bool:
    """Whether rows with the same code nearly always agree on their outcome, unlike others."""
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))  # They may be sorted.
    codes, outcomes = codes[order], outcomes[order]
    pairs = np.flatnonzero(codes[:-1:2] == codes[1::2]) * 2
    shares = np.bincount(outcomes) / len(outcomes)
    return _rarer_than(outcomes[pairs] != outcomes[pairs + 1], 0.25 * (1 - float(shares @ shares)))


def in_runs(labels: Array) -> bool:
    """Whether successive labels are equal significantly more often than shuffled ones would be."""
    shares = np.bincount(labels) / len(labels)
    return _rarer_than(np.diff(labels) != 0, 1 - float(shares @ shares))


def overlapping_windows(values: Array) -> bool:
    """Whether many rows are another row shifted by one column, as a sliding window gives them."""
    if values.shape[1] < 4 or not _has_fractions(values).all():
        return False
    starts, ends = (row_hashes(np.ascontiguousarray(x)) for x in (values[:, :-1], values[:, 1:]))
    shifted = np.unique(ends[np.isin(ends, starts) & (ends != starts)])
    return len(np.unique(starts)) > 0.98 * len(values) and len(shifted) > 10 + len(values) / 10


def holds_label(values: Array, labels: Array | None) -> bool:
    """Whether one of several measured columns takes one value for each class, and no other."""
    if labels is None or len(labels) < 100 or not 0 < labels.max() < len(labels) / 5:
        return False
    by_class = np.zeros((labels.max() + 1, values.shape[1]))
    by_class[labels] = values
    same = (by_class[labels] == values).all(axis=0) & (np.ptp(values, axis=0) > 0)
    return bool(same.sum() == 1 and _has_fractions(values).sum() >= 3)


def shifted_columns(rows: Array, others: Array) -> Array:
    """The columns whose two distributions differ by far, by the Kolmogorov–Smirnov statistic."""
    scale = math.sqrt(math.log(4 * rows.shape[1] / _FALSE_ALARM) / 2)
    limit = 0.08 + scale * math.sqrt(1 / len(rows) + 1 / len(others))
    shifted = []
    for one, other in zip(np.sort(rows, axis=0).T, np.sort(others, axis=0).T, strict=True):
        # A value that was rounded when it was saved has not moved.
        slack = 1e-3 * float(np.subtract(*np.quantile(other, [0.99, 0.01])))
        ahead = (
            np.arange(1, len(a) + 1) / len(a) - np.searchsorted(b, a + slack, "right") / len(b)
            for a, b in ((one, other), (other, one))
        )
        shifted.append(max(x.max() for x in ahead) > limit)
    return np.flatnonzero(shifted)

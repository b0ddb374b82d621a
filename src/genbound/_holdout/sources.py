"""The held-out rows, and the columns that belong to them: in the data, in a second file or given.

`where` picks the rows once, here, so everything else sees only those.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from genbound._base.errors import InputError, argument
from genbound._base.options import Options, listed
from genbound._base.text import listing, quote
from genbound._data.digests import of_model, of_rows
from genbound._data.labels import MAX_CLASSES, Array, check_spellings, label_text, positions
from genbound._data.rows import is_frame, take, to_array
from genbound._data.sample import Membership, Sample, check_order, open_sample, table_of
from genbound._data.tables import FrameTable, Table
from genbound._holdout.draw import PLACE, TO_LABEL, unescaped
from genbound._holdout.gate import Call
from genbound._holdout.result import Holdout

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".gz", ".eval")
_TRAINING = ("train", "training")
_TABLES_WITH_IDS = (*_TABLES, ".json", ".txt")  # Boosters are saved in these two as well.
_FRACTION = re.compile(r"-?\d*[.,]\d+([eE][+-]?\d+)?|-?\d[eE]-\d+")


@dataclass(frozen=True, eq=False)
class Column:
    """A cell for each held-out row. `title` is what the result calls it."""

    table: Table
    name: str
    title: str
    copy_of: str | None = None
    """The column of the data that an array was taken from, if it is named and filled alike."""

    def refuse(self, rows: Array, problem: str) -> InputError:
        """An error about the first of the marked rows."""
        place = self.table.place(int(rows.argmax()))
        return InputError(f"{self.table.name}, {place}: {quote(self.name)} {problem}")

    def refuse_blanks(self, blank: Array) -> InputError:
        """An error about the first blank cell."""
        why = "rows that are left out for that are no longer a fair sample."
        return self.refuse(blank, f"is missing. Fill it in: {why}")

    def numbers(self, *, blanks: bool = False) -> tuple[Array, Array | None]:
        """The cells as numbers in their own precision, and the filled rows, unless all are."""
        values, cells = self.table.numbers(self.name), self.table.column(self.name)
        if (blank := np.isnan(values)).any():
            if not blanks or blank.all():
                raise self.refuse_blanks(blank)
            return np.where(blank, values[~blank][0], values), ~blank
        if cells.dtype.kind in "bi":
            return cells.to_numpy(np.int64), None
        return cells.to_numpy() if cells.dtype == np.float32 else values, None

    def measurements(self) -> tuple[Array, Array | None]:
        """The cells as a regressor's labels, and the rows that have one, unless all do."""
        truth, labelled = self.numbers(blanks=True)
        if (infinite := np.isinf(truth)).any():
            raise self.refuse(infinite, "must be a finite number.")
        return truth, labelled

    @cached_property
    def _distinct(self) -> Membership:
        return Membership.of(self.name, self.table.labels(self.name))

    def texts(self, listed: Collection[str] = (), *, blanks: bool = False) -> Membership:
        """The cells as classes. Fractions are no classes unless they are `listed`."""
        found = self._distinct
        fractions = set(filter(_FRACTION.fullmatch, found.values))
        measured = fractions - set(listed) and 4 * len(fractions) > len(found.values)
        if measured or len(found.values) > MAX_CLASSES:
            raise InputError(
                f"{self.table.name}: {quote(self.name)} holds measurements, not classes. For "
                f"scores, use {argument('score')} and {argument('threshold')}; for a regressor, "
                f"the metric within[T]. If they are classes, list them with {argument('classes')}."
            )
        if not blanks and found.filled is not None:
            raise self.refuse_blanks(~found.filled)
        return found

    def truth(self, classes: tuple[str, ...]) -> Array:
        """Each row's class, where the column holds labels. A blank row gets the first."""
        labels, places = self.texts(classes, blanks=True), positions(classes)
        if unknown := [label for label in labels.names if label not in places]:
            raise InputError(
                f"{self.table.name} has the labels {listing(unknown)}, but the classes are "
                f"{listing(classes)}. List them all with {argument('classes')}."
            )
        return labels.mapped(places, 0)


class HeldOut:
    """The held-out data of a call, opened once."""

    def __init__(self, call: Call) -> None:
        self.call, self.ids = call, listed(call.id)
        self.options = cast(Options, {name: vars(call)[name] for name in Options.__annotations__})
        table = table_of(call.data, self.options, name="the held-out data")
        self.whole = table and unescaped(table)
        drawn = table.columns if table and PLACE in table.columns else ()
        self.draw_columns = [name for name in (TO_LABEL, PLACE) if name in drawn]
        """The columns that `plan` added."""
        self.where = _conditions(call.where)
        self.kept = _matching(self._table("where"), self.where) if self.where else None
        self.table = self.whole if self.kept is None else self._table("where").take(self.kept)
        self.aside: list[str] = []
        """The columns that have another use than as labels or features."""
        self.label: str | None = None
        """The column of the labels or values, once it is known."""
        self.joined = False
        for keyword, names in {"where": self.where, "id": self.ids}.items():
            for name in names:
                self.named(keyword, name)

    @cached_property
    def arrays(self) -> Sample:
        """Data that is no table."""
        return open_sample(self.call.data, self.options, name="the held-out data")

    @property
    def n(self) -> int:
        """The number of rows."""
        return (self.table or self.arrays).n

    def training(self, train: Any, inputs: Sequence[str] | None, labelled: bool) -> Sample:
        """Training data, read as the held-out data is. `inputs` are the columns of the model."""
        reading: Options = {**self.options, "label": self.label}
        name = "the training data"
        return open_sample(train, reading, name=name, labelled=labelled, inputs=inputs, main=False)

    def training_rows(self) -> Table | None:
        """The rows that `where` left out and that its column marks as training rows."""
        for name, value in self.where.items():
            table = self._table("where")
            split = Membership.of(name, table.labels(name))
            marks = [text for text in split.values if text.casefold() in _TRAINING]
            if marks and value.casefold() not in _TRAINING:
                return table.take(np.flatnonzero(split.has(*marks)))
        return None

    def extends(self, earlier: Holdout, labels: int) -> bool:
        """Whether an earlier record is of the same model, on fewer of the same rows or labels."""
        call, record = self.call, earlier.record
        if record is None or "holdout" not in record.inputs:
            return False
        given = vars(call)[call.source]
        if call.source == "model":
            same = record.inputs.get("model") == of_model(given)
        else:
            named_alike = isinstance(given, str) and record.options.get(call.source) == given
            same = named_alike or call.source in record.inputs
        if same and earlier.labelled is not None and earlier.n == self.n:
            return earlier.labelled < labels
        n, total = earlier.rows_read or earlier.n, (self.whole or self.arrays).n
        ends = (of_rows(self._chunks(start, start + n)) for start in (0, total - n))
        return same and 0 < n < total and record.inputs["holdout"] in ends

    def _chunks(self, low: int, high: int) -> Iterator[Any]:
        """The rows from `low` up to `high`, as a record hashes them."""
        if self.whole is not None:
            yield from self.whole.take(np.arange(low, high)).frames(self.whole.columns)
            return
        for start, x, y in self.arrays.chunks():
            if y is not None and low - len(y) < start < high:
                rows = slice(max(low - start, 0), high - start)
                yield take(x, rows), y[rows]

    def named(self, keyword: str, name: str) -> Column:
        """A column of the data itself, which is then set aside."""
        table = self.table or self._table(keyword)
        self.aside.append(name := table.named(name))
        return Column(table, name, f"the column {name}")

    def labels(self, inputs: Sequence[str] | None = None) -> Column:
        """The labels. `inputs` are the columns that a model names."""
        if self.table is None:
            y = np.concatenate([y for _, _, y in self.arrays.chunks() if y is not None])
            return _alone(y, self.arrays.label or "label", self.arrays.name)
        label, skip = self.options.get("label") or self.label, [*self.aside, *self.draw_columns]
        self.label = self.table.label_column(label, skip, inputs)
        return Column(self.table, self.label, f"the column {self.label}")

    def aligned(self, keyword: str, given: Any) -> Array:
        """The values that the user gave for each row, on the rows that were picked."""
        check_order(keyword, given, self.call.data)
        cells, n = to_array(given, argument(keyword)), (self.whole or self.arrays).n
        if cells.shape[:1] != (n,) or cells.ndim > 2:
            raise InputError(
                f"{argument(keyword)} takes a column's name, or an array with one value for each "
                f"of the {n:,} rows."
            )
        return cells if self.kept is None else cells[self.kept]

    def is_model(self, against: Any) -> bool:
        """Whether a rival is a model, as opposed to its answers."""
        if not isinstance(against, str | os.PathLike):
            return not (is_frame(against) or hasattr(against, "shape") or isinstance(against, list))
        if not self._is_file(against):
            return False
        return Path(against).suffix.lower() not in (_TABLES_WITH_IDS if self.ids else _TABLES)

    def answers(self, keyword: str, given: Any, like: str | None, *, tries: bool = False) -> Column:
        """A column of the data, a column of a second table, or an array.

        `like` is the column's name in a second table. With `tries`, an id may occur several times.
        """
        if not isinstance(given, str | os.PathLike) and not is_frame(given):
            array = _alone(self.aligned(keyword, given), keyword, f"the array {argument(keyword)}")
            name, table = getattr(given, "name", None), self.table
            if table is None or not isinstance(name, str) or name not in table.columns:
                return array
            same = np.array_equal(table.labels(name), array.table.labels(keyword))
            return replace(array, copy_of=name) if same else array
        if isinstance(given, str) and not self._is_file(given):
            column, sign, value = given.partition("=")
            if not sign or like is None or self._table(keyword).find(given) is not None:
                return self.named(keyword, given)
            if column not in self.where:
                raise InputError(
                    f"{argument(keyword, given)} picks the second model's rows. Pick the first "
                    f"model's too, as in {argument('where', column + '=VALUE')}."
                )
            second, where, title = self._table(keyword), self.where | {column: value}, given
        else:
            reading: Options = {"encoding": self.options.get("encoding")}
            if (opened := table_of(given, reading, name=f"the table {argument(keyword)}")) is None:
                raise InputError(f"{argument(keyword, str(given))} is not a table.")
            second, title = opened, f"the second table ({keyword})"
            title = title if is_frame(given) else Path(given).name
            where = {name: x for name, x in self.where.items() if second.find(name) is not None}
        if not self.ids:
            raise InputError(
                f"To join the rows of {title} to those of the data, name the column that "
                f"identifies a row in both, as in {argument('id', 'id')}."
            )
        self.joined, name = True, _answer_column(second, like, [*self.ids, *where])
        return Column(second.take(self._partners(second, where, tries)), name, title)

    def _partners(self, second: Table, where: Mapping[str, str], tries: bool) -> Array:
        """For each held-out row, the row of the second table that has its id."""
        whole, kept = self._table("id"), _matching(second, where)
        codes = _id_codes(whole, second, self.ids)
        ours, theirs = codes[: whole.n], codes[whole.n :][kept]
        if self.kept is not None:
            if len(where) < len(self.where):  # It also holds the partners of rows not picked.
                spare = np.isin(theirs, ours) & ~np.isin(theirs, ours[self.kept])
                kept, theirs = kept[~spare], theirs[~spare]
            ours = ours[self.kept]
        sides = [(self.table or whole, np.arange(self.n), ours), (second, kept, theirs)]
        keys = []
        for table, rows, own in sides:
            earlier = pd.Series(own).groupby(own).cumcount().to_numpy()
            if earlier.any() and not tries:
                raise InputError(
                    f"{table.name}, {table.place(int(rows[earlier.argmax()]))}: this row has the "
                    f"same {listing(self.ids)} as an earlier one. If the rows are repeated tries, "
                    f"name the question's column with {argument('group')}, and repeat "
                    f"{argument('id')} for the column that counts the tries. Otherwise pick one "
                    f"set of rows with {argument('where')}."
                )
            keys.append(pd.Index(earlier * len(codes) + own))
        for at, (table, rows, _) in enumerate(sides):
            if (lone := ~keys[at].isin(keys[1 - at])).any():
                raise InputError(
                    f"{table.name}, {table.place(int(rows[lone.argmax()]))}: the other side of the "
                    f"join has no row with this {listing(self.ids)} ({lone.sum():,} such rows). "
                    "Every row needs its partner, or the rest is no longer a fair sample."
                )
        return np.asarray(kept[keys[1].get_indexer(keys[0])])

    def _is_file(self, given: str | os.PathLike[str]) -> bool:
        # Unlike Path.exists, this does not raise on an overlong name.
        exists = os.path.exists(os.path.expanduser(given))  # noqa: PTH110, PTH111
        named = isinstance(given, str) and self.whole and self.whole.find(given) is not None
        if exists and named and not Path(given).is_dir():
            raise InputError(f"{quote(str(given))} is both a column and a file. Rename the file.")
        return not named and (exists or not isinstance(given, str))

    def _table(self, keyword: str) -> Table:
        if self.whole is None:
            raise InputError(
                f"{argument(keyword)} names a column, and the data is not a table. Give a file "
                "such as .csv or .jsonl or, in Python, a pandas DataFrame."
            )
        return self.whole


def blank_cells(cells: Array) -> Array:
    """The rows that have no label."""
    codes, values = pd.factorize(cells)
    if values.dtype.kind in "biuf":
        return np.asarray(codes < 0)
    return np.asarray(np.array([not label_text(value) for value in values] + [True])[codes])


def _alone(cells: Array, name: str, title: str) -> Column:
    """An array as the one column of a table. A row of several scores is one cell."""
    flat = cells.reshape(-1) if cells.size == len(cells) else list(cells)
    table = FrameTable(pd.DataFrame({name: flat}).infer_objects(), title)
    return Column(table, name, "the answers")


def _conditions(where: Any) -> dict[str, str]:
    pairs: list[Any] = [str(text).split("=", 1) for text in listed(where)]
    if isinstance(where, Mapping):
        pairs = list(where.items())
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"{argument('where')} takes a column and a value, as in "
            f"{argument('where', 'split=test')}, and each column only once."
        )
    return {str(name): str(value) for name, value in pairs}


def _matching(table: Table, where: Mapping[str, str]) -> Array:
    """The numbers of the rows that meet every condition."""
    kept = np.ones(table.n, bool)
    for name, value in where.items():
        found = Membership.of(name, table.labels(name))
        check_spellings(found.values, f"the column {name}")
        kept &= found.has(label_text(value))
        if not kept.any():
            raise InputError(
                f"{argument('where')} leaves no row of {table.name} that has {quote(value)} in "
                f"the column {quote(name)}. Its values are {listing(found.values)}."
            )
    return np.flatnonzero(kept)


def _answer_column(table: Table, like: str | None, others: Sequence[str]) -> str:
    """The column of a second table that holds the answers, which is never guessed."""
    if like is not None and (found := table.find(like)) is not None:
        return found
    if len(rest := table.unused_columns(others, None)) != 1:
        raise InputError(
            f"Which column of {table.name} holds the answers? Name it with "
            f"{argument('answer_column')}. It could be {listing(rest, 30)}."
        )
    return rest[0]


def _id_codes(first: Table, second: Table, ids: Sequence[str]) -> Array:
    """A number for the id of each row of both tables, one table after the other."""
    codes = np.zeros(first.n + second.n, np.int64)
    for name in ids:
        one, two = first.labels(name), second.labels(name)
        if one.dtype != two.dtype or one.dtype.kind != "i":
            one, two = (np.array(list(map(label_text, x)), object) for x in (one, two))
            for table, cells in ((first, one), (second, two)):
                if (blank := cells == "").any():
                    raise Column(table, name, name).refuse(blank, "is missing.")
        own, values = pd.factorize(np.concatenate([one, two]))
        codes = pd.factorize(codes * len(values) + own)[0]
    return codes

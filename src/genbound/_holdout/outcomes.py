"""`Outcomes`: each row's label beside its answer, from a model or from a table's columns."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.text import listing, quote
from genbound._data.classes import parse_classes
from genbound._data.groups import distinct
from genbound._data.labels import Array, in_order, label_text
from genbound._data.readers.tables import Table
from genbound._data.rows import MAX_CLASSES

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_STRAYS = ("unknown-answers", "unknown-predictions")


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcomes:
    """Indices into `classes` or, where there are no classes, the numbers themselves.

    A negative guess is a tie, or an answer that is no class.
    """

    name: str
    """Of the model, or of its column."""
    label: str | None = None
    classes: tuple[str, ...]
    truth: Array
    guesses: Array
    ties: Array | None = None
    """The rows on which several classes share the best score, if there can be any."""
    hashes: Array | None = None
    """Of what a model took of each row, to find copies."""
    given: Array | None = None
    """Some or all of the labels as their user holds them, for a loss of the user's own."""
    rival: "Outcomes | None" = None
    assumptions: tuple[Note, ...] = ()
    warnings: tuple[Note, ...] = ()

    @cached_property
    def wrong(self) -> Array:
        """The rows that are errors. A tie is one."""
        return np.asarray(self.guesses != self.truth)

    @property
    def rival_wrong(self) -> Array:
        """The rival's errors. Its ties count as right, since an error of its flatters the model."""
        assert self.rival is not None
        self.rival._check_spelling(np.unique(self.rival.truth))
        wrong, ties = self.rival.wrong, self.rival.ties
        return wrong if ties is None else wrong & ~ties

    def labelled(self, label: str) -> Array:
        """The rows whose true class this is."""
        return np.asarray(self.truth == self._index(label))

    def answered(self, label: str) -> Array:
        """The rows given this class. A tie counts wherever that would be a false positive."""
        self._check_spelling(np.array([self._index(label)]))
        given = np.asarray(self.guesses == self._index(label))
        return given if self.ties is None else given | (self.ties & ~self.labelled(label))

    def values(self) -> tuple[Array, Array, Array]:
        """The labels and the answers, typed and spelt as the user's labels are.

        The third array marks the rows that have an answer.
        """
        if self.given is not None and self.given.dtype.kind in "OUT":
            texts = [x for x in dict.fromkeys(self.given.tolist()) if isinstance(x, str)]
            if spelt := {label_text(text): text for text in texts}:
                return self._in_terms_of(np.array([spelt.get(x, x) for x in self.classes]))
        return self._parsed()

    def _parsed(self) -> tuple[Array, Array, Array]:
        """As `values`, with text that spells numbers or booleans read as those."""
        if not self.classes:
            return self.truth.copy(), self.guesses.copy(), np.isfinite(self.guesses)
        labels: Array = np.array(self.classes)
        if set(self.classes) <= {"False", "True"}:
            labels = labels == "True"
        elif all(map(_NUMBER.fullmatch, self.classes)):
            whole = all(label.lstrip("-").isdigit() and len(label) < 19 for label in self.classes)
            labels = labels.astype(np.int64 if whole else np.float64)
        return self._in_terms_of(labels)

    def _in_terms_of(self, labels: Array) -> tuple[Array, Array, Array]:
        return labels[self.truth], labels[np.maximum(self.guesses, 0)], self.guesses >= 0

    @property
    def distances(self) -> Array:
        """How far each answer is from the truth. A missing one is infinitely far."""
        truth, guesses, answered = self._parsed()
        if truth.dtype.kind not in "biuf":
            raise InputError(f"within needs numbers, and the labels are {listing(self.classes)}.")
        return np.where(answered, np.abs(guesses.astype(np.float64) - truth), np.inf)

    def _check_spelling(self, classes: Array) -> None:
        """Refuse answers that may be these classes under other names.

        Taken for errors, they would hide false positives, or make a rival look worse than it is.
        """
        strays = next((note for note in self.warnings if note.code in _STRAYS), None)
        if strays and len(unused := np.setdiff1d(classes, self.guesses)):
            raise InputError(
                f"{strays.message} But {self.name} never answers "
                f"{listing(self.classes[at] for at in unused)}, so that may be another spelling, "
                "and the bound would be too good. Spell answers as the labels are spelt or, if "
                f"they differ in meaning, list them all with {argument('classes')}."
            )

    def _index(self, label: str) -> int:
        if label_text(label) not in self.classes:
            raise InputError(
                f"A metric names the class {quote(label)}, but the classes are "
                f"{listing(self.classes)}."
            )
        return self.classes.index(label_text(label))


_FRACTION = re.compile(r"-?\d*[.,]\d+([eE][+-]?\d+)?|-?\d[eE]-\d+")
_PAIRS = (("0", "1"), ("False", "True"), ("-1", "1"))
_SYNONYMS = {"False": "0", "True": "1", "0": "False", "1": "True"}


def predicted_classes(table: Table, label: str, column: str, classes: Any) -> Outcomes:
    """The outcomes of a column of labels. Unless listed, the classes are those in either column."""
    listed = parse_classes(argument("classes"), classes, None)
    labels, truth = _labels(table, label, listed)
    answers, guesses = _labels(table, column, listed)
    known = listed or labels
    if not set(answers) & set(known):
        if {_SYNONYMS.get(answer) for answer in answers} & set(known):
            answers = tuple(_SYNONYMS.get(answer, answer) for answer in answers)
        elif listed and set(answers) <= set(map(str, range(len(listed)))):
            answers = tuple(listed[int(answer)] for answer in answers)
        elif len(known) + len(answers) > 2:
            raise InputError(
                f"No prediction in {quote(column)} is a label: they are {listing(answers, 5)}, and "
                f"the labels are {listing(known, 5)}. If they count the classes from 0, list the "
                f"labels in that order with {argument('classes')}."
            )
    names = listed or in_order((*labels, *answers))
    warnings = []
    if strays := [answer for answer in answers if answer not in set(known)]:
        message = f"{quote(column)} predicts {listing(strays)}, which no row has as its label."
        warnings.append(Note("unknown-predictions", f"{message} Those rows count as errors."))
    return Outcomes(
        name=f"the column {column}",
        classes=names,
        truth=_indices(table, names, labels)[truth],
        guesses=_indices(None, names, answers)[guesses],
        warnings=tuple(warnings),
    )


def thresholded(table: Table, label: str, column: str, threshold: float, classes: Any) -> Outcomes:
    """The outcomes of a column of scores: one above the threshold means the second class."""
    listed = parse_classes(argument("classes"), classes, 2)
    labels, truth = _labels(table, label, listed)
    names = listed or next((pair for pair in _PAIRS if set(labels) <= set(pair)), labels)
    if len(names) != 2:
        raise InputError(
            f"A score decides between two classes, and {quote(label)} holds {listing(labels)}. "
            f"Check {argument('label')}, or list both with {argument('classes')}."
        )
    meaning = (
        f"A score above {threshold!r} means {quote(names[1])}, and any other {quote(names[0])}."
    )
    return Outcomes(
        name=f"the column {column}",
        classes=names,
        truth=_indices(table, names, labels)[truth],
        guesses=(numbers_in(table, column, finite=False) > threshold).astype(np.intp),
        assumptions=(Note("threshold", meaning),),
    )


def predicted_numbers(table: Table, label: str, column: str) -> Outcomes:
    """The outcomes of a column of numeric predictions."""
    return Outcomes(
        name=f"the column {column}",
        classes=(),
        truth=numbers_in(table, label, finite=True),
        guesses=numbers_in(table, column, finite=False),
    )


def numbers_in(table: Table, column: str, *, finite: bool) -> Array:
    """A column of numbers in its own precision, or an error that names the first other cell."""
    import pandas as pd

    cells = table.column(column)
    numbers = pd.to_numeric(cells, errors="coerce") if cells.dtype.kind in "biufO" else None
    if numbers is None:
        raise InputError(f"{table.name}: {quote(column)} holds {cells.dtype}, not numbers.")
    floats = numbers.to_numpy(np.float64, na_value=np.nan)
    if (bad := ~np.isfinite(floats) if finite else np.isnan(floats)).any():
        row = int(bad.argmax())
        cell = "missing" if pd.isna(cells.iloc[row]) else quote(str(cells.iloc[row]))
        raise InputError(
            f"{table.name}, {table.place(row)}: {quote(column)} is {cell}, and must be a number."
        )
    return numbers.to_numpy(np.int64) if numbers.dtype.kind in "bi" else np.asarray(numbers)


def _labels(
    table: Table, column: str, listed: tuple[str, ...] | None
) -> tuple[tuple[str, ...], Array]:
    found = distinct(table.labels(column), MAX_CLASSES)
    if found is None or any(_FRACTION.fullmatch(x) and x not in (listed or ()) for x in found[0]):
        raise InputError(
            f"{table.name}: {quote(column)} holds measurements, not classes. For scores, use "
            f"{argument('score')} and {argument('threshold')}; for a regressor, the metric "
            f"within[T]. If they are classes, list them with {argument('classes')}."
        )
    names, codes = found
    if "" in names:
        row = int((codes == names.index("")).argmax())
        raise InputError(
            f"{table.name}, {table.place(row)}: {quote(column)} is missing. Fill it in: rows that "
            "are left out for that are no longer a fair sample."
        )
    return found


def _indices(labelled: Table | None, classes: tuple[str, ...], texts: tuple[str, ...]) -> Array:
    """Each text's class, or −1. In the labels of a table, one that is no class is refused."""
    places = {name: place for place, name in enumerate(classes)}
    if labelled and (unknown := [text for text in texts if text not in places]):
        raise InputError(
            f"{labelled.name} has the labels {listing(unknown)}, which {argument('classes')} does "
            "not list."
        )
    return np.array([places.get(text, -1) for text in texts])

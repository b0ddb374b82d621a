"""Outcomes that are read from columns: predictions, scores, values and a judge's verdicts."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.text import fold, listing, quote
from genbound._data.groups import distinct
from genbound._data.labels import (
    MAX_CLASSES,
    Array,
    check_spellings,
    in_order,
    label_text,
    parse_classes,
    positions,
)
from genbound._holdout.outcomes import TIE, UNKNOWN, Outcomes
from genbound._holdout.sources import Column

_FRACTION = re.compile(r"-?\d*[.,]\d+([eE][+-]?\d+)?|-?\d[eE]-\d+")
_PAIRS = (("0", "1"), ("False", "True"), ("-1", "1"))
_SYNONYMS = {"False": "0", "True": "1", "0": "False", "1": "True"}
OUTCOME = re.compile(
    r"exactmatch|em|acc|accnorm|accuracy|(is)?(correct|wrong|ok)|success|pass(ed)?|match"
)
GAP = re.compile(r"nan|n/?a|#n/a|<na>|null|none|nil|\\n|\?|-", re.IGNORECASE)
_SENTINELS = ("-1", "-99", "-100", "-999")
_NO_CLASS = -3  # A verdict that equals no guess.


class Texts:
    """A column of classes: its different values as text, and each row's place among them."""

    def __init__(self, column: Column, listed: Collection[str] = (), *, blanks: bool) -> None:
        found = distinct(column.table.labels(column.name), MAX_CLASSES)
        fractions = [x for x in found[0] if _FRACTION.fullmatch(x)] if found else []
        if found is None or (set(fractions) - set(listed) and 4 * len(fractions) > len(found[0])):
            raise InputError(
                f"{column.table.name}: {quote(column.name)} holds measurements, not classes. For "
                f"scores, use {argument('score')} and {argument('threshold')}; for a regressor, "
                f"the metric within[T]. If they are classes, list them with {argument('classes')}."
            )
        self.column, (self.texts, self.codes) = column, found
        self.names = tuple(text for text in self.texts if text)
        self.filled = self.codes != self.texts.index("") if "" in self.texts else None
        if self.filled is not None and not blanks:
            raise _missing(column, ~self.filled)

    def indices(self, classes: tuple[str, ...], unknown: int) -> Array:
        """Each row's class, or `unknown`."""
        places = positions(classes)
        return np.asarray(np.array([places.get(x, unknown) for x in self.texts])[self.codes])

    def truth(self, classes: tuple[str, ...]) -> Array:
        """Each row's class, where the column holds labels. A blank row gets the first."""
        if unknown := set(self.names) - set(positions(classes)):
            raise InputError(
                f"{self.column.table.name} has the labels {listing(in_order(unknown))}, but the "
                f"classes are {listing(classes)}. List them all with {argument('classes')}."
            )
        return self.indices(classes, 0)

    def cells(self) -> Array:
        """Each row's text."""
        return np.asarray(np.array(self.texts, object)[self.codes])


def _missing(column: Column, blank: Array) -> InputError:
    return column.refuse(
        blank,
        "is missing. Fill it in: rows that are left out for that are no longer a fair sample.",
    )


def _doubt_gap(column: Column, text: str) -> None:
    doubt(
        "missing-labels",
        f"A value in the column {quote(column.name)} seems to mean that the true one is missing.",
        f"It is {quote(text)}. Fill those cells in, or leave them blank.",
    )


def _check_shared_gaps(labels: Texts, answers: Texts) -> None:
    """Refuse a mark for a missing value that stands in both columns, and so counts as right."""
    for text in set(labels.names) & set(answers.texts):
        if GAP.fullmatch(text) or text in _SENTINELS:
            marked, answered = (x.codes == x.texts.index(text) for x in (labels, answers))
            if (marked == answered).all() and not marked.all():
                # A real class would be confused now and then, as the others are.
                right = labels.cells()[~marked] == answers.cells()[~marked]
                if right.mean() ** marked.sum() < 1e-6:
                    _doubt_gap(labels.column, text)


def open_labels(column: Column, classes: Any) -> tuple[Texts, tuple[str, ...] | None]:
    """The labels, which may be blank, and the classes if the user lists them."""
    listed = parse_classes(argument("classes"), classes)
    labels = Texts(column, listed or (), blanks=True)
    if not labels.names:
        raise InputError(f"{column.table.name}: the column {quote(column.name)} has no label yet.")
    if listed is None:
        check_spellings(labels.names, f"the column {column.name}")
        others = [name for name in labels.names if not GAP.fullmatch(name)]
        if 0 < len(others) < len(labels.names) and all(
            x.isdigit() or x in _SYNONYMS for x in others
        ):
            _doubt_gap(column, next(filter(GAP.fullmatch, labels.names)))
    return labels, listed


def predictions(
    label: Column, column: Column, classes: Any, named: Collection[str] | None
) -> Outcomes:
    """The outcomes of a column of predicted classes.

    Unless listed, the classes are the labels and those answers that a metric has `named`. With
    `None` for that, every answer is a class.
    """
    labels, listed = open_labels(label, classes)
    known = listed or labels.names
    answers = Texts(column, known, blanks=False)
    hint = f"If it says whether each answer was right, use {argument('value', column.name)}."
    if not set(answers.names) & set(known):
        if {_SYNONYMS.get(answer) for answer in answers.names} & set(known):
            answers.texts = tuple(_SYNONYMS.get(answer, answer) for answer in answers.texts)
        elif listed and set(answers.names) <= set(map(str, range(len(listed)))):
            answers.texts = tuple(listed[int(answer)] for answer in answers.texts)
        elif len(known) + len(answers.names) > 2:
            raise InputError(
                f"No prediction in {quote(column.name)} is a label: they are "
                f"{listing(answers.names, 5)}, and the labels are {listing(known, 5)}. If they "
                "count the classes from 0, list the labels in that order with "
                f"{argument('classes')}. {hint}"
            )
    if OUTCOME.fullmatch(fold(column.name)) and set(answers.names) <= set(_SYNONYMS):
        evidence = f"The column {quote(column.name)} is named like an outcome, not a prediction."
        doubt("outcome-column", evidence, hint)
    if listed is None:
        check_spellings((*known, *answers.texts), f"the column {column.name} and the labels")
        _check_shared_gaps(labels, answers)
    extra = answers.texts if named is None else set(answers.texts) & set(map(label_text, named))
    names = listed or in_order((*known, *extra))
    guesses = answers.indices(names, UNKNOWN)
    stray, strays, warnings = guesses == UNKNOWN, None, []
    if stray.any():
        strays = np.where(stray, answers.cells(), None)  # type: ignore[call-overload]
        message = (
            f"On {stray.sum():,} rows, {column.title} holds an answer that is none of the classes. "
            "Each such answer counts as an error, but not as a false positive."
        )
        warnings.append(Note("unknown-answers", message))
    return Outcomes(
        name=column.title,
        classes=names,
        truth=labels.truth(names),
        labelled=labels.filled,
        guesses=guesses,
        strays=strays,
        warnings=tuple(warnings),
    )


def scores(label: Column, column: Column, classes: Any, positive: Any) -> Outcomes:
    """The outcomes of a column of scores, which `Outcomes.cut_at` turns into answers.

    A cell may also list a score for each class. The highest of those is the answer.
    """
    labels, listed = open_labels(label, classes)
    table = column.table
    if table.holds_lists(table.position(column.name)):
        with reraise(f"Each cell of {quote(column.name)} must be one score, or one for each class"):
            values = np.stack(table.column(column.name).tolist()).astype(np.float64)
        names = listed or tuple(map(str, range(values.shape[-1])))
        if values.shape[1:] != (len(names),):
            raise InputError(f"Each cell of {quote(column.name)} needs {len(names)} scores.")
        if (blank := np.isnan(values.max(axis=1))).any():
            raise _missing(column, blank)
        ties = (values == values.max(axis=1, keepdims=True)).sum(axis=1) > 1
        guesses = np.where(ties, TIE, values.argmax(axis=1))
    else:
        values, _ = numbers(column, blanks=False)
        pairs = (pair for pair in _PAIRS if set(labels.names) <= set(pair))
        names = listed or next(pairs, labels.names)
        ties, guesses = np.zeros(0, bool), np.full(len(values), UNKNOWN)
    rows = Outcomes(
        name=column.title,
        classes=names,
        truth=labels.truth(names),
        labelled=labels.filled,
        guesses=guesses,
        ties=ties if ties.any() else None,
        scores=values,
        uncut=values.ndim == 1,
        fixed_classes=True,
    )
    if len(names) != 2:
        if values.ndim == 2 and positive is None:
            return rows
        raise InputError(
            f"A score decides between two classes, but the labels are {listing(names)}. Check "
            f"{argument('label')} or, if one class has no rows, list both with "
            f"{argument('classes')}."
        )
    index = 1 if positive is None else rows.index(positive)
    own = values if values.ndim == 1 else values[:, index]
    return replace(rows, positive=index, scores=own if own.dtype.kind == "f" else own.astype(float))


def numbers(column: Column, *, blanks: bool) -> tuple[Array, Array | None]:
    """A column of numbers in its own precision, and the rows that are filled, unless all are."""
    values = column.table.numbers(column.name)
    if not (blank := np.isnan(values)).any():
        cells = column.table.column(column.name)
        exact = cells.dtype.kind in "bi" or cells.dtype == np.float32
        return cells.to_numpy(
            np.float32 if cells.dtype.kind == "f" else np.int64
        ) if exact else values, None
    if not blanks or blank.all():
        raise _missing(column, blank)
    return np.where(blank, values[~blank][0], values), ~blank


def measurements(label: Column) -> tuple[Array, Array | None]:
    """A regressor's labels, and the rows that have one, unless all do."""
    truth, labelled = numbers(label, blanks=True)
    if (infinite := np.isinf(truth)).any():
        raise label.refuse(infinite, "must be a finite number.")
    return truth, labelled


def check_positive(column: Column, positive: Any, *, gaps: bool) -> None:
    """Refuse values that may be `positive` but would count as 0. `gaps` includes missing ones."""
    texts = Texts(column, blanks=True)
    check_spellings((*texts.names, label_text(positive)), f"the column {column.name}")
    if label_text(positive) not in texts.names:
        evidence = f"No row of {column.title} has the value {quote(str(positive))}."
        doubt("no-positive", evidence, f"Its values are {listing(texts.names)}.")
    longer = re.compile(rf"\W*{re.escape(label_text(positive))}\b.+", re.IGNORECASE)
    if alike := list(filter(longer.fullmatch, texts.names)):
        evidence = f"Some values of {column.title} only begin with the positive one."
        doubt("similar-labels", evidence, f"{listing(alike, 5)} would count as 0.")
    for text in texts.names if gaps else ():
        if text not in (label_text(positive), "none") and (
            GAP.fullmatch(text) or text.lower() == "error"
        ):
            _doubt_gap(column, text)


def values(column: Column, span: tuple[float, float], positive: Any, *, blanks: bool) -> Outcomes:
    """Outcomes that need no label. With `positive`, a cell with that text is 1, and any other 0."""
    if positive is not None:
        texts = Texts(column, blanks=blanks)
        found, filled = texts.cells() == label_text(positive), texts.filled
    else:
        found, filled = numbers(column, blanks=blanks)
        # On zeros and ones, Gaffke's bound is the binomial one, which is quicker.
        flags = span == (0, 1) and ((found == 0) | (found == 1)).all()
        found = found.astype(bool if flags else np.float64)
    if (outside := (found < span[0]) | (found > span[1])).any():
        raise column.refuse(
            outside,
            f"is {found[outside.argmax()]:g}, outside the range from {span[0]:g} to {span[1]:g}. "
            f"State the range of all possible values, as in {argument('range', '0,10')}.",
        )
    return Outcomes(name=column.title, truth=found, guesses=found, labelled=filled)


def with_verdicts(rows: Outcomes, column: Column, *, any_text: bool) -> Outcomes:
    """Add a judge's verdicts. With `any_text`, one that is no class calls the answer wrong."""
    rival = None if rows.rival is None else with_verdicts(rows.rival, column, any_text=any_text)
    if not rows.classes:
        return replace(rows, rival=rival, verdicts=numbers(column, blanks=False)[0])
    texts = Texts(column, rows.classes, blanks=False)
    verdicts = texts.indices(rows.classes, _NO_CLASS)
    unknown = verdicts == _NO_CLASS
    if unknown.all() or (unknown.any() and not any_text):
        raise column.refuse(unknown, f"is none of the labels {listing(rows.classes)}.")
    if rows.strays is not None:
        # Which classes the few labels happen to show must not change what the judge says.
        verdicts = np.where(unknown & (rows.strays == texts.cells()), UNKNOWN, verdicts)
    return replace(rows, rival=rival, verdicts=verdicts)

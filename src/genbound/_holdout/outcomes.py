"""`Outcomes`: each row's label beside its answer, whether that came from a model or a column."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.text import listing, quote
from genbound._data.labels import Array, label_text, positions

TIE, UNKNOWN = -1, -2
"""In place of a class: two scores are the largest, or the answer names no class."""

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_BY_ROW = ("truth", "guesses", "ties", "strays", "scores", "radii", "labelled", "verdicts")


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcomes:
    """`truth` and `guesses` are indices into `classes` or, with no classes, numbers."""

    name: str
    """Of the model, or of its column."""
    classes: tuple[str, ...] = ()
    fixed_classes: bool = False
    """Whether the classes do not depend on which labels the rows happen to have."""
    truth: Array
    guesses: Array
    ties: Array | None = None
    """The rows on which several classes share the best score, if there are any."""
    lenient: bool = False
    """Whether a tie counts for the model. It does in a bound that shows how bad the model is."""
    strays: Array | None = None
    """Each answer that is no class, as text, if there are any. The other rows have `None`."""
    scores: Array | None = None
    """With two classes the score of `positive`, and with more a score for each class."""
    positive: int | None = None
    threshold: float | None = None
    uncut: bool = False
    """Whether the scores still lack a threshold, so that `guesses` means nothing."""
    radii: Array | None = None
    """How far each input provably can move before its answer is wrong."""
    labelled: Array | None = None
    """The rows that have a label, unless all do. The `truth` of the others means nothing."""
    verdicts: Array | None = None
    """What a judge takes for each row's `truth`."""
    given: Array | None = None
    """Some of the labels as their user holds them, so that a `Loss` gets them spelt alike."""
    rival: "Outcomes | None" = None
    assumptions: tuple[Note, ...] = ()
    warnings: tuple[Note, ...] = ()

    def __len__(self) -> int:
        return len(self.truth)

    def take(self, rows: Array | None) -> "Outcomes":
        """The outcomes of these rows. `None` stands for all."""
        if rows is None:
            return self
        taken = {name: x[rows] for name in _BY_ROW if (x := getattr(self, name)) is not None}
        return replace(self, rival=None if self.rival is None else self.rival.take(rows), **taken)

    def with_ties(self, *, lenient: bool) -> "Outcomes":
        """The same rows with ties counted for or against the model, and the rival's the reverse."""
        rival = None if self.rival is None else self.rival.with_ties(lenient=not lenient)
        return replace(self, lenient=lenient, rival=rival)

    def judged(self) -> "Outcomes":
        """The same rows, with the judge's verdicts for labels."""
        assert self.verdicts is not None
        rival = None if self.rival is None else self.rival.judged()
        return replace(self, truth=self.verdicts, rival=rival)

    def cut_at(self, threshold: float) -> "Outcomes":
        """The answers of a model that gives the positive class to each score above `threshold`."""
        assert self.scores is not None and self.positive is not None
        guesses = np.where(self.scores > threshold, self.positive, 1 - self.positive)
        return replace(
            self, guesses=guesses, ties=None, strays=None, threshold=threshold, uncut=False
        )

    @property
    def wrong(self) -> Array:
        """The rows that are errors."""
        wrong = np.asarray(self.guesses != self.truth)
        return wrong & ~self.ties if self.lenient and self.ties is not None else wrong

    @property
    def answers_known(self) -> bool:
        """Whether `guesses` holds classes."""
        return bool(self.classes) and not self.uncut

    def index(self, label: str) -> int:
        """The position of a class that the user names."""
        if (found := positions(self.classes).get(label_text(label))) is None:
            raise InputError(
                f"There is no class {quote(str(label))}: the classes are {listing(self.classes)}."
            )
        return found

    def has(self, label: str) -> Array:
        """The rows whose true class this is."""
        return np.asarray(self.truth == self.index(label))

    def answered(self, label: str) -> Array:
        """The rows that are given this class."""
        given = np.asarray(self.guesses == self.index(label))
        if self.ties is None:
            return given
        return np.asarray(given | (self.ties & (self.has(label) == self.lenient)))

    def ranking(self) -> tuple[Array, Array]:
        """The rows of the positive class, and every row's score for that class."""
        assert self.scores is not None and self.positive is not None
        return self.truth == self.positive, self.scores

    def outranked(self) -> Array:
        """For each row, how many classes score above the true one."""
        assert self.scores is not None
        own = self.scores[np.arange(len(self)), self.truth, None]
        if self.lenient:
            return np.asarray(np.count_nonzero(self.scores > own, axis=1))
        return np.asarray(np.count_nonzero(self.scores >= own, axis=1) - 1)

    def differ(self) -> Array:
        """The rows on which the two models may give different answers."""
        assert self.rival is not None
        differ = np.asarray(self._answer_texts() != self.rival._answer_texts())
        for ties in (self.ties, self.rival.ties):
            differ = differ if ties is None else differ | ties
        return differ

    def typed(self) -> tuple[Array, Array]:
        """The labels and the answers, typed and spelt as the user's labels are."""
        if self.given is not None and self.given.dtype.kind in "OUT":
            texts = [x for x in dict.fromkeys(self.given.tolist()) if isinstance(x, str)]
            if spelt := {label_text(text): text for text in texts}:
                return self._in_terms_of(np.array([spelt.get(x, x) for x in self.classes]))
        return self._parsed()

    def distances(self) -> Array:
        """How far each answer is from the truth. One that is no number is infinitely far."""
        import pandas as pd

        truth, answers = self._parsed()
        if truth.dtype.kind not in "biuf":
            raise InputError(
                f"A distance needs numbers, but the labels are {listing(self.classes)}."
            )
        numbers = np.asarray(pd.to_numeric(answers, errors="coerce"), np.float64)
        distances = np.nan_to_num(np.abs(numbers - truth), nan=np.inf, posinf=np.inf)
        return self.settled(distances, best=0.0, worst=np.inf)

    def settled(self, losses: Array, *, best: Any, worst: Any) -> Array:
        """The losses, with that of each tie at its best or its worst."""
        if self.ties is None:
            return losses
        return np.where(self.ties, best if self.lenient else worst, losses)

    def _parsed(self) -> tuple[Array, Array]:
        """As `typed`, with text that spells numbers or booleans read as those."""
        if not self.classes:
            return self.truth.copy(), self.guesses.copy()
        return self._in_terms_of(_parse(self.classes))

    def _in_terms_of(self, labels: Array) -> tuple[Array, Array]:
        answers = labels[np.maximum(self.guesses, 0)]
        if self.strays is not None and (stray := self.strays.astype(bool)).any():
            texts, codes = np.unique(self.strays[stray].astype(str), return_inverse=True)
            values = texts if labels.dtype.kind == "U" else _parse(tuple(texts))
            # Numbers beside an answer such as "abstain" must not turn into text.
            alike = (values.dtype.kind == "U") == (labels.dtype.kind == "U")
            answers = answers.astype(np.result_type(answers, values) if alike else object)
            answers[stray] = values[codes]
        return labels[self.truth], answers

    def _answer_texts(self) -> Array:
        texts = np.array(self.classes, object)[np.maximum(self.guesses, 0)]
        return texts if self.strays is None else np.where(self.guesses < 0, self.strays, texts)


def _parse(texts: tuple[str, ...]) -> Array:
    labels: Array = np.array(texts)
    if set(texts) <= {"False", "True"}:
        return np.asarray(labels == "True")
    if all(map(_NUMBER.fullmatch, texts)):
        whole = all(text.lstrip("-").isdigit() and len(text) < 19 for text in texts)
        return labels.astype(np.int64 if whole else np.float64)
    return labels

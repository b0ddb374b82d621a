"""The metrics, and `Outcomes`, the labels and answers that they are computed from.

Most metrics are the mean of a bounded value over the rows that meet a condition. A new one needs a
function that returns its `Metric`, and an entry in `KINDS`.
"""

import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from genbound._base.errors import InputError, check_choice, reraise
from genbound._base.text import listing, quote
from genbound._data.labels import Array, label_text, positions
from genbound._models.answers import TIE, UNKNOWN, Answers
from genbound.theory._guarantee import Side

Reads = Literal["classes", "numbers", "either", "values"]
"""What a metric takes labels and answers to be. `values` are outcomes that need no label."""

AVERAGED = ("balanced-error", "macro-f1")
"""The metrics that are averages over the classes."""
_LARGEST = 1e100
_SUFFIX = "(?:-(difference|gap))?"
_NAME = re.compile(rf"\s*([^\[\]]*?){_SUFFIX}\s*(?:\[(.*)\]{_SUFFIX})?\s*", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_BY_ROW = ("truth", "guesses", "unknown_answers", "scores", "radii", "labelled", "verdicts")


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcomes(Answers):
    """Each row's label beside its answer, whether that came from a model or from a column."""

    truth: Array
    lenient: bool = False
    """Whether a tie counts for the model. It does in a bound that shows how bad the model is."""
    uncut: bool = False
    """Whether the scores still lack a threshold, so that `guesses` means nothing."""
    radii: Array | None = None
    """How far each input provably can move before its answer is wrong."""
    labelled: Array | None = None
    """The rows that have a label, unless all do. The `truth` of the others means nothing."""
    verdicts: Array | None = None
    """What a judge takes for each row's `truth`."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """If the user's labels are text, how each class is spelt there, since a `Loss` expects that."""
    rival: "Outcomes | None" = None
    """The outcomes of the second model, if two are compared."""

    def take(self, rows: Array | None) -> "Outcomes":
        """The outcomes of these rows. `None` stands for all."""
        if rows is None:
            return self
        taken = {name: x[rows] for name in _BY_ROW if (x := getattr(self, name)) is not None}
        return replace(self, rival=self.rival and self.rival.take(rows), **taken)

    def with_ties(self, lenient: bool) -> "Outcomes":
        """The same rows with ties counted for or against the model, and the rival's the reverse."""
        rival = self.rival and self.rival.with_ties(not lenient)
        return replace(self, lenient=lenient, rival=rival)

    def judged(self) -> "Outcomes":
        """The same rows, with the judge's verdicts for labels."""
        assert self.verdicts is not None
        return replace(self, truth=self.verdicts, rival=self.rival and self.rival.judged())

    def cut_at(self, threshold: float) -> "Outcomes":
        """The answers of a model that gives the positive class to each score above `threshold`."""
        assert self.scores is not None and self.positive is not None
        guesses = np.where(self.scores > threshold, self.positive, 1 - self.positive)
        return replace(
            self, guesses=guesses, unknown_answers=None, threshold=threshold, uncut=False
        )

    @property
    def models(self) -> list["Outcomes"]:
        """These outcomes, and the rival's if there is one."""
        return [self, self.rival] if self.rival else [self]

    @property
    def answers_known(self) -> bool:
        """Whether `guesses` holds classes."""
        return bool(self.classes) and not self.uncut

    @property
    def has_label(self) -> Array:
        """The rows that have a label."""
        return np.ones(self.n, bool) if self.labelled is None else self.labelled

    @cached_property
    def ties(self) -> Array:
        """The rows on which several classes share the best score."""
        return np.asarray(self.guesses == TIE) if self.answers_known else np.zeros(self.n, bool)

    @cached_property
    def wrong(self) -> Array:
        """The rows that are errors."""
        return self.settled(self.guesses != self.truth, best=False, worst=True)

    def settled(self, losses: Array, *, best: Any, worst: Any) -> Array:
        """The losses, with that of each tie at its best or its worst."""
        if not self.ties.any():
            return losses
        return np.where(self.ties, best if self.lenient else worst, losses)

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
        own = self.has(label)
        return self.settled(self.guesses == self.index(label), best=own, worst=~own)

    def outranked(self) -> Array:
        """For each row, how many classes score above the true one."""
        assert self.scores is not None
        own = self.scores[np.arange(self.n), self.truth, None]
        if self.lenient:
            return np.asarray(np.count_nonzero(self.scores > own, axis=1))
        return np.asarray(np.count_nonzero(self.scores >= own, axis=1) - 1)

    def differ(self) -> Array:
        """The rows on which the two models may give different answers."""
        assert self.rival is not None
        differ = self._answer_texts() != self.rival._answer_texts()
        return np.asarray(differ | self.ties | self.rival.ties)

    def _answer_texts(self) -> Array:
        texts, unknown = np.array(self.classes, object)[self.guesses.clip(0)], self.unknown_answers
        return texts if unknown is None else np.where(self.guesses < 0, unknown, texts)

    def typed(self) -> tuple[Array, Array]:
        """The labels and the answers, typed and spelt as the user's labels are."""
        if not self.classes:
            return self.truth.copy(), self.guesses.copy()
        spelt = np.array([self.spellings.get(name, name) for name in self.classes])
        labels = spelt if self.spellings else _parse(spelt)
        answers = labels[self.guesses.clip(0)]
        if self.unknown_answers is not None and (unknown := self.guesses == UNKNOWN).any():
            texts, codes = np.unique(self.unknown_answers[unknown].astype(str), return_inverse=True)
            values = texts if labels.dtype.kind == "U" else _parse(texts)
            # Numbers beside an answer such as "abstain" must not turn into text.
            alike = (values.dtype.kind == "U") == (labels.dtype.kind == "U")
            answers = answers.astype(np.result_type(answers, values) if alike else object)
            answers[unknown] = values[codes]
        return labels[self.truth], answers

    def distances(self) -> Array:
        """How far each answer is from the truth. One that is no number is infinitely far."""
        import pandas as pd

        truth, answers = replace(self, spellings={}).typed()
        if truth.dtype.kind not in "biuf":
            raise InputError(
                f"A distance needs numbers, but the labels are {listing(self.classes)}."
            )
        guesses = np.asarray(pd.to_numeric(answers, errors="coerce"), np.float64)
        distances = np.nan_to_num(np.abs(guesses - truth), nan=np.inf, posinf=np.inf)
        return self.settled(distances, best=0.0, worst=np.inf)


def _parse(texts: Array) -> Array:
    """Texts that all spell truth values, or all spell numbers, as those."""
    if set(texts) <= {"False", "True"}:
        return np.asarray(texts == "True")
    if all(map(_NUMBER.fullmatch, texts)):
        whole = all(text.lstrip("-").isdigit() and len(text) < 19 for text in texts)
        return texts.astype(np.int64 if whole else np.float64)
    return texts


@dataclass(frozen=True)
class Loss:
    """Your own metric for `holdout`: the mean of a loss that always lies from `low` to `high`.

    Examples:
        >>> cost = Loss(lambda y, p: np.where(y == p, 0, np.where(y == "bad", 5, 1)), 0, 5)
        >>> brier = Loss(lambda y, s: (s - (y == "bad")) ** 2, 0, 1, name="brier", scores=True)
    """

    function: Callable[[Any, Any], Any]
    """From the array of labels and the array of predictions, to one loss for each row. A row's
    loss must not depend on the other rows."""
    low: float
    high: float
    """Fix the range before you see the data."""
    name: str = field(default="loss", kw_only=True)
    """What the result and its rules call it."""
    scores: bool = field(default=False, kw_only=True)
    """Whether the function gets scores in place of predictions: with two classes the score of the
    positive one, and with more a row of scores in the order of the classes."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"A Loss needs a function, not {self.function!r}.")
        check_range("A Loss", self.low, self.high)
        plain = re.fullmatch(r"\w[\w -]*(?<! )(?<!-gap)(?<!-difference)", str(self.name))
        if not plain or self.name in KINDS:
            raise InputError(f"Name the Loss in plain words that no metric has, not {self.name!r}.")


def check_range(what: str, low: Any, high: Any) -> tuple[float, float]:
    """The ends of a range, as floats."""
    real = isinstance(low, numbers.Real) and isinstance(high, numbers.Real)
    if not real or not -_LARGEST <= float(low) < float(high) <= _LARGEST:
        raise InputError(f"{what} needs finite numbers low < high, not {low!r} and {high!r}.")
    return float(low), float(high)


@dataclass(frozen=True)
class Metric:
    """A value from `low` to `high` on each row, averaged over the rows that meet a condition."""

    values: Callable[[Outcomes], Array] = field(default=lambda rows: rows.wrong, compare=False)
    """Booleans, for a value that is only ever 0 or 1."""
    condition: Callable[[Outcomes], Array] | None = field(default=None, compare=False)
    side: Side = "upper"
    """The bad side, which is bounded unless a rule asks for the other."""
    condition_reads: Literal["label", "answer", "both"] = "both"
    """With `label`, `shares` and paired differences work for it. With `answer`, a judge does."""
    low: float = 0.0
    high: float = 1.0
    reads: Reads = "classes"
    needs: Literal["answers", "scores", "radii"] = "answers"
    form: Literal["mean", "balanced", "f1", "auc", "difference", "gap"] = "mean"
    """How it is bounded. A `difference` is one whose two models count different rows."""
    name: str = ""
    kind: str = ""
    inside: str = ""
    """What stands in its brackets."""
    label: str | None = None
    """The class that it is about."""
    base: "Metric | None" = None
    """The metric of which it is the difference or the gap."""
    paired: bool = False
    """Whether it compares two models."""

    @property
    def within_classes(self) -> bool:
        """Whether it is measured class by class, and so does not depend on the class shares."""
        return self.form in ("balanced", "auc") or self.condition_reads == "label"


def _recall(label: str) -> Metric:
    return Metric(
        lambda rows: ~rows.wrong,
        lambda rows: rows.has(label),
        side="lower",
        condition_reads="label",
    )


def _precision(label: str) -> Metric:
    return Metric(
        lambda rows: rows.has(label),
        lambda rows: rows.answered(label),
        side="lower",
        condition_reads="answer",
    )


def _false_positive_rate(label: str) -> Metric:
    return Metric(
        lambda rows: rows.answered(label),
        lambda rows: ~rows.has(label),
        side="upper",
        condition_reads="label",
    )


def _top_error(text: str) -> Metric:
    if not re.fullmatch(r"[1-9]\d{0,8}", text):
        raise InputError("top-error needs a whole number of classes, as in top-error[5].")
    return Metric(lambda rows: rows.outranked() >= int(text), needs="scores")


def _within(text: str) -> Metric:
    distance = _distance(text)
    return Metric(lambda rows: rows.distances() <= distance, side="lower", reads="numbers")


def _absolute_error(text: str) -> Metric:
    _, cap = check_range("The range of absolute-error", 0, _distance(text))
    return Metric(lambda rows: np.minimum(rows.distances(), cap), high=cap, reads="numbers")


def _robust_error(text: str) -> Metric:
    radius = _distance(text)

    def values(rows: Outcomes) -> Array:
        # A row that is not certified may still be safe, so only plain errors show a model's faults.
        assert rows.radii is not None
        return rows.wrong if rows.lenient else rows.wrong | (rows.radii <= radius)

    return Metric(values, needs="radii")


def _distance(text: str) -> float:
    if not re.fullmatch(r"(\d{1,30}\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text):
        raise InputError(f"The brackets need a distance of 0 or more, such as 0.5, not {text!r}.")
    return float(text)


@dataclass(frozen=True)
class Kind:
    """A kind of metric. In `phrase` and `meaning`, {} or {0} is what is in its brackets."""

    bracket: str
    """What users put in its brackets, if anything. `CLASS` is checked against the classes."""
    make: Callable[[str], Metric]
    phrase: str
    meaning: str = ""
    """A definition, if the phrase is not one."""
    percent: bool = True


KINDS = {
    "error": Kind(
        "", lambda _: Metric(), "the error", "the share of cases that are answered wrongly"
    ),
    "accuracy": Kind(
        "",
        lambda _: Metric(lambda rows: ~rows.wrong, side="lower"),
        "the accuracy",
        "the share of cases that are answered correctly",
    ),
    "balanced-error": Kind(
        "",
        lambda _: Metric(form="balanced"),
        "the average error over the classes",
        "the error within each class, averaged so that a rare class counts as much as a common one",
    ),
    "recall": Kind("CLASS", _recall, "the share of '{}' cases that are found"),
    "precision": Kind("CLASS", _precision, "the share of '{}' answers that are right"),
    "false-positive-rate": Kind(
        "CLASS", _false_positive_rate, "the share of other cases that are called '{}'"
    ),
    "f1": Kind(
        "CLASS",
        lambda _: Metric(side="lower", form="f1"),
        "the F1 score for '{}'",
        "a score from 0 to 1 that is high only if few '{}' cases are missed and few alarms are "
        "false",
        percent=False,
    ),
    "macro-f1": Kind(
        "",
        lambda _: Metric(side="lower", form="f1"),
        "the average F1 score",
        "the average over the classes of a score from 0 to 1 that is high only if few cases of the "
        "class are missed and few alarms are false",
        percent=False,
    ),
    "auc": Kind(
        "",
        lambda _: Metric(side="lower", form="auc", needs="scores"),
        "the AUC",
        "the chance that a positive case scores higher than a negative one, where a tie counts a "
        "half. It is 0.5 for guessing, and 1 for a perfect ranking",
        percent=False,
    ),
    "top-error": Kind(
        "K",
        _top_error,
        "the top-{} error",
        "the share of cases whose true class is not among the {} with the highest scores",
    ),
    "within": Kind("T", _within, "the share of predictions within {} of the truth"),
    "absolute-error": Kind(
        "CAP",
        _absolute_error,
        "the average error, capped at {},",
        "the average distance from prediction to truth, where a distance above {0} counts as {0}",
        percent=False,
    ),
    "robust-error": Kind(
        "RADIUS",
        _robust_error,
        "the error under any attack of size {}",
        "the share of inputs that are answered wrongly, or would be after some change of at most "
        "{} in Euclidean length",
    ),
    "mean": Kind(
        "",
        lambda _: Metric(lambda rows: rows.truth, side="lower", reads="values"),
        "the average value",
        "the average of the values over all cases of this kind, not only those in the sample",
        percent=False,
    ),
}


def split_name(name: str) -> tuple[str, str, str]:
    """A metric's kind, what is in its brackets, and `difference`, `gap` or nothing.

    >>> split_name("recall[<=50K]-gap"), split_name("auc-difference")
    (('recall', '<=50K', 'gap'), ('auc', '', 'difference'))
    """
    if not (found := _NAME.fullmatch(name)) or (found[2] and found[4]):
        return name, "", ""
    return found[1], (found[3] or "").strip(), found[2] or found[4] or ""


def open_metric(name: str, losses: Mapping[str, Loss], span: tuple[float, float]) -> Metric:
    """The metric that a name such as `recall[bad]` stands for. `span` is the range of `mean`."""
    kind, inside, suffix = split_name(name)
    if kind in losses and not inside:
        metric = _own(losses[kind])
    else:
        bracket = KINDS[check_choice("metric", kind, KINDS)].bracket
        if bool(bracket) != bool(inside):
            form = f"{kind}[{bracket}]" if bracket else f"{kind}, with no brackets"
            raise InputError(f"Write the metric {name!r} as {form}.")
        metric = replace(KINDS[kind].make(inside), label=inside if bracket == "CLASS" else None)
    metric = replace(metric, name=f"{kind}[{inside}]" if inside else kind, kind=kind, inside=inside)
    if metric.reads == "values":
        metric = replace(metric, low=span[0], high=span[1])
    if not suffix:
        return metric
    if metric.needs == "radii":
        raise InputError(
            f"There is no {name}. A proof of robustness bounds each model or subgroup from one "
            "side only, so bound each by itself."
        )
    derived = replace(metric, name=f"{metric.name}-{suffix}", base=metric)
    width = metric.high - metric.low
    if suffix == "gap":
        return replace(derived, form="gap", side="upper", low=0.0, high=width)

    def difference(rows: Outcomes) -> Array:
        assert rows.rival is not None
        return np.asarray(metric.values(rows).astype(np.float64) - metric.values(rows.rival))

    derived = replace(derived, values=difference, low=-width, high=width, paired=True)
    apart = metric.form == "f1" or (metric.condition and metric.condition_reads != "label")
    return replace(derived, form="difference") if apart else derived


def _own(loss: Loss) -> Metric:
    low, high = float(loss.low), float(loss.high)

    def values(rows: Outcomes) -> Array:
        truth, answers = rows.typed()
        if loss.scores:
            assert rows.scores is not None
            answers, rows = rows.scores.copy(), replace(rows, uncut=True)  # Scores have no ties.
        with reraise(f"The function of {loss.name!r} failed on arrays of labels and answers"):
            given = np.asarray(loss.function(truth, answers))
            given = np.array(given.tolist()) if given.dtype == object else given
        if given.shape != truth.shape or given.dtype.kind not in "biuf":
            raise InputError(
                f"The function of {loss.name!r} must return one number for each of the "
                f"{len(truth):,} rows, not {given.dtype} of shape {given.shape}."
            )
        if given.dtype == bool and (low, high) == (0, 1):
            return rows.settled(given, best=False, worst=True)
        losses = rows.settled(given.astype(np.float64), best=low, worst=high)
        if len(outside := np.flatnonzero(~((losses >= low) & (losses <= high)))):
            raise InputError(
                f"{loss.name!r} is {losses[outside[0]]} on row {outside[0]} (counting from 0), "
                f"outside its stated range of {loss.low} to {loss.high}. State a range that holds "
                "for every possible row, or clip the loss."
            )
        return losses

    if loss.scores:
        return Metric(values, low=low, high=high, needs="scores")
    return Metric(values, low=low, high=high, reads="either")

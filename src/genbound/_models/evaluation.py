"""The one evaluator: a pass of the model itself over a sample, and the class that it picks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument, out_of_memory, summary
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.text import listing
from genbound._data.classes import output_indices, positions
from genbound._data.digests import row_hashes
from genbound._data.labels import Array, encode, label_text
from genbound._data.rows import Rows, count, is_numeric, is_table, join, take
from genbound._data.source import Sample, shifted
from genbound._models.predictor import Feed, Predictor

Classes = NDArray[np.int32]

TIE, UNKNOWN = -1, -2
"""In place of a class: two scores are the largest, or the answer names no class."""

_SIGNED = Note(
    "one-output",
    "The model's one output takes both signs, so it is no probability. It was read as a logit: the "
    "second class above 0.",
)


def top_classes(scores: Array) -> Classes:
    """The position of each row's largest score."""
    top = scores.argmax(axis=1)
    tied = np.count_nonzero(scores == scores[np.arange(len(top)), top, None], axis=1) > 1
    return np.where(tied, TIE, top).astype(np.int32)


def read_answers(predictor: Predictor, answers: Array) -> tuple[Classes, tuple[Note, ...]]:
    """The classes that a whole sample's labels or single outputs stand for, and how."""
    threshold, notes = predictor.threshold, ()
    if threshold is None:
        if answers.dtype.kind != "f" or _are_labels(predictor, answers):
            return _from_labels(predictor, answers)
        if len(predictor.classes) != 2 or not answers.min() < 0 < answers.max():
            raise unclear_output(predictor, answers)
        return _from_scores(answers, 0.0, ties=True), (_SIGNED,)
    return _from_scores(answers, threshold, ties=predictor.options.threshold is None), notes


def looks_like_probabilities(predictor: Predictor, answers: Array) -> bool:
    """Whether these first answers already show that a threshold must be asked for."""
    if predictor.threshold is not None or answers.dtype.kind != "f" or answers.ndim > 1:
        return False
    inside = len(answers) >= 256 and answers.min() >= 0 and answers.max() <= 1
    return bool(inside) and not _are_labels(predictor, answers)


def unclear_output(predictor: Predictor, answers: Array) -> InputError:
    """The question to ask about one output that may be a logit, a probability or neither."""
    seen = f"{predictor.name} gives one number for each row, from {answers.min():.3g} to "
    seen += f"{answers.max():.3g} here"
    if len(predictor.classes) > 2:
        return InputError(
            f"{seen}, and these are not the data's {len(predictor.classes)} labels. It may be a "
            "regressor, not a classifier."
        )
    return InputError(
        f"{seen}, and nothing proves whether that is a logit or a probability. Say above which "
        f"value it means the second class, as in {argument('threshold', 0.5)}."
    )


def _from_scores(scores: Array, threshold: float, ties: bool) -> Classes:
    classes = (scores > threshold).astype(np.int32)  # In the scores' precision, as users compare.
    return np.where(scores == threshold, np.int32(TIE), classes) if ties else classes


def _are_labels(predictor: Predictor, answers: Array) -> bool:
    if predictor.model.answers_labels:
        return True
    values = np.unique(answers)
    if len(predictor.classes) > 2 and (values == values.round()).all():
        return True
    known = positions(predictor.classes)
    return len(values) <= len(known) and all(label_text(value) in known for value in values)


def _from_labels(predictor: Predictor, answers: Array) -> tuple[Classes, tuple[Note, ...]]:
    if answers.dtype.kind in "OT":
        seen: dict[str, int] = {}
        spelt = (x if isinstance(x, str) else label_text(x) for x in answers.tolist())
        values, codes = seen, np.array([seen.setdefault(text, len(seen)) for text in spelt])
        texts = list(map(label_text, values))
    else:
        distinct, codes = np.unique(answers, return_inverse=True)
        texts = list(map(label_text, distinct))
    model, classes = predictor.model, predictor.classes
    index = positions(classes if model.classes is None else map(label_text, model.classes))
    ordered = predictor.options.classes is not None and not index.keys() & set(texts)
    if model.answers_positions or (ordered and model.classes is None):
        index = positions(map(str, range(len(classes))))
    guesses = np.array([index.get(text, UNKNOWN) for text in texts], np.int32)[codes]
    unknown = [text for text in texts if text not in index]
    message = (
        f"The model answers {listing(unknown, 5)}, which is none of the labels {listing(classes)}. "
        "Each such answer counts as an error."
    )
    return guesses, (Note("unknown-answers", message),) if unknown else ()


# The one probe for a model whose answer to a row depends on chance, or on the rest of the batch.
#
# A bound needs each row's loss to be independent of the other rows'. A model that draws its noise
# once a call, or mixes its batch, breaks that unless it is called on one row at a time.


_FEWEST_PROBED, _MOST_PROBED, _SHARE, _CALLS = 64, 512, 32, 8

RANDOM = Note(
    "random-model",
    "The model answers differently each time. The bound is for fresh noise on each example.",
)
BATCHED = Note(
    "batch-dependent",
    "The model's answers depend on the rest of the batch. The bound is for one example at a time.",
)


class Probe:
    """Asks again, in small calls, about a few rows spread evenly over a sample of `n`."""

    def __init__(self, ask: Callable[[Rows], Array], n: int, epsilon: float) -> None:
        rows = min(n, max(_FEWEST_PROBED, min(_MOST_PROBED, n // _SHARE)))
        self._ask, self._positions = ask, np.arange(rows) * n // rows
        self._per_call = max(1, rows // _CALLS)
        self._tolerance = 64 * max(2.0**-15, epsilon)

    def check(self, rows: Rows, answers: Array, start: int) -> Note | None:
        """Why this batch's `answers` cannot be trusted, or `None`. It begins at row `start`."""
        first, stop = np.searchsorted(self._positions, [start, start + len(answers)])
        chosen = self._positions[first:stop] - start
        calls = -(-len(chosen) // self._per_call)
        for group in (chosen[offset::calls] for offset in range(calls)):
            again = self._ask(take(rows, group))
            if self._differ(again, answers[group], answers):
                repeats = (self._ask(take(rows, group)) for _ in range(3))
                return RANDOM if any(self._differ(x, again, answers) for x in repeats) else BATCHED
        return None

    def _differ(self, one: Array, other: Array, batch: Array) -> bool:
        if one.shape != other.shape:
            return True
        if one.dtype.kind != "f" or other.dtype.kind != "f" or (batch == batch.round()).all():
            return bool((one != other).any())
        size = np.abs(batch[np.isfinite(batch)]).max(initial=0)
        return not np.allclose(one, other, rtol=0, atol=self._tolerance * size)


_BATCH_VALUES, _FEWEST_ROWS, _MOST_ROWS, _TOKEN_ROWS = 2**19, 8, 4096, 64
_BATCH_PIXELS = 2**15

Measure = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Answers:
    """What a model says on each row of a sample.

    `guesses` and `truth` are positions in `classes`, and a guess may be `TIE` or `UNKNOWN`. Where
    the predictor has no classes, they are its numbers and the labels as they are.
    """

    classes: tuple[str, ...]
    guesses: Array
    truth: Array | None
    """`None` for unlabelled rows."""
    hashes: NDArray[np.uint64]
    """Of each row's values, to find repeats."""
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]
    one_at_a_time: bool
    """Whether the model's answers depend on chance or on the batch, so each row had its call."""
    measured: Array | None = None
    """What `measure` made of each row's scores."""

    @property
    def n(self) -> int:
        """The number of rows."""
        return len(self.guesses)

    @cached_property
    def wrong(self) -> NDArray[np.bool_]:
        """Where the model errs. A tie is an error."""
        assert self.truth is not None
        return np.not_equal(self.guesses, self.truth)

    @cached_property
    def sizes(self) -> NDArray[np.intp]:
        """The rows of each class."""
        assert self.truth is not None
        return np.bincount(self.truth, minlength=len(self.classes))

    @cached_property
    def errors(self) -> NDArray[np.intp]:
        """The errors among the rows of each class."""
        assert self.truth is not None
        return np.bincount(self.truth[self.wrong], minlength=len(self.classes))


def near_chance(answers: Answers) -> tuple[Note, ...]:
    """Warn if the model errs nearly as often as guessing does, overall and class by class.

    A model that weighs a rare class up can err more than always guessing the commonest one.
    """
    present, error = answers.sizes > 0, answers.wrong.mean()
    balanced = np.mean(answers.errors[present] / answers.sizes[present])
    guessing = 1 - answers.sizes.max() / answers.n or 1
    if error < 0.8 * guessing or balanced < 0.8 * (1 - 1 / present.sum()):
        return ()
    message = (
        f"The model errs on {error:.0%} of examples, near chance. The preprocessing or the order "
        f"of {argument('classes')} may be wrong."
    )
    return (Note("near-chance", message),)


def evaluate(predictor: Predictor, sample: Sample, measure: Measure | None = None) -> Answers:
    """Call the model on every row of the sample once, and on a few of them twice.

    `measure` gives a number for each row of a batch of scores, which are not kept themselves.
    """
    feed = predictor.feed(sample)
    with predictor.model.running():
        result = _one_pass(predictor, feed, sample, None, measure)
        if isinstance(result, Note):
            result = _one_pass(predictor, feed, sample, result, measure)
    assert isinstance(result, Answers)
    return result


def arguments(predictor: Predictor, sample: Sample, title: str) -> Iterator[tuple[slice, Any]]:
    """One pass in the evaluator's batches: which rows, and what the model is called with."""
    feed = predictor.feed(sample)
    size = _batch_rows(feed, sample)
    for start, rows, _ in track(_batches(feed, size), title, -(-sample.n // size)):
        alone = count(rows) == 1 and not feed.model.whole_chunks  # A `squeeze()` may fail on it.
        yield slice(start, start + count(rows)), feed.argument(join([rows] * (1 + alone)))


def _one_pass(
    predictor: Predictor, feed: Feed, sample: Sample, unsteady: Note | None, measure: Measure | None
) -> Answers | Note:
    """The answers, or why they must be asked for one row at a time."""
    ask, classes = partial(_ask, feed, sample), predictor.classes
    probe = Probe(ask, sample.n, predictor.model.epsilon(sample.first))
    said, truth, measured, hashes = [], [], [], np.empty(sample.n, np.uint64)
    size = 1 if unsteady else _batch_rows(feed, sample)
    batches = _batches(feed, size)
    for start, rows, y in track(batches, "Evaluating", -(-sample.n // size)):
        answers = ask(rows, start)
        if answers.shape[1:] != feed.first.shape[1:]:
            raise InputError(f"{feed.model.name} gives different numbers of scores for each batch.")
        if not unsteady and (note := probe.check(rows, answers, start)):
            return note
        if classes and not start and looks_like_probabilities(predictor, answers):
            raise unclear_output(predictor, answers)
        said.append(top_classes(answers) if answers.ndim > 1 else answers.copy())
        hashes[start : start + len(answers)] = row_hashes(rows)
        if measure is not None:
            measured.append(measure(answers))
        if y is not None:
            truth.append(_positions(sample, classes, y, start) if classes else y)
    guesses = np.concatenate(said)
    notes: tuple[Note, ...] = ()
    if classes and feed.first.ndim == 1:
        guesses, notes = read_answers(predictor, guesses)
    assumed = tuple(note for note in notes if note.code == "one-output")
    warnings = tuple(note for note in (unsteady, *notes) if note and note not in assumed)
    labels = np.concatenate(truth) if truth else None
    kept = np.concatenate(measured) if measured else None
    return Answers(classes, guesses, labels, hashes, assumed, warnings, unsteady is not None, kept)


def _batch_rows(feed: Feed, sample: Sample) -> int:
    if feed.model.whole_chunks:
        return sample.n
    first, plain = sample.first, feed.shaping is None or feed.shaping.is_identity
    tokens = plain and is_numeric(first) and first.dtype.kind == "i" and first.dtype.itemsize >= 4
    if tokens or (feed.shaping is None and not is_table(first)):
        return _TOKEN_ROWS  # Each costs far more than a pixel.
    rows = _BATCH_VALUES // math.prod(sample.shape)
    if feed.model.convolves_on_cpu:
        rows = min(rows, _BATCH_PIXELS // math.prod(sorted(sample.shape)[-2:]))
    return max(_FEWEST_ROWS, min(_MOST_ROWS, rows))


def _batches(feed: Feed, size: int) -> Iterator[tuple[int, Rows, Array | None]]:
    for start, chunk, y in feed.picked.chunks():
        rows = feed.arrange(chunk, start)
        for at in range(0, count(rows), size):
            part = slice(at, at + size)
            yield start + at, take(rows, part), None if y is None else y[part]


def _ask(feed: Feed, sample: Sample, rows: Rows, start: int | None = None) -> Array:
    """The answers for these rows. `start` is the first one's number, if they stand in a run."""
    try:
        answers = feed.ask(rows)
    except Exception as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        _blame_a_cell(feed, sample, rows, start)
        where = "" if start is None else f", in the batch from {sample.place(start)}"
        message = f"{feed.model.name} fails on {sample.name}{where}: {summary(error)}."
        raise InputError(message) from error
    if answers.dtype.kind == "f" and np.isnan(answers).any():
        row = int(np.isnan(answers).reshape(len(answers), -1).any(axis=1).argmax())
        _blame_a_cell(feed, sample, rows, start)
        where = "" if start is None else f", {sample.place(start + row)}"
        raise InputError(f"The model's output is NaN for {sample.name}{where}.")
    return answers


def _blame_a_cell(feed: Feed, sample: Sample, rows: Rows, start: int | None) -> None:
    """Where a model fails on numbers that are missing or infinite, raise and name the first."""
    if feed.shaping is not None and start is not None and is_numeric(rows):
        feed.shaping.finish(rows, sample.name, shifted(sample.place, start))


def _positions(sample: Sample, classes: tuple[str, ...], y: Array, start: int) -> Classes:
    names, codes = encode(y, sample.name, shifted(sample.place, start))
    found: Classes = np.array(output_indices(sample, classes, names), np.int32)[codes]
    return found

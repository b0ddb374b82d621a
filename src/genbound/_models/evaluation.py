"""The one evaluator: a pass of the model itself over a sample, and the class that it picks."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument, out_of_memory, summary
from genbound._base.notes import Note, doubt, settle
from genbound._base.progress import track
from genbound._base.text import listing
from genbound._data.digests import row_hashes
from genbound._data.labels import Array, encode, label_text, output_indices, positions
from genbound._data.rows import Rows, Sample, count, is_numeric, is_table, join, shifted, take
from genbound._models.predictor import BINARY, Feed, Predictor
from genbound._models.scores import check_logits, check_score

Classes = NDArray[np.int32]

TIE, UNKNOWN = -1, -2
"""In place of a class: two scores are the largest, or the answer names no class."""

_SIGNED = Note(
    "one-output",
    "The model's one output is a logit, so a value above 0 means the second class.",
)


def top_classes(scores: Array) -> Classes:
    """The position of each row's largest score."""
    top = scores.argmax(axis=1)
    tied = np.count_nonzero(scores == scores[np.arange(len(top)), top, None], axis=1) > 1
    return np.where(tied, TIE, top).astype(np.int32)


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
        f"{seen}, and it does not say whether that is a logit or a probability. Say above which "
        f"value it means the positive class, as in {argument('threshold', 0.5)}."
    )


def _whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def _are_labels(predictor: Predictor, answers: Array) -> bool:
    if answers.dtype.kind != "f":
        return True
    values, known = np.unique(answers), positions(predictor.classes)
    if _whole(values) and (predictor.model.answers_labels or len(predictor.classes) > 2):
        return True
    known |= positions(map(label_text, predictor.model.classes or ()))
    return len(values) <= len(known) and all(label_text(value) in known for value in values)


def _from_labels(predictor: Predictor, answers: Array) -> Classes:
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
    numbers = positions(map(str, range(len(classes))))
    ordered = predictor.options.get("classes") is not None and not index.keys() & set(texts)
    if model.answers_positions or (ordered and model.classes is None):
        index = numbers
    unknown = [text for text in texts if text not in index]
    misspelt = {text.casefold() for text in unknown} & {name.casefold() for name in index}
    scores = len(classes) == 2 and len(unknown) > 2 and answers.dtype.kind in "iu"
    if unknown and (misspelt or scores or unknown == texts or numbers.keys() >= set(texts)):
        doubt(
            "unknown-answers",
            f"{model.name} gives answers that may be scores, or the labels in another spelling or "
            "numbering.",
            f"It answers {listing(unknown, 5)}, and the labels are {listing(classes)}. If it "
            f"counts the classes from 0, list them with {argument('classes')}. For scores, give "
            f"{argument('threshold')}.",
        )
    found: Classes = np.array([index.get(text, UNKNOWN) for text in texts], np.int32)[codes]
    return found


# The one probe for a model whose answer to a row depends on chance, or on the rest of the batch.
#
# A bound needs each row's loss to be independent of the other rows'. A model that draws its noise
# once a call, or mixes its batch, breaks that unless it is called on one row at a time.


_FEWEST_PROBED, _MOST_PROBED, _SHARE, _CALLS = 64, 512, 32, 8

RANDOM = Note(
    "random-model",
    "The model answers at random, so it was called once for each row. The bound is for its error "
    "on average over that randomness.",
)
BATCHED = Note("batch-dependent", "The model's answer for a row depends on the rest of its batch.")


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
        if {one.dtype.kind, other.dtype.kind} - set("biuf"):
            return list(map(label_text, one.flat)) != list(map(label_text, other.flat))
        if {one.dtype.kind, other.dtype.kind, batch.dtype.kind} != {"f"} or _whole(batch):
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
    scores: Array | None = None
    """A column for each class, or one score for the second class. Kept only if they are needed."""
    positive: int = 1
    """The position of the class that a high score stands for, if there are two."""
    threshold: float | None = None
    """Above this, `positive_scores` was read as the positive class."""
    strays: Array | None = None
    """The model's own answers on the rows where the guess is `UNKNOWN`."""

    @cached_property
    def probabilities(self) -> bool:
        """Whether the scores are probabilities."""
        scores = self.scores
        if scores is None or scores.min() < 0 or scores.max() > 1:
            return False
        return scores.ndim == 1 or bool(np.allclose(scores.sum(axis=1), 1, atol=0.02))

    @cached_property
    def positive_scores(self) -> Array:
        """With two classes, each row's score for the positive one. Two logits give its softmax."""
        scores = self.scores
        assert scores is not None
        if len(self.classes) != 2:
            raise InputError(f"One score needs two classes, and there are {len(self.classes):,}.")
        if scores.ndim == 1:
            # A single score of a model that names its classes is for the second of them.
            return scores if self.positive else 1 - scores if self.probabilities else -scores
        if scores.min() >= 0 and scores.max() <= 1:
            return scores[:, self.positive]
        lead = scores[:, self.positive].astype(np.float64) - scores[:, 1 - self.positive]
        return np.asarray(np.exp(-np.logaddexp(0, -lead)))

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
        f"The model errs on {error:.0%} of examples, about as often as guessing would. If you "
        f"expected better, check the preprocessing and the order of {argument('classes')}."
    )
    return (Note("near-chance", message),)


def evaluate(
    predictor: Predictor,
    sample: Sample,
    measure: Measure | None = None,
    *,
    scores: bool = False,
    checked: bool = True,
) -> Answers:
    """Call the model on every row of the sample once, and on a few of them twice.

    With `scores` the model's scores are kept. `measure` instead gives a number for each row of a
    batch of scores. Unless `checked`, the threshold is not compared with the scores.
    """
    feed = predictor.feed(sample)
    settle()
    scored = feed.with_scores() if scores or predictor.cut is not None else None
    apart = scored is not None and scored.scored
    said = _pass(predictor, feed, sample, measure, keep=scored is not None and not apart)
    if scored and apart:
        said = replace(said, scores=_pass(predictor, scored, sample, None, keep=True).scores)
    if said.scores is not None and said.scores.shape[1:] not in ((), (len(said.classes),)):
        raise InputError(f"{predictor.name} does not give one score for each class.")
    if apart and predictor.classes and _are_labels(predictor, said.guesses):
        _check_agreement(predictor, said)
    if predictor.classes and (predictor.cut is not None or feed.first.ndim == 1):
        said = _decided(predictor, said, checked)
    return said


def _check_agreement(predictor: Predictor, said: Answers) -> None:
    """Refuse scores that contradict the model's own labels, as those of an exported SVC do."""
    assert said.scores is not None
    own = _from_labels(predictor, said.guesses)
    if len(said.classes) > 2:
        agree = np.mean(said.scores.argmax(axis=1) == own) >= 0.75
    else:
        ours, others = (said.positive_scores[(own == said.positive) == x] for x in (True, False))
        agree = not len(ours) or not len(others) or np.median(ours) >= np.median(others)
        if said.truth is not None and not len(ours) * len(others):
            # It always gives one label, so only the true labels can show which way scores run.
            check_score(predictor.name, said.positive_scores, said.truth == said.positive, None)
    if not agree:
        doubt(
            "score-backwards",
            f"The scores of {predictor.name} contradict its own labels, so their columns may not "
            "be in the order of its classes.",
            "Pass a function that returns its scores in that order.",
        )


def _decided(predictor: Predictor, said: Answers, checked: bool) -> Answers:
    """The answers, with a class in place of each label or single score."""
    name, given = predictor.name, said.guesses
    if (cut := predictor.cut) is not None:
        scores, high = said.positive_scores, said.positive
        if said.truth is not None:
            check_score(name, scores, said.truth == high, cut if checked else None)
        # They are compared in their own precision, as the model's user compares them.
        guesses = np.where(scores > cut, high, 1 - high).astype(np.int32)
        return replace(said, guesses=guesses, threshold=float(cut))
    if predictor.threshold is not None or not _are_labels(predictor, given):
        return _at_own_threshold(predictor, replace(said, scores=given))
    guesses = _from_labels(predictor, given)
    strays = given[guesses == UNKNOWN].astype(object)
    message = f"On {len(strays):,} rows the model's answer is no label, and counts as an error."
    notes = (Note("unknown-answers", message),) if len(strays) else ()
    return replace(said, guesses=guesses, strays=strays, warnings=(*said.warnings, *notes))


def _at_own_threshold(predictor: Predictor, said: Answers) -> Answers:
    """One output, for which the user gave no threshold: a probability or a logit, or a refusal."""
    model, scores, threshold = predictor.model, said.guesses, predictor.threshold
    if threshold is None:
        for_second = predictor.positive == 1 or model.classes is not None
        if len(said.classes) != 2 or not for_second or not scores.min() < 0 < scores.max():
            raise unclear_output(predictor, scores)
        said, threshold = replace(said, assumptions=(_SIGNED,)), 0.0
    if threshold == 0 and model.one_output == "no logit":
        evidence = f"{model.name} was not trained with a logistic objective, so it gives no logits."
        doubt("one-output", evidence, f"Give its threshold, as in {argument('threshold', 0.5)}.")
    elif threshold == 0 and model.one_output == "unknown" and said.truth is not None:
        check_logits(model.name, scores, said.truth == 1)
    if said.classes not in BINARY and said.truth is not None:
        check_score(model.name, scores, said.truth == 1, None)
    guesses = np.where(scores == threshold, TIE, scores > threshold).astype(np.int32)
    return replace(said, guesses=guesses, threshold=threshold)


def _pass(
    predictor: Predictor, feed: Feed, sample: Sample, measure: Measure | None, keep: bool
) -> Answers:
    """A pass in batches or, if the answers turn out to depend on the batch, row by row."""
    with predictor.model.running():
        result = _one_pass(predictor, feed, sample, None, measure, keep)
        if result is BATCHED or (result is RANDOM and _normalises_batches(feed)):
            remedy = "A bound would only hold if, in use, you call it on one row at a time."
            doubt(BATCHED.code, BATCHED.message, remedy)
            settle()
        if isinstance(result, Note):
            result = _one_pass(predictor, feed, sample, result, measure, keep)
    assert isinstance(result, Answers)
    return result


def _normalises_batches(feed: Feed) -> bool:
    """Whether a call runs BatchNorm in training mode, which dropout would hide from the probe."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    run: list[Any] = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda x, _: run.append(x)):
        feed.model.call(feed.example())
    return any(x.training and "BatchNorm" in type(x).__name__ for x in run)


def arguments(predictor: Predictor, sample: Sample, title: str) -> Iterator[tuple[slice, Any]]:
    """One pass in the evaluator's batches: which rows, and what the model is called with."""
    feed = predictor.feed(sample)
    size = _batch_rows(feed, sample)
    for start, rows, _ in track(_batches(feed, size), title, -(-sample.n // size)):
        alone = count(rows) == 1 and not feed.model.whole_chunks  # A `squeeze()` may fail on it.
        yield slice(start, start + count(rows)), feed.argument(join([rows] * (1 + alone)))


def _one_pass(
    predictor: Predictor,
    feed: Feed,
    sample: Sample,
    unsteady: Note | None,
    measure: Measure | None,
    keep: bool,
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
        if (
            classes
            and not start
            and not feed.scored
            and looks_like_probabilities(predictor, answers)
        ):
            raise unclear_output(predictor, answers)
        said.append(top_classes(answers) if answers.ndim > 1 and not keep else answers.copy())
        hashes[start : start + len(answers)] = row_hashes(rows)
        if measure is not None:
            measured.append(measure(answers))
        if y is not None:
            truth.append(_positions(sample, classes, y, start) if classes else y)
    # Labels may be numbers in one batch, and have text among them in the next.
    mixed = len({x.dtype.kind in "biuf" for x in said}) > 1
    given = np.concatenate(said, dtype=object if mixed else None)
    return Answers(
        classes,
        top_classes(given) if given.ndim > 1 else given,
        np.concatenate(truth) if truth else None,
        hashes,
        assumptions=(),
        warnings=(RANDOM,) if unsteady is RANDOM else (),
        one_at_a_time=unsteady is not None,
        measured=np.concatenate(measured) if measured else None,
        scores=given if keep else None,
        positive=predictor.positive,
    )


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
        _name_a_cell(feed, sample, rows, start)
        where = "" if start is None else _failing_row(feed, sample, rows, start)
        message = f"{feed.model.name} fails on {sample.name}{where}: {summary(error)}."
        raise InputError(message) from error
    if answers.dtype.kind == "f" and np.isnan(answers).any():
        row = int(np.isnan(answers).reshape(len(answers), -1).any(axis=1).argmax())
        _name_a_cell(feed, sample, rows, start)
        where = "" if start is None else f", {sample.place(start + row)}"
        raise InputError(f"The model's output is NaN for {sample.name}{where}.")
    return answers


def _failing_row(feed: Feed, sample: Sample, rows: Rows, start: int) -> str:
    """Where a row stands that the model fails on, found by halving a batch that it failed on."""
    while (n := count(rows)) > 1:
        for part in (slice(0, n // 2), slice(n // 2, n)):
            try:
                feed.ask(take(rows, part))
            except Exception:
                rows, start = take(rows, part), start + part.start
                break
        else:
            return f", in the batch from {sample.place(start)}"
    return f", {sample.place(start)}"


def _name_a_cell(feed: Feed, sample: Sample, rows: Rows, start: int | None) -> None:
    """Where a model fails on numbers that are missing or infinite, raise and name the first."""
    if feed.shaping is not None and start is not None and is_numeric(rows):
        feed.shaping.finish(rows, sample.name, shifted(sample.place, start))


def _positions(sample: Sample, classes: tuple[str, ...], y: Array, start: int) -> Classes:
    names, codes = encode(y, sample.name, shifted(sample.place, start))
    found: Classes = np.array(output_indices(sample, classes, names), np.int32)[codes]
    return found

"""The one evaluator: a pass of the model itself over a sample, and the class that it picks."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, out_of_memory, summary, trying
from genbound._base.notes import Note, doubt, settle
from genbound._base.progress import track
from genbound._base.text import listing, quote
from genbound._data.digests import row_hashes
from genbound._data.examples import chunk_indices
from genbound._data.labels import Array, Membership, label_text, positions
from genbound._data.rows import Rows, Sample, count, is_numeric, is_table, take
from genbound._models.answers import TIE, UNKNOWN, Answers, check_logits, check_score
from genbound._models.predictor import BINARY, Feed, Predictor, two_or_more

Measure = Callable[[Array], Array]

RANDOM = Note(
    "random-model",
    "The model answers at random, so it was called once for each row. The bound is for its error "
    "on average over that randomness.",
)
BATCHED = Note("batch-dependent", "The model's answer for a row depends on the rest of its batch.")
_SIGNED = Note(
    "one-output", "The model's one output is a logit, so a value above 0 means the second class."
)

_FEWEST_PROBED, _MOST_PROBED, _SHARE, _CALLS = 64, 512, 32, 8
_BATCH_VALUES, _FEWEST_ROWS, _MOST_ROWS, _TOKEN_ROWS = 2**19, 8, 4096, 64
_BATCH_PIXELS = 2**15
_LEAST_TOLERANCE = 2.0**-9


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
    feed, classes, cut = predictor.feed(sample), predictor.classes, predictor.cut
    settle()
    scored = feed.with_scores() if scores or cut is not None else None
    apart = scored is not None and scored.scored
    with predictor.model.running():
        said = _pass(predictor, feed, measure, keep=scored is not None and not apart)
        if scored and apart:
            said = replace(said, scores=_pass(predictor, scored, None, keep=True).scores)
    if apart and classes and _are_labels(predictor, said.guesses):
        _check_agreement(predictor, said)
    if not classes or (cut is None and feed.first.ndim > 1):
        return said
    if cut is None:
        if predictor.threshold is None and _are_labels(predictor, said.guesses):
            return _from_labels(predictor, said)
        return _at_own_threshold(predictor, said)
    assert said.scores is not None
    high = predictor.positive
    if said.truth is not None:
        check_score(said.name, said.scores, said.truth == high, cut if checked else None)
    # They are compared in their own precision, as the model's user compares them.
    guesses = np.where(said.scores > cut, high, 1 - high).astype(np.int32)
    return replace(said, guesses=guesses, threshold=float(cut))


def arguments(predictor: Predictor, sample: Sample, title: str) -> Iterator[tuple[slice, Any]]:
    """One pass in the evaluator's batches: which rows, and what the model is called with."""
    feed = predictor.feed(sample)
    size = _batch_rows(feed)
    for start, rows, _ in track(_batches(feed, size), title, -(-sample.n // size)):
        given = rows if feed.model.whole_chunks else two_or_more(rows)
        yield slice(start, start + count(rows)), feed.argument(given)


def _pass(
    predictor: Predictor, feed: Feed, measure: Measure | None, keep: bool, why: Note | None = None
) -> Answers:
    """The answers in batches or, where there is a reason `why`, for one row at a time."""
    sample, classes = feed.sample, predictor.classes
    probe = Probe(partial(_ask, feed), sample.n, feed.model.epsilon(sample.first))
    said, truth, measured, hashes = [], [], [], np.empty(sample.n, np.uint64)
    written: Any = sample.written
    spelt_none = cache(lambda title: written(title).isin(["None"]).to_numpy())
    size, unsteady = 1 if why else _batch_rows(feed), None
    for start, rows, y in track(_batches(feed, size), "Evaluating", -(-sample.n // size)):
        answers = _ask(feed, rows, start)
        if answers.shape[1:] != feed.first.shape[1:]:
            raise InputError(f"{feed.model.name} gives different numbers of scores for each batch.")
        if not why and (unsteady := probe.check(rows, answers, start)):
            break
        said.append(answers.copy() if keep else _top_classes(answers).copy())
        hashes[start : start + len(answers)] = row_hashes(rows)
        if measure is not None:
            measured.append(measure(answers))
        if y is not None:
            truth.append(chunk_indices(sample, classes, y, start) if classes else y)
            if written and is_table(rows) and why is not RANDOM:
                _check_none_cells(feed, rows, answers, spelt_none)
    if unsteady:
        if unsteady is BATCHED or _normalises_batches(feed):
            remedy = "A bound would only hold if, in use, you call it on one row at a time."
            doubt(BATCHED.code, BATCHED.message, remedy)
            settle()
        return _pass(predictor, feed, measure, keep, unsteady)
    # Labels may be numbers in one batch, and have text among them in the next.
    mixed = len({x.dtype.kind in "biuf" for x in said}) > 1
    given = np.concatenate(said, dtype=object if mixed else None)
    return Answers(
        name=predictor.name,
        classes=classes,
        fixed_classes=feed.model.classes is not None or feed.first.ndim > 1,
        guesses=_top_classes(given),
        truth=np.concatenate(truth, dtype=np.int32 if classes else None) if truth else None,
        scores=_class_scores(predictor, given) if keep else None,
        positive=predictor.positive if len(classes) == 2 else None,
        assumptions=predictor.assumptions,
        warnings=(*predictor.warnings, RANDOM) if why is RANDOM else predictor.warnings,
        hashes=hashes,
        measured=np.concatenate(measured) if measured else None,
        one_at_a_time=why is not None,
    )


def _batch_rows(feed: Feed) -> int:
    sample, first = feed.sample, feed.sample.first
    if feed.model.whole_chunks:
        return sample.n
    plain = feed.examples is None or feed.examples.preprocessing.is_identity
    tokens = plain and is_numeric(first) and first.dtype.kind == "i" and first.dtype.itemsize >= 4
    if tokens or (feed.examples is None and not is_table(first)):
        return _TOKEN_ROWS  # Each costs far more than a pixel.
    rows = _BATCH_VALUES // math.prod(sample.shape)
    if feed.model.convolves_on_cpu:
        rows = min(rows, _BATCH_PIXELS // math.prod(sorted(sample.shape)[-2:]))
    return max(_FEWEST_ROWS, min(_MOST_ROWS, rows))


def _batches(feed: Feed, size: int) -> Iterator[tuple[int, Rows, Array | None]]:
    for start, chunk, y in feed.sample.chunks():
        rows = feed.arrange(chunk, start)
        for at in range(0, count(rows), size):
            part = slice(at, at + size)
            yield start + at, take(rows, part), None if y is None else y[part]


def _ask(feed: Feed, rows: Rows, start: int | None = None) -> Array:
    """The answers for these rows. `start` is the first one's number, if they stand in a run."""
    try:
        answers = feed.ask(rows)
        if answers.dtype.kind == "f" and np.isnan(answers).any():
            raise ValueError("its output is NaN")
    except Exception as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        if start is not None and feed.examples is not None:
            feed.examples.finite(rows, start)  # A cell that is missing is the likely cause.
        where = "" if start is None else _failing_row(feed, rows, start)
        message = f"{feed.model.name} fails on {feed.sample.name}{where}: {summary(error)}."
        raise InputError(message) from error
    return answers


def _failing_row(feed: Feed, rows: Rows, start: int) -> str:
    """Where a row stands that the model fails on, found by halving a batch that it failed on."""
    if (n := count(rows)) == 1:
        return f", {feed.sample.place(start)}"
    for part in (slice(0, n // 2), slice(n // 2, n)):
        try:
            _ask(feed, take(rows, part))
        except InputError:
            return _failing_row(feed, take(rows, part), start + part.start)
    return f", in the batch from {feed.sample.place(start)}"


def _check_none_cells(
    feed: Feed, rows: Rows, answers: Array, spelt_none: Callable[[Any], Array]
) -> None:
    """Refuse a text file's word None where the answers depend on whether it is a missing value.

    pandas reads it as missing, but programs seldom write a missing value so, and a model that
    records no categories may know it as one. `spelt_none` marks the word in a whole column.
    """
    for title in rows.columns[rows.isna().to_numpy().any(axis=0)]:
        if not (words := spelt_none(title)[rows.index]).any():
            continue
        as_text, other = rows[words].copy(), answers[words]
        as_text[title] = "None"
        with trying([]):  # A model that fails on the word cannot know it as a category.
            other = feed.ask(as_text)
        if _differ(other, answers[words], answers, _LEAST_TOLERANCE):
            doubt(
                "none-is-missing",
                f"The column {quote(str(title))} of {feed.sample.name} holds the word None, which "
                f"was read as a missing value. {feed.model.name} answers otherwise if it is text.",
                "If it is a category, pass the frame that pandas.read_csv(file, "
                "keep_default_na=False, na_values=['']) gives.",
            )


class Probe:
    """Asks again, in small calls, about a few rows spread evenly over a sample of `n`.

    A bound needs each row's loss to be independent of the other rows'. A model that draws its noise
    once a call, or mixes its batch, breaks that unless it is called on one row at a time.
    """

    def __init__(self, ask: Callable[[Rows], Array], n: int, epsilon: float) -> None:
        rows = min(n, max(_FEWEST_PROBED, min(_MOST_PROBED, n // _SHARE)))
        self._ask, self._positions = ask, np.arange(rows) * n // rows
        self._per_call = max(1, rows // _CALLS)
        self._tolerance = max(_LEAST_TOLERANCE, 64 * epsilon)

    def check(self, rows: Rows, answers: Array, start: int) -> Note | None:
        """Why this batch's `answers` cannot be trusted, or `None`. It begins at row `start`."""
        first, stop = np.searchsorted(self._positions, [start, start + len(answers)])
        chosen = self._positions[first:stop] - start
        calls = -(-len(chosen) // self._per_call)
        differ = partial(_differ, batch=answers, tolerance=self._tolerance)
        for group in (chosen[offset::calls] for offset in range(calls)):
            again = self._ask(take(rows, group))
            if differ(again, answers[group]):
                repeats = (self._ask(take(rows, group)) for _ in range(3))
                return RANDOM if any(differ(x, again) for x in repeats) else BATCHED
        return None


def _differ(one: Array, other: Array, batch: Array, tolerance: float) -> bool:
    """Whether answers differ, scores by more than `tolerance` times the largest in their batch."""
    if one.shape != other.shape:
        return True
    if {one.dtype.kind, other.dtype.kind} - set("biuf"):
        return list(map(label_text, one.flat)) != list(map(label_text, other.flat))
    if {one.dtype.kind, other.dtype.kind, batch.dtype.kind} != {"f"} or _whole(batch):
        return bool((one != other).any())
    size = np.abs(batch[np.isfinite(batch)]).max(initial=0)
    return not np.allclose(one, other, rtol=0, atol=tolerance * size)


def _normalises_batches(feed: Feed) -> bool:
    """Whether a call runs BatchNorm in training mode, which dropout would hide from the probe."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    run: list[Any] = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda x, _: run.append(x)):
        feed.model.call(feed.example())
    return any(x.training and "BatchNorm" in type(x).__name__ for x in run)


def _top_classes(answers: Array) -> Array:
    """The position of each row's largest score. Labels and single scores stay as they are."""
    if answers.ndim == 1:
        return answers
    top = answers.argmax(axis=1)
    tied = np.count_nonzero(answers == answers[np.arange(len(top)), top, None], axis=1) > 1
    return np.where(tied, TIE, top).astype(np.int32)


def _class_scores(predictor: Predictor, scores: Array) -> Array:
    """With two classes, each row's score for the positive one. Two logits give its softmax."""
    high = predictor.positive
    if scores.shape[1:] not in ((), (len(predictor.classes),)):
        raise InputError(f"{predictor.name} does not give one score for each class.")
    if len(predictor.classes) != 2 or (scores.ndim == 1 and high == 1):
        return scores
    probabilities = scores.min() >= 0 and scores.max() <= 1
    if scores.ndim == 1:  # A single score of a model that names its classes is for the second.
        return 1 - scores if probabilities else -scores
    if probabilities:
        return scores[:, high]
    lead = scores[:, high].astype(np.float64) - scores[:, 1 - high]
    return np.asarray(np.exp(-np.logaddexp(0, -lead)))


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


def _from_labels(predictor: Predictor, said: Answers) -> Answers:
    """The answers, with its class in place of each label."""
    found = Membership.of("the answers", said.guesses)
    texts, model, classes = list(found.values), predictor.model, predictor.classes
    index = positions(classes if model.classes is None else map(label_text, model.classes))
    numbers = positions(map(str, range(len(classes))))
    ordered = predictor.options.get("classes") is not None and not index.keys() & set(texts)
    if model.answers_positions or (ordered and model.classes is None):
        index = numbers
    guesses = found.mapped(index, UNKNOWN)
    if not (unknown := [text for text in texts if text not in index]):
        return replace(said, guesses=guesses)
    misspelt = {text.casefold() for text in unknown} & {name.casefold() for name in index}
    scores = len(classes) == 2 and len(unknown) > 2 and said.guesses.dtype.kind in "iu"
    if misspelt or scores or unknown == texts or numbers.keys() >= set(texts):
        doubt(
            "unknown-answers",
            f"{model.name} gives answers that may be scores, or the labels in another spelling or "
            "numbering.",
            f"It answers {listing(unknown, 5)}, and the labels are {listing(classes)}. If it "
            f"counts the classes from 0, list them with {argument('classes')}. For scores, give "
            f"{argument('threshold')}.",
        )
    spelt = np.array([None if text in index else text or "nan" for text in texts], object)
    rows = np.count_nonzero(guesses == UNKNOWN)
    message = f"On {rows:,} rows the model's answer is no label, and counts as an error."
    warnings = (*said.warnings, Note("unknown-answers", message))
    return replace(said, guesses=guesses, unknown_answers=spelt[found.codes], warnings=warnings)


def _check_agreement(predictor: Predictor, said: Answers) -> None:
    """Refuse scores that contradict the model's own labels, as those of an exported SVC do."""
    assert said.scores is not None
    own = _from_labels(predictor, said).guesses
    if len(said.classes) > 2:
        agree = np.mean(said.scores.argmax(axis=1) == own) >= 0.75
    else:
        ours, others = said.scores[own == said.positive], said.scores[own != said.positive]
        agree = not len(ours) or not len(others) or np.median(ours) >= np.median(others)
        if said.truth is not None and not len(ours) * len(others):
            # It always gives one label, so only the true labels can show which way scores run.
            check_score(said.name, said.scores, said.truth == said.positive, None)
    if not agree:
        doubt(
            "score-backwards",
            f"The scores of {said.name} contradict its own labels, so their columns may not "
            "be in the order of its classes.",
            "Pass a function that returns its scores in that order.",
        )


def _are_probabilities(scores: Array) -> bool:
    """Whether scores lie in [0, 1], apart from a few, or from marks such as −99 for failed rows."""
    inside = (scores >= 0) & (scores <= 1)
    marked = len(np.unique(scores[~inside])) <= 2 < len(np.unique(scores[inside]))
    return marked or bool(inside.mean() >= 0.95)


def _at_own_threshold(predictor: Predictor, said: Answers) -> Answers:
    """One output, for which the user gave no threshold: a probability or a logit, or a refusal."""
    model, scores, threshold = predictor.model, said.guesses, predictor.threshold
    if threshold is None:
        low, high = scores.min(), scores.max()
        seen = f"{model.name} gives one number for each row, from {low:.3g} to {high:.3g} here"
        if len(said.classes) > 2:
            raise InputError(f"{seen}, and these are not the data's labels. Is it a regressor?")
        for_second = predictor.positive == 1 or model.classes is not None
        signed = low < 0 < high and not _are_probabilities(scores)
        if len(said.classes) != 2 or not for_second or not signed:
            raise InputError(
                f"{seen}, and it does not say whether that is a logit or a probability. Say above "
                f"which value it means the positive class, as in {argument('threshold', 0.5)}."
            )
        said, threshold = replace(said, assumptions=(*said.assumptions, _SIGNED)), 0.0
    if threshold == 0 and model.one_output == "no logit":
        evidence = f"{model.name} was not trained with a logistic objective, so it gives no logits."
        doubt("one-output", evidence, f"Give its threshold, as in {argument('threshold', 0.5)}.")
    elif threshold == 0 and model.one_output == "unknown" and said.truth is not None:
        check_logits(model.name, scores, said.truth == 1)
    if said.classes not in BINARY and said.truth is not None:
        check_score(model.name, scores, said.truth == 1, None)
    guesses = np.where(scores == threshold, TIE, scores > threshold).astype(np.int32)
    scores = _class_scores(predictor, scores)
    return replace(said, guesses=guesses, scores=scores, threshold=threshold)

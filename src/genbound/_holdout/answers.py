"""From the arguments of a call to its `Outcomes`, by reading columns or by running models.

The second half of the file looks for evidence that answers are misread. Each kind would make a
bound too good, so each is a refusal that the user may override.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, ask, doubt, recomputing, settle
from genbound._base.options import Options
from genbound._base.text import fold, listing, quote
from genbound._data.checks import check_rows
from genbound._data.labels import (
    SYNONYMS,
    Array,
    check_spellings,
    in_order,
    label_text,
    parse_classes,
    positions,
)
from genbound._data.rows import to_array
from genbound._data.sample import Membership, split, table_of
from genbound._holdout.gate import CHOOSE, Gate
from genbound._holdout.metrics import KINDS, Outcomes
from genbound._holdout.sources import Column, HeldOut
from genbound._models.answers import TIE, UNKNOWN, check_score
from genbound.theory._means import rate_bound, weighted_bound

if TYPE_CHECKING:
    from genbound._holdout.models import Run

_FOR_MODELS = (
    *("arch", "features", "no_bias", "weights", "input_shape", "output"),
    *("drop", "rotate", "scale", "mean", "std"),
)
_PAIRS = (("0", "1"), ("False", "True"), ("-1", "1"))
_OUTCOME = re.compile(
    r"exactmatch|em|acc|accnorm|accuracy|(is)?(correct|wrong|ok)|success|pass(ed)?|match"
)
_MISSING = re.compile(r"nan|n/?a|#n/a|<na>|null|none|nil|\\n|\?|-", re.IGNORECASE)
_SENTINELS = ("-1", "-99", "-100", "-999")
_NO_CLASS = -3  # A verdict that equals no guess.
_FALSE_ALARM = 1e-4


def read_answers(
    held: HeldOut, gate: Gate, groups: Membership | None
) -> tuple[Outcomes, tuple[Note, ...]]:
    """The outcomes, and what the checks on rows have to say.

    Columns are read and rows are checked first, so that every question comes before a model's run.
    """
    sources, judge = _open_sources(held, gate, groups)
    read = [
        _from_column(held, gate, x, rival=at > 0) if isinstance(x, Column) else x
        for at, x in enumerate(sources)
    ]
    stored = [x.name for x in (*sources, judge) if isinstance(x, Column) and x.table is held.table]
    for name in (held.named("where", given).name for given in held.where):
        if name in stored or _OUTCOME.fullmatch(fold(name)):
            doubt(
                "picked-by-outcome",
                f"The rows are picked by {quote(name)}, which depends on the model's answers.",
                "A bound on those rows says nothing about the model as a whole.",
            )
    first = sources[0]
    notes = _check_rows(held, None if isinstance(first, Column) else first, groups, stored)
    settle()
    found = [x if isinstance(x, Outcomes) else x.outcomes() for x in read]
    unused = [run.unused_columns() for run in sources if not isinstance(run, Column)]
    if len(unused) == 2 and not unused[0] & unused[1]:  # Two models may take different columns.
        kept = (tuple(x for x in rows.warnings if x.code != "unused-columns") for rows in found)
        found = [replace(rows, warnings=own) for rows, own in zip(found, kept, strict=True)]
    for run, rows in zip(sources, found, strict=True):
        # The evaluator checks a model's scores against the labels, but only if it has them all.
        if not isinstance(run, Column) and rows.labelled is not None:
            _check_scores(rows, None if run.uncut else run.predictor.cut, gate)
    if found[0].classes and any(metric.kind not in KINDS for metric in gate.metrics):
        labels = held.table.column(held.label or "") if held.table else held.arrays.known
        cells = () if labels is None else dict.fromkeys(labels.tolist())
        spellings = {label_text(cell): cell for cell in cells if isinstance(cell, str)}
        found = [replace(rows, spellings=spellings) for rows in found]
    if judge is not None:
        found = [replace(rows, verdicts=_verdicts(rows, judge, gate)) for rows in found]
    rows = replace(found[0], rival=found[1]) if len(found) > 1 else found[0]
    for own in rows.models:
        if own.unknown_answers is not None:
            _check_unknown_answers(own, gate, rival=own is not rows)
    if rows.rival is not None:
        _check_rival(rows, rows.rival, gate)
    if held.call.train is not None and held.call.shares is None:
        _check_class_shares(rows, held, gate)
    return rows, notes


def _open_sources(
    held: HeldOut, gate: Gate, groups: Membership | None
) -> tuple[list["Column | Run"], Column | None]:
    """The first model's answers and any rival's, and the judge's.

    Every column is set aside before a model is opened, so that none is taken for a feature.
    """
    call = held.call
    columns: list[Column | None] = [None] if call.against is None else [None, None]
    if call.source == "value":
        columns[0] = values = held.named("value", call.value)
        held.label = values.name
    elif call.source != "model":
        columns[0] = held.answers(call.source, vars(call)[call.source], call.answer_column)
    if call.against is not None and (call.source == "value" or not held.is_model(call.against)):
        like = call.answer_column or (columns[0].name if columns[0] else None)
        # If the groups are those of an id, it does not matter how their rows pair up.
        ids = [held.named("id", name).name for name in held.ids]
        tries = call.source == "value" and groups is not None and groups.name in ids
        columns[1] = held.answers("against", call.against, like, tries=tries)
    judge = None if call.judge is None else held.answers("judge", call.judge, None)
    if call.answer_column is not None and not held.joined:
        ask(f"{argument('answer_column')} names a column of a second table, and none is given.")
    if all(columns):
        unused = [name for name in _FOR_MODELS if name in call.given]
        if unused and gate.stored is None:
            ask(f"{argument(unused[0])} is for a model that genbound runs itself. Leave it out.")
        return list(filter(None, columns)), judge
    from genbound._holdout.models import Run  # A file of predictions needs none of its imports.

    return [x or Run(held, gate, rival=at > 0) for at, x in enumerate(columns)], judge


def _check_rows(
    held: HeldOut, run: "Run | None", groups: Membership | None, answers: list[str]
) -> tuple[Note, ...]:
    """The checks on rows, on what the model gets or else on the table."""
    call, table = held.call, held.table

    def check(train: Any) -> tuple[Note, ...]:
        if run or table is None:
            sample = run.sample if run else held.arrays
            inputs = run.predictor.model.columns if run else None
            train = None if train is None else held.training(train, inputs, labelled=False)
            return check_rows(sample, groups=groups, train=train, inputs=inputs, held_out=True)
        label = None if call.source == "value" else held.label
        apart = [*(answers or [held.label or ""]), *held.draw_columns]
        if train is not None:
            reading: Options = {**held.options, "label": held.label}
            opened = table_of(train, reading, name="the training data", main=False)
            train = opened or held.training(train, None, labelled=True)
            if call.train is None:
                apart += held.where  # The mark of the split would make every copy differ.
        found = check_rows(
            table, groups=groups, train=train, label=label, answers=apart, held_out=True
        )
        return (*table.notes, *found)

    marked, remedy = held.training_rows(), "The same file marks those as training rows."
    if marked is None and run:
        marked, remedy = run.stored_rows(), "The model itself stores those training rows."
    if call.train is None and marked is not None:
        # Nobody asked for this comparison, so it is no fault if it cannot be made.
        with recomputing() as seen:
            check(marked)
        for note in seen:
            if note.code in ("copied-from-train", "shared-groups"):
                doubt(note.code, note.message, remedy)
    return check(call.train)


def _from_column(held: HeldOut, gate: Gate, column: Column, *, rival: bool) -> Outcomes:
    call = held.call
    if call.source == "value":
        if call.positive is not None:
            flatters = rival or any(claim.side == "upper" for claim in gate.claims)
            _check_positive(column, label_text(call.positive), missing=flatters)
        values, filled = _values(column, gate, blanks=not rival)
        return Outcomes(name=column.title, truth=values, guesses=values, labelled=filled)
    label = held.labels()
    if (label.table, label.name) == (column.table, column.name) or label.name == column.copy_of:
        raise InputError(f"{label.name!r} is given as both the labels and the answers to them.")
    # A rival's column holds scores if the first model's does, or if the call needs them.
    needed = call.against_threshold is not None or gate.needs("scores", of_rival=True)
    if call.source == "score" or (rival and needed):
        return _thresholded(_scores(label, column, gate), gate, rival=rival)
    texts = (x.table.column(x.name).dtype.kind not in "biuf" for x in (label, column))
    if gate.reads == "classes" or (
        gate.reads == "either" and (any(texts) or call.classes is not None)
    ):
        return _predictions(label, column, gate)
    truth, labelled = label.measurements()
    return Outcomes(name=column.title, truth=truth, guesses=column.numbers()[0], labelled=labelled)


def _labels(column: Column, gate: Gate) -> tuple[Membership, tuple[str, ...] | None]:
    """The labels, which may be blank, and the classes if the user lists them."""
    listed = parse_classes(argument("classes"), gate.call.classes)
    labels = column.texts(listed or (), blanks=True)
    if not labels.names:
        raise InputError(f"{column.table.name}: the column {quote(column.name)} has no label yet.")
    if listed is None:
        check_spellings(labels.names, f"the column {column.name}")
        marks = list(filter(_MISSING.fullmatch, labels.names))
        others = set(labels.names) - set(marks)
        if marks and others and all(x.isdigit() or x in SYNONYMS for x in others):
            _doubt_missing(column.name, marks[0])
    return labels, listed


def _predictions(label: Column, column: Column, gate: Gate) -> Outcomes:
    """The outcomes of a column of predicted classes."""
    labels, listed = _labels(label, gate)
    known = listed or labels.names
    answers = column.texts(known)
    hint = f"If it says whether each answer was right, use {argument('value', column.name)}."
    if _OUTCOME.fullmatch(fold(column.name)) and set(answers.names) <= set(SYNONYMS):
        evidence = f"The column {quote(column.name)} is named like an outcome, not a prediction."
        doubt("outcome-column", evidence, hint)
    if not set(answers.names) & set(known):
        if {SYNONYMS.get(answer) for answer in answers.names} & set(known):
            answers = replace(answers, values=tuple(SYNONYMS.get(x, x) for x in answers.names))
        elif listed and set(answers.names) <= set(map(str, range(len(listed)))):
            answers = replace(answers, values=tuple(listed[int(x)] for x in answers.names))
        elif len(known) + len(answers.names) > 2:
            raise InputError(
                f"No prediction in {quote(column.name)} is a label: they are "
                f"{listing(answers.names, 5)}, and the labels are {listing(known, 5)}. If they "
                "count the classes from 0, list the labels in that order with "
                f"{argument('classes')}. {hint}"
            )
    if listed is None:
        check_spellings((*known, *answers.names), f"the column {column.name} and the labels")
        _check_shared_marks(labels, answers)
    # Unless listed, the classes are the labels and those answers that a metric names. In a record
    # that names no inequality, the balanced error took every answer for a class.
    named = {label_text(metric.label) for metric in gate.metrics if metric.label is not None}
    stored = gate.stored.guarantees if gate.stored else ()
    if any(one.metric == "balanced-error" and one.bound is None for one in stored):
        named = set(answers.names)
    classes = listed or in_order((*known, *named.intersection(answers.names)))
    truth, guesses = label.truth(classes), answers.mapped(positions(classes), UNKNOWN)
    rows = Outcomes(
        name=column.title, classes=classes, truth=truth, guesses=guesses, labelled=labels.filled
    )
    if not (unknown := guesses == UNKNOWN).any():
        return rows
    message = (
        f"On {unknown.sum():,} rows, {column.title} holds an answer that is none of the classes. "
        "Each such answer counts as an error, but not as a false positive."
    )
    texts = np.where(unknown, answers.cells(), np.array(None))
    return replace(rows, unknown_answers=texts, warnings=(Note("unknown-answers", message),))


def _scores(label: Column, column: Column, gate: Gate) -> Outcomes:
    """The outcomes of a column of scores, which `Outcomes.cut_at` turns into answers.

    A cell may also list a score for each class. The highest of those is the answer.
    """
    (labels, listed), table, positive = _labels(label, gate), column.table, gate.call.positive
    if table.holds_lists(column.name):
        with reraise(f"Each cell of {quote(column.name)} must be one score, or one for each class"):
            values = np.stack(table.column(column.name).tolist()).astype(np.float64)
        names = listed or tuple(map(str, range(values.shape[-1])))
        if values.shape[1:] != (len(names),):
            raise InputError(f"Each cell of {quote(column.name)} needs {len(names)} scores.")
        if (blank := np.isnan(values.max(axis=1))).any():
            raise column.refuse_blanks(blank)
        ties = (values == values.max(axis=1, keepdims=True)).sum(axis=1) > 1
        guesses = np.where(ties, TIE, values.argmax(axis=1))
    else:
        values, _ = column.numbers()
        pairs = (pair for pair in _PAIRS if set(labels.names) <= set(pair))
        names, guesses = listed or next(pairs, labels.names), np.full(len(values), UNKNOWN)
    rows = Outcomes(
        name=column.title,
        classes=names,
        truth=label.truth(names),
        labelled=labels.filled,
        guesses=guesses,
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


def _thresholded(rows: Outcomes, gate: Gate, *, rival: bool) -> Outcomes:
    """The answers that a column of scores gives at the user's threshold, if there is one."""
    threshold = gate.call.threshold_of(rival)
    if threshold is None and rows.uncut and gate.needs("answers", of_rival=rival):
        raise InputError(
            f"Above which score does {rows.name} mean {rows.classes[rows.positive or 0]!r}? Say "
            f"so, as in {argument('against_threshold' if rival else 'threshold', 0.5)}. If a high "
            f"score means the other class, also give {argument('positive')}."
        )
    threshold = None if threshold == CHOOSE else threshold
    if rows.positive is None and threshold is not None:
        raise InputError(f"A threshold decides between two classes, not {len(rows.classes):,}.")
    _check_scores(rows, threshold, gate)
    return rows if threshold is None else rows.cut_at(float(threshold))


def _values(column: Column, gate: Gate, *, blanks: bool) -> tuple[Array, Array | None]:
    """Values that need no label, and the filled rows. With `positive`, only that text is 1."""
    positive, span = gate.call.positive, gate.call.range
    if positive is not None:
        texts = column.texts(blanks=blanks)
        found, filled = texts.has(label_text(positive)), texts.filled
    else:
        found, filled = column.numbers(blanks=blanks)
        # On zeros and ones, Gaffke's bound is the binomial one, which is quicker.
        flags = span == (0, 1) and ((found == 0) | (found == 1)).all()
        found = found.astype(bool if flags else np.float64)
    if (outside := (found < span[0]) | (found > span[1])).any():
        raise column.refuse(
            outside,
            f"is {found[outside.argmax()]:g}, outside the range from {span[0]:g} to {span[1]:g}. "
            f"State the range of all possible values, as in {argument('range', '0,10')}.",
        )
    return found, filled


def _verdicts(rows: Outcomes, judge: Column, gate: Gate) -> Array:
    """What a judge takes for each row's label or value."""
    if gate.call.source == "value":
        if gate.call.against is not None:
            raise InputError(
                f"{argument('judge')} stands in for one column of values, so it cannot compare two."
            )
        return _values(judge, gate, blanks=False)[0]
    if not rows.classes:
        return judge.numbers()[0]
    texts = judge.texts(rows.classes)
    verdicts = texts.mapped(positions(rows.classes), _NO_CLASS)
    unknown = verdicts == _NO_CLASS
    # For these metrics, a verdict that is no class simply calls the answer wrong.
    any_text = all(metric.kind in ("error", "accuracy", "precision") for metric in gate.metrics)
    if unknown.all() or (unknown.any() and not any_text):
        raise judge.refuse(unknown, f"is none of the labels {listing(rows.classes)}.")
    if rows.unknown_answers is None:
        return verdicts
    # Which classes the few labels happen to show must not change what the judge says.
    return np.where(unknown & (rows.unknown_answers == texts.cells()), UNKNOWN, verdicts)


def _doubt_missing(column: str, text: str) -> None:
    doubt(
        "missing-labels",
        f"A value in the column {quote(column)} seems to mark a missing value.",
        f"It is {quote(text)}. Fill those cells in, or leave them blank.",
    )


def _check_shared_marks(labels: Membership, answers: Membership) -> None:
    """Refuse a mark for a missing value that occurs in both columns, and so counts as right."""
    for text in set(labels.names) & set(answers.names):
        if _MISSING.fullmatch(text) or text in _SENTINELS:
            marked, answered = labels.has(text), answers.has(text)
            if (marked == answered).all() and not marked.all():
                # A real class would be confused now and then, as the others are.
                right = labels.cells()[~marked] == answers.cells()[~marked]
                if right.mean() ** marked.sum() < 1e-6:
                    _doubt_missing(labels.name, text)


def _check_positive(column: Column, positive: str, *, missing: bool) -> None:
    """Refuse values that may be `positive` but would count as 0, and if asked, `missing` ones."""
    names = column.texts(blanks=True).names
    check_spellings((*names, positive), f"the column {column.name}")
    if positive not in names:
        evidence = f"No row of {column.title} has the value {quote(positive)}."
        doubt("no-positive", evidence, f"Its values are {listing(names)}.")
    longer = re.compile(rf"\W*{re.escape(positive)}\b.+", re.IGNORECASE)
    if alike := list(filter(longer.fullmatch, names)):
        evidence = f"Some values of {column.title} only begin with the positive one."
        doubt("similar-labels", evidence, f"{listing(alike, 5)} would count as 0.")
    for text in names if missing else ():
        if text not in (positive, "none") and (_MISSING.fullmatch(text) or text.lower() == "error"):
            _doubt_missing(column.name, text)


def _check_scores(rows: Outcomes, threshold: float | None, gate: Gate) -> None:
    if rows.scores is None or rows.positive is None:
        return
    positive, scores = rows.truth == rows.positive, rows.scores
    if rows.labelled is not None and all(metric.paired for metric in gate.metrics):
        # Where two models differ, the worse one does rank backwards. Only the scale can tell.
        positive = np.zeros(rows.n, bool)
    elif rows.labelled is not None:
        positive, scores = positive[rows.labelled], scores[rows.labelled]
    check_score(rows.name, scores, positive, threshold)


def _check_unknown_answers(rows: Outcomes, gate: Gate, *, rival: bool) -> None:
    """Refuse answers that may be a class under another name.

    Taken for errors, they would hide false positives, or make a rival look worse than it is.
    """
    assert rows.unknown_answers is not None
    unknown = sorted(set(rows.unknown_answers.tolist()) - {None})
    named = [(metric.label, metric.kind) for metric in gate.metrics if metric.label is not None]
    remedy = "Spell the answers as the labels are spelt."
    for label in (label for label, kind in named if kind != "recall"):
        word = re.compile(rf"(?<!\w){re.escape(label)}(?![\w.])|^error", re.IGNORECASE)
        if alike := [x for x in unknown if word.search(x.rstrip(".")) or _MISSING.fullmatch(x)]:
            evidence = f"Some answers of {rows.name} are no class, and may hide false positives."
            doubt("unknown-answers", evidence, f"They are {listing(alike, 5)}. {remedy}")
    labels = rows.classes if rival else [label for label, _ in named]
    if unused := [x for x in labels if rows.has(x).any() and not rows.answered(x).any()]:
        doubt(
            "unknown-answers",
            f"Some answers of {rows.name} are no class, and it never gives one of the classes.",
            f"It answers {listing(unknown, 5)}, and never answers {listing(unused)}. If that is "
            f"another spelling, the bound would be too good. {remedy}",
        )


def _check_rival(rows: Outcomes, rival: Outcomes, gate: Gate) -> None:
    """Refuse a second model that seems to be misread, which would flatter the first."""
    scored = [x for x in rows.models if x.scores is not None and x.positive is not None]
    if len({x.classes[x.positive or 0] for x in scored}) > 1:
        ask(
            "The two models' scores are for different classes. Name one with "
            f"{argument('positive')}."
        )
    inside = {x.scores.min() >= 0 and x.scores.max() <= 1 for x in scored if x.scores is not None}
    shared = rows.threshold is not None and rows.threshold == rival.threshold
    if shared and gate.call.against_threshold is None and len(inside) > 1:
        doubt(
            "threshold-scale",
            "One model's scores lie from 0 to 1 and the other's do not, but they share a "
            "threshold.",
            f"Give the second model's own with {argument('against_threshold')}.",
        )
    if rows.labelled is not None:
        return
    if not rival.classes:
        small, large = sorted(float(np.abs(x.guesses).max()) for x in rows.models)
        if rows.n >= 20 and 0 < small <= 1 and large >= 5:
            seen = "One model's values all lie within 1 of zero, and the other's reach 5 or more."
            doubt("weak-rival", seen, "Put both on one scale.")
    if rival.answers_known and (_is_renumbered(rival) or _is_worse_than_guessing(rival)):
        doubt(
            "weak-rival",
            f"The second model, {rival.name}, errs on {rival.wrong.mean():.0%} of the rows. Always "
            "guessing one class, or putting its classes in another order, would do clearly better.",
            "If it is misread, the comparison flatters the first model. It gets the first model's "
            f"preprocessing and classes, and its threshold unless you give "
            f"{argument('against_threshold')}.",
        )


def _is_worse_than_guessing(rows: Outcomes) -> bool:
    least = rate_bound(int(rows.wrong.sum()), rows.n, _FALSE_ALARM, "lower")
    if least <= rate_bound(rows.n - int(rows.sizes.max()), rows.n, _FALSE_ALARM, "upper"):
        return False
    # A model that is tuned to find a rare class errs often too, but not class by class.
    strata = [rows.wrong[part] for part in split(rows.truth)]
    balanced = weighted_bound(strata, [1] * len(strata), _FALSE_ALARM, "lower")
    return balanced >= 0.7 * (1 - 1 / len(strata)) > 0


def _is_renumbered(rows: Outcomes) -> bool:
    """Whether giving its answers other names, one for one, would halve a model's errors."""
    classes, answered = len(rows.classes), rows.guesses >= 0
    if not 30 + 10 * classes <= rows.n or classes > 1000:
        return False
    pairs = rows.guesses[answered].astype(np.int64) * classes + rows.truth[answered]
    counts = np.bincount(pairs, minlength=classes**2).reshape(classes, classes)
    meant = counts.argmax(axis=1)[counts.any(axis=1)]
    errors, renamed = counts.sum() - counts.trace(), counts.sum() - counts.max(axis=1).sum()
    return bool(len(set(meant)) == len(meant) > 1 and errors > 2 * renamed + 10)


def _check_class_shares(rows: Outcomes, held: HeldOut, gate: Gate) -> None:
    """Refuse a test set that seems to have been balanced, since the training data is not."""
    asked = [x.name for x in gate.metrics if not (x.base or x).within_classes]
    if not asked or not rows.classes or rows.labelled is not None:
        return
    cells, train = None, held.call.train
    if (table := table_of(train, held.options, main=False)) is not None:
        if held.label and table.find(held.label) is not None:
            cells = table.labels(held.label)
    elif isinstance(train, tuple) and len(train) == 2 and train[1] is not None:
        cells = to_array(train[1], "The training labels")
    if cells is None or cells.ndim != 1:
        return
    found = Membership.of("the training labels", cells)
    trained = dict(zip(found.values, np.bincount(found.codes).tolist(), strict=True))
    sizes = dict(zip(rows.classes, rows.sizes.tolist(), strict=True))
    if max(sizes.values()) / rows.n >= max(trained.values()) / len(cells):
        return
    each = _FALSE_ALARM / len(sizes)
    for label in sizes.keys() & trained.keys():
        here = rate_bound(sizes[label], rows.n, each, "lower")
        there = rate_bound(trained[label], len(cells), each, "upper")
        if here * (1 - there) > 3 * there * (1 - here):
            doubt(
                "resampled-classes",
                "The classes are far more balanced in the held-out data than in the training data, "
                f"which would misstate {asked[0]}.",
                f"Give the classes' true shares with {argument('shares')}.",
            )

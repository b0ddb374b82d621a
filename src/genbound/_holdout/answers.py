"""From the arguments of a call to its `Outcomes`, with the evidence that an answer is misread."""

import math
import numbers
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt, settle
from genbound._base.options import Options
from genbound._base.text import listing
from genbound._data.checks import check_rows
from genbound._data.groups import Membership
from genbound._data.sample import open_sample, table_of
from genbound._holdout import columns
from genbound._holdout.gate import Gate
from genbound._holdout.metrics import KINDS
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.sources import Column, HeldOut
from genbound._models.scores import check_score
from genbound.theory._means import rate_bound

if TYPE_CHECKING:
    from genbound._holdout.models import Run

Call = SimpleNamespace
"""Every argument of `holdout`, by name."""

CHOOSE = "choose"
_FALSE_ALARM = 1e-4


def read_answers(
    call: Call, held: HeldOut, gate: Gate, groups: Membership | None
) -> tuple[Outcomes, tuple[Note, ...]]:
    """The outcomes, and what the checks on rows have to say. Questions come before any long run."""
    keyword = next(
        x for x in ("model", "prediction", "score", "value") if vars(call)[x] is not None
    )
    given, cut = vars(call)[keyword], call.threshold
    if keyword == "value":
        first: Any = held.answers(keyword, given, None)
        if first.table is not held.table:
            raise InputError(f"{argument('value')} names a column of the data.")
        held.label = first.name
    elif keyword != "model":
        first = held.answers(keyword, given, call.answer_column)
    rival: Any = None
    if call.against is not None and (keyword == "value" or not held.is_model(call.against)):
        like = (
            first.name if keyword != "model" and call.answer_column is None else call.answer_column
        )
        tries = keyword == "value" and groups is not None and _is_id(held, groups)
        rival = held.answers("against", call.against, like, tries=tries)
    judge = None if call.judge is None else held.answers("judge", call.judge, None)
    if call.answer_column is not None and not held.joined:
        raise InputError(f"{argument('answer_column')} names a column of a second table. Give one.")
    rival_cut = cut if call.against_threshold is None and cut != CHOOSE else call.against_threshold
    if keyword == "model":
        wanted = gate.needs("answers") or gate.needs("radii")
        first = _open(held, given, held.options, gate, call.seed, answers=wanted)
        # Beside a model, a column holds predictions unless something shows it to hold scores.
        rival_cut = rival_cut if rival is None else call.against_threshold
    if call.against is not None and rival is None:
        options: Options = {**held.options, "output": None, "weights": None, "threshold": rival_cut}
        wanted = gate.needs("answers", of_rival=True)
        # With one seed, its noise on a row could be the first model's on another row.
        rival = _open(held, call.against, options, gate, call.seed ^ 2**31, answers=wanted)

    def read(source: "Column | Run", threshold: Any, *, is_rival: bool) -> Outcomes:
        wanted = gate.needs("scores", of_rival=is_rival)
        if not isinstance(source, Column):
            radii = gate.needs("radii") and not is_rival
            rows = source.outcomes(held, scores=wanted, radii=radii)
            # The evaluator checks scores against the labels itself, but only if it has them all.
            unchecked = rows.labelled is not None and rows.scores is not None
            return _cut(rows, None, gate, needed=False) if unchecked else rows
        if keyword == "value":
            return columns.values(source, call.range, call.positive, blanks=not is_rival)
        if keyword != "score" and not (is_rival and (wanted or threshold is not None)):
            return _predicted(held, source, gate)
        rows = columns.scores(_label(held, source), source, call.classes, call.positive)
        needed = gate.needs("answers", of_rival=is_rival) and threshold != CHOOSE
        return _cut(
            rows, None if threshold == CHOOSE else threshold, gate, needed=needed, rival=is_rival
        )

    sources = [(first, cut, False), *([] if rival is None else [(rival, rival_cut, True)])]
    found = {r: read(x, t, is_rival=r) for x, t, r in sources if isinstance(x, Column)}
    stored = [x for x in (first, rival, judge) if isinstance(x, Column) and x.table is held.table]
    notes = _check_rows(call, held, first, groups, [column.name for column in stored])
    settle()
    found |= {r: read(x, t, is_rival=r) for x, t, r in sources if r not in found}
    rows = replace(found[False], rival=found.get(True))
    if judge is not None:
        rows = _with_judge(rows, judge, call, gate)
    if rows.classes and any(metric.kind not in KINDS for metric in gate.metrics):
        spelt = (
            held.arrays.known
            if held.table is None
            else held.table.column(held.label or "").to_numpy()
        )
        rows = replace(
            rows,
            given=spelt,
            rival=None if rows.rival is None else replace(rows.rival, given=spelt),
        )
    _check_strays(rows, gate)
    _check_rival(rows)
    return rows, notes


def _is_id(held: HeldOut, groups: Membership) -> bool:
    """Whether the groups are those of an id, so that it does not matter how their rows pair up."""
    table = held.table
    return table is not None and groups.name in [table.columns[table.position(x)] for x in held.ids]


def check_threshold(keyword: str, threshold: Any) -> None:
    """Refuse what is no threshold."""
    finite = isinstance(threshold, numbers.Real) and math.isfinite(threshold)
    if threshold is not None and not finite and (keyword, str(threshold)) != ("threshold", CHOOSE):
        other = ", or choose" if keyword == "threshold" else ""
        raise InputError(f"{argument(keyword)} must be a finite number{other}, not {threshold!r}.")


def _open(
    held: HeldOut, model: Any, options: Options, gate: Gate, seed: int, *, answers: bool
) -> "Run":
    from genbound._holdout.models import Run  # A file of predictions needs none of its imports.

    return Run(held, model, options, gate, seed, answers=answers)


def _label(held: HeldOut, column: Column) -> Column:
    label = held.labels()
    if (label.table, label.name) == (column.table, column.name):
        raise InputError(f"{label.name!r} is given as both the labels and the answers to them.")
    return label


def _predicted(held: HeldOut, column: Column, gate: Gate) -> Outcomes:
    """The outcomes of a column of predictions, which are classes or numbers."""
    label, classes, reads = _label(held, column), held.options.get("classes"), gate.reads
    if reads == "either":
        texts = any(x.table.holds_text(x.table.position(x.name)) for x in (label, column))
        reads = "classes" if texts or classes is not None else "numbers"
    if reads == "numbers":
        (truth, labelled), (guesses, _) = (
            columns.measurements(label),
            columns.numbers(column, blanks=False),
        )
        return Outcomes(name=column.title, truth=truth, guesses=guesses, labelled=labelled)
    named = [metric.label for metric in gate.metrics if metric.label is not None]
    # In a record that names no inequality, the balanced error took every answer for a class.
    stored = gate.stored.guarantees if gate.stored else ()
    every = any(one.metric == "balanced-error" and one.bound is None for one in stored)
    return columns.predictions(label, column, classes, None if every else named)


def _cut(
    rows: Outcomes, threshold: float | None, gate: Gate, *, needed: bool, rival: bool = False
) -> Outcomes:
    """Apply a threshold to scores, unless they seem to be misread."""
    if rows.positive is None and threshold is not None:
        raise InputError(f"A threshold decides between two classes, not {len(rows.classes):,}.")
    if threshold is None and needed and not rows.answers_known:
        keyword = "against_threshold" if rival else "threshold"
        raise InputError(
            f"Above which score does {rows.name} mean {rows.classes[rows.positive or 0]!r}? Say "
            f"so, as in {argument(keyword, 0.5)}. If a high score means the other class, also give "
            f"{argument('positive')}."
        )
    if rows.positive is not None:
        positive, scores = rows.take(rows.labelled).ranking()
        if rows.labelled is not None and all(metric.paired for metric in gate.metrics):
            # Where two models differ, the worse one does rank backwards. Only the scale can tell.
            positive, scores = np.zeros(len(rows), bool), rows.ranking()[1]
        check_score(rows.name, scores, positive, threshold)
    return rows if threshold is None else rows.cut_at(float(threshold))


def _with_judge(rows: Outcomes, judge: Column, call: Call, gate: Gate) -> Outcomes:
    if call.value is None:
        plain = all(metric.kind in ("error", "accuracy", "precision") for metric in gate.metrics)
        return columns.with_verdicts(rows, judge, any_text=plain)
    if rows.rival is not None:
        raise InputError(
            f"{argument('judge')} stands in for one column of values, so it cannot compare two."
        )
    return replace(
        rows, verdicts=columns.values(judge, call.range, call.positive, blanks=False).truth
    )


def _check_rows(
    call: Call, held: HeldOut, first: "Column | Run", groups: Membership | None, answers: list[str]
) -> tuple[Note, ...]:
    """The checks on rows, on what the model gets or else on the table."""
    reading: Options = {**held.options, "label": held.label}
    train: Any = call.train
    if not isinstance(first, Column) or held.table is None:
        sample = held.arrays if isinstance(first, Column) else first.sample
        if train is not None:
            inputs = None if isinstance(first, Column) else first.predictor.model.columns
            train = open_sample(
                train, reading, name="the training data", labelled=False, inputs=inputs, main=False
            )
        return check_rows(sample, groups=groups, train=train)
    if train is not None:
        table = table_of(train, reading, name="the training data", main=False)
        train = table or open_sample(train, reading, name="the training data", main=False)
    label = None if call.value is not None else held.label
    answers = [*(answers or [held.label or ""]), *held.draw_columns]
    found = check_rows(held.table, groups=groups, train=train, label=label, answers=answers)
    return (*held.table.notes, *found)


def _check_strays(rows: Outcomes, gate: Gate) -> None:
    """Refuse answers that may be a class under another name.

    Taken for errors, they would hide false positives, or make a rival look worse than it is.
    """
    named = [x.label for x in gate.metrics if x.label is not None]
    for own, labels in ((rows, named), (rows.rival, rows.classes)):
        if own is None or own.strays is None:
            continue
        present = [x for x in labels if x in own.classes or own is rows]
        if unused := [x for x in present if own.has(x).any() and not own.answered(x).any()]:
            doubt(
                "unknown-answers",
                f"Some answers of {own.name} are no class, and it never gives one of the classes.",
                f"It answers {listing(sorted(set(own.strays.tolist()) - {None}), 5)}, and never "
                f"answers {listing(unused)}. If that is another spelling, the bound would be too "
                "good. Spell the answers as the labels are spelt.",
            )


def _check_rival(rows: Outcomes) -> None:
    """Refuse a second model that seems to be misread, which would flatter the first."""
    if (rival := rows.rival) is None or rows.labelled is not None:
        return
    if not rival.classes:
        tops = sorted(float(np.abs(x.guesses).max()) for x in (rows, rival))
        if len(rows) >= 20 and 0 < tops[0] <= 1 and tops[1] >= 5:
            doubt(
                "weak-rival",
                "One model's values all lie within 1 of zero, and the other's reach 5 or more.",
                "Put both on one scale.",
            )
        return
    if not rival.answers_known:
        return
    sizes = np.bincount(rival.truth)
    errors = np.bincount(rival.truth[rival.wrong], minlength=len(sizes))[sizes > 0]
    balanced, chance = np.mean(errors / sizes[sizes > 0]), 1 - 1 / len(errors)
    least = rate_bound(int(errors.sum()), len(rival), _FALSE_ALARM, "lower")
    guessing = rate_bound(len(rival) - int(sizes.max()), len(rival), _FALSE_ALARM, "upper")
    if least > guessing and balanced >= 0.8 * chance > 0:
        doubt(
            "weak-rival",
            f"The second model, {rival.name}, errs on {rival.wrong.mean():.0%} of the rows, "
            "clearly more than always guessing one class would.",
            "If it is misread, the comparison flatters the first model. It gets the first model's "
            f"preprocessing and classes, and its threshold unless you give "
            f"{argument('against_threshold')}.",
        )

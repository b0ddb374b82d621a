"""From the arguments of a call to its `Outcomes`: open, check, then read."""

import math
import numbers
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, ask, doubt, recomputing, settle
from genbound._base.options import Options
from genbound._base.text import fold, quote
from genbound._data.checks import check_rows
from genbound._data.groups import Membership
from genbound._data.sample import open_sample, table_of
from genbound._data.tables import Table
from genbound._holdout import columns, evidence
from genbound._holdout.gate import Gate
from genbound._holdout.metrics import KINDS
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.sources import Column, HeldOut
from genbound._models.scores import check_score

if TYPE_CHECKING:
    from genbound._holdout.models import Run

Call = SimpleNamespace
"""Every argument of `holdout`, by name."""

CHOOSE = "choose"
_FOR_MODELS = (
    *("arch", "features", "no_bias", "weights", "input_shape", "output"),
    *("drop", "rotate", "scale", "mean", "std"),
)


def read_answers(
    call: Call, held: HeldOut, gate: Gate, groups: Membership | None
) -> tuple[Outcomes, tuple[Note, ...]]:
    """The outcomes, and what the checks on rows have to say.

    Columns are read and rows are checked first, so that every question comes before a model's run.
    """
    sources, judge = _open_sources(call, held, gate, groups)
    found = {
        at: _from_column(call, held, gate, source, rival=at > 0)
        for at, source in enumerate(sources)
        if isinstance(source, Column)
    }
    stored = [x.name for x in (*sources, judge) if isinstance(x, Column) and x.table is held.table]
    _check_where(held, stored)
    notes = _check_rows(call, held, sources[0], groups, stored)
    settle()
    for at, source in enumerate(sources):
        if not isinstance(source, Column):
            found[at] = _from_model(held, gate, source, rival=at > 0)
            if at == 0 and call.train is not None:
                source.check_not_swapped(call.train, held, found[at])
    if found[0].classes and any(metric.kind not in KINDS for metric in gate.metrics):
        table, label = held.table, held.label or ""
        spelt = held.arrays.known if table is None else table.column(label).to_numpy()
        found = {at: replace(rows, given=spelt) for at, rows in found.items()}
    rows = replace(found[0], rival=found.get(1))
    if judge is not None:
        rows = _with_judge(rows, judge, call, gate)
    evidence.check_strays(rows, gate)
    evidence.check_rival(rows)
    if call.against_threshold is None:
        evidence.check_one_scale(rows)
    if call.train is not None and call.shares is None:
        evidence.check_class_shares(rows, held, call.train, gate)
    return rows, notes


def _open_sources(
    call: Call, held: HeldOut, gate: Gate, groups: Membership | None
) -> tuple[list["Column | Run"], Column | None]:
    """The first model's answers and any rival's, and the judge's.

    Every column is set aside before a model is opened, so that none is taken for a feature.
    """
    first = rival = None
    if call.value is not None:
        first = held.named("value", call.value)
        held.label = first.name
    elif call.model is None:
        keyword = "prediction" if call.score is None else "score"
        first = held.answers(keyword, vars(call)[keyword], call.answer_column)
    if call.against is not None and (call.value is not None or not held.is_model(call.against)):
        like = call.answer_column or (first.name if first else None)
        tries = call.value is not None and groups is not None and _is_id(held, groups)
        rival = held.answers("against", call.against, like, tries=tries)
    judge = None if call.judge is None else held.answers("judge", call.judge, None)
    if call.answer_column is not None and not held.joined:
        ask(f"{argument('answer_column')} names a column of a second table, and none is given.")
    if first and (rival or call.against is None):
        unused = [
            x for x in _FOR_MODELS if vars(call)[x] is not None and vars(call)[x] is not False
        ]
        if unused and gate.stored is None:
            ask(f"{argument(unused[0])} is for a model that genbound runs itself. Leave it out.")
        return [first, rival] if rival else [first], judge
    from genbound._holdout.models import Run  # A file of predictions needs none of its imports.

    sources = [first or Run(held, call.model, held.options, gate, call.seed, rival=False)]
    if call.against is not None:
        threshold = _rival_threshold(call)
        options: Options = {**held.options, "output": None, "weights": None, "threshold": threshold}
        # With one seed, its noise on a row could be the first model's on another row.
        sources.append(
            rival or Run(held, call.against, options, gate, call.seed ^ 2**31, rival=True)
        )
    return sources, judge


def _check_where(held: HeldOut, answers: list[str]) -> None:
    """Refuse to pick the rows by what the model answered, or by whether it was right."""
    for given in held.where:
        name = held.named("where", given).name
        if name in answers or columns.OUTCOME.fullmatch(fold(name)):
            doubt(
                "picked-by-outcome",
                f"The rows are picked by {quote(name)}, which depends on the model's answers.",
                "A bound on those rows says nothing about the model as a whole.",
            )


def _rival_threshold(call: Call) -> Any:
    shared = call.against_threshold is None and call.threshold != CHOOSE
    return call.threshold if shared else call.against_threshold


def _from_column(call: Call, held: HeldOut, gate: Gate, column: Column, *, rival: bool) -> Outcomes:
    if call.value is not None:
        if call.positive is not None:
            flatters = rival or any(claim.side == "upper" for claim in gate.claims)
            columns.check_positive(column, call.positive, gaps=flatters)
        return columns.values(column, call.range, call.positive, blanks=not rival)
    # A rival's column holds scores if the first model's does, or if the call needs them.
    needed = call.against_threshold is not None or gate.needs("scores", of_rival=True)
    if call.score is None and not (rival and needed):
        return _predicted(held, column, gate)
    rows = columns.scores(_label(held, column), column, call.classes, call.positive)
    threshold = _rival_threshold(call) if rival else call.threshold
    if threshold is None and rows.uncut and gate.needs("answers", of_rival=rival):
        raise InputError(
            f"Above which score does {rows.name} mean {rows.classes[rows.positive or 0]!r}? Say "
            f"so, as in {argument('against_threshold' if rival else 'threshold', 0.5)}. If a high "
            f"score means the other class, also give {argument('positive')}."
        )
    threshold = None if threshold == CHOOSE else threshold
    if rows.positive is None and threshold is not None:
        raise InputError(f"A threshold decides between two classes, not {len(rows.classes):,}.")
    _check_score(rows, threshold, gate)
    return rows if threshold is None else rows.cut_at(float(threshold))


def _from_model(held: HeldOut, gate: Gate, run: "Run", *, rival: bool) -> Outcomes:
    scores, radii = (gate.needs(what, of_rival=rival) for what in ("scores", "radii"))
    rows = run.outcomes(held, scores=scores, radii=radii)
    # The evaluator checks scores against the labels itself, but only if it has them all.
    if rows.labelled is not None and rows.scores is not None:
        _check_score(rows, run.predictor.cut if not run.uncut else None, gate)
    return rows


def _check_score(rows: Outcomes, threshold: float | None, gate: Gate) -> None:
    if rows.positive is None:
        return
    positive, scores = rows.take(rows.labelled).ranking()
    if rows.labelled is not None and all(metric.paired for metric in gate.metrics):
        # Where two models differ, the worse one does rank backwards. Only the scale can tell.
        positive, scores = np.zeros(len(rows), bool), rows.ranking()[1]
    check_score(rows.name, scores, positive, threshold)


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


def _label(held: HeldOut, column: Column) -> Column:
    label = held.labels()
    if (label.table, label.name) == (column.table, column.name) or label.name == column.copy_of:
        raise InputError(f"{label.name!r} is given as both the labels and the answers to them.")
    return label


def _predicted(held: HeldOut, column: Column, gate: Gate) -> Outcomes:
    """The outcomes of a column of predictions, which are classes or numbers."""
    label, classes, reads = _label(held, column), held.options.get("classes"), gate.reads
    if reads == "either":
        texts = any(x.table.column(x.name).dtype.kind not in "biuf" for x in (label, column))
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
    table, name = held.table if isinstance(first, Column) else None, "the training data"

    def check(train: Any) -> tuple[Note, ...]:
        if table is None:
            sample = held.arrays if isinstance(first, Column) else first.sample
            inputs = None if isinstance(first, Column) else first.predictor.model.columns
            if train is not None:
                train = open_sample(
                    train, reading, name=name, labelled=False, inputs=inputs, main=False
                )
            return check_rows(sample, groups=groups, train=train, inputs=inputs, held_out=True)
        if train is not None and not isinstance(train, Table):
            opened = table_of(train, reading, name=name, main=False)
            train = opened or open_sample(train, reading, name=name, main=False)
        label = None if call.value is not None else held.label
        apart = [*(answers or [held.label or ""]), *held.draw_columns]
        if train is not None and call.train is None:
            apart += held.where  # The mark of the split would make every copy differ.
        found = check_rows(
            table, groups=groups, train=train, label=label, answers=apart, held_out=True
        )
        return (*table.notes, *found)

    marked, remedy = held.training_rows(), "The same file marks those as training rows."
    if marked is None and not isinstance(first, Column):
        marked, remedy = first.stored_rows(), "The model itself stores those training rows."
    if call.train is None and marked is not None:
        # Nobody asked for this comparison, so it is no fault if it cannot be made.
        with recomputing() as seen:
            check(marked)
        for note in seen:
            if note.code in ("copied-from-train", "shared-groups"):
                doubt(note.code, note.message, remedy)
    return check(call.train)

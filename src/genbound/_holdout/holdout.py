"""`genbound.holdout`, and the recomputation of a result that it stored."""

import inspect
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from genbound._base.errors import InputError, argument, check_count
from genbound._base.files import PathLike
from genbound._base.notes import Note, ask, asking, assumed, settle
from genbound._base.options import Options, entry_point
from genbound._base.text import listing, printable
from genbound._base.version import __version__
from genbound._holdout.bounds import Claim, Design, prove
from genbound._holdout.gate import CHOOSE, Call, Gate, choose_threshold, second_look
from genbound._holdout.metrics import AVERAGED, KINDS, Loss, Outcomes, check_range, open_metric
from genbound._holdout.record import recorded
from genbound._holdout.result import Holdout, Judge, Requirement, too_small
from genbound._results.result import RECORD_FILE, read_document
from genbound.theory._guarantee import IID, UNSEEN, Guarantee
from genbound.theory._means import rate_bound

_KINDS_OF_ANSWERS = ("model", "prediction", "score", "value")
_CHECKS_PASSED = ("repeated-rows", "shared-rows", "index-column")
_WITH_COUNTS = ("errors", "samples", "metrics", "require", "tries", "delta", "strict", "sequential")
_HARMLESS = ("out", "assume", "seed", "trust")
_CURVE_STEPS = 20
_RANDOM_SPLIT = Note(
    "random-split", "Nobody edited the data in order to change how genbound shuffles the rows."
)


@entry_point()
def holdout(  # type: ignore[misc]
    data: Any = None,
    *,
    model: Any = None,
    prediction: Any = None,
    score: Any = None,
    value: str | None = None,
    range: str | Sequence[float] | None = None,
    threshold: float | str | None = None,
    errors: int | None = None,
    samples: int | None = None,
    metrics: Sequence[str | Loss] | str | Loss | None = None,
    require: Sequence[str | float] | str | float | None = None,
    by: Any = None,
    subgroups: str | Sequence[Any] | None = None,
    against: Any = None,
    against_threshold: float | None = None,
    where: str | Sequence[str] | Mapping[str, Any] | None = None,
    id: str | Sequence[str] | None = None,
    answer_column: str | None = None,
    group: Any = None,
    shares: str | Mapping[Any, float] | None = None,
    judge: Any = None,
    sequential: bool = False,
    tries: int = 1,
    strict: bool = False,
    train: Any = None,
    delta: float = 0.05,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Unpack[Options],
) -> Holdout:
    """Bound a model's metrics from test data that was not used to train, tune or select it.

    With probability 1 − `delta`, all the result's `guarantees` hold together. A rule that is not
    met raises nothing: read `passed`, or each rule's `outcome`.

    Args:
        data: A frame, a pair (x, y), a `Dataset`, a `DataLoader` or a path.
        model: An estimator, a module, a function or a path. It is never changed.
        prediction: In place of `model`, its predictions: a column, an array, or a second table.
        score: In place of `model`, its scores, given in the same ways.
        value: In place of labels and answers, a column of outcomes such as pass flags.
        range: The least and the greatest possible `value`. By default, 0 and 1.
        threshold: A score above this means the `positive` class. "choose" picks one that meets
            the rules.
        errors: In place of `data`, how many held-out examples the model got wrong.
        samples: And how many there were.
        metrics: Names such as `error`, `recall[CLASS]`, `f1[CLASS]` or `auc`, or a `Loss`. A name
            may end in `-difference` or `-gap`. Each rule's metric is added.
        require: Rules such as `"recall[bad]>=0.7"`. A bare number limits the error.
        by: A column or an array, or a list of them. Each metric is also bounded in each subgroup.
        subgroups: The values of `by` to bound. By default, all that occur.
        against: A second model, or its answers. A difference is the first model's minus its.
        against_threshold: The second model's threshold, if it is not `threshold`.
        where: Use only the rows with these values, as in `"split=test"`.
        id: The column, or columns, by which a second table is joined to the data.
        answer_column: The column of the second table that holds the answers.
        group: A column or an array. Rows with the same value, such as a patient's, may depend on
            each other. Each bound is then on the average over groups.
        shares: Each class's true share, for data that was sampled class by class.
        judge: A column that stands in for the labels or values, most of which may then be blank.
        sequential: Whether the guarantees must hold however often rows are added and looked at.
        tries: How many models, fixed beforehand, are tried on these rows.
        strict: Whether any warning, or any use of `assume`, also makes `passed` false.
        train: The training data, only to look for rows and groups that it shares.
        delta: The chance that any of the bounds may fail.
        seed: Seeds a model that draws random numbers from torch.
        out: A folder for the record that `verify` recomputes.
        **options: How to read the data and open the model, such as `label` and `positive`.

    Examples:
        >>> import pandas as pd
        >>> y = ["bad", "good"] * 500
        >>> rows = pd.DataFrame({"y": y, "p": ["good"] * 100 + y[100:]})
        >>> result = holdout(rows, label="y", prediction="p", require="recall[bad]>=0.85")
        >>> result.guarantees[0].metric, round(result.value, 3), result.passed
        ('recall[bad]', 0.875, True)
    """
    arguments = dict(locals())
    if out is None:
        return _holdout({**arguments, **options})
    return recorded(lambda **given: _holdout(given, earlier=_stored_in(out)), arguments)


def recompute(stored: Holdout, arguments: Mapping[str, Any]) -> Holdout:
    """Prove a stored result's claims again, by the inequalities and shares of δ that it names.

    `arguments` are the keywords of the call that made it. Raises `IllegitimateClaims` if those
    shares are no split of its δ, or the claims do not cover its rules.
    """
    with asking(arguments.get("assume")):
        return _holdout(arguments, stored=stored)


def _holdout(
    arguments: Mapping[str, Any], *, stored: Holdout | None = None, earlier: Holdout | None = None
) -> Holdout:
    """`earlier` is the result that this one is about to replace."""
    defaults = {name: x.default for name, x in inspect.signature(holdout).parameters.items()}
    call = Call(**{name: arguments.get(name, default) for name, default in defaults.items()})
    changed = [name for name, default in defaults.items() if vars(call)[name] is not default]
    call.given = [x for x in changed if vars(call)[x] is not None and x not in _HARMLESS]
    call.sequential = bool(call.sequential)
    if call.data is None or call.errors is not None or call.samples is not None:
        return _from_counts(call, stored, earlier)
    # These import pandas, which a bound from counts does not need.
    from genbound._holdout import answers, sources
    from genbound._holdout import design as designs

    _check_arguments(call, lenient=stored is not None)
    gate = Gate(call, stored)
    designs.check_combination(gate)
    shares = designs.open_shares(call.shares)
    settle()

    held = sources.HeldOut(call)
    by, groups = designs.subgroups_of(held, gate), designs.groups_of(held)
    rows, notes = answers.read_answers(held, gate, groups)
    design = Design(
        groups=groups,
        by=by,
        shares=shares,
        sequential=call.sequential,
        listed=call.subgroups is not None,
    )
    design, fair = designs.settle_labels(held, rows, gate, design)
    designs.check_classes(rows, gate, design)
    if earlier and not call.sequential and held.extends(earlier, int(rows.has_label.sum())):
        second_look("The folder holds a record of the same model on fewer of these labels.")
    settle()

    gate.share([column.name for column in by])
    counted, design = rows.take(fair), design.take(fair)
    usable = counted.n
    if call.threshold == CHOOSE:
        threshold, counted, design = choose_threshold(gate, counted, design)
        rows, counted = rows.cut_at(threshold), counted.cut_at(threshold)
    labels = len(np.unique(design.groups.codes)) if design.groups else int(counted.has_label.sum())
    found, rules = gate.decide(lambda claim, deltas: prove(claim, counted, design, deltas), labels)

    conditions = [*_assumptions(gate, design)]
    conditions += [note for own in rows.models for note in own.assumptions]
    shuffled = any(one.bound in ("auc-blocks", "judged") for one in found)
    if shuffled or (call.threshold == CHOOSE and design.chosen is None):
        conditions.append(_RANDOM_SPLIT)
    notes += tuple(note for own in rows.models for note in own.warnings)
    notes += tuple(_warnings(counted, gate, found))
    notes = tuple(Note(note.code, printable(note.message)) for note in dict.fromkeys(notes))
    positive = None if rows.scores is None else rows.positive
    return _result(
        gate,
        found,
        rules,
        errors=int(rows.wrong.sum()) if rows.answers_known and rows.labelled is None else None,
        n=rows.n,
        model=printable(rows.name),
        against=printable(rows.rival.name) if rows.rival else None,
        label=held.label if call.value is None else None,
        threshold=rows.threshold,
        threshold_rows=usable - counted.n,
        against_threshold=rows.rival.threshold if rows.rival else None,
        positive=None if positive is None else rows.classes[positive],
        by=", ".join(column.name for column in by) or None,
        group=groups.name if groups else None,
        groups=len(groups.values) if groups else None,
        where=" and ".join(map("=".join, held.where.items())) or None,
        rows_read=held.whole.n if held.whole and held.where else None,
        labelled=None if rows.labelled is None else int(rows.labelled.sum()),
        judge=None if rows.verdicts is None else _judge(rows.take(rows.labelled), gate),
        curve=_curve(counted, gate, design),
        assumptions=tuple(dict.fromkeys(conditions)),
        warnings=tuple(note for note in notes if note.code not in _CHECKS_PASSED),
        remarks=tuple(note for note in notes if note.code in _CHECKS_PASSED),
    )


def _check_arguments(call: Call, *, lenient: bool) -> None:
    """Refuse a call that lacks an argument or, unless `lenient`, has one that nothing would use."""
    if len(sources := [name for name in _KINDS_OF_ANSWERS if name in call.given]) != 1:
        raise InputError(f"Give exactly one of {', '.join(map(argument, _KINDS_OF_ANSWERS))}.")
    if isinstance(call.label, list) or len(getattr(call.label, "shape", ())):
        raise InputError(
            f"{argument('label')} takes a column's name. Give an array of labels with the data, as "
            "(x, y)."
        )
    call.seed = check_count(argument("seed"), call.seed, 0, 2**64 - 1)
    for keyword, other in (("threshold", ", or choose"), ("against_threshold", "")):
        given = vars(call)[keyword]
        finite = isinstance(given, numbers.Real) and math.isfinite(given)
        if given is not None and not finite and not (other and str(given) == CHOOSE):
            raise InputError(f"{argument(keyword)} must be a finite number{other}, not {given!r}.")
    call.source = source = sources[0]
    if source == "prediction" and call.threshold is not None:
        raise InputError(f"For a column with a threshold, use {argument('score')}.")
    useless = {
        "range": source != "value",
        "against_threshold": call.against is None or source == "value",
        "positive": source == "prediction" and call.against is None,
        **dict.fromkeys(("label", "classes", "threshold"), source == "value"),
    }
    for name in filter(useless.get, () if lenient else call.given):
        ask(
            f"{argument(name)} has no use in this call, which has {argument(source)}. Leave it out."
        )
    call.range = _span(call.range) if source == "value" else None


def _span(given: Any) -> tuple[float, float]:
    ends = given.split(",") if isinstance(given, str) else given
    try:
        low, high = (0, 1) if given is None else map(float, ends)
    except (TypeError, ValueError):
        raise InputError(
            f"Give the least and the greatest value, as in {argument('range', '0,10')}."
        ) from None
    return check_range(argument("range"), low, high)


def _from_counts(call: Call, stored: Holdout | None, earlier: Holdout | None) -> Holdout:
    extra = stored is None and not set(call.given) <= set(_WITH_COUNTS)
    if call.errors is None or call.samples is None or extra:
        raise InputError(
            f"Give the held-out data or, for counts alone, both {argument('errors')} and "
            f"{argument('samples')}. Counts take no data, model or column, nor an option for one."
        )
    call.range = None
    gate = Gate(call, stored)
    if any(metric.name not in ("error", "accuracy") for metric in gate.metrics):
        raise InputError("Counts bound the error and the accuracy. Other metrics need the rows.")
    n = check_count(argument("samples"), call.samples, 1, 10**15)
    errors = check_count(argument("errors"), call.errors, 0, n)
    if earlier and earlier.model is None and not call.sequential:
        more_rows, more_errors = n - earlier.n, errors - (earlier.errors or 0)
        if more_rows > 0 and 0 <= more_errors <= more_rows:
            second_look("The folder holds a record of smaller counts.")

    def bound(claim: Claim, deltas: Mapping[str | None, float]) -> list[Guarantee]:
        hits = errors if claim.metric.name == "error" else n - errors
        value = rate_bound(hits, n, deltas[None], claim.side, sequential=call.sequential)
        name = "sequential" if call.sequential else "binomial"
        return [claim.guarantee(name, value, hits / n, n, deltas[None])]

    gate.share(())
    conditions = tuple(_assumptions(gate, Design(sequential=call.sequential)))
    return _result(gate, *gate.decide(bound, n), errors=errors, n=n, assumptions=conditions)


def _result(
    gate: Gate, found: Sequence[Guarantee], rules: Sequence[Requirement], **description: Any
) -> Holdout:
    """The result, which passes if every rule is met and a strict gate has nothing against it."""
    overrides = assumed()
    codes = [note.code for note in (*description.get("warnings", ()), *overrides)]
    if gate.stored is not None:
        # A warning that a later release adds does not change what the gate decided at the time.
        codes = [*gate.stored.voided_by, *(note.code for note in overrides)]
        if gate.stored.guarantees[0].bound is None:
            codes, overrides = list(gate.stored.voided_by), ()
    voided = tuple(dict.fromkeys(codes)) if gate.call.strict else ()
    return Holdout(
        genbound_version=__version__,
        delta=gate.delta,
        value=found[0].value,
        guarantees=tuple(found),
        deltas=gate.spent,
        rules=tuple(rules),
        voided_by=voided,
        passed=all(rule.met for rule in rules) and not voided,
        sequential=gate.call.sequential,
        tries=gate.tries,
        assumed=overrides,
        **description,
    )


def _curve(rows: Outcomes, gate: Gate, design: Design) -> tuple[Guarantee, ...]:
    """The robust error up to twice the largest radius that was asked for, on a fixed grid."""
    asked = [float(x.inside) for x in gate.metrics if x.needs == "radii"]
    if not any(asked):
        return ()
    radii = np.linspace(0, 2 * max(asked), _CURVE_STEPS + 1)
    metrics = [open_metric(f"robust-error[{radius:.4g}]", {}, (0, 1)) for radius in radii]
    each = float(np.nextafter(gate.delta / (gate.tries * len(metrics)), 0))
    return tuple(prove(Claim(x, "upper"), rows, design, {None: each})[0] for x in metrics)


def _judge(labelled: Outcomes, gate: Gate) -> Judge:
    column, delta = gate.call.judge, gate.delta / gate.tries / len(gate.claims)
    claims = [claim for claim in gate.claims if claim.metric.form != "gap"]
    return Judge(
        column=printable(Path(column).name) if isinstance(column, str | Path) else "judge",
        agreement=float(np.mean(labelled.verdicts == labelled.truth)),
        labels_alone=tuple(prove(claim, labelled, Design(), {None: delta})[0] for claim in claims),
    )


def _warnings(rows: Outcomes, gate: Gate, found: Sequence[Guarantee]) -> Iterator[Note]:
    """Information on what had too few rows, and on ties."""
    if small := [one for one in found if too_small(one)]:
        names = ", ".join(dict.fromkeys(one.metric for one in small))
        places = listing(dict.fromkeys(one.subset or "the whole data" for one in small))
        yield Note("small-subgroup", f"In {places}, there are too few rows to bound {names}.")
    balanced = any(metric.kind == "balanced-error" for metric in gate.metrics)
    if balanced and (absent := len(rows.classes) - len(np.unique(rows.truth))):
        yield Note(
            "unseen-class",
            f"{absent:,} of the {len(rows.classes):,} classes have no rows. The bound on "
            "balanced-error counts such a class as always wrong.",
        )
    for own in rows.models:
        if own.ties.any():
            yield Note(
                "ties",
                f"{own.name} ties on {own.ties.sum():,} of the rows. Each tie is settled the way "
                "that makes the bound worse.",
            )


def _stored_in(out: PathLike) -> Holdout | None:
    file = Path(out).expanduser() / RECORD_FILE
    try:
        return Holdout._from_dict(read_document(file), file)
    except InputError:  # There is none, or it is of another kind.
        return None


def _assumptions(gate: Gate, design: Design) -> Iterator[Note]:
    """What must be true for the guarantees to hold."""
    if design.groups is not None:
        yield Note(
            "iid-groups",
            f"The groups by {design.groups.name} are independent draws from those that the model "
            "will meet. Rows within a group may depend on each other.",
        )
    elif design.shares is not None:
        shares = ", ".join(f"{label}: {share:g}" for label, share in design.shares.items())
        message = "The rows of each class are independent draws from that class"
        yield Note("class-shares", f"{message}, and the classes' true shares are {shares}.")
    else:
        yield IID
    message = UNSEEN.message
    if gate.tries > 1:
        message = (
            f"At most {gate.tries:,} models were tried on the held-out examples, and none was made "
            "after seeing how another did on them."
        )
    if gate.call.threshold == CHOOSE:
        message += " genbound's own choice of the threshold is allowed for."
    if gate.call.data is not None and gate.call.source != "model":
        message += " The given answers or values are really the model's, and none was edited."
    yield Note(UNSEEN.code, message)
    if design.sequential:
        yield Note(
            "same-stream",
            "Each look has all rows so far, unchanged, and the same model and rules. Whether and "
            "when a row arrives does not depend on its outcome.",
        )
    if design.labels == "judged":
        yield Note(
            "fixed-judge",
            "The judge and its prompt were fixed without these labels, and no verdict was "
            "corrected afterwards.",
        )
    if design.labels in ("differing", "sampled"):
        yield Note(
            "labelling-plan",
            "You chose between labelling every row on which the models differ, and drawing a "
            "budget of them, before you knew how many there are. If not, the chance of a false "
            "bound is at most twice the stated one.",
        )
    for column in design.by:
        if not design.listed:
            message = f"Every value of {column.name} that you care about occurs in these rows."
            yield Note("seen-subgroups", f"{message} A value without rows gets no bound.")
        elif others := np.count_nonzero(column.codes < 0):
            yield Note(
                "listed-subgroups",
                f"The only values of {column.name} that you care about are {listing(column.values)}"
                f", and they were listed beforehand. The {others:,} rows with other values count "
                "only in the overall bounds.",
            )
    if any(metric.kind in AVERAGED for metric in gate.metrics):
        yield Note("listed-classes", "There is no class besides the model's, or those in the data.")
    if any(metric.kind not in KINDS or metric.reads == "values" for metric in gate.metrics):
        message = "The loss or value, and its range, were fixed without the sample."
        yield Note("own-loss", f"{message} The range holds for every possible row.")

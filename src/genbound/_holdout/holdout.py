"""`genbound.holdout`, and the recomputation of a result that it stored."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

import numpy as np

from genbound._base.errors import InputError, argument, check_count
from genbound._base.files import PathLike
from genbound._base.notes import Note, ask, asking, assumed, settle
from genbound._base.options import Options, entry_point
from genbound._base.text import listing, printable
from genbound._base.version import __version__
from genbound._data.digests import of_model
from genbound._data.groups import Membership
from genbound._data.labels import Array
from genbound._holdout import design as designs
from genbound._holdout import thresholds
from genbound._holdout.answers import CHOOSE, Call, check_threshold, read_answers
from genbound._holdout.bounds import ALL_ROWS, OPPOSITE, Claim, Design, guarantees
from genbound._holdout.gate import Budget, Gate, judge, listed, open_gate
from genbound._holdout.metrics import Loss, check_range, open_metric, split_name
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.page import too_small
from genbound._holdout.record import recorded
from genbound._holdout.result import Holdout, Judge
from genbound._holdout.sources import HeldOut
from genbound._results.result import RECORD_FILE, read_document
from genbound.theory._guarantee import Guarantee
from genbound.theory._means import rate_bound

_SOURCES = ("model", "prediction", "score", "value")
_CHECKS_PASSED = ("repeated-rows", "shared-rows", "index-column")
_WITH_COUNTS = ("errors", "samples", "metrics", "require", "tries", "delta", "strict", "sequential")
_HARMLESS = ("out", "assume", "seed", "trust")
_CURVE_STEPS = 20
_RANDOM_SPLIT = Note(
    "random-split",
    "The data was not altered in order to get a luckier shuffle of its rows.",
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
    parameters = inspect.signature(holdout).parameters
    call = Call(**{name: arguments.get(name, x.default) for name, x in parameters.items()})
    given = [name for name, x in parameters.items() if vars(call)[name] is not x.default]
    given = [name for name in given if vars(call)[name] is not None and name not in _HARMLESS]
    counts = "errors" in given or "samples" in given
    _check_arguments(call, given, counts=counts, lenient=stored is not None)
    call.range = _span(call.range) if call.value is not None else None
    paired, delta, tries = call.against is not None, call.delta, call.tries
    gate = open_gate(
        call.metrics,
        call.require,
        span=call.range,
        paired=paired,
        delta=delta,
        tries=tries,
        stored=stored,
    )
    if counts:
        return _from_counts(call, gate, earlier)
    designs.check_combination(
        gate, dict.fromkeys(given, True) | {"choose": call.threshold == CHOOSE}
    )
    shares = designs.open_shares(call.shares)
    settle()

    options = cast(Options, {name: vars(call)[name] for name in Options.__annotations__})
    held = HeldOut(call.data, options, call.where, listed(call.id, "id"))
    by = designs.subgroups_of(held, call.by, call.subgroups, sequential=call.sequential)
    groups = designs.groups_of(held, call.group)
    designs.check_one_run(held)
    for column in by:
        if len(column.values) < 2 and any(metric.form == "gap" for metric in gate.metrics):
            ask(f"A gap needs two subgroups, and {column.name} has only one value.")
    rows, notes = read_answers(call, held, gate, groups)
    design = Design(
        groups=groups.codes if groups else None,
        shares=shares,
        sequential=bool(call.sequential),
        listed=call.subgroups is not None,
    )
    designs.check_label_free(held, rows, by)
    design, counted = designs.settle_labels(held, rows, gate, design)
    designs.check_classes(rows, gate, design, listed=call.classes is not None or rows.fixed_classes)
    labelled = None if rows.labelled is None else int(rows.labelled.sum())
    if earlier is not None and _is_second_look(earlier, call, held, labelled):
        designs.second_look("The folder holds a record of the same model on fewer of these labels.")
    settle()

    if call.threshold == CHOOSE:
        rows, design, counted = _choose_threshold(rows, gate, design, by, counted)
    result = _from_rows(rows.take(counted), gate, design, _budget(gate, by, counted))
    both, names = [x for x in (rows, rows.rival) if x is not None], [x.name for x in by]
    shuffled = any(x.bound in ("auc-blocks", "judged") for x in result.guarantees)
    shuffled = shuffled or (call.threshold == CHOOSE and design.chosen is None)
    conditions = [
        *designs.assumptions(gate, design, groups.name if groups else None, names),
        *(note for one in both for note in one.assumptions),
        *([_RANDOM_SPLIT] if shuffled else []),
    ]
    said = (*notes, *(note for one in both for note in one.warnings), *result.warnings)
    said = tuple(Note(x.code, printable(x.message)) for x in dict.fromkeys(said))
    result = replace(
        result,
        errors=int(rows.wrong.sum()) if rows.answers_known and labelled is None else None,
        n=len(rows),
        model=printable(rows.name),
        against=None if rows.rival is None else printable(rows.rival.name),
        label=held.label if call.value is None else None,
        threshold=rows.threshold,
        against_threshold=None if rows.rival is None else rows.rival.threshold,
        positive=rows.classes[rows.positive]
        if rows.positive is not None and rows.scores is not None
        else None,
        by=", ".join(names) or None,
        group=groups.name if groups else None,
        groups=len(groups.values) if groups else None,
        where=" and ".join(map("=".join, held.where.items())) or None,
        rows_read=held.whole.n if held.whole and held.where else None,
        labelled=labelled,
        judge=_judge_summary(rows, gate, call.judge),
        assumptions=tuple(dict.fromkeys(conditions)),
        warnings=tuple(note for note in said if note.code not in _CHECKS_PASSED),
        remarks=tuple(note for note in said if note.code in _CHECKS_PASSED),
    )
    return _gated(result, call, gate)


def _check_arguments(call: Call, given: Sequence[str], *, counts: bool, lenient: bool) -> None:
    """Refuse a call that lacks an argument or, unless `lenient`, has one that nothing would use."""
    if counts:
        extra = [name for name in given if name not in _WITH_COUNTS]
        if call.errors is None or call.samples is None or (extra and not lenient):
            raise InputError(
                f"Give {argument('errors')} and {argument('samples')} together, and then no data, "
                "model or column, nor an option for one."
            )
        return
    if call.data is None:
        raise InputError(
            f"Give the held-out data or, for counts alone, {argument('errors')} and "
            f"{argument('samples')}."
        )
    if len(sources := [name for name in _SOURCES if name in given]) != 1:
        raise InputError(f"Give exactly one of {', '.join(map(argument, _SOURCES))}.")
    if isinstance(call.label, list) or len(getattr(call.label, "shape", ())):
        raise InputError(
            f"{argument('label')} takes a column's name. Give an array of labels with the data, as "
            "(x, y)."
        )
    call.seed = check_count(argument("seed"), call.seed, 0, 2**64 - 1)
    for keyword in ("threshold", "against_threshold"):
        check_threshold(keyword, vars(call)[keyword])
    (source,), paired = sources, "against" in given
    if source == "prediction" and "threshold" in given:
        raise InputError(f"For a column with a threshold, use {argument('score')}.")
    useless = {
        "range": source != "value",
        "against_threshold": not paired or source == "value",
        "positive": source == "prediction" and not paired,
        **dict.fromkeys(("label", "classes", "threshold"), source == "value"),
    }
    for name in given:
        if useless.get(name) and not lenient:
            ask(
                f"{argument(name)} has no use in this call, which has {argument(source)}. Leave it "
                "out."
            )


def _span(given: Any) -> tuple[float, float]:
    try:
        low, high = map(
            float,
            given.split(",") if isinstance(given, str) else (0, 1) if given is None else given,
        )
    except (TypeError, ValueError):
        raise InputError(
            f"Give the least and the greatest value, as in {argument('range', '0,10')}."
        ) from None
    return check_range(argument("range"), low, high)


def _from_counts(call: Call, gate: Gate, earlier: Holdout | None) -> Holdout:
    if any(metric.name not in ("error", "accuracy") for metric in gate.metrics):
        raise InputError("Counts bound the error and the accuracy. Other metrics need the rows.")
    n = check_count(argument("samples"), call.samples, 1, 10**15)
    errors = check_count(argument("errors"), call.errors, 0, n)
    budget, sequential = gate.share({}), bool(call.sequential)
    grown = earlier and earlier.model is None and n > earlier.n
    if (
        earlier
        and grown
        and not sequential
        and 0 <= errors - (earlier.errors or 0) <= n - earlier.n
    ):
        designs.second_look("The folder holds a record of smaller counts.")

    def prove(claim: Claim, side: Any) -> list[Guarantee]:
        hits, ((_, delta),) = (
            errors if claim.metric.name == "error" else n - errors,
            budget.of(claim),
        )
        value = rate_bound(hits, n, delta, side, sequential=sequential)
        name = "sequential" if sequential else "binomial"
        return [replace(claim, side=side).guarantee(name, value, hits / n, n, delta)]

    found = {claim: prove(claim, claim.side) for claim in gate.claims}
    claims = [(rule, gate.claim_of(rule)) for rule in gate.rules]
    rules = [judge(rule, found[x], prove(x, OPPOSITE[x.side]), n) for rule, x in claims]
    conditions = designs.assumptions(gate, Design(sequential=sequential), None, ())
    result = _result(gate, budget, [own for (own,) in found.values()], rules, sequential)
    return _gated(replace(result, errors=errors, n=n, assumptions=tuple(conditions)), call, gate)


def _budget(gate: Gate, by: Sequence[Membership], rows: Array | None) -> Budget:
    return gate.share({column.name: designs.cells_of(column, rows) for column in by})


def _choose_threshold(
    rows: Outcomes, gate: Gate, design: Design, by: Sequence[Membership], counted: Array | None
) -> tuple[Outcomes, Design, Array | None]:
    """The outcomes at a threshold that meets the rules, with the design and rows that prove it."""
    if rows.scores is None or rows.positive is None:
        raise InputError(f"{argument('threshold', CHOOSE)} needs scores for two classes.")
    if design.labels != "all":
        raise InputError(
            f"{argument('threshold', CHOOSE)} changes which rows need labels. Label all."
        )
    own = rows.take(counted)
    if rule := thresholds.anchor(gate, design):
        budget = _budget(gate, by, counted)
        threshold, design = thresholds.by_order_statistic(rule, gate, budget, own, design)
        return rows.cut_at(threshold), design, counted
    places = np.arange(len(rows)) if counted is None else counted
    learning = thresholds.learning_part(own, design)
    first, rest = places[learning], places[~learning]
    budget = _budget(gate, by, first)
    threshold = thresholds.by_search(gate, budget, rows.take(first), design.take(first))
    return rows.cut_at(threshold), design.take(rest), rest


def _from_rows(rows: Outcomes, gate: Gate, design: Design, budget: Budget) -> Holdout:
    found = {claim: budget.prove(claim, rows, design) for claim in gate.claims}
    if design.groups is not None:
        labels = len(np.unique(design.groups))
    else:
        labels = len(rows) if rows.labelled is None else int(rows.labelled.sum())
    rules = []
    for rule in gate.rules:
        own = found[claim := gate.claim_of(rule)]
        met = all(rule.margin(one.value) >= 0 for one in own)
        opposite = [] if met else budget.prove(claim, rows, design, opposite=True)
        rules.append(judge(rule, own, opposite, labels))
    every = [one for own in found.values() for one in own]
    every.sort(key=lambda one: one.subset is not None)
    return replace(
        _result(gate, budget, every, rules, design.sequential),
        curve=_curve(rows, gate, design),
        warnings=tuple(_warnings(rows, gate, every)),
    )


def _result(
    gate: Gate, budget: Budget, found: Sequence[Guarantee], rules: Any, sequential: bool
) -> Holdout:
    return Holdout(
        genbound_version=__version__,
        errors=None,
        n=0,
        delta=gate.delta,
        value=found[0].value,
        guarantees=tuple(found),
        deltas=budget.items,
        rules=tuple(rules),
        sequential=sequential,
        tries=gate.tries,
        assumptions=(),
    )


def _gated(result: Holdout, call: Call, gate: Gate) -> Holdout:
    """Decide whether the result passes."""
    overrides = assumed()
    codes = [note.code for note in (*result.warnings, *overrides)]
    if gate.stored is not None:
        # A warning that a later release adds does not change what the gate decided at the time.
        codes = [*gate.stored.voided_by, *(note.code for note in overrides)]
        if gate.stored.guarantees[0].bound is None:
            codes, overrides = list(gate.stored.voided_by), ()
    voided = tuple(dict.fromkeys(codes)) if call.strict else ()
    passed = all(rule.met for rule in result.rules) and not voided
    return replace(result, assumed=overrides, voided_by=voided, passed=passed)


def _curve(rows: Outcomes, gate: Gate, design: Design) -> tuple[Guarantee, ...]:
    """The robust error up to twice the largest radius that was asked for, on a fixed grid."""
    asked = [float(split_name(x.name)[1]) for x in gate.metrics if x.needs == "radii"]
    if not any(asked):
        return ()
    radii = np.linspace(0, 2 * max(asked), _CURVE_STEPS + 1)
    metrics = [open_metric(f"robust-error[{radius:.4g}]", {}, (0, 1)) for radius in radii]
    each = float(np.nextafter(gate.delta / (gate.tries * len(metrics)), 0))
    return tuple(guarantees(Claim(x, "upper"), rows, design, ALL_ROWS, each)[0] for x in metrics)


def _judge_summary(rows: Outcomes, gate: Gate, column: Any) -> Judge | None:
    if rows.verdicts is None:
        return None
    own = rows.take(rows.labelled)
    claims = [claim for claim in gate.claims if claim.metric.form != "gap"]
    delta = gate.delta / gate.tries
    return Judge(
        column=printable(Path(column).name) if isinstance(column, str | Path) else "judge",
        agreement=float(np.mean(own.verdicts == own.truth)),
        labels_alone=tuple(
            guarantees(x, own, Design(), ALL_ROWS, delta / len(gate.claims))[0] for x in claims
        ),
    )


def _warnings(rows: Outcomes, gate: Gate, found: Sequence[Guarantee]) -> Iterator[Note]:
    """Information on what had too few rows, and on ties."""
    if small := [one for one in found if too_small(one)]:
        names = ", ".join(dict.fromkeys(one.metric for one in small))
        places = listing(dict.fromkeys(one.subset or "all rows" for one in small))
        yield Note("small-subgroup", f"Too few rows to say anything of {names}: {places}.")
    balanced = any(metric.kind == "balanced-error" for metric in gate.metrics)
    if balanced and (absent := len(rows.classes) - len(np.unique(rows.truth))):
        yield Note(
            "unseen-class",
            f"{absent:,} of the {len(rows.classes):,} classes have no rows. The bound on "
            "balanced-error counts such a class as always wrong.",
        )
    for one in (rows, rows.rival):
        if one is not None and one.ties is not None:
            yield Note(
                "ties",
                f"{one.name} ties on {one.ties.sum():,} of the rows. Each tie is settled the way "
                "that makes the bound worse.",
            )


def _stored_in(out: PathLike) -> Holdout | None:
    file = Path(out).expanduser() / RECORD_FILE
    try:
        return Holdout._from_dict(read_document(file), file)
    except InputError:  # There is none, or it is of another kind.
        return None


def _is_second_look(earlier: Holdout, call: Call, held: HeldOut, labelled: int | None) -> bool:
    """Whether the earlier record is of the same model, on fewer of the same rows or labels."""
    record = earlier.record
    if call.sequential or record is None or "holdout" not in record.inputs:
        return False
    if call.model is not None:
        same = record.inputs.get("model") == of_model(call.model)
    else:
        name = next(name for name in _SOURCES if vars(call)[name] is not None)
        given = vars(call)[name]
        same = name in record.inputs or (
            isinstance(given, str) and record.options.get(name) == given
        )
    if same and earlier.labelled is not None and earlier.n == held.n:
        return earlier.labelled < (held.n if labelled is None else labelled)
    return same and held.extends(earlier.rows_read or earlier.n, record.inputs["holdout"])

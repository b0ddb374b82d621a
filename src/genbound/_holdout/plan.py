"""`genbound.plan`: how many rows to label, or which. Proof: docs/theory/holdout.md."""

import math
import shlex
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Unpack

from scipy.special import betainc, betaincc

from genbound._base.errors import InputError, argument, check_count, check_delta, check_share
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._base.options import DataOptions, entry_point
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._holdout.metrics import open_metric, split_name
from genbound._results import numbers
from genbound._results.page import Page, Section, Table
from genbound._results.result import Result
from genbound.theory._binomial import binary_kl

_MOST_SAMPLES = 10**12
_LEAST_GAP = 1e-3

_UNUSED_OPTIONS = ("classes", "drop", "layout", "rotate", "scale", "mean", "std", "assume")

_ON_ALL_ROWS = ("error", "accuracy", "top-error", "robust-error", "within", "mean")
# The metrics that can be planned, and the rows that each one's bound counts.
_COUNTED = dict.fromkeys(_ON_ALL_ROWS, "") | {
    "recall": " with the label {!r}",
    "precision": " on which the model answers {!r}",
    "false-positive-rate": " with a label other than {!r}",
    "f1": " that have {!r} as their label or as the model's answer",
    "auc": " of the rarer class",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Result):
    """How many rows it takes to prove a limit, or which rows to label. It is not a bound."""

    kind: ClassVar[str] = "plan"
    format: ClassVar[int] = 1

    genbound_version: str
    samples: int
    """The least number of rows from which every larger one passes with a chance of at least
    `power`. It counts the rows that the metric rests on, such as one class's for a recall. For a
    draw, it is the number of rows to label."""
    errors: int | None = None
    """The most errors that pass at that size. `None` for `auc`, for `mean` and for a draw."""
    expect: float | None = None
    require: float | None = None
    power: float
    delta: float
    tries: int
    metric: str = "error"
    other_metrics: int = 0
    subgroups: int | None = None
    rows: int | None = None
    """With `share`, about how many rows hold `samples` that count. For a draw, the table's rows."""
    out: str | None = None
    """The file that a draw was written to."""
    label: str | None = None
    """Its column for the labels."""
    differing: int | None = None
    """How many rows it was drawn from, if only from those on which two models differ."""
    extended: bool = False
    """Whether it extends an earlier draw."""
    escaped: int = 0
    """How many cells got a leading apostrophe, so that a spreadsheet does not run them."""
    warnings: tuple[Note, ...] = ()

    def _page(self) -> Page:
        return _size_page(self) if self.out is None else _draw_page(self)


@entry_point(without=_UNUSED_OPTIONS)
def plan(
    data: Any = None,
    *,
    metric: str | None = None,
    expect: float | None = None,
    require: float | None = None,
    share: float | None = None,
    other_metrics: int = 0,
    subgroups: int | None = None,
    power: float = 0.9,
    delta: float = 0.05,
    tries: int = 1,
    budget: int | None = None,
    prediction: str | None = None,
    against: str | None = None,
    out: PathLike | None = None,
    **options: Unpack[DataOptions],
) -> Plan:
    """Say how many labelled rows it takes to prove a limit, or draw the rows of `data` to label.

    Args:
        data: A table or a frame of unlabelled rows, or the filled-in file of a draw to extend.
        metric: What is to be proved, such as `recall[bad]`. The default is `error`.
        expect: The value that you believe the metric has.
        require: The limit that must be proved.
        share: The share of all rows that the metric counts, such as 0.03 for a rare class.
        other_metrics: How many more metrics `holdout` will bound. They share `delta`.
        subgroups: How many subgroups each metric will also be bounded in, with `by`.
        power: The wanted chance of proving the limit, if `expect` is right.
        delta: The chance that the bound may fail.
        tries: How many models will be tried on the same rows.
        budget: With `data`, how many rows to draw. A larger budget extends the same draw.
        prediction: The column with one model's answers.
        against: The column with another's. Only rows on which the two differ are then drawn.
        out: The `.csv` or `.xlsx` file to fill in and give to `holdout`. It holds all rows.
        **options: `label` names the column to fill in. `sheet` and `encoding` say how to read.

    Examples:
        >>> plan(expect=0.01, require=0.02, power=0.9).samples
        1390
        >>> rare = plan(metric="recall[bad]", expect=0.8, require=0.7, share=0.05)
        >>> rare.samples, rare.rows
        (175, 3500)
    """
    if subgroups is not None:
        subgroups = check_count(argument("subgroups"), subgroups, 1, _MOST_SAMPLES)
    base = Plan(
        genbound_version=__version__,
        samples=0,
        power=check_share(argument("power"), power),
        delta=check_delta(delta),
        tries=check_count(argument("tries"), tries, 1, _MOST_SAMPLES),
        other_metrics=check_count(argument("other_metrics"), other_metrics, 0, _MOST_SAMPLES),
        subgroups=subgroups,
    )
    sizing = any(x is not None for x in (metric, expect, require, share, subgroups))
    sizing |= (power, delta, tries, other_metrics) != (0.9, 0.05, 1, 0)
    for_draw = (data, budget, out, prediction, against, *options.values())
    if all(x is None for x in for_draw) and expect is not None and require is not None:
        return _size(base, metric or "error", expect, require, share)
    if sizing or data is None or budget is None or out is None:
        raise InputError(
            f"For the number of rows, give {argument('expect')} and {argument('require')}. "
            f"To draw rows to label, give the data, {argument('budget')} and {argument('out')}. "
            "These two uses cannot be combined."
        )
    if (prediction is None) != (against is None):
        raise InputError(
            f"Give {argument('prediction')} and {argument('against')} together, to draw from the "
            "rows on which two models differ. Give neither to draw from all rows."
        )
    answers = None if prediction is None or against is None else (prediction, against)
    budget = check_count(argument("budget"), budget, 1)
    # These import pandas, which working out a size does not need.
    from genbound._data.sample import table_of
    from genbound._holdout.design import tied_rows
    from genbound._holdout.draw import draw_rows, write_draw

    if (table := table_of(data, options)) is None:
        raise InputError("Rows are drawn from a table: a frame, or a file such as a .csv.")
    label = options.get("label") or "label"
    frame, draw = draw_rows(table, budget, label, answers)
    return replace(
        base,
        samples=draw.budget,
        rows=draw.rows,
        out=printable(str(out)),
        label=printable(label),
        differing=draw.pool if draw.among_differing else None,
        extended=not draw.fixed_size,
        warnings=tied_rows(table, label, answers or ()) if answers or budget < table.n else (),
        escaped=write_draw(frame, out),
    )


def _size(base: Plan, metric: str, expect: float, require: float, share: float | None) -> Plan:
    """Restate the metric as a rate of errors, and find the size that proves its limit."""
    expect = check_share(argument("expect"), expect)
    require = check_share(argument("require"), require)
    found = open_metric(str(metric), {}, (0, 1))
    if (kind := found.kind) not in _COUNTED or found.base:
        raise InputError(
            f"Cannot plan for {metric!r}. Choose from: {', '.join(_COUNTED)}. "
            "For any other metric, run holdout on a small sample with your rule: if the rule is "
            "undecided, it says about how many more rows would settle it."
        )
    if not 0 < base.power < 1 or not 0 < require < 1:
        raise InputError(
            f"{argument('power')} and {argument('require')} must lie strictly between 0 and 1."
        )
    if share is not None and check_share(argument("share"), share) < 1 / _MOST_SAMPLES:
        raise InputError(f"{argument('share')} must be above 0.")
    higher = found.side == "lower"
    if expect == require or (kind != "mean" and higher != (expect > require)):
        raise InputError(
            f"No number of rows is likely to prove that {metric} is at "
            f"{'least' if higher else 'most'} {require:g} if it is really {expect:g}. To plan for "
            f"another metric, name it, as in {argument('metric', 'accuracy')}."
        )
    # F1 is a rising function of a rate: of true positives, among them and the mistakes.
    rates = [x / (2 - x) if kind == "f1" else x for x in (expect, require)]
    expected, limit = (1 - x if expect > require else x for x in rates)
    parts = base.tries * (1 + base.other_metrics) * (2 * base.subgroups if base.subgroups else 1)
    samples, errors = _least_size(expected, limit, base.power, base.delta, parts)
    return replace(
        base,
        samples=samples,
        errors=None if kind in ("auc", "mean") else errors,
        metric=printable(metric),
        expect=expect,
        require=require,
        rows=None if share is None else math.ceil(round(samples / float(share), 6)),
    )


def _least_size(
    expect: float, require: float, power: float, delta: float, parts: int
) -> tuple[int, int]:
    """The size from which a limit on an error rate is likely to be proved, and the errors allowed.

    The chance of passing is not monotone in the size, so every larger size has the power too.
    """

    def passes(errors: int, n: int) -> bool:
        return errors < n and bool(betaincc(errors + 1, n - errors, require) <= delta / parts)

    def likely(n: int, errors: int) -> bool:
        return errors >= n or bool(betainc(errors + 1, n - errors, expect) <= 1 - power)

    # Chernoff's bound gives a size from which every larger one has the power.
    middle, failing = (expect + require) / 2, math.log(parts) - math.log(delta)
    rate = min(
        binary_kl(middle, require) / failing, binary_kl(middle, expect) / -math.log1p(-power)
    )
    if require - expect < _LEAST_GAP * require * (1 - require) or rate < 1 / _MOST_SAMPLES:
        raise InputError(
            f"{argument('expect')} is too near {argument('require')} to plan for: it would take "
            "millions of examples or more."
        )
    size, allowed = math.ceil(1 / rate) + 1, 0
    # If the errors that are likely at one row fewer pass there, every size at which they pass has
    # the power too. So step down to the least such size.
    while size > 1:
        errors = bisect_left(range(size), True, key=partial(likely, size - 1))
        if not passes(errors, size - 1):
            break
        size, allowed = bisect_left(range(size), True, key=partial(passes, errors)), errors
    while passes(allowed + 1, size):
        allowed += 1
    return size, allowed


def _size_page(record: Plan) -> Page:
    expect, require = record.expect or 0.0, record.require or 0.0
    kind, inside, _ = split_name(record.metric)
    each = " in each subgroup" if record.subgroups else ""
    rows = numbers.counted(record.samples, "example") + _COUNTED.get(kind, "").format(inside) + each
    side, sign = ("least", ">=") if expect > require else ("most", "<=")
    tries = f", for the best of {record.tries:,} models" if record.tries > 1 else ""
    summary = [
        f"If {record.metric} is really {expect:g}, that many examples or more have a "
        f"{100 * record.power:.6g} % chance of passing{each}. The bound has "
        f"{numbers.confidence(record.delta)} confidence{tries}."
    ]
    if record.errors is None:
        summary[0] += " That is for outcomes of 0 or 1, and scores in between usually need fewer."
    else:
        summary[0] += f" With {record.samples:,} examples, at most {record.errors:,} may be errors."
    if record.rows is not None:
        summary.append(f"At the share that you gave, that takes about {record.rows:,} rows{each}.")
    summary.append(
        "Fix the number before you look at the results. To add rows and look again as often as "
        "you like, give holdout --sequential from the first look."
    )
    row = (record.metric, f"{expect:g}", f"{require:g}", f"{record.samples:,}")
    table = Table(("Metric", "Expected", "Required", "Examples"), "lrrr", [row])
    flags = ["--metric", record.metric, "--require", f"{record.metric}{sign}{require:g}"]
    flags += ["--by", "COLUMN"] if record.subgroups else []
    return Page(
        title="Plan for a held-out sample",
        headline=f"Hold out {rows} to prove that {record.metric} is at {side} {require:g}.",
        tone="neutral",
        summary=[*summary, f"Then run genbound holdout with {shlex.join(flags)}."],
        sections=[Section(title="The plan", table=table)],
    )


def _draw_page(record: Plan) -> Page:
    pool = f"all {record.rows or 0:,} rows"
    if record.differing is not None:
        pool = f"the {record.differing:,} of {record.rows or 0:,} rows on which the models differ"
    extended = ", with --sequential, because this draw extends an earlier one"
    summary = [
        f"They were drawn at random from {pool}. They come first in the file, and have 'yes' under "
        f"'to_label'. Write their labels in the column {record.label!r}, and skip none. You may "
        "sort the file, but keep all of its rows and columns.",
        f"Then give the file to genbound holdout{extended if record.extended else ''}.",
    ]
    if record.samples < (record.differing or record.rows or 0):
        summary.append(
            "For more labels later, run plan on the filled-in file with a larger --budget. If you "
            "may want that, give holdout --sequential from its first run, and use no --judge."
        )
    if record.escaped:
        summary.append(
            f"An apostrophe was put before {numbers.counted(record.escaped, 'cell')} that a "
            "spreadsheet could run as a formula. holdout takes it off again."
        )
    row = (f"{record.rows or 0:,}", f"{record.samples:,}")
    return Page(
        title="Rows to label",
        headline=f"Label the first {numbers.counted(record.samples, 'row')} of {record.out}.",
        tone="neutral",
        summary=summary,
        warnings=[note.message for note in record.warnings],
        sections=[Section(title="The draw", table=Table(("Rows", "To label"), "rr", [row]))],
    )

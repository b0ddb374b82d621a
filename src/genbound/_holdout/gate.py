"""What is asked of a held-out sample: the claims, their shares of δ, and the rules."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from genbound._base.errors import InputError, argument, check_count, check_delta
from genbound._holdout.bounds import ALL_ROWS, OPPOSITE, Cells, Claim, Design, gap, guarantees
from genbound._holdout.metrics import Loss, Metric, Reads, open_metric
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.result import Holdout, Requirement
from genbound.theory._guarantee import Guarantee, Ledger, Side, Spent
from genbound.theory._metrics import rows_to_settle

# A class may have a sign in its name, as in recall[<=50K], so the limit is what ends the rule.
_RULE = re.compile(r"(?:(.+)(<=|>=))?\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", re.DOTALL)
_MOST_METRICS, _MOST_TRIES = 10_000, 10**12

Columns = Mapping[str, Cells]
"""The subgroups of each column of `by`."""


class IllegitimateClaims(InputError):
    """A stored result's claims are not those of any honest call with its arguments."""


@dataclass(frozen=True)
class Rule:
    """The metric must be proved on the good side of the limit, in every subset."""

    metric: Metric
    side: Side
    limit: float

    def margin(self, value: float) -> float:
        """How far a value is on the good side of the limit."""
        return self.limit - value if self.side == "upper" else value - self.limit


@dataclass(frozen=True)
class Gate:
    """The claims to prove and the rules to judge them by. All is fixed before any row is read."""

    claims: tuple[Claim, ...]
    rules: tuple[Rule, ...]
    delta: float
    tries: int
    stored: Holdout | None = None
    """The result whose claims and shares of δ these are, if they are being recomputed."""

    @property
    def metrics(self) -> list[Metric]:
        """The metric of each claim."""
        return [claim.metric for claim in self.claims]

    @property
    def reads(self) -> Reads:
        """Whether the answers must be read as classes or as numbers, or may be either."""
        kinds = {metric.reads for metric in self.metrics}
        return next((x for x in ("values", "classes", "numbers") if x in kinds), "either")

    def needs(self, what: str, *, of_rival: bool = False) -> bool:
        """Whether any claim needs a model's `answers`, `scores` or `radii`."""
        return any(x.needs == what and (x.paired or not of_rival) for x in self.metrics)

    def claim_of(self, rule: Rule) -> Claim:
        """The claim that decides a rule."""
        wanted = rule.metric.name, rule.side
        return next(claim for claim in self.claims if (claim.metric.name, claim.side) == wanted)

    def share(self, columns: Columns) -> "Budget":
        """Share δ equally among the claims. With subgroups, half of a claim's share is theirs."""
        ledger, each = Ledger(self.delta), Fraction(1, self.tries * len(self.claims))
        names = [metric.name for metric in self.metrics]
        purposes: dict[tuple[str, Side, str | None], str] = {}
        for column in (None, *columns):
            for claim in self.claims:
                name, whole = claim.metric.name, claim.metric.form == "gap" or not columns
                if column is None or not whole:
                    purpose = f"{name}, {claim.side} bound" if names.count(name) > 1 else name
                    purpose += "" if column is None else f", by {column}"
                    parts = 1 if whole else 2 if column is None else 2 * len(columns)
                    ledger.spend(purpose, each / parts)
                    purposes[name, claim.side, column] = purpose
        if self.tries > 1:
            ledger.spend(f"the other {self.tries - 1:,} of {self.tries:,} tries")
        items = ledger.items if self.stored is None else self.stored.deltas
        amounts = {item.purpose: item.delta for item in items}
        deltas = {key: amounts.get(purpose, 0.0) for key, purpose in purposes.items()}
        spent = sum(map(Fraction, deltas.values()))
        if min(deltas.values()) <= 0 or spent * self.tries > Fraction(self.delta):
            raise IllegitimateClaims("The record's shares of delta are not a split of its delta.")
        return Budget(columns, deltas, items)


@dataclass(frozen=True)
class Budget:
    """Each claim's δ for all rows, and for all the subgroups of each column together."""

    columns: Columns
    deltas: Mapping[tuple[str, Side, str | None], float]
    items: tuple[Spent, ...]

    def of(self, claim: Claim) -> list[tuple[Cells, float]]:
        """The ways in which the rows are split for a claim, each with its δ."""
        splits = [(None, ALL_ROWS), *self.columns.items()]
        keyed = (((claim.metric.name, claim.side, name), cells) for name, cells in splits)
        return [(cells, self.deltas[key]) for key, cells in keyed if key in self.deltas]

    def prove(
        self, claim: Claim, rows: Outcomes, design: Design, *, opposite: bool = False
    ) -> list[Guarantee]:
        """A claim's guarantees or, at the same shares, the bounds on the opposite side."""
        splits = self.of(claim)
        claim = Claim(claim.metric, OPPOSITE[claim.side]) if opposite else claim
        if claim.metric.form == "gap":
            return [gap(claim, rows, design, list(self.columns.values()), splits[0][1])]
        return [one for split in splits for one in guarantees(claim, rows, design, *split)]


def judge(
    rule: Rule, found: Sequence[Guarantee], opposite: Sequence[Guarantee], labels: int
) -> Requirement:
    """Whether a rule is met, broken or undecided. `labels` counts the labelled rows or groups.

    The truth lies on one side of the limit only, so the `opposite` bounds, which show a rule to be
    broken, cost no further δ. They are only needed if `found` does not meet the rule.
    """
    missed = [one for one in found if rule.margin(one.value) < 0]
    broken = [one for one in opposite if rule.margin(one.value) < 0]
    deciding = min(broken or found, key=lambda one: rule.margin(one.value))
    return Requirement(
        rule=f"{rule.metric.name}{'<=' if rule.side == 'upper' else '>='}{rule.limit!r}",
        metric=rule.metric.name,
        limit=rule.limit,
        met=not missed,
        missed_in=tuple(one.subset for one in missed),
        outcome="met" if not missed else "broken" if broken else "undecided",
        disproved_by=deciding if missed and broken else None,
        more_labels=_more_labels(rule, found, opposite, labels) if missed and not broken else None,
    )


def _more_labels(
    rule: Rule, found: Sequence[Guarantee], opposite: Sequence[Guarantee], labels: int
) -> int | None:
    """One subset that fails would break the rule, whereas all must pass to meet it."""
    to_meet: list[float] = []
    to_break: list[float] = []
    span = {"low": rule.metric.low, "high": rule.metric.high}
    for own, other in zip(found, opposite, strict=True):
        if rule.margin(own.value) >= 0:
            continue
        failing = own.estimate is not None and rule.margin(own.estimate) < 0
        bound, more = other if failing else own, None
        if bound.estimate is not None and (rule.margin(bound.estimate) < 0) == failing:
            more = rows_to_settle(bound.n, bound.estimate, bound.value, rule.limit, **span)
        needed = float("inf") if more is None else more * labels / bound.n
        (to_break if failing else to_meet).append(needed)
    needed = min(to_break) if to_break else max(to_meet)
    return max(1, round(needed)) if needed < 1e15 else None


def open_gate(
    metrics: Any,
    require: Any,
    *,
    span: tuple[float, float] | None,
    paired: bool,
    delta: float,
    tries: int,
    stored: Holdout | None = None,
) -> Gate:
    """Read the metrics and rules. `span` is the range of the values, if those take no label."""
    given = listed(metrics, "metrics")
    losses = {loss.name: loss for loss in given if isinstance(loss, Loss)}
    if len(losses) < len({loss for loss in given if isinstance(loss, Loss)}):
        raise InputError("Two losses have one name. Tell them apart with Loss(..., name=...).")

    def read(metric: object) -> Metric:
        if not isinstance(metric, str | Loss):
            raise InputError(f"A metric is a name such as recall[bad], or a Loss, not {metric!r}.")
        found = open_metric(getattr(metric, "name", str(metric)), losses, span or (0.0, 1.0))
        if span is None and found.reads == "values":
            raise InputError(f"{found.name} needs a column of outcomes: give {argument('value')}.")
        if span is not None and found.reads != "values":
            raise InputError(
                f"With {argument('value')} the metric is mean, as in "
                f"{argument('require', 'mean>=0.8')}. {found.name} needs labels and answers."
            )
        if found.paired and not paired:
            raise InputError(f"{found.name} needs a second model: give {argument('against')}.")
        return found

    named = list(map(read, given))
    rules = [_rule(read, rule) for rule in listed(require, "require")]
    asked = [*named, *(rule.metric for rule in rules)]
    usual = "error" if span is None else "mean"
    if stored is not None:
        claims = [Claim(read(x.metric), x.side, _inequality(x)) for x in stored.guarantees]
    else:
        if paired and not any(metric.paired for metric in asked):
            compared = [(metric.base or metric).name for metric in asked] or [usual]
            named += [read(f"{name}-difference") for name in compared]
        ruled = [Claim(rule.metric, rule.side) for rule in rules]
        claims = [
            claim
            for metric in named or ([] if rules else [read(usual)])
            for claim in [x for x in ruled if x.metric.name == metric.name]
            or [Claim(metric, metric.side)]
        ] + ruled
    distinct: dict[tuple[str, Side], Claim] = {}
    for claim in claims:
        distinct.setdefault((claim.metric.name, claim.side), claim)
    if any((rule.metric.name, rule.side) not in distinct for rule in rules):
        raise IllegitimateClaims("The record has a rule that none of its guarantees decides.")
    tries = check_count(argument("tries"), tries, 1, _MOST_TRIES)
    return Gate(tuple(distinct.values()), tuple(rules), check_delta(delta), tries, stored)


def _inequality(stored: Guarantee) -> str:
    """Release 0.1.0 named no inequality, and had these two for values other than 0 and 1."""
    return stored.bound or ("paired" if stored.metric == "error-difference" else "betting")


def _rule(read: Any, rule: object) -> Rule:
    """A rule such as `recall[bad]>=0.7`, or a bare limit on the error."""
    readable = isinstance(rule, str | numbers.Real)
    if not readable or not (found := _RULE.fullmatch(str(rule).strip())):
        raise InputError(
            f"Cannot read the rule {rule!r}. {argument('require')} takes a limit on the error, or "
            "a metric, <= or >=, and a number, all in quotes: 'recall[bad]>=0.7'."
        )
    metric, limit = read((found[1] or "error").strip()), float(found[3])
    if not metric.low <= limit <= metric.high or (metric.name == "error" and limit == 0):
        raise InputError(
            f"The limit in {argument('require', rule)} must be above {metric.low:g} and at most "
            f"{metric.high:g}" + (", as in 0.05 for 5 %." if metric.high == 1 else ".")
        )
    return Rule(metric, "lower" if found[2] == ">=" else "upper", limit)


def listed(given: Any, keyword: str) -> list[Any]:
    """An argument that may be left out, be one item, or be a list."""
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if len(items) > _MOST_METRICS:
        raise InputError(f"{argument(keyword)} takes at most {_MOST_METRICS:,} items.")
    return items

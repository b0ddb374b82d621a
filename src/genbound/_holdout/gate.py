"""What is asked of a held-out sample: the claims, their shares of δ, and the rules.

A threshold can be chosen to meet the rules, with the guarantee intact: see docs/theory/metrics.md.
"""

import bisect
import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, check_count, check_delta
from genbound._base.notes import doubt
from genbound._base.options import listed
from genbound._base.text import quote
from genbound._holdout.bounds import Chosen, Claim, Design, prove
from genbound._holdout.metrics import Loss, Metric, Outcomes, open_metric
from genbound._holdout.result import Holdout, Requirement
from genbound.theory import _metrics as theorems
from genbound.theory._guarantee import Guarantee, Ledger, outward
from genbound.theory._means import rate_bound

CHOOSE = "choose"
# A class may have a sign in its name, as in recall[<=50K], so the limit is what ends the rule.
_RULE = re.compile(r"(?:(.+)(<=|>=))?\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", re.DOTALL)
_MOST_METRICS, _MOST_TRIES = 10_000, 10**12
_RATES = ("recall", "false-positive-rate")
_FROM_RATES = (*_RATES, "error", "accuracy", "balanced-error", "precision", "f1", "auc")
_CANDIDATES = 100
_ENOUGH_SLACKS = 2.0
"""A margin of twice a bound's slack covers the chance in both parts of the rows."""


class Call(SimpleNamespace):
    """Every argument of `holdout` by name, with `range` as a pair of numbers or `None`."""

    given: list[str]
    """The names of the arguments that the user set."""
    source: str
    """Which argument gives the answers: `model`, `prediction`, `score` or `value`."""

    def threshold_of(self, rival: bool) -> Any:
        """The first model's threshold, or the second's. A chosen threshold is not shared."""
        shared = self.against_threshold is None and self.threshold != CHOOSE
        return self.against_threshold if rival and not shared else self.threshold


class IllegitimateClaims(InputError):
    """A stored result's claims are not those of any honest call with its arguments."""


@dataclass(frozen=True)
class Rule:
    """A claim must be proved on the good side of the limit, in every subset."""

    claim: Claim
    limit: float

    def margin(self, value: float) -> float:
        """How far a value is on the good side of the limit."""
        return self.limit - value if self.claim.side == "upper" else value - self.limit

    def judge(
        self, found: Sequence[Guarantee], disprove: Callable[[], Sequence[Guarantee]], labels: int
    ) -> Requirement:
        """Whether the rule is met, broken or undecided. `labels` counts labelled rows, or groups.

        The truth lies on one side of the limit only, so the opposite bounds from `disprove`, which
        show a rule to be broken, cost no further δ.
        """
        name, sign = self.claim.metric.name, "<=" if self.claim.side == "upper" else ">="
        missed = tuple(one.subset for one in found if self.margin(one.value) < 0)
        result = Requirement(
            rule=f"{name}{sign}{self.limit!r}",
            metric=name,
            limit=self.limit,
            met=not missed,
            missed_in=missed,
        )
        if not missed:
            return result
        opposite = disprove()
        worst = min(opposite, key=lambda one: self.margin(one.value))
        if self.margin(worst.value) < 0:
            return replace(result, outcome="broken", disproved_by=worst)
        return replace(result, more_labels=self._more_labels(found, opposite, labels))

    def _more_labels(
        self, found: Sequence[Guarantee], opposite: Sequence[Guarantee], labels: int
    ) -> int | None:
        """One subset that fails would break the rule, whereas all must pass to meet it."""
        to_meet: list[float] = []
        to_break: list[float] = []
        span = {"low": self.claim.metric.low, "high": self.claim.metric.high}
        for own, other in zip(found, opposite, strict=True):
            if self.margin(own.value) >= 0:
                continue
            failing = own.estimate is not None and self.margin(own.estimate) < 0
            one, more = other if failing else own, None
            if one.estimate is not None and (self.margin(one.estimate) < 0) == failing:
                more = theorems.rows_to_settle(one.n, one.estimate, one.value, self.limit, **span)
            (to_break if failing else to_meet).append(more * labels / one.n if more else math.inf)
        needed = min(to_break) if to_break else max(to_meet)
        return max(1, round(needed)) if needed < 1e15 else None


class Gate:
    """The claims to prove and the rules to judge them by. All is fixed before any row is read.

    If a `stored` result is being recomputed, the claims and the shares of δ are its own.
    """

    def __init__(self, call: Call, stored: Holdout | None) -> None:
        self.call, self.stored = call, stored
        given, require = listed(call.metrics), listed(call.require)
        if max(len(given), len(require)) > _MOST_METRICS:
            raise InputError(f"A call takes at most {_MOST_METRICS:,} metrics, and as many rules.")
        self.losses = {loss.name: loss for loss in given if isinstance(loss, Loss)}
        if len(self.losses) < len({loss for loss in given if isinstance(loss, Loss)}):
            raise InputError("Two losses have one name. Tell them apart with Loss(..., name=...).")
        named = list(map(self._metric, given))
        self.rules = list(map(self._rule, require))
        self.claims = list(dict.fromkeys(self._claims(named)))
        if any(rule.claim not in self.claims for rule in self.rules):
            raise IllegitimateClaims("The record has a rule that none of its guarantees decides.")
        self.metrics = [claim.metric for claim in self.claims]
        kinds = {metric.reads for metric in self.metrics}
        self.reads = next((x for x in ("values", "classes", "numbers") if x in kinds), "either")
        self.tries = check_count(argument("tries"), call.tries, 1, _MOST_TRIES)
        self.delta = check_delta(call.delta)

    def _metric(self, given: object) -> Metric:
        if not isinstance(given, str | Loss):
            raise InputError(f"A metric is a name such as recall[bad], or a Loss, not {given!r}.")
        name, span = given if isinstance(given, str) else given.name, self.call.range
        found = open_metric(name, self.losses, span or (0.0, 1.0))
        if (span is None) == (found.reads == "values"):
            raise InputError(
                f"The metric {found.name} does not fit these arguments. A column of outcomes, "
                f"given as {argument('value')}, has the metric mean, and rules such as "
                "'mean>=0.7'. Other metrics need labels and answers."
            )
        if found.paired and self.call.against is None:
            raise InputError(f"{found.name} needs a second model: give {argument('against')}.")
        return found

    def _rule(self, rule: object) -> Rule:
        """A rule such as `recall[bad]>=0.7`, or a bare limit on the error."""
        readable = isinstance(rule, str | numbers.Real)
        if not readable or not (found := _RULE.fullmatch(str(rule).strip())):
            raise InputError(
                f"Cannot read the rule {rule!r}. {argument('require')} takes a limit on the error, "
                "or a metric, <= or >=, and a number, all in quotes: 'recall[bad]>=0.7'."
            )
        metric, limit = self._metric((found[1] or "error").strip()), float(found[3])
        if not metric.low <= limit <= metric.high or (metric.name == "error" and limit == 0):
            raise InputError(
                f"The limit in {argument('require', rule)} must be above {metric.low:g} and at "
                f"most {metric.high:g}" + (", as in 0.05 for 5 %." if metric.high == 1 else ".")
            )
        return Rule(Claim(metric, "lower" if found[2] == ">=" else "upper"), limit)

    def _claims(self, named: list[Metric]) -> list[Claim]:
        """Each metric's bad side, unless a rule asks for a side. A claim may be listed twice."""
        if self.stored is not None:
            # Release 0.1.0 did not name its inequality.
            return [
                Claim(self._metric(x.metric), x.side, x.bound in (None, "betting", "paired"))
                for x in self.stored.guarantees
            ]
        ruled, claims = [rule.claim for rule in self.rules], []
        asked = [*named, *(claim.metric for claim in ruled)]
        usual = [] if asked else [self._metric("error" if self.call.range is None else "mean")]
        if self.call.against is None or any(metric.paired for metric in asked):
            named = named + usual
        else:
            named = named + [
                self._metric(f"{(x.base or x).name}-difference") for x in asked + usual
            ]
        for metric in named:
            claims += [x for x in ruled if x.metric == metric] or [Claim(metric, metric.side)]
        return claims + ruled

    def needs(self, what: str, *, of_rival: bool = False) -> bool:
        """Whether any claim needs a model's `answers`, `scores` or `radii`."""
        return any(x.needs == what and (x.paired or not of_rival) for x in self.metrics)

    def share(self, columns: Sequence[str]) -> None:
        """Share δ equally among the claims. Half of a claim's share goes to any subgroups.

        `deltas` then has each claim's δ for all rows, under `None`, and for each of the `columns`.
        """
        ledger, each = Ledger(self.delta), Fraction(1, self.tries * len(self.claims))
        stored = {x.purpose: x.delta for x in self.stored.deltas} if self.stored else None
        self.deltas: dict[Claim, dict[str | None, float]] = {claim: {} for claim in self.claims}
        for column in (None, *columns):
            for claim in self.claims:
                purpose, share = claim.metric.name, each
                if self.metrics.count(claim.metric) > 1:
                    purpose += f", {claim.side} bound"
                if columns and claim.metric.form != "gap":
                    share /= 2 if column is None else 2 * len(columns)
                elif column is not None:
                    continue
                purpose += "" if column is None else f", by {column}"
                delta = ledger.spend(purpose, share)
                self.deltas[claim][column] = delta if stored is None else stored.get(purpose, 0.0)
        if self.tries > 1:
            ledger.spend(f"the other {self.tries - 1:,} of {self.tries:,} tries")
        self.spent = self.stored.deltas if self.stored else ledger.items
        shares = [Fraction(delta) for own in self.deltas.values() for delta in own.values()]
        if min(shares) <= 0 or sum(shares) * self.tries > Fraction(self.delta):
            raise IllegitimateClaims("The record's shares of delta are not a split of its delta.")

    def decide(
        self, bound: Callable[..., list[Guarantee]], labels: int
    ) -> tuple[list[Guarantee], list[Requirement]]:
        """Prove each claim by `bound(claim, deltas)`, and judge each rule."""
        found, rules = {claim: bound(claim, self.deltas[claim]) for claim in self.claims}, []
        for rule in self.rules:
            disprove = partial(bound, rule.claim.opposite, self.deltas[rule.claim])
            rules.append(rule.judge(found[rule.claim], disprove, labels))
        every = [one for own in found.values() for one in own]
        return sorted(every, key=lambda one: one.subset is not None), rules


def second_look(evidence: str) -> None:
    """Refuse a bound for a fixed number of rows, where that number was not fixed."""
    doubt(
        "second-look",
        f"{evidence} Adding labels after a look at the result voids a bound for a fixed size.",
        f"Use {argument('sequential', True)}, which allows any number of looks. Next time, use it "
        "from the first.",
    )


def choose_threshold(gate: Gate, rows: Outcomes, design: Design) -> tuple[float, Outcomes, Design]:
    """A threshold that meets the rules, with the rows and the design that are left to prove it."""
    if rows.scores is None or rows.positive is None:
        raise InputError(f"{argument('threshold', CHOOSE)} needs scores for two classes.")
    if design.labels != "all":
        raise InputError(
            f"{argument('threshold', CHOOSE)} changes which rows need labels. Label all."
        )
    if design.groups is None and (rule := _rule_on_a_rate(gate)):
        threshold, chosen = _by_order_statistic(rule, gate, rows, design)
        return threshold, rows, replace(design, chosen=chosen)
    # A random third of the rows, or of the groups, is given up to choose the threshold on.
    ranks = np.unique(rows.scores, return_inverse=True)[1]
    if design.groups is None:
        learning = theorems.learning_rows(rows.truth, ranks)
    else:
        tallies = (np.bincount(design.groups.codes, x) for x in (None, rows.truth, ranks))
        learning = theorems.learning_rows(*tallies)[design.groups.codes]
    threshold = _by_search(gate, rows.take(learning), design.take(learning))
    return threshold, rows.take(~learning), design.take(~learning)


def _rule_on_a_rate(gate: Gate) -> Rule | None:
    """The rule on one class's rate that can fix the threshold without setting any rows aside."""
    if any(
        x.metric.kind not in _FROM_RATES or x.metric.base or x.side != x.metric.side
        for x in gate.claims
    ):
        return None
    rules = [x for x in gate.rules if x.claim.metric.kind in _RATES and 0 < x.limit < 1]
    same = [rule for rule in rules if rule.claim == rules[0].claim]
    return min(same, key=lambda rule: rule.margin(0.5), default=None)


def _by_order_statistic(
    rule: Rule, gate: Gate, rows: Outcomes, design: Design
) -> tuple[float, Chosen]:
    """The threshold at which `rule` is only just proved, in every subset that has enough rows."""
    metric, deltas = rule.claim.metric, gate.deltas[rule.claim]
    assert metric.label is not None and rows.scores is not None
    label, recall = rows.index(metric.label), Fraction(rule.limit)
    if metric.kind != "recall":
        label, recall = 1 - label, 1 - recall
    delta, wanted, own = min(deltas.values()), outward(recall, "upper"), rows.truth == label
    least = bisect.bisect(
        range(10**15), False, key=lambda n: rate_bound(n, n, delta, "lower") >= wanted
    )
    if own.sum() < least:
        raise InputError(
            f"No threshold can be proved to meet the rule on {metric.name}. That takes at least "
            f"{least:,} rows labelled {quote(rows.classes[label])}, and there are {own.sum():,}."
        )
    cells = [cell for column in design.by for cell in design.cells[column.name].values()]
    subsets = [rows.scores[own], *(rows.scores[cell][own[cell]] for cell in cells)]
    subsets = [scores for scores in subsets if len(scores) >= least]
    if label == rows.positive:
        threshold = min(theorems.recall_threshold(x, wanted, delta) for x in subsets)
    else:
        rate = outward(1 - recall, "lower")
        threshold = max(theorems.false_positive_threshold(x, rate, delta) for x in subsets)
    if math.isinf(threshold):
        raise InputError("No finite threshold meets the rule: too many scores are infinite.")
    return threshold, Chosen(label, recall, least, delta)


def _by_search(gate: Gate, rows: Outcomes, design: Design) -> float:
    """The threshold that is likeliest to meet every rule on new rows.

    Of those that are nearly sure to, it is the one with the least balanced error.
    """
    assert rows.scores is not None
    finite = rows.scores[np.isfinite(rows.scores)]
    if not len(finite):
        raise InputError("There are too few rows to choose a threshold on.")
    # Each class offers its own quantiles, or a rare class would have too few candidates among it.
    levels = np.linspace(0, 1, _CANDIDATES // 2)
    parts = (finite[rows.truth[np.isfinite(rows.scores)] == label] for label in (0, 1))
    quantiles = [np.quantile(x, levels, method="lower") for x in parts if len(x)]

    def merit(threshold: float) -> tuple[float, float]:
        cut = rows.cut_at(threshold)
        margins = [
            -np.inf
            if one.estimate is None
            else rule.margin(one.estimate) / (abs(one.value - one.estimate) + 1e-9)
            for rule in gate.rules
            if rule.claim.metric.needs == "answers"
            for one in prove(rule.claim, cut, design, gate.deltas[rule.claim])
            if one.n or one.subset is None
        ]
        errors = cut.errors / np.maximum(cut.sizes, 1)
        return min(_ENOUGH_SLACKS, *margins), -float(errors.sum())

    return float(max(np.unique(np.concatenate(quantiles)).tolist(), key=merit))

"""What is asked of a held-out sample, and the result that answers it."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.groups import Membership
from genbound._data.labels import Array
from genbound._holdout import doubts
from genbound._holdout.bounds import guarantees, shares
from genbound._holdout.metrics import DIFFERENCE, ERROR, Loss, Metric, Reads, open_metric
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.result import Holdout, Requirement
from genbound.theory._binomial import binomial_upper
from genbound.theory._guarantee import Guarantee

# A class may have a sign in its name, as in recall[<=50K], so the limit is what ends the rule.
_RULE = re.compile(r"(?:(.+)(<=|>=))?\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", re.DOTALL)
_SIGNS = {"upper": "<=", "lower": ">="}


@dataclass(frozen=True)
class Rule:
    """The metric must be proved on the good side of the limit, in every subset."""

    metric: Metric
    limit: float

    def judge(self, guarantees: Sequence[Guarantee]) -> Requirement:
        """Whether the guarantees prove it."""
        name, sign = self.metric.name, 1 if self.metric.side == "upper" else -1
        missed = tuple(
            guarantee.subset
            for guarantee in guarantees
            if guarantee.metric == name and not sign * guarantee.value <= sign * self.limit
        )
        return Requirement(
            rule=f"{name}{_SIGNS[self.metric.side]}{self.limit!r}",
            metric=name,
            limit=self.limit,
            met=not missed,
            missed_in=missed,
        )


def open_rule(rule: str | float, known: Mapping[str, Metric]) -> Rule:
    """A rule such as `recall[bad]>=0.7`, or a bare limit on the error. `known` are named first."""
    readable = isinstance(rule, str | numbers.Real)
    if not readable or not (found := _RULE.fullmatch(str(rule).strip())):
        raise InputError(
            f"Cannot read the rule {rule!r}. {argument('require')} takes a limit on the error, or "
            "a metric, <= or >=, and a number, all in quotes: 'recall[bad]>=0.7'."
        )
    name, limit = (found[1] or ERROR).strip(), float(found[3])
    metric = known.get(name) or open_metric(name)
    sign = _SIGNS[metric.side]
    if found[2] not in (None, sign):
        raise InputError(
            f"The rule {rule!r} points the wrong way: {metric.name} gets its {metric.side} bound, "
            f"so write {sign}."
        )
    if not metric.low <= limit <= metric.high or (name == ERROR and limit == 0):
        raise InputError(
            f"The limit in {argument('require', rule)} must be above {metric.low:g} and at most "
            f"{metric.high:g}" + (", as in 0.05 for 5 %." if metric.high == 1 else ".")
        )
    return Rule(metric, limit)


_MOST_METRICS = 10_000


@dataclass(frozen=True)
class Gate:
    """The metrics to bound and the rules to judge them by. All is fixed before any row is read."""

    metrics: tuple[Metric, ...]
    rules: tuple[Rule, ...]
    delta: float
    tries: int
    strict: bool

    @property
    def reads(self) -> Reads:
        """Whether the answers must be read as classes, as numbers, or may be either."""
        kinds = {metric.reads for metric in self.metrics}
        return "classes" if "classes" in kinds else "numbers" if "numbers" in kinds else "either"

    def on_counts(self, errors: int, n: int) -> Holdout:
        """The result for a count of errors."""
        if [metric.name for metric in self.metrics] != [ERROR]:
            raise InputError("Counts of errors bound the error alone. Other metrics need the rows.")
        (share,), _, deltas = shares(self.delta, self.tries, [ERROR], None)
        value = binomial_upper(errors, n, share)
        only = Guarantee(metric=ERROR, value=value, estimate=errors / n, n=int(n), delta=share)
        assumed = doubts.sampling(self.tries)
        return self._result(
            [only], (), errors=int(errors), n=int(n), deltas=deltas, assumptions=assumed
        )

    def on_rows(
        self,
        outcomes: Outcomes,
        by: Membership | None,
        groups: Membership | None,
        warnings: Sequence[Note],
    ) -> Holdout:
        """The result for each row's label and answer."""
        n, names = len(outcomes.truth), [metric.name for metric in self.metrics]
        overall, split, deltas = shares(self.delta, self.tries, names, by.name if by else None)
        partitions: list[dict[str | None, Array]] = [{None: np.arange(n)}]
        partitions += [by.subsets()] if by else []
        found = [
            guarantees(
                metric,
                outcomes,
                groups.codes if groups else None,
                list(zip(partitions, (overall[at], *split[at : at + 1]), strict=True)),
            )
            for at, metric in enumerate(self.metrics)
        ]
        listed = [one for partition in zip(*found, strict=True) for own in partition for one in own]
        both = [outcomes, *filter(None, [outcomes.rival])]
        assumed = (
            *doubts.sampling(self.tries, groups),
            *doubts.scope(self.metrics, outcomes, by),
            *(note for one in both for note in one.assumptions),
        )
        thin = doubts.thin_evidence(self.metrics, outcomes, list(partitions[-1].values()), listed)
        return self._result(
            listed,
            (*warnings, *(note for one in both for note in one.warnings), *thin),
            errors=int(outcomes.wrong.sum()) if outcomes.classes else None,
            n=n,
            deltas=deltas,
            model=printable(outcomes.name),
            against=printable(outcomes.rival.name) if outcomes.rival else None,
            label=outcomes.label,
            by=by.name if by else None,
            group=groups.name if groups else None,
            groups=len(groups.values) if groups else None,
            assumptions=tuple(dict.fromkeys(assumed)),
        )

    def _result(
        self, found: Sequence[Guarantee], warnings: Sequence[Note], **facts: Any
    ) -> Holdout:
        rules = tuple(rule.judge(found) for rule in self.rules)
        voided = tuple(
            note.code for note in warnings if self.strict and note.code in doubts.VOIDING
        )
        return Holdout(
            genbound_version=__version__,
            delta=self.delta,
            value=found[0].value,
            guarantees=tuple(found),
            rules=rules,
            voided_by=voided,
            passed=all(rule.met for rule in rules) and not voided,
            tries=int(self.tries),
            warnings=tuple(Note(x.code, printable(x.message)) for x in dict.fromkeys(warnings)),
            **facts,
        )


def open_gate(
    metrics: Any, require: Any, *, paired: bool, delta: float, tries: int, strict: bool
) -> Gate:
    """Read the metrics and rules. Each rule adds its metric, and a second model the difference."""
    given = _listed("metrics", metrics)
    losses = [metric.name for metric in dict.fromkeys(x for x in given if isinstance(x, Loss))]
    if len(set(losses)) < len(losses):
        raise InputError("Two losses have one name. Tell them apart with Loss(..., name=...).")
    named = {metric.name: metric for metric in map(open_metric, given)}
    rules = tuple(open_rule(rule, named) for rule in _listed("require", require))
    if paired:
        named.setdefault(DIFFERENCE, open_metric(DIFFERENCE))
    if not named and all(rule.metric.reads == "classes" for rule in rules):
        named[ERROR] = open_metric(ERROR)
    for rule in rules:
        named.setdefault(rule.metric.name, rule.metric)
    if DIFFERENCE in named and not paired:
        raise InputError(f"{DIFFERENCE} needs a second model: give {argument('against')}.")
    shares(delta, tries, list(named), None)  # Refuses either number before the long work.
    return Gate(tuple(named.values()), rules, float(delta), tries, bool(strict))


def _listed(keyword: str, given: Any) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if len(items) > _MOST_METRICS:
        raise InputError(f"{argument(keyword)} takes at most {_MOST_METRICS:,} items.")
    return items

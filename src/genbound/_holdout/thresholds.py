"""Choosing a threshold that meets the rules, with the guarantee intact.

Proofs: docs/theory/metrics.md.
"""

import bisect
from dataclasses import replace
from fractions import Fraction

import numpy as np

from genbound._base.errors import InputError
from genbound._base.text import quote
from genbound._data.labels import Array
from genbound._holdout.bounds import Chosen, Design
from genbound._holdout.gate import Budget, Gate, Rule
from genbound._holdout.outcomes import Outcomes
from genbound.theory._guarantee import outward
from genbound.theory._means import rate_bound
from genbound.theory._metrics import false_positive_threshold, learning_rows, recall_threshold

_RATES = ("recall", "false-positive-rate")
_FROM_RATES = (*_RATES, "error", "accuracy", "balanced-error", "precision", "f1", "auc")
_CANDIDATES = 100
_ENOUGH_SLACKS = 2.0
"""A margin of twice a bound's slack covers the chance in both parts of the rows."""


def anchor(gate: Gate, design: Design) -> Rule | None:
    """The rule on one class's rate that can fix the threshold without setting any rows aside."""
    claims = gate.claims
    if design.groups is not None or not all(
        x.metric.kind in _FROM_RATES and x.metric.base is None and x.side == x.metric.side
        for x in claims
    ):
        return None
    rules = [rule for rule in gate.rules if rule.metric.kind in _RATES and 0 < rule.limit < 1]
    same = [rule for rule in rules if rule.metric.name == rules[0].metric.name]
    return min(same, key=lambda rule: rule.margin(0.5), default=None)


def by_order_statistic(
    rule: Rule, gate: Gate, budget: Budget, rows: Outcomes, design: Design
) -> tuple[float, Design]:
    """The boldest threshold that still proves `rule` in every subset that has enough rows."""
    assert rule.metric.label is not None and rows.scores is not None
    label, recall = rows.index(rule.metric.label), Fraction(rule.limit)
    if rule.metric.kind != "recall":
        label, recall = 1 - label, 1 - recall
    splits = budget.of(gate.claim_of(rule))
    delta, positive = min(share for _, share in splits), label == rows.positive
    wanted = outward(recall, "upper")
    least = bisect.bisect(
        range(10**15), False, key=lambda n: rate_bound(n, n, delta, "lower") >= wanted
    )
    thresholds = []
    for cell in (cell for cells, _ in splits for cell in cells.values()):
        own = rows.take(cell)
        if len(scores := own.ranking()[1][own.truth == label]) < least:
            continue
        if positive:
            threshold = recall_threshold(scores, wanted, delta)
        else:
            threshold = false_positive_threshold(scores, outward(1 - recall, "lower"), delta)
        if threshold is None:
            raise InputError("No finite threshold meets the rule: too many scores are infinite.")
        thresholds.append(threshold)
    if not thresholds:
        raise InputError(
            f"No threshold can be proved to meet the rule on {rule.metric.name}. That takes at "
            f"least {least:,} rows of the class {quote(rows.classes[label])}, and there are "
            f"{int((rows.truth == label).sum()):,}."
        )
    chosen = Chosen(label, recall, least, delta)
    return min(thresholds) if positive else max(thresholds), replace(design, chosen=chosen)


def learning_part(rows: Outcomes, design: Design) -> Array:
    """Mark a random third of the rows, or of the groups, to choose a threshold on."""
    assert rows.scores is not None
    ranks = np.unique(rows.scores, return_inverse=True)[1]
    if design.groups is None:
        return learning_rows(rows.truth, ranks)
    tallies = (np.bincount(design.groups, weights) for weights in (None, rows.truth, ranks))
    return np.asarray(learning_rows(*tallies)[design.groups])


def by_search(gate: Gate, budget: Budget, rows: Outcomes, design: Design) -> float:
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
            if rule.metric.needs == "answers"
            for one in budget.prove(gate.claim_of(rule), cut, design)
            if one.n or one.subset is None
        ]
        errors = np.bincount(cut.truth, cut.wrong) / np.maximum(np.bincount(cut.truth), 1)
        return min(_ENOUGH_SLACKS, *margins), -float(errors.sum())

    return float(max(np.unique(np.concatenate(quantiles)).tolist(), key=merit))

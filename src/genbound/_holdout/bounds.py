"""From a metric and its rows to guarantees, by the inequality that the sample's design allows.

Proofs: docs/theory/means.md, metrics.md and few-labels.md.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Literal

import numpy as np

from genbound._data.labels import Array
from genbound._data.sample import Membership, split
from genbound._holdout.metrics import Metric, Outcomes
from genbound.theory import _metrics as theorems
from genbound.theory._guarantee import Guarantee, Side, outward
from genbound.theory._means import (
    betting_upper,
    mean_bound,
    paired_upper,
    rate_bound,
    stratified_upper,
    weighted_bound,
)

Cells = Mapping[str | None, Array | None]
"""The numbers of each subset's rows, by its name. `None` stands for all rows, in both places."""

OPPOSITE: dict[Side, Side] = {"upper": "lower", "lower": "upper"}


@dataclass(frozen=True)
class Chosen:
    """A threshold was chosen so that the class `label` provably has this `recall`.

    With probability 1 − `delta`, that holds in each subset with at least `rows` rows of the class.
    """

    label: int
    recall: Fraction
    rows: int
    delta: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Design:
    """How the rows were sampled and labelled."""

    groups: Membership | None = None
    """Each row's group, if only the groups are independent."""
    by: Sequence[Membership] = ()
    """The columns of subgroups. A row outside the subgroups that were listed has the code −1."""
    shares: Mapping[str, float] | None = None
    """Each class's true share, if the sample was drawn class by class."""
    labels: Literal["all", "differing", "sampled", "judged"] = "all"
    """Which rows have labels: all, those on which two models differ, a random part of those, or a
    random part of all, with a judge's verdict on every row."""
    sequential: bool = False
    listed: bool = False
    """Whether the subgroups were listed beforehand, and not found in the sample."""
    chosen: Chosen | None = None

    def take(self, rows: Array | None) -> "Design":
        """The design of these rows. `None` stands for all."""
        if rows is None:
            return self
        by = [replace(column, codes=column.codes[rows]) for column in self.by]
        groups = self.groups and replace(self.groups, codes=self.groups.codes[rows])
        return replace(self, by=by, groups=groups)

    @cached_property
    def cells(self) -> dict[str | None, Cells]:
        """The subgroups of each column, by its name. Under `None`, all rows are one subset."""
        found: dict[str | None, Cells] = {None: {None: None}}
        for column in self.by:
            rows, name = _rows_by_code(column.codes + 1), column.name
            found[name] = {
                f"{name}={value}" if value else f"{name} is missing": rows.get(code, np.arange(0))
                for code, value in enumerate(column.values, 1)
            }
        return found


@dataclass(frozen=True)
class Claim:
    """One side of one metric."""

    metric: Metric
    side: Side
    before_gaffke: bool = field(default=False, compare=False)
    """Whether it is a stored claim that was proved by betting, or by the paired bound."""

    @property
    def opposite(self) -> "Claim":
        """The other side of the same metric."""
        return Claim(self.metric, OPPOSITE[self.side])

    @property
    def worst(self) -> float:
        """The bound that needs no rows."""
        return self.metric.high if self.side == "upper" else self.metric.low

    def guarantee(
        self, bound: str, value: float, estimate: float | None, n: int, delta: float
    ) -> Guarantee:
        """The claim with its numbers."""
        return Guarantee(
            metric=self.metric.name,
            side=self.side,
            value=value + 0.0,
            estimate=estimate,
            n=n,
            delta=delta,
            bound=bound,
        )


def prove(
    claim: Claim, rows: Outcomes, design: Design, deltas: Mapping[str | None, float]
) -> list[Guarantee]:
    """A claim's guarantees. `deltas` has the δ for all rows, and that for each column of `by`."""
    if claim.metric.form == "gap":
        return [_gap(claim, rows, design, deltas[None])]
    return [one for share in deltas.items() for one in _in_cells(claim, rows, design, *share)]


def _in_cells(
    claim: Claim, rows: Outcomes, design: Design, column: str | None, delta: float
) -> list[Guarantee]:
    """A guarantee in each subgroup of a column. With probability 1 − δ, they all hold."""
    metric, side, cells = claim.metric, claim.side, design.cells[column]
    if metric.form == "difference":
        assert metric.base is not None and rows.rival is not None
        base, half = Claim(metric.base, side), _part(delta, 2)
        own = _in_cells(base, rows, design, column, half)
        theirs = _in_cells(base.opposite, rows.rival, design, column, half)
        return [_difference(metric, *pair) for pair in zip(own, theirs, strict=True)]
    rows = rows.with_ties(lenient=side != metric.side)
    if design.groups is not None:
        found = _over_groups(claim, rows, design, cells, delta)
    else:
        each = _part(delta, len(cells))
        found = [_over_rows(claim, rows.take(cell), design, each) for cell in cells.values()]
    return [replace(one, subset=name) for one, name in zip(found, cells, strict=True)]


def _gap(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    """A bound on the largest difference between two subgroups of one column."""
    base, each = claim.metric.base, _part(delta, 2 * len(design.by))
    assert base is not None
    values, estimates, counts = [], [], []
    for column in design.by:
        lowers = _in_cells(Claim(base, "lower"), rows, design, column.name, each)
        uppers = _in_cells(Claim(base, "upper"), rows, design, column.name, each)
        least, most = ([one.value for one in bounds] for bounds in (lowers, uppers))
        values.append(theorems.gap_bound(least, most, claim.side))
        strict = uppers if base.side == "upper" else lowers
        measured = [one.estimate for one in strict if one.estimate is not None]
        estimates += [max(measured) - min(measured)] if len(measured) > 1 else []
        counts.append(sum(one.n for one in strict))
    return claim.guarantee("gap", max(values), max(estimates, default=None), max(counts), delta)


def _rows_by_code(codes: Array) -> dict[int, Array]:
    """The numbers of the rows that have each code, for the codes that occur."""
    return {int(codes[part[0]]): part for part in split(codes) if len(part)}


def _part(delta: float, parts: int) -> float:
    return outward(Fraction(delta) / parts, "lower")


def _mean(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None


def _average(bounds: Sequence[float], side: Side) -> float:
    return outward(sum(map(Fraction, bounds), Fraction(0)) / len(bounds), side)


def _difference(metric: Metric, own: Guarantee, theirs: Guarantee) -> Guarantee:
    first, second = own.estimate, theirs.estimate
    return replace(
        own,
        metric=metric.name,
        value=theorems.difference_bound(own.value, theirs.value, own.side),
        estimate=None if first is None or second is None else first - second,
        n=min(own.n, theirs.n),
        delta=own.delta + theirs.delta,
    )


def _over_rows(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    """The bound from independent rows."""
    metric = claim.metric
    if not rows.n or not delta:
        return claim.guarantee("range", claim.worst, None, rows.n, delta)
    if metric.form == "auc":
        return _auc(claim, rows, delta)
    if design.chosen is not None:
        return _at_chosen_threshold(claim, rows, design, delta)
    if metric.form == "balanced":
        return _balanced(claim, rows, design, delta)
    if design.shares is not None:
        return _by_shares(claim, rows, design, delta)
    if metric.form == "f1":
        return _f1(claim, rows, design, delta)
    if design.labels == "judged":
        return _judged(claim, rows, delta)
    if design.labels == "sampled":
        return _sampled_difference(claim, rows, design, delta)
    values = _row_values(metric, rows, design)
    counted = values if metric.condition is None else values[metric.condition(rows)]
    return _of_mean(claim, counted, design, delta)


def _row_values(metric: Metric, rows: Outcomes, design: Design) -> Array:
    """The metric's value on each row. Where two models agree, their errors differ by 0."""
    values = metric.values(rows)
    return np.where(rows.has_label, values, 0.0) if design.labels == "differing" else values


def _of_mean(claim: Claim, values: Array, design: Design, delta: float) -> Guarantee:
    """The bound on the mean of independent values."""
    metric, n = claim.metric, len(values)
    name = "sequential" if design.sequential else "binomial" if values.dtype == bool else "gaffke"
    older = name == "gaffke" and claim.before_gaffke
    if (
        older
        and (metric.name, claim.side) == ("error-difference", "upper")
        and design.groups is None
    ):
        worse, better = int((values > 0).sum()), int((values < 0).sum())
        name, value = "paired", paired_upper(worse, better, n, delta)
    elif older:
        name, value = "betting", _betting(claim, values, delta)
    else:
        low, high, sequential = metric.low, metric.high, design.sequential
        value = mean_bound(values, delta, claim.side, low=low, high=high, sequential=sequential)
    return claim.guarantee(name, value, _mean(values), n, delta)


def _betting(claim: Claim, values: Array, delta: float) -> float:
    best = claim.metric.low if claim.side == "upper" else claim.metric.high
    losses = np.clip((values - best) / (claim.worst - best), 0, 1)
    # The addition pays for rounding in the scaling.
    share = Fraction(min(1.0, betting_upper(losses, delta) + 1e-15) if delta else 1.0)
    return outward(Fraction(best) + share * (Fraction(claim.worst) - Fraction(best)), claim.side)


def _balanced(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    """The average over the classes. Nothing is known of one with no rows, so it counts as worst."""
    metric, side, classes = claim.metric, claim.side, len(rows.classes)
    values = metric.values(rows)
    strata = [values[part] for part in split(rows.truth)]
    unseen, estimate = classes - len(strata), float(np.mean([x.mean() for x in strata]))
    if design.sequential or metric.paired or side == "lower":
        name, every = "weighted", strata + [np.zeros(0)] * unseen
        value = weighted_bound(
            every, [1] * classes, delta, side, low=metric.low, sequential=design.sequential
        )
    else:
        upper = stratified_upper([x.sum() for x in strata], [len(x) for x in strata], delta)
        name, value = "stratified", _average([upper] * len(strata) + [1.0] * unseen, side)
    return claim.guarantee(name, value, estimate, rows.n, delta)


def _f1(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    label, classes, wrong = claim.metric.label, len(rows.classes), rows.wrong
    hits = np.bincount(rows.truth[~wrong], minlength=classes)
    mistakes = np.bincount(rows.truth[wrong], minlength=classes)
    mistakes += np.bincount(rows.guesses[wrong & (rows.guesses >= 0)], minlength=classes)
    if not rows.lenient:
        # A tie may have been settled for any class, so it is a false positive of all the others.
        mistakes += rows.ties.sum() - np.bincount(rows.truth[rows.ties], minlength=classes)
    if label is not None:
        hits, mistakes = hits[[rows.index(label)]], mistakes[[rows.index(label)]]
    value = theorems.f1_bound(hits, mistakes, delta, claim.side, sequential=design.sequential)
    met = hits + mistakes > 0
    estimate = _mean(2 * hits[met] / (2 * hits[met] + mistakes[met]))
    n = rows.n if label is None else int(hits[0] + mistakes[0])
    name = "sequential" if design.sequential else "binomial"
    return claim.guarantee(name, value, estimate, n, delta)


def _auc(claim: Claim, rows: Outcomes, delta: float) -> Guarantee:
    assert rows.scores is not None
    positive, scores = rows.truth == rows.positive, rows.scores
    if positive.all() or not positive.any():
        return claim.guarantee("range", claim.worst, None, 0, delta)
    estimate, rival = theorems.auc(positive, scores), None
    if claim.metric.paired:
        assert rows.rival is not None and rows.rival.scores is not None
        rival = rows.rival.scores
        estimate -= theorems.auc(positive, rival)
    value = theorems.auc_bound(positive, scores, delta, claim.side, rival=rival)
    return claim.guarantee("auc-blocks", value, estimate, rows.n, delta)


def _weighted(
    values: Array, rows: Outcomes, weights: Array, claim: Claim, design: Design, delta: float
) -> tuple[float, float]:
    """A bound on the average of the classes' means, and its estimate."""
    found, used = _rows_by_code(rows.truth), np.flatnonzero(weights).tolist()
    strata, parts = [values[found.get(at, [])] for at in used], weights[used].tolist()
    low, high, sequential = claim.metric.low, claim.metric.high, design.sequential
    value = weighted_bound(
        strata, parts, delta, claim.side, low=low, high=high, sequential=sequential
    )
    return value, float(np.average([_mean(x) or 0.0 for x in strata], weights=parts))


def _by_shares(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    """The bound from a sample that was drawn class by class."""
    metric, side = claim.metric, claim.side
    assert design.shares is not None
    shares = np.zeros(len(rows.classes))
    shares[[rows.index(label) for label in design.shares]] = list(design.shares.values())
    if metric.kind != "precision" and metric.form != "f1":
        # Any other condition reads only the label, so it keeps or drops whole classes. It is put to
        # each class, since one that has no rows here must still count.
        weights, counted = shares, rows
        if metric.condition is not None:
            weights = shares * metric.condition(replace(rows, truth=np.arange(len(shares))))
            counted = rows.take(metric.condition(rows))
        value, estimate = _weighted(metric.values(counted), counted, weights, claim, design, delta)
        return claim.guarantee("weighted", value, estimate, counted.n, delta)
    labels = rows.classes if metric.label is None else [metric.label]
    each, bounds, estimates = _part(delta, 2 * len(labels)), [], []
    formula = "f1" if metric.form == "f1" else "precision"
    for label in labels:
        own, given = np.arange(len(shares)) == rows.index(label), rows.answered(label)
        recalls = _weighted(given, rows, shares * own, claim, design, each)
        alarms = _weighted(given, rows, shares * ~own, claim.opposite, design, each)
        share = (float(shares[own][0]),) * 2
        bounds.append(theorems.bound_from_rates(formula, recalls[0], alarms[0], share, side))
        estimates.append(theorems.bound_from_rates(formula, recalls[1], alarms[1], share, "lower"))
    estimate = float(np.mean(estimates))
    return claim.guarantee("rates", _average(bounds, side), estimate, rows.n, delta)


def _at_chosen_threshold(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    """The bound at a threshold that one class's scores chose. The other class's are independent."""
    metric, side, chosen = claim.metric, claim.side, design.chosen
    assert chosen is not None
    measured = _over_rows(claim, rows, replace(design, chosen=None), delta)
    own = chosen.label if metric.label is None else rows.index(metric.label)
    is_rate = metric.kind in ("recall", "false-positive-rate")
    if is_rate and (own == chosen.label) != (metric.kind == "recall"):
        return measured
    anchored = rows.truth == chosen.label
    proved = chosen.recall if anchored.sum() >= chosen.rows else Fraction(0)
    proved = Fraction(1) if rows.lenient else proved
    if is_rate:
        value = outward(proved if metric.kind == "recall" else 1 - proved, side)
        return replace(measured, value=value, bound="order-statistic", delta=chosen.delta)
    if design.shares is not None:
        (known,) = (x for label, x in design.shares.items() if rows.index(label) == own)
        share, left = (known, known), delta
    else:
        count, left, quarter = int((rows.truth == own).sum()), _part(delta, 2), _part(delta, 4)
        least, most = (rate_bound(count, rows.n, quarter, end) for end in ("lower", "upper"))
        share = least, most
    found_side: Side = "upper" if rows.lenient else "lower"
    other = Fraction(mean_bound(~rows.wrong[~anchored], left, found_side))
    recall, rejected = (proved, other) if own == chosen.label else (other, proved)
    rates = outward(recall, found_side), outward(1 - rejected, OPPOSITE[found_side])
    value = theorems.bound_from_rates(metric.kind, *rates, share, side)
    return replace(measured, value=value, bound="rates")


def _judged(claim: Claim, rows: Outcomes, delta: float) -> Guarantee:
    metric = claim.metric
    rows = rows if metric.condition is None else rows.take(metric.condition(rows))
    if not (labelled := rows.has_label).any():
        return claim.guarantee("range", claim.worst, None, 0, delta)
    by_judge = metric.values(rows.judged())
    parts = metric.values(rows.take(labelled)), by_judge[labelled], by_judge[~labelled]
    value = theorems.judged_bound(*parts, delta, claim.side, low=metric.low, high=metric.high)
    estimate = min(max(theorems.judged_mean(*parts), metric.low), metric.high)
    return claim.guarantee("judged", value, estimate, int(labelled.sum()), delta)


def _sampled_difference(claim: Claim, rows: Outcomes, design: Design, delta: float) -> Guarantee:
    differ = rows.differ()
    values, differing = claim.metric.values(rows)[differ & rows.has_label], int(differ.sum())
    value = theorems.sampled_difference_bound(
        values, differing, rows.n, delta, claim.side, sequential=design.sequential
    )
    estimate = differing / rows.n * float(values.mean()) if len(values) else None
    return claim.guarantee("sampled-difference", value, estimate, len(values), delta)


def _over_groups(
    claim: Claim, rows: Outcomes, design: Design, cells: Cells, delta: float
) -> list[Guarantee]:
    """In each cell, the average over groups of a group's mean value there."""
    assert design.groups is not None
    metric, groups = claim.metric, design.groups.codes
    values = _row_values(metric, rows, design)
    counted = np.ones(rows.n, bool) if metric.condition is None else metric.condition(rows)
    subsets = [np.flatnonzero(counted) if x is None else x[counted[x]] for x in cells.values()]

    def group_means(subset: Array) -> tuple[Array, Array]:
        members, places, sizes = np.unique(groups[subset], return_inverse=True, return_counts=True)
        means = np.bincount(places, values[subset], len(members)) / sizes
        return members, np.clip(means, metric.low, metric.high)

    if metric.form != "balanced":
        tallies = list(map(group_means, subsets))
        if None not in cells and not design.listed:
            return _found_cells(claim, tallies, delta)
        return [_of_mean(claim, means, design, _part(delta, len(cells))) for _, means in tallies]
    parts = [[subset[part] for part in split(rows.truth[subset])] for subset in subsets]
    found = iter(_found_cells(claim, [group_means(x) for part in parts for x in part], delta))
    averages = []
    for subset, part in zip(subsets, parts, strict=True):
        own = [next(found) for _ in part]
        bounds = [one.value for one in own] + [claim.worst] * (len(rows.classes) - len(own))
        estimate = _mean(np.array([one.estimate for one in own if one.estimate is not None]))
        n, spent = len(np.unique(groups[subset])), math.fsum(one.delta for one in own)
        averages.append(
            claim.guarantee("betting", _average(bounds, claim.side), estimate, n, spent)
        )
    return averages


def _found_cells(claim: Claim, tallies: list[tuple[Array, Array]], delta: float) -> list[Guarantee]:
    """Bounds for subgroups or classes that were found in the sample, from their groups' means.

    One group may have rows in several, so their number is not independent of the losses, and δ
    cannot be divided by it. Each group hands an equal part of δ to the cells that it has rows in,
    and each cell leaves out its best group.
    """
    cells_of_group = np.bincount(np.concatenate([members for members, _ in tallies]))
    part = delta * (1 - 1e-12) / max(1, int(np.count_nonzero(cells_of_group)))
    bounds = []
    for members, means in tallies:
        share, ordered = part * float((1 / cells_of_group[members]).sum()), np.sort(means)
        value = _betting(claim, ordered[1:] if claim.side == "upper" else ordered[:-1], share)
        bounds.append(claim.guarantee("betting", value, _mean(means), len(means), share))
    return bounds

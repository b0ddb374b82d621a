"""From a metric's losses to its guarantees. Proofs: docs/theory/means.md."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from genbound._base.errors import argument, check_count
from genbound._data.groups import split
from genbound._data.labels import Array
from genbound._holdout.metrics import DIFFERENCE, Metric
from genbound._holdout.outcomes import Outcomes
from genbound.theory._binomial import binomial_upper
from genbound.theory._guarantee import Guarantee, Ledger, Spent
from genbound.theory._means import betting_upper, paired_upper, stratified_upper


@dataclass(frozen=True)
class _Mean:
    """A mean loss, scaled to lie in [0, 1]: its bound, its estimate, and what they rest on."""

    upper: float
    estimate: float | None
    n: int
    delta: float


def guarantees(
    metric: Metric,
    outcomes: Outcomes,
    groups: Array | None,
    partitions: list[tuple[Mapping[str | None, Array], float]],
) -> list[list[Guarantee]]:
    """For each partition of the rows and its δ, a guarantee in each subset. They hold together.

    A partition gives the numbers of each subset's rows, and `groups` each row's group.
    """
    losses = metric.loss(outcomes)
    if losses.dtype != bool:
        losses = (losses - metric.low) / (metric.high - metric.low)
    counted = None if metric.condition is None else metric.condition(outcomes)
    labels = outcomes.truth if metric.balanced else None
    found = []
    for subsets, delta in partitions:
        cells = [rows if counted is None else rows[counted[rows]] for rows in subsets.values()]
        if groups is None:
            each = _below(Fraction(delta) / len(cells))
            means = [_over_rows(metric, losses, labels, rows, each) for rows in cells]
        else:
            means = _over_groups(losses, labels, groups, cells, delta, fixed=None in subsets)
        if labels is not None:
            means = [
                _with_unseen(mean, len(np.unique(labels[rows])), outcomes)
                for mean, rows in zip(means, cells, strict=True)
            ]
        found.append([_guarantee(metric, *pair) for pair in zip(subsets, means, strict=True)])
    return found


def _over_rows(
    metric: Metric, all_losses: Array, labels: Array | None, rows: Array, delta: float
) -> _Mean:
    losses, n = all_losses[rows], len(rows)
    if not n or not delta:
        return _Mean(1.0, None, n, delta)
    if labels is not None:
        sizes = np.bincount(labels[rows])
        errors = np.bincount(labels[rows][losses], minlength=len(sizes))[sizes > 0]
        sizes = sizes[sizes > 0]
        return _Mean(
            stratified_upper(errors, sizes, delta), float(np.mean(errors / sizes)), n, delta
        )
    if losses.dtype == bool:
        wrong = int(np.count_nonzero(losses))
        return _Mean(binomial_upper(wrong, n, delta), wrong / n, n, delta)
    if metric.name == DIFFERENCE:
        difference = paired_upper(int((losses == 1).sum()), int((losses == 0).sum()), n, delta)
        return _Mean((1 + difference) / 2, float(losses.mean()), n, delta)
    return _Mean(betting_upper(losses, delta), float(losses.mean()), n, delta)


def _over_groups(
    losses: Array,
    labels: Array | None,
    groups: Array,
    subsets: list[Array],
    delta: float,
    *,
    fixed: bool,
) -> list[_Mean]:
    """In each subset, the average over groups of a group's mean loss there."""
    if fixed and labels is None:
        _, means = _group_means(losses, groups, subsets[0])
        estimate = float(means.mean()) if len(means) else None
        return [_Mean(betting_upper(means, delta), estimate, len(means), delta)]
    parts = [
        [rows] if labels is None else [rows[part] for part in split(labels[rows])]
        for rows in subsets
    ]
    cells = iter(_found_cells(losses, groups, [cell for part in parts for cell in part], delta))
    averages = []
    for rows, part in zip(subsets, parts, strict=True):
        own = [next(cells) for _ in part]
        if len(own) > 1:
            upper = _above(Fraction(sum(Fraction(cell.upper) for cell in own), len(own)))
            estimate = float(np.mean([cell.estimate or 0.0 for cell in own]))
            spent = math.fsum(cell.delta for cell in own)
            own = [_Mean(upper, estimate, len(np.unique(groups[rows])), spent)]
        averages += own
    return averages


def _found_cells(losses: Array, groups: Array, cells: list[Array], delta: float) -> list[_Mean]:
    """Bounds for subgroups or classes that were found in the sample.

    One group may have rows in several, so their number is not independent of the losses, and δ
    cannot be divided by it. Each group hands an equal part of δ to the cells that it has rows in,
    and each cell leaves out its best group.
    """
    tallies = [_group_means(losses, groups, rows) for rows in cells]
    cells_of_group = np.bincount(np.concatenate([members for members, _ in tallies]))
    part = delta * (1 - 1e-12) / max(1, int(np.count_nonzero(cells_of_group)))
    bounds = []
    for members, means in tallies:
        share = part * float((1 / cells_of_group[members]).sum())
        upper = betting_upper(np.delete(means, means.argmin()), share) if share else 1.0
        bounds.append(_Mean(upper, float(means.mean()) if len(means) else None, len(means), share))
    return bounds


def _group_means(losses: Array, groups: Array, rows: Array) -> tuple[Array, Array]:
    members, places, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    return members, np.bincount(places, losses[rows]) / sizes


def _with_unseen(mean: _Mean, seen: int, outcomes: Outcomes) -> _Mean:
    """Nothing is known of a class with no rows, so a balanced bound counts it as always wrong."""
    classes = len(outcomes.classes)
    upper = _above((Fraction(mean.upper) * seen + classes - seen) / classes)
    return _Mean(upper, mean.estimate, mean.n, mean.delta)


def _guarantee(metric: Metric, subset: str | None, mean: _Mean) -> Guarantee:
    low, width = Fraction(metric.low), Fraction(metric.high) - Fraction(metric.low)
    estimate = None if mean.estimate is None else metric.low + float(width) * mean.estimate
    if metric.side == "lower":
        value = _below(1 - Fraction(mean.upper))
        estimate = None if estimate is None else 1 - estimate
    else:
        scaling = Fraction(low != 0 or width != 1, 10**15)  # Its rounding.
        value = _above(low + width * min(Fraction(1), Fraction(mean.upper) + scaling))
    return Guarantee(
        metric=metric.name,
        subset=subset,
        side=metric.side,
        value=value,
        estimate=estimate,
        n=mean.n,
        delta=mean.delta,
    )


def _above(exact: Fraction) -> float:
    near = float(exact)
    return near if near >= exact else math.nextafter(near, math.inf)


def _below(exact: Fraction) -> float:
    return -_above(-exact) + 0.0


MOST_TRIES = 10**12


def shares(
    delta: float, tries: int, metrics: Sequence[str], by: str | None
) -> tuple[list[float], list[float], tuple[Spent, ...]]:
    """Each metric's δ for all rows, its δ for all subgroups together, and the ledger's items."""
    ledger, tries = Ledger(delta), check_count(argument("tries"), tries, 1, MOST_TRIES)
    share = Fraction(1, tries * len(metrics) * (1 if by is None else 2))
    overall = [ledger.spend(name, share) for name in metrics]
    split = [] if by is None else [ledger.spend(f"{name}, by {by}", share) for name in metrics]
    if tries > 1:
        ledger.spend(f"the other {tries - 1:,} of {tries:,} tries")
    return overall, split, ledger.items

"""Bounds on metrics that are no plain mean, or that rest on few labels.

Each is reduced to `rate_bound` or `mean_bound`, bounds one side, and holds with probability 1 − δ.
Proofs: docs/theory/metrics.md and few-labels.md.
"""

import bisect
import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genbound._base.errors import InputError
from genbound.theory._binomial import binary_kl
from genbound.theory._guarantee import Ledger, Side, outward
from genbound.theory._means import mean_bound, rate_bound
from genbound.theory._profile import Floats

Array = NDArray[Any]

_JUDGE_WEIGHT = 0.5
_OUTWARD_PER_ROW = 1e-15  # More than the rounding that one more row adds to a block's mean.
_DISAGREEMENT_SHARE = Fraction(1, 10)


def f1_bound(
    true_positives: ArrayLike,
    mistakes: ArrayLike,
    delta: float,
    side: Side,
    *,
    sequential: bool = False,
) -> float:
    """A bound on a class's F1 or, given counts for each class, on the average of their F1.

    `mistakes` counts the false positives and the false negatives together.

    Examples:
        >>> round(f1_bound(80, 40, 0.05, "lower"), 3)
        0.741
    """
    pairs = list(zip(np.ravel(true_positives).tolist(), np.ravel(mistakes).tolist(), strict=True))
    each = outward(Fraction(delta) / len(pairs), "lower")
    jaccards = (
        Fraction(rate_bound(hits, hits + wrong, each, side, sequential=sequential))
        for hits, wrong in pairs
    )
    # Each F1 is rounded before the sum, whose denominator would otherwise grow with every class.
    scores = [Fraction(outward(2 * jaccard / (1 + jaccard), side)) for jaccard in jaccards]
    return outward(sum(scores, Fraction(0)) / len(pairs), side)


def difference_bound(first: float, second: float, side: Side) -> float:
    """A bound on a difference, from the first term's bound on `side` and the second's opposite."""
    return outward(Fraction(first) - Fraction(second), side)


def gap_bound(lowers: Sequence[float], uppers: Sequence[float], side: Side) -> float:
    """A bound on the largest difference between two subgroups, from bounds that hold together.

    Examples:
        >>> gap_bound([0.125, 0.5], [0.25, 0.75], "upper")
        0.625
    """
    tops, bottoms = (uppers, lowers) if side == "upper" else (lowers, uppers)
    # A subgroup does not differ from itself, so the second most extreme of each kind is tried too.
    highest, lowest = np.argsort(tops)[-2:], np.argsort(bottoms)[:2]
    gaps = [difference_bound(tops[i], bottoms[j], side) for i in highest for j in lowest if i != j]
    return max([0.0, *gaps])


def bound_from_rates(
    metric: str, recall: float, false_positive_rate: float, share: tuple[float, float], side: Side
) -> float:
    """A bound on a metric of one class, from bounds on its two rates and on its share of the rows.

    `metric` is `error`, `accuracy`, `balanced-error`, `precision` or `f1`. Each is monotone in all
    three. Give each rate's bound on the side that moves the metric towards `side`.

    Examples:
        >>> round(bound_from_rates("precision", 0.9, 0.05, (0.03, 0.03), "lower"), 3)
        0.358
    """
    r, f = Fraction(recall), Fraction(false_positive_rate)

    def at(positive: Fraction) -> Fraction:
        hits, missed, alarms = positive * r, positive * (1 - r), (1 - positive) * f
        top, bottom = {
            "error": (missed + alarms, Fraction(1)),
            "accuracy": (1 - missed - alarms, Fraction(1)),
            "balanced-error": (1 - r + f, Fraction(2)),
            "precision": (hits, hits + alarms),
            "f1": (2 * hits, 2 * hits + missed + alarms),
        }[metric]
        return top / bottom if bottom else Fraction(side == "upper")

    ends = [at(Fraction(end)) for end in share]
    return outward(max(ends) if side == "upper" else min(ends), side)


def auc(positive: ArrayLike, scores: ArrayLike) -> float:
    """The chance that a positive row outscores a negative one, in the sample. A tie counts a half.

    Examples:
        >>> auc([False, False, True, True], [0.1, 0.4, 0.4, 0.8])
        0.875
    """
    labels, values = _two_classes(positive), np.asarray(scores)
    first, second = np.sort(values[labels]), np.sort(values[~labels])
    wins = np.searchsorted(second, first, "left") + np.searchsorted(second, first, "right")
    return int(wins.sum()) / (2 * len(first) * len(second))


def auc_bound(
    positive: ArrayLike,
    scores: ArrayLike,
    delta: float,
    side: Side,
    *,
    rival: ArrayLike | None = None,
) -> float:
    """A bound on the AUC or, with a rival's scores, on the first model's AUC minus the rival's.

    The rows are dealt into disjoint blocks, whose AUCs are independent and have the true AUC as
    their mean. The deal depends on the labels and the scores' ranks alone.

    Examples:
        >>> labels = np.arange(2000) % 2 == 1
        >>> scores = np.sin(np.arange(2000.0)) + labels
        >>> round(auc(labels, scores), 2), round(auc_bound(labels, scores, 0.05, "lower"), 2)
        (0.82, 0.8)
    """
    labels = _two_classes(positive)
    ranks = [_ranks(np.asarray(x)) for x in (scores, rival) if x is not None]
    measured = [auc(labels, x) for x in ranks]
    # Naming the other class positive and negating the scores gives the same AUC, and swapping the
    # two models only changes a sign. Neither may deal anew, so each is put in one standard form.
    forms = [(labels, ranks), (~labels, [x.max() - x for x in ranks])]
    deals = [
        (*_keyed_deal(rare, *own[::step]), rare, own)
        for rare, own in forms
        if 2 * np.count_nonzero(rare) <= len(rare)
        for step in (1, -1)[: len(own)]
    ]
    key, in_order, rare, ranks = min(deals, key=lambda deal: deal[0])
    order = _shuffled(in_order, key)
    few, many = order[rare[order]], order[~rare[order]]
    # Two rows of the rarer class in a block pay off only if both classes are large and alike.
    blocks = len(few) // 2 if len(few) >= 500 and 2 * len(many) < 7 * len(few) else len(few)
    values = [_block_aucs(x[few], x[many], blocks) for x in ranks]
    if rival is None:
        return _beyond(mean_bound(values[0], delta, side), measured[0], side)
    bound = mean_bound(values[0] - values[1], delta, side, low=-1)
    return _beyond(bound, measured[0] - measured[1], side)


def _two_classes(positive: ArrayLike) -> Array:
    labels = np.asarray(positive, dtype=bool)
    if labels.all() or not labels.any():
        raise InputError("An AUC needs rows of both classes, and these rows have only one.")
    return labels


def _block_aucs(first: Array, second: Array, blocks: int) -> Floats:
    """The AUC in each block, when the ranks of both classes are dealt round like cards."""
    width = int(max(first.max(), second.max())) + 1
    own, other = np.arange(len(first)) % blocks, np.arange(len(second)) % blocks
    # Adding a multiple of the block's number lets one search serve all blocks.
    queries, sorted_second = np.sort(own * width + first), np.sort(other * width + second)
    sizes, own = np.bincount(other), queries // width
    wins = np.searchsorted(sorted_second, queries, "left")
    wins += np.searchsorted(sorted_second, queries, "right") - 2 * (sizes.cumsum() - sizes)[own]
    return np.asarray(np.bincount(own, wins) / (2 * np.bincount(own) * sizes))


def _beyond(bound: float, measured: float, side: Side) -> float:
    """Widen a bound to the measured value, which a lucky deal could otherwise leave outside it."""
    return max(bound, measured) if side == "upper" else min(bound, measured)


def keyed_order(*columns: ArrayLike) -> Array:
    """The rows' numbers in a random order, which is keyed by the ranks of their values.

    There is no seed to try again, and the same rows come out in the same order however they were
    stored. docs/theory/certificates/split.md proves that the result is a fair shuffle.
    """
    key, in_order = _keyed_deal(*(_ranks(np.asarray(column)) for column in columns))
    return _shuffled(in_order, key)


def _ranks(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _keyed_deal(*ranks: Array) -> tuple[bytes, Array]:
    """A hash of the rows that ignores their order, and the rows' numbers in sorted order."""
    codes = ranks[0].astype(np.int64)
    for column in ranks[1:]:
        small = codes.max(initial=0) < 2**31
        codes = (codes if small else _ranks(codes)) * (int(column.max(initial=0)) + 1) + column
    in_order, digest = np.argsort(codes, kind="stable"), hashlib.sha256()
    for column in ranks:
        digest.update(column[in_order].astype("<i8").tobytes())
    return digest.digest(), in_order


def _shuffled(rows: Array, key: bytes) -> Array:
    """SHAKE-256 gives the random numbers, because NumPy's streams may change between versions."""
    draws = np.frombuffer(hashlib.shake_256(key).digest(8 * len(rows)), "<u8")
    return rows[np.argsort(draws)]


def recall_threshold(positive_scores: ArrayLike, recall: float, delta: float) -> float:
    """A threshold t at which, with probability 1 − δ, `score > t` has at least this recall.

    It is the highest that an order statistic proves (Tong, Feng and Li 2018), and −∞ if there are
    too few rows. Scores can tie, so no better recall may be claimed from these rows.

    Examples:
        >>> round(recall_threshold(np.arange(1.0, 101.0), 0.9, 0.05), 6)
        5.0
    """
    scores = _sorted_floats(positive_scores)
    n = len(scores)
    proved = bisect.bisect(
        range(n), False, key=lambda missed: rate_bound(n - missed, n, delta, "lower") < recall
    )
    if not proved:
        return -math.inf
    # The step down is taken in the scores' own precision, to which a comparison may round it.
    return float(np.nextafter(scores[proved - 1], scores.dtype.type(-np.inf)))


def false_positive_threshold(negative_scores: ArrayLike, rate: float, delta: float) -> float:
    """A threshold t at which, with probability 1 − δ, at most this share of negatives exceed t.

    It is the mirror image of `recall_threshold`.

    Examples:
        >>> false_positive_threshold(np.arange(1.0, 101.0), 0.1, 0.05)
        96.0
    """
    scores = _sorted_floats(negative_scores)
    n = len(scores)
    proved = bisect.bisect(
        range(n), False, key=lambda alarms: rate_bound(alarms, n, delta, "upper") > rate
    )
    return float(scores[-proved]) if proved else math.inf


def _sorted_floats(scores: ArrayLike) -> Array:
    values = np.asarray(scores)
    return np.sort(values if values.dtype.kind == "f" else values.astype(np.float64))


def learning_rows(*columns: ArrayLike) -> Array:
    """Mark a random third of the rows. What is chosen on them can be tested on the others."""
    order = keyed_order(*columns)
    marked = np.zeros(len(order), dtype=bool)
    marked[order[: len(order) // 3]] = True
    return marked


def judged_mean(values: ArrayLike, judged: ArrayLike, unlabelled: ArrayLike) -> float:
    """The estimate that goes with `judged_bound`. It can fall outside the values' range."""
    y, f, others = (np.asarray(x, dtype=np.float64) for x in (values, judged, unlabelled))
    weight = _judge_weight(len(y), len(others))
    return float(y.mean() - weight * (f.mean() - others.mean()) if weight else y.mean())


def judged_bound(
    values: ArrayLike,
    judged: ArrayLike,
    unlabelled: ArrayLike,
    delta: float,
    side: Side,
    *,
    low: float = 0.0,
    high: float = 1.0,
) -> float:
    """A bound on a mean from a few labels and a judge. It is true however bad the judge is.

    This is prediction-powered inference (Angelopoulos et al. 2023) at a finite sample size.

    Args:
        values: The value of each labelled row, by its label. These rows are a random part of all.
        judged: The value of each of those rows by the judge.
        unlabelled: The value of every other row by the judge.
        delta: The chance that the bound may fail.
        side: `upper` or `lower`.
        low: The least possible value, by label and by judge.
        high: The greatest.

    Examples:
        >>> labels, others = np.arange(300) < 90, np.arange(20_000) < 6000
        >>> round(mean_bound(labels, 0.05, "upper"), 2)
        0.35
        >>> round(judged_bound(labels, labels, others, 0.05, "upper"), 2)
        0.33
    """
    y, f, others = (np.asarray(x, dtype=np.float64) for x in (values, judged, unlabelled))
    n, weight = len(y), _judge_weight(len(y), len(others))
    if not weight:
        return mean_bound(values, delta, side, low=low, high=high)
    verdicts = np.append(f, others)
    if not all(low <= x.min() and x.max() <= high for x in (y, verdicts)):
        raise InputError(f"The labels' and the judge's values must lie from {low:g} to {high:g}.")
    order = keyed_order(np.arange(len(verdicts)) < n, verdicts, np.append(y, np.zeros_like(others)))
    labelled, dealt = order[order < n], verdicts[order[order >= n]]
    block = np.arange(len(dealt)) % n
    # The work is done in [0, 1], where sums keep their digits whatever the range is.
    width = high - low
    block_means = np.bincount(block, (dealt - low) / width) / np.bincount(block)
    corrected = (y[labelled] - low) / width - weight * ((f[labelled] - low) / width - block_means)
    share = mean_bound(corrected, delta, side, low=-weight - 1e-9, high=1 + weight + 1e-9)
    share += _OUTWARD_PER_ROW * len(verdicts) * (1 if side == "upper" else -1)
    bound = outward(Fraction(low) + Fraction(share) * (Fraction(high) - Fraction(low)), side)
    return min(max(_beyond(bound, judged_mean(y, f, others), side), low), high)


def _judge_weight(labelled: int, unlabelled: int) -> float:
    """The judge's own mean is noisy too, so it counts for less where few rows are unlabelled."""
    enough = 0 < labelled <= unlabelled
    return _JUDGE_WEIGHT * unlabelled / (labelled + unlabelled) if enough else 0.0


def sampled_difference_bound(
    differences: ArrayLike,
    differing: int,
    n: int,
    delta: float,
    side: Side,
    *,
    sequential: bool = False,
) -> float:
    """A bound on one model's error minus another's, from labels on some rows where they differ.

    The models' answers differ on `differing` of n rows. `differences` holds the first model's loss
    minus the second's, which is −1, 0 or 1, on a random part of those rows.

    Examples:
        >>> round(sampled_difference_bound([-1] * 120 + [1] * 80, 500, 10_000, 0.05, "upper"), 4)
        -0.0034
    """
    ledger = Ledger(delta)
    for_rate = ledger.spend("how often the models differ", _DISAGREEMENT_SHARE)
    for_mean = ledger.spend("the difference where they differ")
    mean = mean_bound(differences, for_mean, side, low=-1, sequential=sequential)
    rate_side: Side = "upper" if (mean >= 0) == (side == "upper") else "lower"
    rate = rate_bound(differing, n, for_rate, rate_side, sequential=sequential)
    return outward(Fraction(rate) * Fraction(mean), side)


def rows_to_settle(
    n: int, estimate: float, bound: float, limit: float, *, low: float = 0.0, high: float = 1.0
) -> int | None:
    """About how many more rows would bring a bound to the limit, if the estimate stayed the same.

    It is a forecast. The relative entropy from the estimate to a bound falls as 1/n, both for a
    large sample and for one with no errors. `None` means that no number can be given.

    Examples:
        >>> rows_to_settle(30, 0.0, rate_bound(0, 30, 0.05, "upper"), 0.01)
        269
    """
    measured, now, wanted = (
        min(max((x - low) / (high - low), 0.0), 1.0) for x in (estimate, bound, limit)
    )
    have, need = binary_kl(measured, now), binary_kl(measured, wanted)
    if not n or not 0 < need < math.inf or n * have > 1e15 * need:
        return None
    return max(1, math.ceil(n * have / need) - n)

"""Statistical tests for rows that are not independent draws. docs/codes.md describes each.

They look for mistakes and prove nothing. Each asks for an effect that is both significant and
large, so that honest data trips it far less than once in a thousand runs.
"""

import math
import zlib
from typing import Any

import numpy as np

from genbound._data.digests import row_hashes
from genbound._data.labels import Array
from genbound.theory._binomial import binomial_upper

_FALSE_ALARM = 1e-5
_LAG = 20
_NEIGHBOURS, _QUERIES = 30, 400


def common_multiplicity(hashes: Array) -> bool:
    """Whether, for some j, more rows occur exactly j times than chance explains.

    Let f(j) values occur j times. For independent draws from any distribution, the means obey
    f(j)² ≤ f(j − 1) f(j + 1) (j + 1)/j, nearly. Each count is allowed four standard deviations.
    """
    roots = np.sqrt(np.bincount(np.unique(hashes, return_counts=True)[1], minlength=3))
    times = np.arange(2, len(roots))
    allowed = np.sqrt((times + 1) / times) * (roots[1:-1] + 2) * (np.append(roots[3:], 0) + 2)
    return bool((np.maximum(roots[2:] - 2, 0) ** 2 > allowed).any())


def too_mixed(train: Array, held_out: Array) -> bool:
    """Whether more rows stand on both sides than a random split of all the rows would leave."""
    both = np.concatenate([held_out, train])
    _, places, counts = np.unique(both, return_inverse=True, return_counts=True)
    held = np.bincount(places[: len(held_out)], minlength=len(counts))
    share = len(held_out) / len(both)
    chances = 1 - share**counts - (1 - share) ** counts
    telling = (counts > 1) & (chances < 0.95)
    apart = int(np.count_nonzero(telling & ((held == 0) | (held == counts))))
    values = int(np.count_nonzero(telling))
    return bool(
        values and binomial_upper(apart, values, _FALSE_ALARM) < 1 - chances[telling].mean()
    )


def same_sequence(train: Array, held_out: Array) -> bool:
    """Whether the held-out rows are the start or the end of the training rows, in their order."""
    n = len(held_out)
    runs = np.flatnonzero(held_out[1:] != held_out[:-1])
    # Sorted rows, and rows that take turns, are in the same order by design.
    irregular = len(runs) >= 30 and len(np.unique(np.diff(runs))) > 2
    distinct = len(np.unique(held_out))
    ends = train[:n], train[-n:]
    return irregular and len(runs) > 2 * distinct and any(np.array_equal(x, held_out) for x in ends)


def repetitions(columns: list[Any]) -> int:
    """How many times one irregular run of rows makes up these series, as in an appended file."""
    n = len(columns[0])

    def repeat(period: int, rows: int) -> bool:
        return all(x.array[period : period + rows].equals(x.array[:rows]) for x in columns)

    for times in (k for k in range(20, 1, -1) if n % k == 0):
        period = n // times
        if repeat(period, min(100, period)) and repeat(period, n - period):
            # Rows that follow a pattern repeat by design, and they compress to almost nothing.
            starts = (x.iloc[: min(period, 2000)].astype(str).factorize()[0] for x in columns)
            block = np.column_stack(list(starts)).astype(np.uint8)
            return times if len(zlib.compress(block.tobytes(), 9)) > 70 + block.size / 50 else 1
    return 1


def too_detailed(values: Array, hashes: Array) -> Array:
    """The rows whose values are too particular for two independent draws to agree on them all."""
    _, first, places = np.unique(hashes, return_index=True, return_inverse=True)
    surprise, measured = np.zeros(len(first)), np.zeros(len(first), int)
    for column in values[first].T:
        _, at, counts = np.unique(column, return_inverse=True, return_counts=True)
        surprise += np.log(len(first) / counts[at])
        measured += (counts[at] == 1) & (column % 1 > 0)
    # Columns depend on each other, so the surprise must far exceed that of one unique value.
    return np.asarray((measured >= 2) | (surprise > 3 * math.log(len(first)) + 20))[places]


def neighbour_ratios(values: Array, keys: list[Array], labels: Array) -> tuple[Array, float]:
    """How much each column varies between neighbours, over how much it does at a distance.

    Independent rows give about 1, and a ratio below the returned limit is evidence against them.
    Sorting must not count, so the columns that a sort explains get NaN, second differences remove
    a trend, and only rows of one class are compared. `keys` holds further columns to sort by.
    """
    live = ~_sorted_by(np.column_stack([values, *keys]), labels)[: values.shape[1]]
    changed = np.append(True, (np.diff(values, axis=0) != 0).any(axis=1))
    order = np.flatnonzero(changed)[np.argsort(labels[changed], kind="stable")]
    values, labels = values[order], labels[order]
    centres = _LAG + np.flatnonzero(labels[: -2 * _LAG] == labels[2 * _LAG :])
    ratios = np.full(values.shape[1], np.nan)
    for at in np.flatnonzero(live) if len(centres) >= 50 else ():
        _, places, counts = np.unique(values[:, at], return_inverse=True, return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2)[places]
        near, far = (
            np.abs(ranks[centres - lag] - 2 * ranks[centres] + ranks[centres + lag])
            for lag in (1, _LAG)
        )
        if np.count_nonzero(far) >= len(centres) / 4 and not _regular(values[:, at]):
            ratios[at] = near.sum() / far.sum()
    return ratios, 0.68 - 3 / math.sqrt(max(1, len(centres)))


def sorted_by_class(rows: Array, train: Array, labels: Array) -> bool:
    """Whether unlabelled neighbours are no more alike than training rows of one class are."""
    spread = np.where(np.ptp(train, axis=0) > 0, train.std(axis=0), np.inf)
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    near, within = (
        np.linalg.norm(np.diff(x, axis=0) / spread, axis=1) for x in (rows, train[order])
    )
    within = within[np.diff(labels[order]) == 0]
    return bool(len(within) and np.median(near) > 0.6 * np.median(within))


def _sorted_by(columns: Array, labels: Array) -> Array:
    """The columns that the rows are sorted by, with or without the label, and those they fix."""
    steps = np.sign(np.diff(np.column_stack([columns, labels]), axis=0))
    explained, tied = np.zeros(steps.shape[1], bool), np.ones(len(steps), bool)
    while tied.sum() > len(steps) / 20:
        # A key that is not among the columns makes the later ones start again now and then.
        up, down = (steps[tied] > 0).sum(axis=0), (steps[tied] < 0).sum(axis=0)
        monotone = np.minimum(up, down) <= 2 + np.maximum(up, down) / 2
        if not (new := monotone & ~explained).any():
            break
        # The coarsest key comes first, since a finer one would leave no ties to judge it by.
        new &= up + down == (up + down)[new].min()
        explained |= new
        tied &= (steps[:, new] == 0).all(axis=1)
    return explained[:-1]


def _regular(column: Array) -> bool:
    """Whether a column is a counter, is sorted in blocks, or is a smooth function of the order."""
    steps = np.diff(column)
    steps = steps[steps != 0]
    turns = np.count_nonzero(np.diff(np.sign(steps)))
    commonest = np.unique(steps, return_counts=True)[1].max(initial=0)
    # Within blocks, a sorted column takes many small steps one way and a few large ones back.
    one_way = abs(np.sign(steps).sum()) > 3 * math.sqrt(len(steps))
    return bool(one_way or turns < max(20, len(steps) / 20) or commonest > 0.6 * len(steps))


def nearly_copied(rows: Array, others: Array | None, class_sizes: Array) -> bool:
    """Whether many rows are rounded, noisy or interpolated copies of others.

    Without `others`, the rows are compared with each other. `class_sizes` tells for each row how
    many of the searched rows are of its class.
    """
    searched = rows if others is None else others
    if len(searched) < 100 or not (varied := np.ptp(searched, axis=0) > 0).any():
        return False
    # Flags and categories put rows in cells that are far apart, so gaps count only in measurements.
    some = searched[:: max(1, len(searched) // 1000)]
    counts = (np.unique(column, return_counts=True)[1] for column in some.T)
    measured = np.array([len(x) > len(some) / 2 and x.max() < len(some) / 20 for x in counts])
    solid = measured.sum() >= 3 and np.linalg.eigvalsh(np.corrcoef(some[:, measured].T))[-3] > 1e-3
    if not solid and all((np.floor(x) == x).all() for x in (some, rows[:1000])):
        return False  # Whole numbers, such as pixels, cannot have been rounded.
    varied = measured if solid else varied
    centre, spread = searched[:, varied].mean(0), searched[:, varied].std(0)
    asked = slice(None, None, math.ceil(len(rows) / _QUERIES))
    queries, searched = ((x[:, varied] - centre) / spread for x in (rows[asked], searched))
    if len(np.unique(searched @ np.sqrt(np.arange(2, 2 + len(centre))))) < 0.98 * len(searched):
        return False  # On a coarse grid, rows are equal by chance and all others are far.
    most, itself = min(_NEIGHBOURS, len(searched) // 20), int(others is None)
    squares = (queries**2).sum(1)[:, None] - 2 * queries @ searched.T + (searched**2).sum(1)
    near = np.argpartition(squares, most + 1, axis=1)[:, : most + 2]
    near = np.take_along_axis(near, np.take_along_axis(squares, near, 1).argsort(axis=1), 1)
    offsets = searched[near[:, itself : most + 1 + itself]] - queries[:, None]
    distances = np.maximum(np.linalg.norm(offsets, axis=2), 1e-9)
    jumps = distances[:, 1:] / distances[:, :-1]
    # For a smooth density, a tenfold jump has a chance of at most 1/9, which one dimension reaches.
    # In many dimensions the further rows are all about equally far, and a smaller jump is as rare.
    gaps = (jumps > 10) | ((jumps > 2.5) & (distances[:, -1:] < 1.5 * distances[:, 1:]))
    # A small class that lies far from the others is no copy.
    gaps &= 5 * np.arange(2, most + 2) <= class_sizes[asked, None]
    rounded = (jumps[:, 0] > 1000) & (distances[:, 0] > 1e-9)
    signs = [(rounded, 0.003)]
    if solid:
        signs += [(gaps.any(axis=1), 0.15), (_in_line(offsets[:, :12]), 0.01)]
    return any(
        binomial_upper(int((~seen).sum()), len(seen), _FALSE_ALARM) < 1 - honest
        for seen, honest in signs
    )


def _in_line(offsets: Array) -> Array:
    """The rows that lie exactly on a line with two of their neighbours, as SMOTE puts them."""
    units = offsets / np.maximum(np.linalg.norm(offsets, axis=2, keepdims=True), 1e-300)
    pairs = np.triu_indices(offsets.shape[1], 1)
    cosines = np.abs(units @ units.transpose(0, 2, 1))[:, *pairs]
    # Two neighbours that are equal, or columns that all follow one quantity, are in line too.
    cosines[np.abs(offsets[:, pairs[0]] - offsets[:, pairs[1]]).max(axis=2) < 1e-9] = 0
    return np.asarray((cosines.max(axis=1) > 1 - 1e-9) & (np.median(cosines, axis=1) < 0.7))


def clustered(codes: Array, outcomes: Array) -> bool:
    """Whether rows with the same code nearly always agree on their outcome, unlike others."""
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))  # They may be sorted.
    codes, outcomes = codes[order], outcomes[order]
    pairs = np.flatnonzero(codes[:-1:2] == codes[1::2]) * 2
    shares = np.unique(outcomes, return_counts=True)[1] / len(outcomes)
    differ = int(np.count_nonzero(outcomes[pairs] != outcomes[pairs + 1]))
    by_chance = 1 - float(shares @ shares)
    return bool(len(pairs) and binomial_upper(differ, len(pairs), _FALSE_ALARM) < 0.25 * by_chance)


def in_runs(labels: Array) -> bool:
    """Whether successive labels are equal significantly more often than shuffled ones would be."""
    shares = np.bincount(labels) / len(labels)
    changes, pairs = int(np.count_nonzero(np.diff(labels))), len(labels) - 1
    return bool(pairs and binomial_upper(changes, pairs, _FALSE_ALARM) < 1 - shares @ shares)


def overlapping_windows(values: Array) -> bool:
    """Whether many rows are another row shifted by one column, as a sliding window gives them."""
    if values.shape[1] < 4 or not (np.floor(values) < values).any(axis=0).all():
        return False
    starts, ends = (row_hashes(np.ascontiguousarray(x)) for x in (values[:, :-1], values[:, 1:]))
    shifted = np.unique(ends[np.isin(ends, starts) & (ends != starts)])
    return bool(
        len(np.unique(starts)) > 0.98 * len(values) and len(shifted) > 10 + len(values) / 10
    )


def holds_label(values: Array, labels: Array | None) -> bool:
    """Whether one of several measured columns takes one value for each class, and no other."""
    if labels is None or len(labels) < 100 or not 0 < labels.max() < len(labels) / 5:
        return False
    by_class = np.zeros((labels.max() + 1, values.shape[1]))
    by_class[labels] = values
    same = (by_class[labels] == values).all(axis=0) & (np.ptp(values, axis=0) > 0)
    return bool(same.sum() == 1 and (np.floor(values) < values).any(axis=0).sum() >= 3)


def shifted_columns(rows: Array, others: Array) -> Array:
    """The columns whose two distributions differ by far, by the Kolmogorov–Smirnov statistic."""
    scale = math.sqrt(math.log(4 * rows.shape[1] / _FALSE_ALARM) / 2)
    limit = 0.08 + scale * math.sqrt(1 / len(rows) + 1 / len(others))
    shifted = []
    for one, other in zip(np.sort(rows, axis=0).T, np.sort(others, axis=0).T, strict=True):
        # A value that was rounded when it was saved has not moved.
        slack = 1e-3 * float(np.subtract(*np.quantile(other, [0.99, 0.01])))
        ahead = (
            np.arange(1, len(a) + 1) / len(a) - np.searchsorted(b, a + slack, "right") / len(b)
            for a, b in ((one, other), (other, one))
        )
        shifted.append(max(x.max() for x in ahead) > limit)
    return np.flatnonzero(shifted)

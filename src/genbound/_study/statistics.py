"""How well measures predict the generalization gap, with bootstrap intervals.

Each statistic is computed for all measures and all resamples together: its array has a row for
each resample, the study itself first, a column for each measure, and NaN where it is undefined.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from genbound._data.sample import split
from genbound._study.result import Estimate, Score, Setting
from genbound.theory._profile import Floats

Indices = NDArray[np.intp]

MOST_PAIRS = 500_000
"""All the pairs of 1,000 runs. Beyond it, a seeded sample of this many stands for them."""
_BLOCK = 256  # Pairs at a time, to stay in the cache.
_RESAMPLES = 500
_FEWEST_TO_RESAMPLE = 20
_Z = 1.96
_EFFECTIVE_PAIRS = 12


@dataclass(frozen=True)
class Observations:
    """The finished runs of a study, and their bootstrap resamples."""

    values: Floats
    """A row for each run and a column for each measure; NaN where it is not defined."""
    gaps: Floats
    copies: NDArray[np.float32]
    """How often each run (row) stands in each resample (column). The first is the study itself."""

    def filled(self, value: float) -> Floats:
        """A statistic that has this value everywhere."""
        return np.full((self.copies.shape[1], self.values.shape[1]), value, dtype=np.float64)

    def tally(self, pairs: Indices, weights: Floats | None = None) -> list[Floats]:
        """The weights of the pairs that are concordant, discordant, of unequal gaps, and of all.

        A pair counts only for the measures that are defined on it.
        """
        sums = np.zeros((self.copies.shape[1], 4 * self.values.shape[1]))
        for start in range(0, len(pairs), _BLOCK):
            first, second = pairs[start : start + _BLOCK].T
            order = np.sign(self.gaps[first] - self.gaps[second])[:, None]
            agreement = np.sign(self.values[first] - self.values[second]) * order
            defined = ~np.isnan(agreement)
            cells = np.hstack([agreement > 0, agreement < 0, defined & (order != 0), defined])
            # Whole numbers, or multiples of 2⁻²⁴, which add exactly in any order of threads.
            copies: NDArray[np.floating] = self.copies[first] * self.copies[second]
            if weights is not None:
                copies = copies * (np.round(weights[start : start + _BLOCK, None] * 2**24) / 2**24)
            sums += copies.T @ cells.astype(copies.dtype)
        return np.split(sums, 4, axis=1)

    def tau(self, pairs: Indices, weights: Floats | None = None) -> Floats:
        """Kendall's τ-a, as Jiang et al. (2020) define it: a tied pair counts as zero."""
        concordant, discordant, _, total = self.tally(pairs, weights)
        return (concordant - discordant) / total

    def mean_and_max(self, statistics: Iterable[Floats]) -> tuple[Floats, Floats]:
        """The mean and the largest of those `statistics` that are defined, entry by entry."""
        total, count, largest = self.filled(0), self.filled(0), self.filled(np.nan)
        for statistic in statistics:
            defined = ~np.isnan(statistic)
            np.add(total, statistic, out=total, where=defined)
            np.fmax(largest, statistic, out=largest)
            count += defined
        return total / count, largest


def score(
    measures: Mapping[str, Sequence[float | None]],
    gaps: Sequence[float],
    axes: Mapping[str, Sequence[Setting]],
    test_size: int,
) -> tuple[Score, ...]:
    """Score each column of `measures` against `gaps`, best first. `axes` holds the settings."""
    n = len(gaps)
    if n < 2 or not measures:
        return ()
    draws = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), size=_RESAMPLES)
    runs = Observations(
        values=np.array(list(measures.values()), dtype=np.float64).T.copy(),
        gaps=np.array(gaps, dtype=np.float64),
        copies=np.vstack([np.ones(n), draws]).T.astype(np.float32, order="C"),
    )
    codes = np.zeros((n, len(axes)), dtype=np.intp)
    for axis, column in enumerate(axes.values()):
        seen: dict[Setting, int] = {}
        codes[:, axis] = [seen.setdefault(value, len(seen)) for value in column]

    with np.errstate(invalid="ignore", divide="ignore"):
        tau = runs.tau(next(_pairs_within(codes[:, :0])))
        coupled = {name: _coupled(codes, axis) for axis, name in enumerate(axes)}
        by_axis = {name: runs.mean_and_max(map(runs.tau, x))[0] for name, x in coupled.items()}
        granulated = runs.mean_and_max(by_axis.values())[0]
        information = _mutual_information(runs, codes)
        environments = _environments(runs.gaps, codes, test_size)
        mean, worst = runs.mean_and_max((1 - runs.tau(*x)) / 2 for x in environments)

    counts = np.isfinite(runs.values).sum(axis=0).tolist()
    scores = [
        Score(
            measure=name,
            runs=count,
            kendall_tau=_tau_estimate(tau[:, j], count),
            granulated_tau=_estimate(granulated[:, j], count),
            tau_by_axis={a: float(t[0, j]) for a, t in by_axis.items() if np.isfinite(t[0, j])},
            mutual_information=_estimate(information[:, j], count),
            robust_sign_error=_estimate(worst[:, j], count),
            mean_sign_error=_estimate(mean[:, j], count),
        )
        for j, (name, count) in enumerate(zip(measures, counts, strict=True))
    ]
    return tuple(sorted(scores, key=lambda s: -s.kendall_tau.value if s.kendall_tau else np.inf))


def _groups(codes: Indices) -> list[Indices]:
    """The positions of the rows of `codes`, split by the rows' values."""
    return split(np.unique(codes, axis=0, return_inverse=True)[1].ravel()) if len(codes) else []


def _pairs_within(codes: Indices) -> Iterator[Indices]:
    """For each group of equal rows of `codes`, its pairs of runs, as an array of two columns."""
    found = [group for group in _groups(codes) if len(group) > 1]
    counts = [len(group) * (len(group) - 1) // 2 for group in found]
    share = MOST_PAIRS / max(1, sum(counts))
    random = np.random.default_rng(0)
    for group, count in zip(found, counts, strict=True):
        if share >= 1:
            first, second = np.triu_indices(len(group), 1)
        else:
            first = random.integers(len(group), size=int(np.ceil(share * count)))
            second = (first + random.integers(1, len(group), size=len(first))) % len(group)
        yield np.stack([group[first], group[second]], axis=1)


def _coupled(codes: Indices, axis: int) -> Iterator[Indices]:
    """For each choice of the other settings, the pairs of runs that differ in `axis`."""
    for pairs in _pairs_within(np.delete(codes, axis, axis=1)):
        yield pairs[codes[pairs[:, 0], axis] != codes[pairs[:, 1], axis]]


def _mutual_information(runs: Observations, codes: Indices) -> Floats:
    """I(order by measure; order by gap | S) / H(order by gap | S), least over |S| ≤ 2 settings.

    Among pairs whose gaps differ, either order is as likely, so the entropy is one bit.
    """
    least = runs.filled(np.nan)
    for size in range(3):
        for given in itertools.combinations(range(codes.shape[1]), size):
            bits, weight = runs.filled(0), runs.filled(0)
            for pairs in _pairs_within(codes[:, list(given)]):
                concordant, discordant, ordered, _ = runs.tally(pairs)
                untied = concordant + discordant
                entropy = entr(concordant) + entr(discordant) - entr(untied)
                bits += untied - entropy / np.log(2)
                weight += ordered
            least = np.fmin(least, np.clip(bits / weight, 0, 1))
    return least


def _environments(gaps: Floats, codes: Indices, test_size: int) -> Iterator[tuple[Indices, Floats]]:
    """The pairs between two settings that differ in one value, if their gaps differ beyond noise.

    These are the environments of Dziugaite et al. (2020). A pair's weight is the excess over ½ of
    Hoeffding's confidence that the test set puts its two gaps in the right order.
    """
    for axis in range(codes.shape[1]):
        for coupled in _coupled(codes, axis):
            for members in _groups(np.sort(codes[coupled, axis], axis=1)):
                pairs = coupled[members]
                difference = gaps[pairs[:, 0]] - gaps[pairs[:, 1]]
                confidence = np.maximum(0, 1 - 2 * np.exp(-test_size * difference**2 / 2)) ** 2
                weights = np.maximum(0, confidence - 0.5)
                effective = weights.sum() ** 2 / (weights**2).sum()
                if effective + 1e-9 >= min(_EFFECTIVE_PAIRS, 0.75 * len(pairs)):
                    yield pairs, weights


def _estimate(column: Floats, runs: int) -> Estimate | None:
    """The percentile interval, widened to hold the value.

    Resampling shows too little spread among few runs, and none where all pairs agree. There is
    then no interval.
    """
    value, resampled = float(column[0]), column[1:][~np.isnan(column[1:])]
    if np.isnan(value):
        return None
    if runs >= _FEWEST_TO_RESAMPLE and len(resampled) >= 0.95 * _RESAMPLES:
        low, high = np.quantile(resampled, [0.025, 0.975])
        if low < high:
            return Estimate(value, min(value, float(low)), max(value, float(high)))
    return Estimate(value, None, None)


def _tau_estimate(column: Floats, runs: int) -> Estimate | None:
    """Where resampling gives no interval: each τ within 1.96 of its own largest deviation.

    That deviation is √(2(1 − τ²)/runs), by Daniels and Kendall (1947).
    """
    estimate = _estimate(column, runs)
    if estimate is None or estimate.low is not None:
        return estimate
    tau, c = estimate.value, 2 * _Z**2 / runs
    half = math.sqrt(c * (1 + c - tau**2))
    low, high = (tau - half) / (1 + c), (tau + half) / (1 + c)
    return Estimate(tau, max(-1.0, min(tau, low)), min(1.0, max(tau, high)))

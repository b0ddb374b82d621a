"""Pairs of runs, and weighted counts of the pairs that a measure orders as the gap does."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

MOST_PAIRS = 500_000
"""All the pairs of 1,000 runs. Beyond it, a seeded sample of this many stands for them."""
_BLOCK = 256  # pairs at a time, to stay in the cache


def groups(codes: Indices) -> list[Indices]:
    """The positions of the rows of `codes`, split by the rows' values."""
    members = defaultdict(list)
    for position, row in enumerate(map(tuple, codes.tolist())):
        members[row].append(position)
    return [np.array(positions) for positions in members.values()]


def pairs_within(codes: Indices) -> Iterator[Indices]:
    """For each group of equal rows of `codes`, its pairs of runs, as an array of two columns."""
    found = [group for group in groups(codes) if len(group) > 1]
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


class Tally(NamedTuple):
    """Weights of pairs on which a measure is defined: a row per resample, a column per measure."""

    concordant: Floats
    discordant: Floats
    ordered: Floats
    """Pairs whose gaps differ."""
    total: Floats


@dataclass(frozen=True)
class Observations:
    """The finished runs of a study, and their bootstrap resamples."""

    values: Floats
    """A row for each run and a column for each measure; NaN where it is not defined."""
    gaps: Floats
    copies: NDArray[np.float32]
    """How often each run (row) stands in each resample (column). The first is the study itself."""

    def tally(self, pairs: Indices, weights: Floats | None = None) -> Tally:
        """Count `pairs` in every resample at once, as one matrix product."""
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
        return Tally(*np.split(sums, 4, axis=1))

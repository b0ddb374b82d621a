"""How well measures predict the generalization gap, with bootstrap intervals."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._study.measures import PUBLISHED, RESHAPED
from genbound._study.result import Estimate, Run, Score, Setting, Study
from genbound._study.tasks import StudyPlan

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


# How well measures predict the generalization gap, with bootstrap intervals.
#
# Each statistic is computed for all measures and all resamples together: its array has a row for
# each resample, the study itself first, a column for each measure, and NaN where it is undefined.


RESAMPLES = 500
_FEWEST_TO_RESAMPLE = 20
_Z = 1.96
_EFFECTIVE_PAIRS = 12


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
    draws = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), size=RESAMPLES)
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
        tau = _tau(runs, next(pairs_within(codes[:, :0])))
        by_axis = {
            name: _mean(runs, (_tau(runs, pairs) for pairs in _coupled(codes, axis)))
            for axis, name in enumerate(axes)
        }
        granulated = _mean(runs, by_axis.values())
        information = _mutual_information(runs, codes)
        worst, mean = _sign_errors(runs, codes, test_size)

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


def _tau(runs: Observations, pairs: Indices) -> Floats:
    """Kendall's τ-a, as Jiang et al. (2020) define it: a tied pair counts as zero."""
    tally = runs.tally(pairs)
    return (tally.concordant - tally.discordant) / tally.total


def _coupled(codes: Indices, axis: int) -> Iterator[Indices]:
    """For each choice of the other settings, the pairs of runs that differ in `axis`."""
    for pairs in pairs_within(np.delete(codes, axis, axis=1)):
        yield pairs[codes[pairs[:, 0], axis] != codes[pairs[:, 1], axis]]


def _mutual_information(runs: Observations, codes: Indices) -> Floats:
    """I(order by measure; order by gap | S) / H(order by gap | S), least over |S| ≤ 2 settings.

    Among pairs whose gaps differ, either order is as likely, so the entropy is one bit.
    """
    least = _blank(runs, np.nan)
    for size in range(3):
        for given in itertools.combinations(range(codes.shape[1]), size):
            bits, weight = _blank(runs, 0), _blank(runs, 0)
            for pairs in pairs_within(codes[:, list(given)]):
                tally = runs.tally(pairs)
                untied = tally.concordant + tally.discordant
                entropy = entr(tally.concordant) + entr(tally.discordant) - entr(untied)
                bits += untied - entropy / np.log(2)
                weight += tally.ordered
            least = np.fmin(least, np.clip(bits / weight, 0, 1))
    return least


def _sign_errors(runs: Observations, codes: Indices, test_size: int) -> tuple[Floats, Floats]:
    """The largest and the mean sign-error over the environments of Dziugaite et al. (2020)."""
    worst = _blank(runs, np.nan)

    def errors() -> Iterator[Floats]:
        for pairs, weights in _environments(runs.gaps, codes, test_size):
            tally = runs.tally(pairs, weights)
            error = (1 - (tally.concordant - tally.discordant) / tally.total) / 2
            np.fmax(worst, error, out=worst)
            yield error

    mean = _mean(runs, errors())
    return worst, mean


def _environments(gaps: Floats, codes: Indices, test_size: int) -> Iterator[tuple[Indices, Floats]]:
    """The pairs between two settings that differ in one value, if their gaps differ beyond noise.

    A pair's weight is the excess over ½ of Hoeffding's confidence that the test set orders its two
    gaps rightly.
    """
    for axis in range(codes.shape[1]):
        for coupled in _coupled(codes, axis):
            for members in groups(np.sort(codes[coupled, axis], axis=1)):
                pairs = coupled[members]
                difference = gaps[pairs[:, 0]] - gaps[pairs[:, 1]]
                confidence = np.maximum(0, 1 - 2 * np.exp(-test_size * difference**2 / 2)) ** 2
                weights = np.maximum(0, confidence - 0.5)
                effective = weights.sum() ** 2 / (weights**2).sum()
                if effective + 1e-9 >= min(_EFFECTIVE_PAIRS, 0.75 * len(pairs)):
                    yield pairs, weights


def _blank(runs: Observations, value: float) -> Floats:
    return np.full((runs.copies.shape[1], runs.values.shape[1]), value, dtype=np.float64)


def _mean(runs: Observations, statistics: Iterable[Floats]) -> Floats:
    """The mean of those of `statistics` that are defined, entry by entry."""
    total, count = _blank(runs, 0), _blank(runs, 0)
    for statistic in statistics:
        defined = ~np.isnan(statistic)
        np.add(total, statistic, out=total, where=defined)
        count += defined
    return total / count


def _estimate(column: Floats, runs: int) -> Estimate | None:
    """The percentile interval, widened to hold the value.

    Resampling shows too little spread among few runs, and none where all pairs agree. There is
    then no interval.
    """
    value, resampled = float(column[0]), column[1:][~np.isnan(column[1:])]
    if np.isnan(value):
        return None
    if runs >= _FEWEST_TO_RESAMPLE and len(resampled) >= 0.95 * RESAMPLES:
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


_BASELINE = "1/n"
_SEEDS = 4  # the fewest that give the 12 pairs which Dziugaite et al. ask of an environment


def summarize(name: str, plan: StudyPlan, runs: Sequence[Run], notes: Sequence[Note]) -> Study:
    """The result of a study whose `runs` have all ended, in the order of its tasks."""
    if plan.bench.only is None:
        runs = _without_twins(runs)
    if plan.over_n:
        runs = [_over_n(run) for run in runs]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    varying = [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
    axes = tuple(key for key in varying if key not in ("seed", "checkpoint"))
    done = [run for run in runs if run.status == "done"]
    rows = [
        run.measures
        | {f"log10_uncapped.{name}": v for name, v in run.log10_uncapped.items() if v is not None}
        for run in done
    ]
    names = dict.fromkeys(measure for row in rows for measure in row)
    columns = {measure: [row.get(measure) for row in rows] for measure in names}
    if len({run.n for run in done}) > 1:
        columns[_BASELINE] = [1 / run.n if run.n else None for run in done]
    scores = score(
        columns,
        # Equal gaps must tie, whichever two errors they are the difference of.
        [round(run.gap, 12) for run in done if run.gap is not None],
        {axis: [run.settings.get(axis) for run in done] for axis in axes},
        plan.bench.data.test.n,
    )
    warnings = dict.fromkeys([*plan.notes, *notes, *_warnings(done, axes, plan.over_n)])
    return Study(
        genbound_version=__version__,
        name=printable(name),
        delta=plan.bench.delta,
        axes=axes,
        runs=tuple(runs),
        scores=tuple(s for s in scores if s.measure != _BASELINE),
        baseline=next((s for s in scores if s.measure == _BASELINE), None),
        warnings=tuple(Note(note.code, printable(note.message)) for note in warnings),
    )


def _without_twins(runs: Sequence[Run]) -> Sequence[Run]:
    """Leave out the measures of reshaped kernels, if no run has a convolution to set them apart."""
    twins = {name: name.removesuffix("_reshaped") for name in RESHAPED}
    if any(run.measures.get(a) != run.measures.get(b) for run in runs for a, b in twins.items()):
        return runs
    return [
        replace(run, measures={name: v for name, v in run.measures.items() if name not in twins})
        for run in runs
    ]


def _over_n(run: Run) -> Run:
    """Each published measure μ as √(μ/n), or as the logarithm of that."""
    measures = dict(run.measures)
    for name, value in run.measures.items():
        if name not in PUBLISHED or value is None or run.n is None:
            continue
        if name.startswith("log_"):
            measures[name] = (value - math.log(run.n)) / 2
        else:
            measures[name] = math.sqrt(value / run.n) if value >= 0 else None
    return replace(run, measures=measures)


def _warnings(done: Sequence[Run], axes: Sequence[str], over_n: bool) -> Iterator[Note]:
    by_code = defaultdict(list)
    for run in done:
        for code, note in {note.code: note for note in run.warnings}.items():
            by_code[code].append(note.message)
    for code, messages in by_code.items():
        yield Note(code, f"In {len(messages):,} of the runs, as in this one: {messages[0]}")
    repeats = Counter(tuple(run.settings.get(axis) for axis in axes) for run in done)
    if axes and done and max(repeats.values()) < _SEEDS:
        message = f"With fewer than {_SEEDS} seeds for each setting, the sign-errors are noisy."
        yield Note("few-seeds", message)
    if not over_n and len({run.n for run in done}) > 1:
        message = "The sample size varies. To rank √(measure/n), set over_n = true in [measures]."
        yield Note("sample-size-varies", message)

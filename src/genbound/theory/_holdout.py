"""`holdout` and `disagreement`: bounds on any model, from rows that no choice has seen.

Proofs: docs/theory/holdout.md and disagreement.md.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise

from genbound._base.errors import check_count, check_delta, check_share
from genbound._base.notes import Note
from genbound.theory._binomial import binomial_upper
from genbound.theory._guarantee import UNSEEN, Ledger
from genbound.theory._profile import Bound
from genbound.theory._summary import curve, guessing, least_log_n, log_sample_sizes, make_bound

_LOG_MOST = math.log(1e13)
_UNSEEN_UNLABELLED = Note(
    "unseen-unlabelled",
    "The unlabelled rows are new draws like the training data, and played no part in making or "
    "choosing the model or the surrogate.",
)
_LOG_MOST_UNLABELLED = math.log(1e15)
_STEPS, _HIGHEST, _LEAST_JOINT_DELTA = 8, 0.5, 1e-9


def holdout_bound(errors: int, n: int, delta: float, *, classes: int) -> Bound:
    """Bound any model by its errors on n i.i.d. examples that played no part in choosing it.

    With probability 1 − δ the error is at most the largest p with P[Binomial(n, p) ≤ errors] ≥ δ
    (Clopper and Pearson 1934). `classes` decides only what counts as vacuous.

    Examples:
        >>> round(holdout_bound(219, 10_000, 0.05, classes=10).value, 5)
        0.02446
    """
    from scipy.special import betainccinv

    n, delta = check_count("The number of examples", n, 1), check_delta(delta)
    errors = check_count("The number of errors", errors, 0, n)
    value = binomial_upper(errors, n, delta)
    target, rate = guessing(check_count("The number of classes", classes, 2)), errors / n

    def estimate(log_n: float) -> float:
        """The bound at another sample size and the same error rate."""
        size = math.exp(log_n)
        p = float(betainccinv(rate * size + 1, (1 - rate) * size, delta))
        return p if 0 < p < 1 else 1.0

    log_needed = least_log_n(lambda log_n: estimate(log_n) < target, _LOG_MOST)
    sizes = log_sample_sizes(n, log_needed)
    return make_bound(
        value,
        delta,
        classes,
        log_uncapped=math.log(value),
        log_needed=log_needed,
        terms={"errors": errors, "n": n, "empirical_loss": rate},
        assumptions=(UNSEEN,),
        by_samples=curve(sizes, [math.log(estimate(size)) for size in sizes]),
    )


def disagreement_bound(
    surrogate: Callable[[float], float],
    differences: int,
    m: int,
    delta: float,
    *,
    classes: int,
    joint: bool = False,
) -> Bound:
    """Bound any model by a surrogate's certificate, plus how often the two answer differently.

    `surrogate` gives, for any δ, a bound on the surrogate's error. The two differ on `differences`
    of m unlabelled rows that neither has seen. Where the model errs, either the surrogate errs or
    the two differ (Bazinet, Zantedeschi and Germain 2026).

    Each term takes δ/2. With `joint`, the two share all of δ by Fisher's (1932) product of
    p-values, and only their sum is a bound. That needs the count to be binomial given all that
    `surrogate` rests on. It is tighter unless one term is far surer than the other, and must be
    chosen before the counts are seen.

    Examples:
        >>> def surrogate(delta):
        ...     return binomial_upper(60, 12_000, delta)
        >>> round(disagreement_bound(surrogate, 200, 10_000, 0.05, classes=10).value, 4)
        0.0294
        >>> round(disagreement_bound(surrogate, 200, 10_000, 0.05, classes=10, joint=True).value, 4)
        0.0284
    """
    m, delta = check_count("The number of unlabelled rows", m, 1), check_delta(delta)
    differences = check_count("The number of differences", differences, 0, m)
    half = Ledger(delta).spend("the two terms", parts=2)
    levels = _joint_levels(delta) if joint and delta >= _LEAST_JOINT_DELTA else [half]
    limits = [check_share("The surrogate's bound", surrogate(level)) for level in levels]
    others = [binomial_upper(differences, m, level) for level in reversed(levels)]
    worst = max(range(len(levels)), key=lambda step: limits[step] + others[step])
    certified, apart, share = limits[worst], others[worst], levels[-1 - worst]
    target = guessing(check_count("The number of classes", classes, 2))

    def suffices(log_m: float) -> bool:
        rows = round(math.exp(log_m))
        return certified + binomial_upper(differences * rows // m, rows, share) < target

    return make_bound(
        certified + apart,
        delta,
        classes,
        log_uncapped=math.log(certified + apart),
        log_needed=least_log_n(suffices, _LOG_MOST_UNLABELLED),
        terms={
            "surrogate_bound": certified,
            "disagreement_bound": apart,
            "disagreements": differences,
            "unlabelled": m,
        },
        assumptions=(_UNSEEN_UNLABELLED,),
    )


def _joint_levels(delta: float) -> list[float]:
    """A geometric series that ends at one half, and starts as high as δ allows."""

    def series(first: float) -> list[float]:
        return [first * (_HIGHEST / first) ** (step / _STEPS) for step in range(_STEPS + 1)]

    low, high = delta / 1000, min(delta, _HIGHEST)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _joint_failure(series(middle)) <= delta else (low, middle)
    return series(low)


def _joint_failure(levels: list[float]) -> Fraction:
    """Exactly, the most chance that every pair of a rising and a falling level has a failure."""
    rising = [Fraction(level) for level in levels]
    falling = pairwise([Fraction(1), *reversed(rising)])
    drops = (before - after for before, after in falling)
    return rising[0] + sum(level * drop for level, drop in zip(rising, drops, strict=True))

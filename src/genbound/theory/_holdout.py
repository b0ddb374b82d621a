"""`holdout`: the bound from examples that no choice has seen. Proof: docs/theory/holdout.md."""

import math

from genbound._base.errors import check_count, check_delta
from genbound._base.notes import Note
from genbound.theory._binomial import binomial_upper
from genbound.theory._profile import Bound
from genbound.theory._summary import curve, guessing, least_log_n, log_sample_sizes, make_bound

IID = Note("iid", "The examples are independent draws from the data that the model will meet.")
UNSEEN = Note(
    "unseen-holdout",
    "No choice of model, settings or stopping time saw the held-out examples.",
)
_LOG_MOST = math.log(1e13)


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

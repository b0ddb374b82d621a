"""Evidence that a model which must not have seen the training rows has seen them."""

from scipy.stats import hypergeom

from genbound._results.result import Counts

_FALSE_ALARM = 1e-4
_NEARLY_ALL = 0.998
_FEWEST_ROWS = 30


def sign_of_having_seen(train: Counts, fresh: Counts | None = None) -> str:
    """What gives such a model away, as the end of a sentence about it. Empty if nothing does.

    Given its errors on `fresh` rows, Fisher's exact test compares the two error rates. A model that
    fits all the training rows is excused only if it fits the fresh rows too.
    """
    if fresh is not None:
        rows, errors = train.n + fresh.n, train.errors + fresh.errors
        if hypergeom.cdf(train.errors, rows, errors, train.n) < _FALSE_ALARM:
            return (
                f"errs on {train.errors:,} of {train.n:,} training rows but on {fresh.errors:,} of "
                f"{fresh.n:,} other rows, which chance does not explain"
            )
    if fits_all(train) and not (fresh is not None and fits_all(fresh)):
        return f"is right on {train.n - train.errors:,} of {train.n:,} training rows"
    return ""


def fits_all(counts: Counts) -> bool:
    """Whether there is hardly an error, among enough rows for that to mean something."""
    return counts.n >= _FEWEST_ROWS and counts.n - counts.errors >= _NEARLY_ALL * counts.n

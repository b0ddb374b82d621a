"""Evidence that a model which must not have seen the training rows has seen them."""

from scipy.stats import hypergeom

from genbound._base.notes import doubt
from genbound._data.labels import Array
from genbound._results.result import Counts
from genbound.theory._means import mean_bound, rate_bound

_FALSE_ALARM = 1e-4
_FALSE_SWAP = 1e-5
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


def doubt_if_swapped(errors: int, n: int, losses: Array, remedy: str) -> bool:
    """A model does far better on held-out rows than on its training rows only if it saw them.

    It made `errors` on `n` training rows, and has these held-out `losses`. Returns whether it did.
    """
    least = rate_bound(errors, n, _FALSE_SWAP, "lower")
    if swapped := 2 * mean_bound(losses, _FALSE_SWAP, "upper") < least:
        doubt(
            "swapped-samples",
            f"The model errs on {errors / n:.1%} of the training rows, but on only "
            f"{losses.mean():.1%} of the held-out rows, so it seems to have learned from those.",
            remedy,
        )
    return swapped

"""What a model answers on a sample, and the evidence in those answers that something is amiss."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import argument
from genbound._base.notes import Note, doubt
from genbound._data.labels import Array
from genbound._results.result import Counts
from genbound.theory._means import mean_bound, rate_bound

TIE, UNKNOWN = -1, -2
"""In place of a class: two scores are the largest, or the answer names no class."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Answers:
    """What a model says on each row of a sample.

    `guesses` and `truth` are positions in `classes`, and a guess may be `TIE` or `UNKNOWN`. Where
    there are no classes, they are the model's numbers and the labels as they are.
    """

    name: str
    """Of the model."""
    classes: tuple[str, ...] = ()
    fixed_classes: bool = False
    """Whether the classes do not depend on which labels the rows happen to have."""
    guesses: Array
    truth: Array | None
    """`None` for unlabelled rows."""
    scores: Array | None = None
    """With two classes the score of `positive`, and with more a score for each class."""
    positive: int | None = None
    """The position of the class that a high score stands for, if there are two."""
    threshold: float | None = None
    """Above this, a score was read as the positive class."""
    unknown_answers: Array | None = None
    """Each answer that is no class, as text, if there are any. The other rows have `None`."""
    assumptions: tuple[Note, ...] = ()
    warnings: tuple[Note, ...] = ()
    hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    """Of each row's values, to find repeats."""
    measured: Array | None = None
    """What the `measure` of `evaluate` made of each row's scores."""
    one_at_a_time: bool = False
    """Whether the model's answers depend on chance or on the batch, so each row had its call."""

    def fields(self) -> dict[str, Any]:
        """The keywords that make these answers again."""
        return {x.name: getattr(self, x.name) for x in fields(self)}

    @property
    def n(self) -> int:
        """The number of rows."""
        return len(self.guesses)

    @property
    def counts(self) -> Counts:
        """The rows, and the errors among them."""
        return Counts(self.n, int(self.wrong.sum()))

    @cached_property
    def wrong(self) -> NDArray[np.bool_]:
        """Where the model errs. A tie is an error."""
        assert self.truth is not None
        return np.not_equal(self.guesses, self.truth)

    @cached_property
    def sizes(self) -> NDArray[np.intp]:
        """The rows of each class."""
        assert self.truth is not None
        return np.bincount(self.truth, minlength=len(self.classes))

    @cached_property
    def errors(self) -> NDArray[np.intp]:
        """The errors among the rows of each class."""
        assert self.truth is not None
        return np.bincount(self.truth[self.wrong], minlength=len(self.classes))


def near_chance(answers: Answers) -> tuple[Note, ...]:
    """Warn if the model errs nearly as often as guessing does, overall and class by class.

    A model that weighs a rare class up can err more than always guessing the commonest one.
    """
    present, error = answers.sizes > 0, answers.wrong.mean()
    balanced = np.mean(answers.errors[present] / answers.sizes[present])
    guessing = 1 - answers.sizes.max() / answers.n or 1
    if error < 0.8 * guessing or balanced < 0.8 * (1 - 1 / present.sum()):
        return ()
    message = (
        f"The model errs on {error:.0%} of examples, about as often as guessing would. If you "
        "expected better, check the preprocessing and the order of the classes."
    )
    return (Note("near-chance", message),)


# Evidence that a single score is being read otherwise than its user means it.

_MOST_RANKED = 20_000
_RARE_DEVIATIONS = 3.8
"""A normal variable passes this many standard deviations less than once in 10,000 times."""
_FEWEST_MISSED = 20


def check_score(
    name: str, scores: Array, is_positive: NDArray[np.bool_], threshold: float | None
) -> None:
    """Refuse a score that seems to be for the other class, or on another scale than `threshold`."""
    low, high = float(scores.min()), float(scores.max())
    if low < 0 or high > 1:
        _check_placeholders(name, scores)
    auc, deviation = _auc(scores[is_positive], scores[~is_positive])
    overstated = len(scores) >= 50 and 0.5 <= low < 0.55 and high <= 1 and auc < 0.8
    if overstated and scores.mean() - is_positive.mean() > 0.2:
        doubt(
            "score-is-confidence",
            f"The scores of {name} all lie between 0.5 and 1, so they may be the model's "
            "confidence in its own answer.",
            "Give the probability of one class instead.",
        )
    elif auc < 0.5 - _RARE_DEVIATIONS * deviation:
        doubt(
            "score-backwards",
            f"The scores of {name} are lower for the positive class than for the other (AUC "
            f"{auc:.2f}), so they may be scores for the other class.",
            f"Name the class that a high score stands for with {argument('positive')}.",
        )
    if threshold is None:
        return
    remedy = f"Give {argument('threshold')} on the scale of the scores, {low:.3g} to {high:.3g}."
    percent = low >= 0 and 50 < high <= 100 and 0 < threshold < 1
    shares = low >= 0 and high <= 1 and not 0 <= threshold < 1
    # A rare class that is never predicted can be honest, so only a common one is evidence.
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    none_above = high <= threshold and positives >= max(_FEWEST_MISSED, 0.4 * len(scores))
    if percent or shares or none_above:
        seen = "look like percentages" if percent else "look like probabilities"
        seen = seen if percent or shares else "never pass the threshold"
        evidence = f"The scores of {name} {seen}, so {threshold:g} may be on another scale."
        doubt("threshold-scale", evidence, remedy)
    elif low > threshold and negatives >= max(_FEWEST_MISSED, 0.1 * len(scores)):
        evidence = f"Every score of {name} is above {threshold:g}, so every row counts as positive."
        doubt("all-positive", evidence, remedy)


def _check_placeholders(name: str, scores: Array) -> None:
    """Refuse probabilities among which a number such as −1 or 999 marks a row that failed."""
    outside = (scores < 0) | (scores > 1)
    marks = scores[outside]
    if (marks != marks.round()).any() or len(codes := np.unique(marks)) > 2:
        return
    if len(np.unique(scores[~outside])) >= 20:
        doubt(
            "placeholder-scores",
            f"The scores of {name} are probabilities, except for a whole number on "
            f"{len(marks):,} rows, which may mark a failure.",
            f"Replace {codes[0]:g} by a score that gives the answer such rows get in use.",
        )


def _auc(positives: Array, negatives: Array) -> tuple[float, float]:
    """The AUC, and its standard deviation if the scores owe nothing to the labels.

    Ties only make that deviation smaller (Mann and Whitney's test).
    """
    positives, negatives = (x[:: 1 + len(x) // _MOST_RANKED] for x in (positives, negatives))
    m, n = len(positives), len(negatives)
    if not m or not n:
        return 0.5, math.inf
    ordered = np.sort(negatives)
    below = np.searchsorted(ordered, positives) + np.searchsorted(ordered, positives, "right")
    return float(below.mean()) / (2 * n), math.sqrt((m + n + 1) / (12 * m * n))


def check_logits(name: str, scores: Array, is_positive: NDArray[np.bool_]) -> None:
    """Refuse to cut at 0 an output that behaves like a least-squares fit to 0 and 1.

    Such a fit dips below 0, but not for the average negative row, and it predicts the labels
    better as it stands than through a sigmoid.
    """
    scores, negatives = scores.astype(np.float64), scores[~is_positive].astype(np.float64)
    typical = negatives.mean() if len(negatives) else scores.min()
    noise = 2 * negatives.std() / math.sqrt(len(negatives)) if len(negatives) else 0
    half_is_worse = ((scores > 0.5) != is_positive).sum() > ((scores > 0) != is_positive).sum()
    if typical < -0.25 or (typical + noise < 0 and half_is_worse):
        return
    as_logit = np.mean((is_positive - (1 + np.tanh(scores / 2)) / 2) ** 2)
    fits_shares = scores.mean() < 1.1 and np.mean((is_positive - scores.clip(0, 1)) ** 2) < as_logit
    # A score on a larger scale, such as percent, predicts worse than a constant does.
    sure = typical > 8 or (typical > 1 and len(negatives) >= _FEWEST_MISSED)
    if fits_shares or (sure and is_positive.var() < as_logit):
        doubt(
            "one-output",
            f"{name} gives one number for each row, and these numbers do not behave like logits.",
            f"Say above which value it means the positive class: {argument('threshold', 0.5)} if "
            f"it was fitted to 0 and 1 by least squares, {argument('threshold', 0)} for a logit.",
        )


# Evidence that a model which must not have seen some rows has seen them.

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
        from scipy.stats import hypergeom  # Slow to import.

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

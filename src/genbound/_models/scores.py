"""Evidence that a single score is being read otherwise than its user means it."""

import math

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import argument
from genbound._base.notes import doubt
from genbound._data.labels import Array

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

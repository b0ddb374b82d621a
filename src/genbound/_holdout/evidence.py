"""Evidence in the outcomes that answers are misread, or that the rows are no fair sample.

Each kind would make a bound too good, so each is a refusal that the user may override.
"""

import re
from typing import Any

import numpy as np

from genbound._base.errors import argument
from genbound._base.notes import ask, doubt
from genbound._base.text import listing
from genbound._data.arrays import to_array
from genbound._data.groups import distinct, split
from genbound._data.labels import MAX_CLASSES
from genbound._data.sample import table_of
from genbound._holdout.columns import GAP
from genbound._holdout.gate import Gate
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.sources import HeldOut
from genbound.theory._means import rate_bound, weighted_bound

_FALSE_ALARM = 1e-4
_NEED_SHARES = ("error", "accuracy", "precision", "f1", "macro-f1")


def check_strays(rows: Outcomes, gate: Gate) -> None:
    """Refuse answers that may be a class under another name.

    Taken for errors, they would hide false positives, or make a rival look worse than it is.
    """
    named = [x.label for x in gate.metrics if x.label is not None]
    for own, labels in ((rows, named), (rows.rival, rows.classes)):
        if own is None or own.strays is None:
            continue
        _check_hidden_alarms(own, gate)
        present = [x for x in labels if x in own.classes or own is rows]
        if unused := [x for x in present if own.has(x).any() and not own.answered(x).any()]:
            doubt(
                "unknown-answers",
                f"Some answers of {own.name} are no class, and it never gives one of the classes.",
                f"It answers {listing(sorted(set(own.strays.tolist()) - {None}), 5)}, and never "
                f"answers {listing(unused)}. If that is another spelling, the bound would be too "
                "good. Spell the answers as the labels are spelt.",
            )


def _check_hidden_alarms(rows: Outcomes, gate: Gate) -> None:
    """An answer that is no class is no false positive, which is right only if it abstains."""
    assert rows.strays is not None
    for metric in gate.metrics:
        if metric.label is not None and metric.kind != "recall":
            word = re.compile(rf"(?<!\w){re.escape(metric.label)}(?![\w.])|^error", re.IGNORECASE)
            strays = sorted(set(rows.strays.tolist()) - {None})
            if alike := [x for x in strays if word.search(x.rstrip(".")) or GAP.fullmatch(x)]:
                doubt(
                    "unknown-answers",
                    f"Some answers of {rows.name} are no class, and may hide false positives.",
                    f"They are {listing(alike, 5)}. Spell the answers as the labels are spelt.",
                )


def check_one_scale(rows: Outcomes) -> None:
    """Refuse to share a threshold between probabilities and scores of another kind."""
    cut = [x for x in (rows, rows.rival) if x is not None and x.threshold == rows.threshold]
    inside = {x.scores.min() >= 0 and x.scores.max() <= 1 for x in cut if x.scores is not None}
    if rows.threshold is not None and len(inside) > 1:
        doubt(
            "threshold-scale",
            "One model's scores lie from 0 to 1 and the other's do not, but they share a "
            "threshold.",
            f"Give the second model's own with {argument('against_threshold')}.",
        )


def check_rival(rows: Outcomes) -> None:
    """Refuse a second model that seems to be misread, which would flatter the first."""
    if (rival := rows.rival) is None:
        return
    scored = [x for x in (rows, rival) if x.scores is not None and x.positive is not None]
    if len({x.classes[x.positive or 0] for x in scored}) > 1:
        ask(
            "The two models' scores are for different classes. Name one with "
            f"{argument('positive')}."
        )
    if rows.labelled is not None:
        return
    if not rival.classes:
        tops = sorted(float(np.abs(x.guesses).max()) for x in (rows, rival))
        if len(rows) >= 20 and 0 < tops[0] <= 1 and tops[1] >= 5:
            doubt(
                "weak-rival",
                "One model's values all lie within 1 of zero, and the other's reach 5 or more.",
                "Put both on one scale.",
            )
        return
    if not rival.answers_known:
        return
    if _is_renumbered(rival):
        doubt(
            "weak-rival",
            f"The second model, {rival.name}, would err far less with its classes in another "
            "order.",
            "Make its answers mean the same classes as the labels.",
        )
    sizes = np.bincount(rival.truth)
    wrong = rival.wrong
    least = rate_bound(int(wrong.sum()), len(rival), _FALSE_ALARM, "lower")
    guessing = rate_bound(len(rival) - int(sizes.max()), len(rival), _FALSE_ALARM, "upper")
    if least <= guessing:
        return
    # A model that is tuned to find a rare class errs often too, but not class by class.
    strata = [wrong[part] for part in split(rival.truth)]
    balanced = weighted_bound(strata, [1] * len(strata), _FALSE_ALARM, "lower")
    if balanced >= 0.7 * (1 - 1 / len(strata)) > 0:
        doubt(
            "weak-rival",
            f"The second model, {rival.name}, errs on {rival.wrong.mean():.0%} of the rows, "
            "clearly more than always guessing one class would.",
            "If it is misread, the comparison flatters the first model. It gets the first model's "
            f"preprocessing and classes, and its threshold unless you give "
            f"{argument('against_threshold')}.",
        )


def _is_renumbered(rows: Outcomes) -> bool:
    """Whether giving its answers other names, one for one, would halve a model's errors."""
    classes, answered = len(rows.classes), rows.guesses >= 0
    if not 30 + 10 * classes <= len(rows) or classes > 1000:
        return False
    pairs = rows.guesses[answered].astype(np.int64) * classes + rows.truth[answered]
    counts = np.bincount(pairs, minlength=classes**2).reshape(classes, classes)
    meant = counts.argmax(axis=1)[counts.any(axis=1)]
    errors, renamed = counts.sum() - counts.trace(), counts.sum() - counts.max(axis=1).sum()
    return bool(len(set(meant)) == len(meant) > 1 and errors > 2 * renamed + 10)


def check_class_shares(rows: Outcomes, held: HeldOut, train: Any, gate: Gate) -> None:
    """Refuse a test set that seems to have been balanced, since the training data is not."""
    asked = [x.name for x in gate.metrics if x.kind in _NEED_SHARES]
    if not asked or not rows.classes or rows.labelled is not None:
        return
    if (table := table_of(train, held.options, main=False)) is not None:
        cells = (
            table.labels(held.label) if held.label and table.find(held.label) is not None else None
        )
    else:
        pair = isinstance(train, tuple) and len(train) == 2 and train[1] is not None
        cells = to_array(train[1], "The training labels") if pair else None
    if cells is None or cells.ndim != 1 or (found := distinct(cells, MAX_CLASSES)) is None:
        return
    trained = dict(zip(found[0], np.bincount(found[1]).tolist(), strict=True))
    sizes = dict(zip(rows.classes, np.bincount(rows.truth).tolist(), strict=False))
    if max(sizes.values()) / len(rows) >= max(trained.values()) / len(cells):
        return
    each = _FALSE_ALARM / len(sizes)
    for label in sizes.keys() & trained.keys():
        here = rate_bound(sizes[label], len(rows), each, "lower")
        there = rate_bound(trained[label], len(cells), each, "upper")
        if here * (1 - there) > 3 * there * (1 - here):
            doubt(
                "resampled-classes",
                "The classes are far more balanced in the held-out data than in the training data, "
                f"which would misstate {asked[0]}.",
                f"Give the classes' true shares with {argument('shares')}.",
            )
            return

"""Checks on rows, for signs that they are not independent draws."""

import math

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import argument
from genbound._base.notes import Note
from genbound._data.examples import as_numbers
from genbound._data.labels import Array
from genbound._data.rows import take
from genbound._data.shaping import Preprocessing
from genbound._data.source import Sample
from genbound.theory._binomial import binomial_upper

Hashes = NDArray[np.uint64]

_SMALLEST_IMAGE = 64


def repeated_rows(hashes: Hashes, name: str) -> tuple[Note, ...]:
    """Warn of examples whose values equal those of an earlier one."""
    ordered = np.sort(hashes)
    repeats = int((ordered[1:] == ordered[:-1]).sum())
    if not repeats:
        return ()
    message = (
        f"{repeats:,} of the {len(hashes):,} rows of {name} repeat an earlier row. All were kept. "
        "Independent draws from a small domain do repeat, but copies make a bound too small."
    )
    return (Note("repeated-rows", message),)


def shared_rows(train: Hashes, held_out: Hashes, name: str) -> tuple[Note, ...]:
    """Warn of rows of the held-out data `name` that also stand in the training data."""
    shared = int(np.isin(held_out, train).sum())
    if not shared:
        return ()
    message = (
        f"{shared:,} of the {len(held_out):,} held-out rows of {name} also stand in the training "
        "data. All were kept. Unless they were drawn independently, the held-out error is too low."
    )
    return (Note("shared-rows", message),)


def unscaled_bytes(sample: Sample, preprocessing: Preprocessing) -> tuple[Note, ...]:
    """Warn when the first examples look like pixels from 0 to 255 that nothing scales down."""
    shape = sample.shape
    if preprocessing.scale != 1 or set(preprocessing.std) != {1}:
        return ()
    if len(shape) < 2 and math.prod(shape) < _SMALLEST_IMAGE:
        return ()
    values = as_numbers(sample, take(next(sample.chunks())[1], slice(64)), 0)
    if values.min() < 0 or not 127 < values.max() <= 255 or (values != values.round()).any():
        return ()
    message = (
        f"{sample.name} holds bytes from 0 to 255, and no scale was given, so the "
        f"preprocessing may be wrong. Most models expect {argument('scale', 1 / 255)} (1/255)."
    )
    return (Note("unscaled-bytes", message),)


# Tell rows that were copied from rows that repeat by chance, as in a small domain they do.
#
# These are checks for mistakes, and prove nothing: honest data fails one about once in 10,000
# times.


COPIED_ROWS, COPIED_FROM_TRAIN = "copied-rows", "copied-from-train"
_FALSE_ALARM = 1e-4
_CHANGES = 30


def copied_rows(hashes: Array, name: str) -> tuple[Note, ...]:
    """Warn where too many rows stand exactly j times, as after a join that doubled them.

    Let f(j) values occur j times. For independent draws from any distribution, the means obey
    f(j)² ≤ f(j − 1) f(j + 1) (j + 1)/j, nearly. Each count is allowed four standard deviations.
    """
    roots = np.sqrt(np.bincount(np.unique(hashes, return_counts=True)[1], minlength=3))
    times = np.arange(2, len(roots))
    allowed = np.sqrt((times + 1) / times) * (roots[1:-1] + 2) * (np.append(roots[3:], 0) + 2)
    if not len(beyond := times[np.maximum(roots[2:] - 2, 0) ** 2 > allowed]):
        return ()
    message = (
        f"{round(roots[beyond[0]] ** 2):,} rows of {name} each stand there {beyond[0]} times, "
        "which chance does not explain. Copies are not independent, and make a bound too small."
    )
    return (Note(COPIED_ROWS, message),)


def copied_from_train(train: Array, held_out: Array, name: str) -> tuple[Note, ...]:
    """Warn where more rows stand on both sides than a random split of all the rows would leave."""
    _, places, counts = np.unique(
        np.concatenate([held_out, train]), return_inverse=True, return_counts=True
    )
    held, share = (
        np.bincount(places[: len(held_out)], minlength=len(counts)),
        len(held_out) / len(places),
    )
    chances = 1 - share**counts - (1 - share) ** counts
    telling = (counts > 1) & (chances < 0.95)
    apart = int(np.count_nonzero(telling & ((held == 0) | (held == counts))))
    values = int(np.count_nonzero(telling))
    too_few_apart = values and (
        binomial_upper(apart, values, _FALSE_ALARM) < 1 - chances[telling].mean()
    )
    same_file = np.array_equal(train, held_out) and np.count_nonzero(np.diff(train)) >= _CHANGES
    if not too_few_apart and not same_file:
        return ()
    message = (
        f"{name} shares more rows with the training data than chance explains. They were copied, "
        "so they are not held out, and the bounds do not hold."
    )
    return (Note(COPIED_FROM_TRAIN, message),)

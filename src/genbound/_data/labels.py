"""Labels as text, so that 1, 1.0 and "1" are one label whatever the file's format."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._base.text import tidy
from genbound._data.rows import MAX_CLASSES

Array = NDArray[Any]
Place = Callable[[int], str]

_WHOLE = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,15}\.[0-9]*([eE][+-]?[0-9]{1,2})?")


def label_text(value: object) -> str:
    """A label's one spelling. A missing label is the empty string.

    >>> [label_text(value) for value in (1.0, "+1", "1.0", " cat ", "TRUE", float("nan"), "NA")]
    ['1', '1', '1', 'cat', 'True', '', 'NA']
    """
    if value is None:
        return ""
    if isinstance(value, float | np.floating):
        if not np.isfinite(value):
            return ""
        return str(int(value)) if value == int(value) else str(value)
    text = tidy(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))
    number = text.replace("−", "-")
    if _WHOLE.fullmatch(number):
        return str(int(number))
    if _DECIMAL.fullmatch(number) and float(number).is_integer():
        return str(int(float(number)))
    return text.capitalize() if text.lower() in ("true", "false") else text


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Distinct labels, sorted: whole numbers by value, then the others as text."""
    return tuple(
        sorted(set(labels), key=lambda s: (0, int(s), "") if _WHOLE.fullmatch(s) else (1, 0, s))
    )


def flat_labels(y: Array, name: str, place: Place) -> Array:
    """One label per row, from a vector, a single column or one-hot rows."""
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf":
        one_hot = ((y == 1).sum(axis=1) == 1) & ((y != 0).sum(axis=1) == 1)
        if not one_hot.all():
            raise InputError(
                f"{name}: the labels have {y.shape[1]} columns, but {place(int(one_hot.argmin()))} "
                "is not one-hot. Each example needs exactly one class."
            )
        return np.asarray(y.argmax(axis=1))
    if y.ndim == 0 or y.size != len(y) or y.dtype.kind not in "biufUSOT":
        raise InputError(
            f"{name}: the labels are {y.dtype} of shape {y.shape}. Give one whole number or "
            "string per example, or one-hot rows."
        )
    return y.reshape(-1)


def encode(y: Array, name: str, place: Place) -> tuple[list[str], Array]:
    """The labels that occur in `y`, and each row's position in that list."""
    if y.dtype.kind in "OT":
        seen: dict[str, int] = {}
        spelt = (value if isinstance(value, str) else label_text(value) for value in y)
        codes = np.array([seen.setdefault(text, len(seen)) for text in spelt], dtype=np.intp)
        values: Any = list(seen)
    else:
        values, codes = np.unique(y, return_inverse=True)
    if len(values) > MAX_CLASSES:
        raise InputError(
            f"{name} has {len(values):,} different labels; the limit is {MAX_CLASSES:,}. "
            "genbound bounds classifiers: are these measurements or identifiers?"
        )
    texts = [label_text(value) for value in values]
    if "" in texts:
        missing = np.array([not text for text in texts])[codes]
        raise InputError(
            f"{name}, {place(int(missing.argmax()))}: the label is missing or not finite. "
            "Fill it in or remove the row."
        )
    return texts, codes

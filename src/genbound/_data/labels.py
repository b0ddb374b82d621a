"""Single cells: a label as text, so that 1, 1.0 and "1" are one label, and a number in text."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._base.notes import doubt
from genbound._base.text import listing, tidy
from genbound._data.rows import MAX_CLASSES

Array = NDArray[Any]
Place = Callable[[int], str]

_WHOLE = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,15}\.[0-9]*([eE][+-]?[0-9]{1,2})?")
# A terminal's colour codes, invisible characters, and what stands between words.
_IGNORED = re.compile(r"\x1b\[[0-9;]*m|[\s\0_\u200b\ufeff]+|(?<=[^\W\d])-(?=[^\W\d])")
_TRUTHS = {"true": "1", "false": "0"}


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


def check_spellings(values: Iterable[str], what: str) -> None:
    """Refuse labels, subgroups or groups that are probably one value spelt in two ways."""
    spellings: dict[str, list[str]] = {}
    for value in dict.fromkeys(values):
        key = _IGNORED.sub("", normalize("NFKC", value).casefold()).strip("'\"")
        key = _TRUTHS.get(key, key.removesuffix(".") or key)
        spellings.setdefault(key, []).append(value)
    # Single letters, and ids of random letters, differ in case on purpose.
    alike = [same for same in spellings.values() if len(same) > 1]
    letters = sum(len(same[0]) == 1 for same in alike)
    if alike and not (letters == len(alike) > 5 or len(alike) < len(spellings) / 10_000):
        doubt(
            "similar-labels",
            f"Some values of {what} differ only in spelling, and are counted as different.",
            f"For example, there are {listing(alike[0])}. Spell each value in one way.",
        )


GROUP_MARKS = " \u00a0\u202f\u2009'’"


def _pattern(decimal: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}{GROUP_MARKS}]\d{{3}})+|\d+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"^(?i:[+−-]?{digits}(?:e[+−-]?\d+)?|[+−-]?inf|true|false)$"


NUMBER_FORMS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@lru_cache(maxsize=2**12)
def is_number(cell: str) -> bool:
    """Whether a cell is a finite number with either decimal mark, or a truth value."""
    cell = cell.strip()
    return cell.lower() != "inf" and any(re.match(form, cell) for form in NUMBER_FORMS.values())


def number_values(cell: str) -> set[float]:
    """The numbers that one cell may stand for, by each decimal mark that fits it.

    >>> [sorted(number_values(cell)) for cell in ("−1.234,5", "1,234", "1,2,3")]
    [[-1234.5], [1.234, 1234.0], []]
    """
    cell = cell.strip()
    if not re.search("[0-9]", cell):
        return set()
    marks = [mark for mark, form in NUMBER_FORMS.items() if re.match(form, cell, re.ASCII)]
    ungrouped = (re.sub(f"[{'.,'.replace(mark, '')}{GROUP_MARKS}]", "", cell) for mark in marks)
    return {float(text.replace(",", ".").replace("−", "-")) for text in ungrouped}


def cell_number(cell: Any) -> float | None:
    """The number in a cell as programs write it, or in a percentage. Otherwise `None`.

    >>> [cell_number(cell) for cell in ("2.5", "37%", "12,5 %", "1,234", "x")]
    [2.5, 0.37, 0.125, None, None]
    """
    if isinstance(cell, str) and cell.rstrip().endswith("%"):
        values = number_values(cell.rstrip()[:-1])
        return min(values) / 100 if values else None
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None

"""Numbers as people and spreadsheets write them."""

import re
from functools import lru_cache

_GROUP = " \u00a0\u202f\u2009'’"
_TRUTH = {"true": 1.0, "false": 0.0}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}{_GROUP}]\d{{3}})+|\d*)"
    return re.compile(rf"(?=.*\d)([+-]?{whole})(?:[{decimal}](\d*))?([eE][+-]?\d+)?")


_NUMBERS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@lru_cache(maxsize=2**16)
def number(decimal: str, cell: str) -> float:
    """A cell's value, where `decimal` is the decimal mark and the other mark groups thousands.

    >>> number(",", "1.234,5"), number(".", "−1,234.5"), number(".", "True")
    (1234.5, -1234.5, 1.0)
    """
    text = cell.strip().replace("−", "-")
    if match := _NUMBERS[decimal].fullmatch(text):
        whole, fraction, exponent = match.groups("")
        return float(f"{re.sub(f'[.,{_GROUP}]', '', whole)}.{fraction}{exponent}")
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    raise ValueError(cell)


@lru_cache(maxsize=2**12)
def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    text = cell.strip().replace("−", "-")
    return text.lower() in _TRUTH or any(form.fullmatch(text) for form in _NUMBERS.values())


def is_missing(cell: str) -> bool:
    """Whether a cell among the features says that there is no value."""
    return cell.strip().lower() in _MISSING


def is_text(cell: str) -> bool:
    """Whether a cell is neither a number nor missing."""
    return not is_number(cell) and not is_missing(cell)

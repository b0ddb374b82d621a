"""Numbers as text. Each function names its direction, so a printed claim stays true."""

import math
import re
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal

MISSING = "-"
EXPONENT = re.compile(r"(\d)e(-?\d+)")
"""Finds the exponent in a number written here, for views that can raise it."""
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _rounded(value: float, digits: int, rounding: str) -> Decimal:
    # The shortest decimal that reads back as the float: 0.05 must not round up to 0.0501.
    return Context(digits, rounding).create_decimal(repr(float(value)))


def _text(number: Decimal, shift: int = 0) -> str:
    """`number` times 10 to the `shift`, with an exponent where it is far from 1."""
    if not number.is_finite():
        return MISSING
    exponent = number.adjusted() + shift
    if number == 0:
        return "0"
    if -4 <= exponent < 6:
        return f"{number.scaleb(shift).normalize():,f}"
    return f"{number.scaleb(-number.adjusted()).normalize():f}e{exponent}"


def _number(value: float | None, digits: int, rounding: str) -> str:
    return MISSING if value is None else _text(_rounded(value, digits, rounding))


def _power(log10: float | None, digits: int, rounding: str) -> str:
    if log10 is None or not math.isfinite(log10):
        return MISSING
    whole = math.floor(log10)
    return _text(_rounded(10 ** (log10 - whole), digits, rounding), whole)


def upper(value: float | None, digits: int = 4) -> str:
    """An upper bound."""
    return _number(value, digits, ROUND_CEILING)


def lower(value: float | None, digits: int = 4) -> str:
    """A lower bound."""
    return _number(value, digits, ROUND_FLOOR)


def nearest(value: float | None, digits: int = 4) -> str:
    """A number that bounds nothing. A whole number keeps all its digits."""
    if value is not None and abs(value) < 1e9 and value == int(value):
        return f"{int(value):,}"
    return _number(value, digits, ROUND_HALF_EVEN)


def term(name: str, value: float | None) -> str:
    """One of the numbers in a bound. Its name says if it is an upper bound itself."""
    return upper(value) if name.endswith(("_upper", "_bound")) else nearest(value)


def upper_power(log10: float | None, digits: int = 3) -> str:
    """An upper bound given as its logarithm.

    >>> upper_power(3.0433), upper_power(400.5), upper_power(None)
    ('1,110', '3.17e400', '-')
    """
    return _power(log10, digits, ROUND_CEILING)


def nearest_power(log10: float | None, digits: int = 3) -> str:
    """A number that bounds nothing, given as its logarithm."""
    return _power(log10, digits, ROUND_HALF_EVEN)


def upper_percent(share: float) -> str:
    """An upper bound on an error.

    >>> upper_percent(0.02341), upper_percent(0.05)
    ('2.35 %', '5 %')
    """
    return f"{_text(_rounded(share, 3, ROUND_CEILING), 2)} %"


def lower_percent(share: float) -> str:
    """A lower bound on a share, such as a recall."""
    return f"{_text(_rounded(share, 3, ROUND_FLOOR), 2)} %"


def percent(share: float | None) -> str:
    """A measured error."""
    return MISSING if share is None else f"{_text(_rounded(share, 3, ROUND_HALF_EVEN), 2)} %"


def confidence(delta: float) -> str:
    """1 − δ, rounded down.

    >>> confidence(0.05), confidence(0.05 / 3), confidence(1e-7)
    ('95 %', '98.33 %', '99.99999 %')
    """
    chance = _rounded(max(delta, 1e-15), 3, ROUND_CEILING)
    return f"{((1 - chance) * 100).normalize():f} %"


def power_of_ten(exponent: int) -> str:
    """10 with a raised exponent."""
    return f"10{str(exponent).translate(_RAISED)}"


def raised(number: str) -> str:
    """A number written here, with its exponent raised.

    >>> raised("3.17e-12")
    '3.17×10⁻¹²'
    """
    return EXPONENT.sub(lambda found: f"{found[1]}×{power_of_ten(int(found[2]))}", number)


def counted(count: int, noun: str) -> str:
    """A count and its noun."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def rate(errors: int, n: int) -> str:
    """A measured error, from its counts."""
    return percent(errors / n if n else None)


def count_power(log10: float | None) -> str:
    """A whole number that suffices, given as its logarithm.

    >>> count_power(math.log10(15)), count_power(13.6)
    ('15', '4e13')
    """
    if log10 is not None and log10 < 6:
        return f"{math.ceil(10**log10 - 1e-6):,}"
    return upper_power(log10, 2)


def left_out(count: int, noun: str) -> list[str]:
    """A remark on the rows for which there was no room, if there are any."""
    return [f"The JSON has {counted(count, f'more {noun}')}."] if count > 0 else []

"""The one error that users meet, how its messages name an argument, and checks of arguments."""

import difflib
import math
import numbers
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


def argument(name: str, value: object = None) -> str:
    """An argument as its user types it: a keyword in Python, and a flag on the command line.

    Examples:
        >>> argument("input_shape"), argument("label", "income"), argument("trust", True)
        ('input_shape=', "label='income'", 'trust=True')
        >>> with command_line():
        ...     argument("input_shape"), argument("label", "income"), argument("trust", True)
        ('--input-shape', '--label income', '--trust')
    """
    if not _ON_COMMAND_LINE.get():
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = "--" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


@contextmanager
def command_line() -> Iterator[None]:
    """Inside the block, messages name flags."""
    token = _ON_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _ON_COMMAND_LINE.reset(token)


def on_command_line() -> bool:
    """Whether the user typed a command, and so should be shown commands and not Python."""
    return _ON_COMMAND_LINE.get()


def check_choice(what: str, value: str, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`; otherwise name one that is spelt nearly alike."""
    if value in choices:
        return value
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(value).casefold(), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    raise InputError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def summary(error: BaseException) -> str:
    """The first line of another library's error, short enough to quote in a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. torch and onnxruntime have errors of their own for that."""
    signs = ("can't allocate memory", "out of memory", "bad_alloc", "Failed to allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def trying(failures: list[Exception]) -> Iterator[None]:
    """One of several ways to call a model. A failure is kept, unless memory ran out."""
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise
        failures.append(error)


@contextmanager
def reraise(context: str) -> Iterator[None]:
    """Turn a failure of a parser, or of the user's own code, into an `InputError`.

    Put only that foreign call in the block: a fault of genbound's must not pass for bad input.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise
        raise InputError(f"{context}: {summary(error)}.") from error


def check_count(what: str, value: int, least: int = 0, most: int = 10**30) -> int:
    """Return `value` as an int if it is a whole number from `least` to `most`."""
    wanted = f"be a whole number from {least} to {most:,}"
    return int(_checked(what, value, wanted, lambda x: least <= x <= most, numbers.Integral))


def check_delta(delta: float) -> float:
    """Return δ as a float if it lies strictly between 0 and 1."""
    return float(_checked("delta", delta, "lie strictly between 0 and 1", lambda x: 0 < x < 1))


def check_share(what: str, value: float) -> float:
    """Return `value` as a float if it lies in [0, 1]."""
    return float(_checked(what, value, "lie between 0 and 1", lambda x: 0 <= x <= 1))


def check_nonnegative(what: str, value: float) -> float:
    """Return `value` as a float if it is at least 0. Infinity passes, NaN does not."""
    return float(_checked(what, value, "be at least 0", lambda x: x >= 0))


def check_positive(what: str, value: float, or_zero: bool = False) -> float:
    """Return `value` as a float if it is finite and above 0, or is 0 where that is allowed."""
    wanted = f"be {'zero or ' if or_zero else ''}a positive number (finite and above 0)"
    return float(_checked(what, value, wanted, lambda x: 0 < x < math.inf or (or_zero and x == 0)))


def _checked(
    what: str, value: Any, wanted: str, fits: Callable[[Any], bool], kind: type = numbers.Real
) -> Any:
    # A tensor or array that has no axes counts as the number in it.
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, kind) or not fits(number):
        raise InputError(f"{what} must {wanted}, not {number!r}.")
    return number

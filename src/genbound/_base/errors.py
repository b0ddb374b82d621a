"""The one error that users meet, how its messages name an argument, and checks of arguments."""

import difflib
import math
import numbers
import shlex
from collections.abc import Collection, Iterator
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


def check_delta(delta: float) -> float:
    """Return δ as a float if it lies strictly between 0 and 1."""
    delta = _scalar(delta)
    if not _is(delta, numbers.Real) or not 0 < delta < 1:
        raise InputError(f"delta must lie strictly between 0 and 1, not {delta!r}.")
    return float(delta)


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


_LARGEST_COUNT = 10**30


def check_count(what: str, value: int, least: int = 0, most: int = _LARGEST_COUNT) -> int:
    """Return `value` as an int if it is a whole number from `least` to `most`."""
    value = _scalar(value)
    if not _is(value, numbers.Integral) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_share(what: str, value: float) -> float:
    """Return `value` as a float if it lies in [0, 1]."""
    value = _scalar(value)
    if not _is(value, numbers.Real) or not 0 <= value <= 1:
        raise InputError(f"{what} must lie between 0 and 1, not {value!r}.")
    return float(value)


def check_nonnegative(what: str, value: float) -> float:
    """Return `value` as a float if it is at least 0. Infinity passes, NaN does not."""
    value = _scalar(value)
    if not _is(value, numbers.Real) or not value >= 0:
        raise InputError(f"{what} must be at least 0, not {value!r}.")
    return float(value)


def check_positive(what: str, value: float, or_zero: bool = False) -> float:
    """Return `value` as a float if it is finite and above 0, or is 0 where that is allowed."""
    value = _scalar(value)
    if not _is(value, numbers.Real) or not (0 < value < math.inf or (or_zero and value == 0)):
        wanted = "zero or a positive number" if or_zero else "a positive number"
        raise InputError(f"{what} must be {wanted} (finite and above 0), not {value!r}.")
    return float(value)


def _scalar(value: Any) -> Any:
    """A tensor or array that has no axes counts as the number in it."""
    return value.item() if getattr(value, "shape", None) == () else value


def _is(value: object, kind: type) -> bool:
    """As `isinstance`. Type checkers know no comparisons of the abstract numbers it narrows to."""
    return isinstance(value, kind)

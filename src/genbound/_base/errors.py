"""The one error that users meet, and the checks that every entry point shares."""

import difflib
import numbers
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


def check_delta(delta: float) -> float:
    """Return δ as a float if it lies strictly between 0 and 1."""
    if not isinstance(delta, numbers.Real) or not 0 < delta < 1:
        raise InputError(f"delta must lie strictly between 0 and 1, not {delta!r}.")
    return float(delta)


def check_choice(what: str, value: str, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`; otherwise name the nearest one."""
    if value in choices:
        return value
    nearest = difflib.get_close_matches(str(value), choices, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def summary(error: BaseException) -> str:
    """The first line of another library's error, short enough to quote in a message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


@contextmanager
def blame(context: str) -> Iterator[None]:
    """Turn a failure of a parser, or of the user's own code, into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{context}: {summary(error)}.") from error

"""The sentences that every guarantee opens with."""

from genbound._views import numbers


def promise(value: float, delta: float, *, vacuous: bool = False) -> str:
    """The first sentence."""
    error = numbers.upper_percent(value)
    if vacuous:
        return f"Nothing here beats guessing: the best bound on the error is {error}."
    return f"With {numbers.confidence(delta)} confidence the error is at most {error}."


def against_baseline(baseline: float, value: float | None = None) -> str:
    """The error of the simplest classifier, and whether the bound `value` fails to beat it."""
    ending = ": the bound is no better." if value is not None and value >= baseline else "."
    return f"Always guessing the commonest class errs {numbers.percent(baseline)}{ending}"

"""`genbound.plan`. Why the search is right: docs/theory/holdout.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from scipy.special import betainc, betaincc

from genbound._base.errors import InputError, argument, check_count, check_delta, check_share
from genbound._base.version import __version__
from genbound._holdout.bounds import MOST_TRIES
from genbound._results import numbers
from genbound._results.page import Page, Section, Table
from genbound._results.result import Result
from genbound.theory._kl import binary_kl

_MOST_SAMPLES = 10**12
_LEAST_GAP = 1e-3


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Result):
    """How many held-out examples it takes to prove an error rate. It is a forecast, not a bound."""

    kind: ClassVar[str] = "plan"
    format: ClassVar[int] = 1

    genbound_version: str
    samples: int
    """The least size from which every larger one passes with a chance of at least `power`."""
    errors: int
    """The most errors that pass at that size."""
    expect: float
    require: float
    power: float
    delta: float
    tries: int

    def _page(self) -> Page:
        return plan_page(self)


def plan(
    *, expect: float, require: float, power: float = 0.9, delta: float = 0.05, tries: int = 1
) -> Plan:
    """How many held-out examples it takes to prove an error of at most `require`.

    The chance of passing is not monotone in the number of examples. `samples` is the least number
    from which every larger one passes with a chance of at least `power`.

    Args:
        expect: The error that you believe the model has. For a recall of 0.9, give 0.1.
        require: The error that must be proved.
        power: The wanted chance of proving it, if `expect` is right.
        delta: The chance that the bound may fail.
        tries: How many models will be tried on the same examples.

    Examples:
        >>> plan(expect=0.01, require=0.02, power=0.9).samples
        1390
    """
    expect = check_share(argument("expect"), expect)
    require = check_share(argument("require"), require)
    power, delta = check_share(argument("power"), power), check_delta(delta)
    tries = check_count(argument("tries"), tries, 1, MOST_TRIES)
    if not 0 < power < 1 or require == 1:
        raise InputError(
            f"{argument('power')} and {argument('require')} must lie strictly between 0 and 1."
        )
    if expect >= require:
        raise InputError(
            f"No number of examples is likely to prove an error of at most {require:g} for a model "
            f"that errs {expect:g}. Both are error rates: for a recall, give 1 less the recall."
        )
    level = delta / tries

    def passes(errors: int, n: int) -> bool:
        return errors < n and bool(betaincc(errors + 1, n - errors, require) <= level)

    def likely(errors: int, n: int) -> bool:
        return errors >= n or bool(betainc(errors + 1, n - errors, expect) <= 1 - power)

    enough = _surely_enough(expect, require, math.log(tries) - math.log(delta), -math.log1p(-power))
    samples, errors = _descend(enough, passes, likely)
    while passes(errors + 1, samples):
        errors += 1
    return Plan(
        genbound_version=__version__,
        samples=samples,
        errors=errors,
        expect=expect,
        require=require,
        power=power,
        delta=delta,
        tries=tries,
    )


def _surely_enough(expect: float, require: float, failing: float, missing: float) -> int:
    """A size from which Chernoff's bound gives the power. The last two are in nats."""
    middle = (expect + require) / 2
    rates = binary_kl(middle, require) / failing, binary_kl(middle, expect) / missing
    if require - expect < _LEAST_GAP * require * (1 - require) or min(rates) < 1 / _MOST_SAMPLES:
        raise InputError(
            f"{argument('expect')} is too near {argument('require')} to plan for: it would take "
            "millions of examples or more."
        )
    return math.ceil(1 / min(rates)) + 1


def _descend(
    enough: int, passes: Callable[[int, int], bool], likely: Callable[[int, int], bool]
) -> tuple[int, int]:
    """Lower a size from which all have the power, until the one before it has not.

    It comes with a number of errors that passes at that size.
    """
    errors, passing = enough, 0
    while enough > 1:
        errors = _least(lambda k: likely(k, enough - 1), errors)  # noqa: B023
        if not passes(errors, enough - 1):
            break
        enough, passing = _least(lambda n: passes(errors, n), enough - 1), errors  # noqa: B023
    return enough, passing


def _least(holds: Callable[[int], bool], high: int) -> int:
    """The least whole number for which a rising condition holds, given that it holds at `high`."""
    step = 1
    while high - step >= 0 and holds(high - step):
        high, step = high - step, 2 * step
    while step := step // 2:
        if high - step >= 0 and holds(high - step):
            high -= step
    return high


def plan_page(record: Plan) -> Page:
    """The size of a held-out sample that is likely to pass."""
    require, expect = (f"{100 * rate:.6g} %" for rate in (record.require, record.expect))
    examples = numbers.counted(record.samples, "example")
    tries = f", for the best of {record.tries:,} models" if record.tries > 1 else ""
    row = (expect, require, f"{record.samples:,}", f"{record.errors:,}")
    table = Table(("Expected", "Required", "Examples", "Errors allowed"), "rrrr", [row])
    return Page(
        title="Plan for a held-out sample",
        headline=f"Hold out {examples} to prove an error of at most {require}.",
        tone="neutral",
        summary=[
            f"If the model errs {expect}, that many or more will prove it with "
            f"{numbers.confidence(record.delta)} confidence{tries}, at least "
            f"{100 * record.power:.6g} % of the time. With exactly that many, it may make "
            f"{numbers.counted(record.errors, 'error')}.",
            "Fix the number before you count errors: adding examples until it passes voids the "
            "bound.",
        ],
        sections=[Section(title="The plan", table=table)],
    )

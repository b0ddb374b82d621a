"""Intervals, the allowance for float64 rounding, and the scaling that rules out overflow."""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from genbound._base.errors import InputError


class Interval(NamedTuple):
    """`lower ≤ norm ≤ upper`, in exact arithmetic on the stored weights."""

    lower: float
    upper: float


def slack(terms: int) -> float:
    """Exceeds the relative error of a real or complex inner product of this many terms.

    It is 8 (terms + 8) unit roundoffs, so a few scalar operations around it are covered too.
    """
    return (terms + 8) * 2.0**-50


def largest_entry(weight: Tensor) -> float:
    """The largest modulus in a weight, which must be finite."""
    if weight.numel() == 0:
        return 0.0
    least, most = (float(end) for end in weight.detach().aminmax())
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError("The weight holds NaN or an infinity. Check whether training diverged.")
    return max(-least, most)


def normalized(weight: Tensor, largest: float) -> tuple[Tensor, int]:
    """A float64 copy of `weight / 2^exponent` whose `largest` entry falls in [1/2, 1)."""
    exponent = math.frexp(largest)[1]
    copy = weight.detach().to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    if abs(exponent) < 1000:
        return copy.mul_(2.0**-exponent), exponent
    half = exponent // 2  # 2^-exponent itself may be no float.
    return copy.mul_(2.0**-half).mul_(2.0 ** (half - exponent)), exponent


def times_power_of_two(value: float, exponent: int) -> float:
    """`value · 2^exponent` for a value that is not negative; infinity if that overflows."""
    overflows = math.frexp(value)[1] + exponent > sys.float_info.max_exp
    return math.inf if overflows and value else math.ldexp(value, exponent)


def rescaled(lower: float, upper: float, exponent: int) -> Interval:
    """The interval times 2^exponent, rounded outward."""
    return Interval(
        math.nextafter(times_power_of_two(lower, exponent), 0),
        math.nextafter(times_power_of_two(upper, exponent), math.inf),
    )

"""What is known about an operator norm."""

from typing import NamedTuple


class Interval(NamedTuple):
    """`lower ≤ norm ≤ upper`, in exact arithmetic on the stored weights."""

    lower: float
    upper: float

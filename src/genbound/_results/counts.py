"""The results of `genbound vc` and `genbound holdout`."""

from dataclasses import dataclass

from genbound._records.counts import HoldoutRecord, VcRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Capacity(VcRecord, Result):
    """The capacity of a dense ReLU network of given widths."""


@dataclass(frozen=True, kw_only=True)
class Holdout(HoldoutRecord, Result):
    """The bound from a count of held-out errors."""

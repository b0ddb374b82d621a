"""The result of `measures`."""

from dataclasses import dataclass

from genbound._records.measures import MeasuresRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Measures(MeasuresRecord, Result):
    """Complexity measures of one network. They compare networks, and none is a bound."""

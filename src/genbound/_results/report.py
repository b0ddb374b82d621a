"""The result of `analyze`."""

from dataclasses import dataclass

from genbound._records.analysis import AnalysisRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Report(AnalysisRecord, Result):
    """Every bound that applies to one model and its data. Print it, or `save` it."""

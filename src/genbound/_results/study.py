"""The result of `study`."""

from dataclasses import dataclass

from genbound._records.study import StudyRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Study(StudyRecord, Result):
    """Many networks, and how well each measure ranks their generalization gaps."""

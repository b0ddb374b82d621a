"""The result of `operator_norms`."""

from dataclasses import dataclass

from genbound._records.analysis import NormsRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Norms(NormsRecord, Result):
    """The operator norms of a network's layers, and its Lipschitz bound."""

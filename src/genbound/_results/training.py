"""The result of `train`."""

from dataclasses import dataclass

from genbound._records.training import TrainingRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Training(TrainingRecord, Result):
    """A training run. Pass its `model` and `init` to `analyze` for bounds."""

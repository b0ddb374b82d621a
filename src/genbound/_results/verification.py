"""The result of `verify`."""

from dataclasses import dataclass

from genbound._records.verification import VerificationRecord
from genbound._results.base import Result


@dataclass(frozen=True, kw_only=True)
class Verification(VerificationRecord, Result):
    """What `verify` found. It is true only if the certificate was recomputed and holds."""

"""What `verify` answers."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from genbound._base.notes import Note
from genbound._base.version import __version__
from genbound._results import numbers
from genbound._results.page import Page, Section
from genbound._results.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Result):
    """What `verify` found. It is true only if a certificate or record was recomputed and holds."""

    kind: ClassVar[str] = "verification"
    format: ClassVar[int] = 1

    genbound_version: str = __version__
    of: Literal["certificate", "record"] = "certificate"
    status: Literal["verified", "failed", "incomplete"]
    reason: str | None = None
    """Why it failed, or why the value could not be recomputed."""
    value: float | None = None
    """The recomputed bound."""
    metric: str = "error"
    """What `value` bounds. In a record, that is its first metric."""
    delta: float | None = None
    claim: str | None = None
    """A record's first sentence, as recomputed. A record of a missed rule verifies too."""
    checked: tuple[str, ...] = ()
    unchecked: tuple[Note, ...] = ()

    def __bool__(self) -> bool:
        return self.status == "verified"

    def _page(self) -> Page:
        return verification_page(self)


def verification_page(record: Verification) -> Page:
    """The outcome, then what was recomputed and what was taken on trust."""
    if record and record.claim is not None:
        headline = f"Verified: the record is accurate. {record.claim}"
    elif record and record.value is not None and record.delta is not None:
        headline = (
            f"Verified: with {numbers.confidence(record.delta)} confidence the error is at most "
            f"{numbers.upper_percent(record.value)}."
        )
    elif record.status == "incomplete":
        headline = f"The {record.of} could not be recomputed."
    else:
        headline = "Verification failed."
    sections = [
        Section(title="Recomputed", items=record.checked),
        Section(title="Taken on trust", items=[note.message for note in record.unchecked]),
    ]
    return Page(
        title=f"Verification of a {record.of}",
        headline=headline,
        tone="proved" if record else "weak",
        summary=[record.reason] if record.reason else [],
        screen=sections,
        sections=sections,
    )

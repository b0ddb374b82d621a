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
    summary: tuple[str, ...] = ()
    """Which model and rows a record is about, and how its bounds are to be read."""
    checked: tuple[str, ...] = ()
    unchecked: tuple[Note, ...] = ()
    """The assumptions, in today's wording. No computation can check them."""
    claims: tuple[str, ...] = ()
    """Each bound and rule that was recomputed."""
    warnings: tuple[Note, ...] = ()
    assumed: tuple[Note, ...] = ()
    """The refusals that the result's maker overrode with `assume`."""
    evidence: tuple[Note, ...] = ()
    """Evidence against an assumption that the maker did not override. It meets no requirement."""
    passed: bool | None = None
    """Whether the record or certificate met its own rules, if it has any."""
    missed: tuple[str, ...] = ()
    """Why `require` was not met, if it was not."""

    def __bool__(self) -> bool:
        return self.status == "verified" and not self.missed

    def _page(self) -> Page:
        """The outcome, then what was recomputed and what was taken on trust."""
        verified = self.status == "verified"
        if verified and self.claim is not None:
            headline = f"Verified: the {self.of} is accurate. {self.claim}"
            if self.passed is False:
                headline = f"The {self.of} is accurate, and shows that the model did not pass."
                headline += f" {self.claim}"
        elif verified and self.value is not None and self.delta is not None:
            headline = (
                f"Verified: with {numbers.confidence(self.delta)} confidence the error is at most "
                f"{numbers.upper_percent(self.value)}."
            )
        elif self.status == "incomplete":
            headline = f"The {self.of} could not be recomputed."
        else:
            headline = "Verification failed."
        if verified and self.evidence:
            headline = (
                f"The {self.of}'s numbers are accurate, but do not rely on them: the data "
                "contradicts what they assume."
            )
        evidence = [f"{note.message} ({note.code})" for note in self.evidence]
        parts = {"Evidence": evidence, "Claims checked": self.claims, "Recomputed": self.checked}
        return Page(
            title=f"Verification of a {self.of}",
            headline=headline,
            tone="proved" if self and not self.evidence and self.passed is not False else "weak",
            summary=[self.reason] if self.reason else [*self.missed, *self.summary],
            assumed=self.assumed,
            warnings=[note.message for note in self.warnings],
            sections=[
                Section(title=x, items=items, shown="everywhere") for x, items in parts.items()
            ],
            assumptions=self.unchecked,
        )

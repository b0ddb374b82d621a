"""The result of `train`, and its page."""

import shlex
from dataclasses import dataclass
from typing import ClassVar

from genbound._base.notes import Note
from genbound._results import numbers
from genbound._results.page import Page, Section, Table
from genbound._results.result import Counts, Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Training(Result):
    """One training run. Its errors are measured, and none is a bound."""

    kind: ClassVar[str] = "training"
    format: ClassVar[int] = 1

    genbound_version: str
    model: str
    """The path of the ONNX model, as it was given."""
    init: str
    """The path of its initialisation."""
    label: str | None = None
    """The column that was predicted, if the data is a table."""
    settings: dict[str, bool | int | float | str | None]
    classes: tuple[str, ...]
    parameters: int
    nonzero_parameters: int
    losses: tuple[float, ...]
    """Each epoch's mean loss, with its penalty."""
    train: Counts
    test: Counts | None
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""

    def _page(self) -> Page:
        """The measured errors, the files written, and the command that gives bounds."""
        samples = {"training": self.train, "test": self.test}
        errors = [
            f"{numbers.rate(counts.errors, counts.n)} of {counts.n:,} {name} examples"
            for name, counts in samples.items()
            if counts
        ]
        command = f"genbound analyze {shlex.quote(self.model)} --init {shlex.quote(self.init)}"
        next_step = f"For bounds: {command} --train DATA"
        if radius := self.settings.get("radius"):
            next_step = (
                f"For a bound under attack: genbound holdout TEST_DATA --model "
                f"{shlex.quote(self.model)} --metric 'robust-error[{radius:g}]'"
            )
        settings = [
            (name, str(value)) for name, value in self.settings.items() if value is not None
        ]
        return Page(
            title=f"Training of {self.model}",
            headline=f"The model errs on {' and '.join(errors)}. That is measured, not proved.",
            tone="neutral",
            summary=[
                f"Wrote {self.model}, with {numbers.counted(self.parameters, 'parameter')}, and "
                "its initialisation. Both include the preprocessing.",
                *([f"It predicts the column {self.label!r}."] if self.label else []),
                next_step,
            ],
            assumed=self.assumed,
            warnings=[note.message for note in self.warnings],
            sections=[Section(title="Settings", table=Table(("Setting", "Value"), "ll", settings))],
        )

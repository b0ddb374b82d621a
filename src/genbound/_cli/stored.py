"""The commands for stored results: `verify` and `report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

import genbound
from genbound._base.errors import InputError
from genbound._base.options import Options, entry_point
from genbound._cli import flags
from genbound._cli.ending import INCOMPLETE, MISSED, Gated
from genbound._cli.flags import flag, keywords

_INPUTS = "What the result was made from"


@entry_point(without=["assume"])
def verify(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder that certify, holdout or analyze wrote.")
    ],
    train: Annotated[Path | None, flag(_INPUTS, "The training data.")] = None,
    holdout: Annotated[Path | None, flag(_INPUTS, "The held-out data.")] = None,
    model: Annotated[Path | None, flag(_INPUTS, "The model's file.")] = None,
    unlabelled: Annotated[Path | None, flag(_INPUTS, "The unlabelled data.")] = None,
    against: Annotated[
        Path | None, flag(_INPUTS, "The second model, or the file of its answers.")
    ] = None,
    prediction: Annotated[
        Path | None, flag(_INPUTS, "The predictions, if they were in a file of their own.")
    ] = None,
    score: Annotated[
        Path | None, flag(_INPUTS, "The scores, if they were in a file of their own.")
    ] = None,
    value: Annotated[
        Path | None, flag(_INPUTS, "The outcomes, if they were in a file of their own.")
    ] = None,
    judge: Annotated[
        Path | None, flag(_INPUTS, "The judge's verdicts, if they were in a file of their own.")
    ] = None,
    init: Annotated[Path | None, flag(_INPUTS, "The model's initialisation.")] = None,
    surrogate: Annotated[Path | None, flag(_INPUTS, "The surrogate's file or folder.")] = None,
    fit: Annotated[str | None, flag(_INPUTS, "The training function, as file.py:name.")] = None,
    device: flags.Device = "cpu",
    require: Annotated[
        float | None,
        Option(help="Exit with status 1 if any of its bounds on the error is above this."),
    ] = None,
    **options: Unpack[Options],
) -> Gated:
    """Recompute a certificate or a record from its model and data, trusting no number in it."""
    result = genbound.verify(**keywords(locals()))
    if result.status == "verified":
        return Gated(result, result.missed)
    if result.status == "failed":
        return Gated(result, ["Verification failed."], MISSED)
    return Gated(result, ["Verification is incomplete."], INCOMPLETE)


def report(
    results: Annotated[
        list[Path],
        Argument(metavar="RESULT.json...", help="Saved results, or the folders that hold them."),
    ],
) -> object:
    """Show saved results again, or several side by side. It needs no model and no data."""
    from genbound._analyze.result import comparison_page
    from genbound._results.result import result_file
    from genbound._verify import read_result

    files = [result_file(path) for path in results]
    stored = [read_result(file) for file in files]
    if len(stored) == 1:
        return stored[0]
    return comparison_page(dict(zip(_names(files), stored, strict=True)))


def _names(files: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the results apart."""
    from genbound._results.result import FOLDER_FILES

    paths = [file.absolute() for file in files]
    parts = [p.parent.parts if p.name in FOLDER_FILES else (*p.parent.parts, p.stem) for p in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(part[-length:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    if len(set(paths)) < len(paths):
        raise InputError("One result is named twice. Give each once.")
    return [str(file) for file in files]

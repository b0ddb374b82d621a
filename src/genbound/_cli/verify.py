"""`genbound verify`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

from genbound._base.options import Options, entry_point
from genbound._cli import options as flags
from genbound._cli.output import Gated
from genbound._cli.status import INCOMPLETE, MISSED

_INPUTS = "What the result was made from"


def _again(text: str) -> object:
    return Option(help=text, rich_help_panel=_INPUTS)


@entry_point(without=["assume"])
def command(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder that certify, holdout or analyze wrote.")
    ],
    train: Annotated[Path | None, _again("The training data.")] = None,
    holdout: Annotated[Path | None, _again("The held-out data.")] = None,
    model: Annotated[Path | None, _again("The model's file.")] = None,
    unlabelled: Annotated[Path | None, _again("The unlabelled data.")] = None,
    against: Annotated[Path | None, _again("The second model, or the file of its answers.")] = None,
    prediction: Annotated[
        Path | None, _again("The predictions, if they were in a file of their own.")
    ] = None,
    score: Annotated[
        Path | None, _again("The scores, if they were in a file of their own.")
    ] = None,
    value: Annotated[
        Path | None, _again("The outcomes, if they were in a file of their own.")
    ] = None,
    judge: Annotated[
        Path | None, _again("The judge's verdicts, if they were in a file of their own.")
    ] = None,
    init: Annotated[Path | None, _again("The model's initialisation.")] = None,
    surrogate: Annotated[Path | None, _again("The surrogate's file or folder.")] = None,
    fit: Annotated[str | None, _again("The training function, as file.py:name.")] = None,
    device: flags.Device = "cpu",
    require: flags.Require = None,
    **options: Unpack[Options],
) -> Gated:
    """Recompute a certificate or a record from its model and data, trusting no number in it."""
    given = {name: x for name, x in locals().items() if name != "options"}
    from genbound._verify import verify

    result = verify(**given, **options)
    if result.status == "verified":
        return Gated(result, result.missed)
    if result.status == "failed":
        return Gated(result, ["Verification failed."], MISSED)
    return Gated(result, ["Verification is incomplete."], INCOMPLETE)

"""`genbound verify`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

from genbound._base.options import Options, entry_point
from genbound._cli import options as flags
from genbound._cli.output import Gated
from genbound._cli.status import INCOMPLETE, MISSED

_INPUTS = "What the result was made from"
Again = Annotated[Path | None, Option(help="The file that was given.", rich_help_panel=_INPUTS)]


@entry_point(without=["assume"])
def command(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder that certify, holdout or analyze wrote.")
    ],
    train: Annotated[
        Path | None, Option(help="The training data.", rich_help_panel=_INPUTS)
    ] = None,
    holdout: Annotated[
        Path | None, Option(help="The held-out data.", rich_help_panel=_INPUTS)
    ] = None,
    model: Again = None,
    unlabelled: Again = None,
    against: Again = None,
    prediction: Again = None,
    score: Again = None,
    value: Again = None,
    judge: Again = None,
    init: Again = None,
    surrogate: Again = None,
    fit: Annotated[
        str | None, Option(help="The training function, as file.py:name.", rich_help_panel=_INPUTS)
    ] = None,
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
    status = MISSED if result.status == "failed" else INCOMPLETE
    return Gated(result, [f"Not verified: {result.status}."], status)

"""`genbound verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from genbound._base.files import check_outputs
from genbound._certify.names import ARTEFACTS
from genbound._cli import options
from genbound._cli.output import check_require, emit, gate

_STATUS = {"failed": 1, "incomplete": 3}

Again = Annotated[
    Path | None, Option(help="As it was given.", rich_help_panel="What a record was made with")
]


def command(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The --out of certify, holdout or analyze.")
    ],
    train: Annotated[Path | None, Option(help="The training data, as it was given.")] = None,
    model: Again = None,
    holdout: Again = None,
    unlabelled: Again = None,
    against: Again = None,
    init: Again = None,
    surrogate: Again = None,
    arch: Annotated[
        str | None, Option(help="file.py:factory, if the architecture was the user's own.")
    ] = None,
    features: Annotated[
        str | None, Option(help="A copy of the backbone, if it is not where it was.")
    ] = None,
    trust: options.Trust = False,
    label: options.Label = None,
    layout: options.Layout = None,
    encoding: options.Encoding = None,
    device: options.Device = "cpu",
    require: options.Require = None,
    json: options.Json = None,
) -> None:
    """Recompute a certificate or a record from its model and data, trusting no number in it."""
    flags = {name: value for name, value in locals().items() if name not in ("require", "json")}
    from genbound._results.result import FOLDER_FILES
    from genbound._verify import load, verify

    check_require(require)
    paths = [value for value in flags.values() if isinstance(value, Path)]
    check_outputs(json, inputs=[*paths, *(folder / name for name in (*FOLDER_FILES, *ARTEFACTS))])
    result = verify(**flags)
    emit(result, json=json)
    if not result:
        raise Exit(_STATUS[result.status])
    proved = result.value if result.metric == "error" else None
    if proved is not None and result.of == "record":  # A rule must hold in every subgroup.
        proved = max(one.value for one in load(folder).guarantees if one.metric == "error")
    gate(proved, require)

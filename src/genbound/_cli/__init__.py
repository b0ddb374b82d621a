"""The `genbound` command. Each subcommand is one thin file that imports its work lazily."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from genbound._base.files import check_outputs, existing
from genbound._base.options import DataOptions, Flag
from genbound._base.version import __version__
from genbound._cli import (
    analyze,
    certify,
    demo,
    holdout,
    measures,
    norms,
    plan,
    report,
    status,
    study,
    train,
    vc,
    verify,
)

_VIEWS = ("json", "html", "latex", "pdf")
_CODE = ("arch", "extra")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer wants it, with a flag for each of the options in its `**options`."""
    signature = inspect.signature(command)
    signature = signature.replace(parameters=list(map(_flag, signature.parameters.values())))

    def run(**flags: Any) -> None:
        with status.own_status():
            _check_files(flags)
            command(**flags)

    vars(run)["__signature__"], run.__doc__ = signature, command.__doc__
    run.__annotations__ = {x.name: x.annotation for x in signature.parameters.values()}
    return run


def _flag(parameter: inspect.Parameter) -> inspect.Parameter:
    flag = next((x for x in get_args(parameter.annotation) if isinstance(x, Flag)), None)
    if flag is None:
        return parameter
    option = typer.Option(
        "--" + parameter.name.replace("_", "-"),
        help=flag.help,
        rich_help_panel="Data" if parameter.name in DataOptions.__annotations__ else "Model",
    )
    kind = bool if flag.type is bool else flag.type | None
    return parameter.replace(annotation=Annotated[kind, option])


def _check_files(flags: dict[str, Any]) -> None:
    """Before any slow import, find each input file, and refuse to write over one."""
    for name, given in flags.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, Path) and name not in (*_VIEWS, "out"):
                existing(value)
            elif name in _CODE and isinstance(value, str) and ".py:" in value:
                existing(value.rpartition(":")[0])
    check_outputs(*map(flags.get, _VIEWS))


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Provable bounds on the error of a trained classifier."""


for _module in (
    demo,
    analyze,
    norms,
    vc,
    holdout,
    plan,
    certify,
    verify,
    train,
    measures,
    study,
    report,
):
    app.command(_module.__name__.rpartition(".")[2])(_with_flags(_module.command))


def main() -> None:
    """Run the command, and exit with its status."""
    sys.exit(status.run(app))

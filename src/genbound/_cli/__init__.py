"""The `genbound` command. Each subcommand is one thin file that imports its work lazily."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from genbound._base.errors import InputError
from genbound._views.text import printable

_COMMANDS = "demo analyze norms vc holdout certify verify train measures study report"

app = typer.Typer(
    help="Provable bounds on the error of a trained classifier.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.callback()
def _root() -> None:
    pass


for _name in _COMMANDS.split():
    if find_spec(f"genbound._cli.{_name}"):
        app.command(_name)(import_module(f"genbound._cli.{_name}").command)


def main() -> None:
    """Run the command. Bad input gives one message and exit status 2."""
    try:
        app()
    except InputError as error:
        print(f"genbound: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)

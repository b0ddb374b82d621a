"""The `genbound` command.

A subcommand declares its flags with their help, and calls the public function of the same name.
Nothing heavy is imported before that call, so `--help` is quick. This file adds the flags for data,
models and output files. `flags.py` has the others that commands share, and `ending.py` shows the
result and sets the exit status.
"""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from genbound._base.errors import InputError
from genbound._base.files import existing
from genbound._base.options import DataOptions, Flag, ModelOptions, TrainingOptions
from genbound._base.version import __version__
from genbound._cli import analyze, ending, holdout, stored, study, train

_VIEWS = ("json", "html", "markdown", "latex", "pdf")
_PANELS = (("Data", DataOptions), ("Model", ModelOptions), ("Training", TrainingOptions))
_CODE = ("arch", "extra", "fit")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """Show no type beside a switch, and the type of one value beside a repeatable flag."""
        flags: list[Any] = super().get_params(ctx)
        for flag in flags:
            if getattr(flag, "is_flag", False):
                flag.metavar = " "
            elif flag.multiple:
                flag.metavar = "<str>"
        return flags

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a flag that is given twice, of which the parser would keep only the last."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in given:
            if given.count(flag) > 1 and not flag.multiple:
                raise InputError(f"{flag.opts[0]} is given twice, and takes only one value.")
        return super().parse_args(ctx, args)


def _with_flags(command: Callable[..., Any]) -> Callable[..., None]:
    """The command as Typer wants it: with flags for its `**options`, and for what it writes."""
    own = inspect.signature(command)
    outputs = inspect.signature(ending.finish).parameters
    parameters = [*map(_flag, own.parameters.values()), *list(outputs.values())[1:]]

    def run(**flags: Any) -> None:
        with ending.own_status():
            _check_files(flags)
            result = command(**{name: flags.pop(name) for name in own.parameters})
            ending.finish(result, **flags)

    vars(run)["__signature__"], run.__doc__ = inspect.Signature(parameters), command.__doc__
    run.__annotations__ = {x.name: x.annotation for x in parameters}
    return run


def _flag(parameter: inspect.Parameter) -> inspect.Parameter:
    flag = next((x for x in get_args(parameter.annotation) if isinstance(x, Flag)), None)
    if flag is None:
        return parameter
    option = typer.Option(
        "--" + parameter.name.replace("_", "-"),
        help=flag.help,
        rich_help_panel=next(x for x, kind in _PANELS if parameter.name in kind.__annotations__),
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
    views = {name: flags[name] for name in _VIEWS if flags.get(name) not in (None, "-")}
    ending.check_views(views, flags.get("out"))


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


COMMANDS: tuple[Callable[..., Any], ...] = (
    analyze.demo,
    holdout.holdout,
    holdout.plan,
    analyze.analyze,
    train.certify,
    stored.verify,
    stored.report,
    train.train,
    analyze.norms,
    analyze.vc,
    study.measures,
    study.study,
)
for _command in COMMANDS:
    app.command(_command.__name__, cls=_Command)(_with_flags(_command))


def main() -> None:
    """Run the command, and exit with its status."""
    sys.exit(ending.run(app))

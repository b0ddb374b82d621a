"""How a command ends: it prints its result, writes the files asked for, and holds the gate."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from genbound._base.errors import InputError
from genbound._base.files import PathLike, check_outputs, write_output
from genbound._base.text import one_line
from genbound._cli.status import MISSED

if TYPE_CHECKING:
    from genbound._results.page import Page
    from genbound._results.result import Result


@dataclass(frozen=True)
class Gated:
    """A result, with a line for each requirement that it missed. Any such line sets the status."""

    result: "Result | Page"
    missed: Sequence[str]
    status: int = MISSED


def _flag(text: str, *names: str) -> object:
    return typer.Option(*names, help=text, rich_help_panel="Output")


def finish(
    ending: "Result | Page | Gated",
    *,
    json: Annotated[str | None, _flag("Write JSON to this file, or with - print it.")] = None,
    html: Annotated[Path | None, _flag("Write a self-contained web page to this file.")] = None,
    markdown: Annotated[
        Path | None, _flag("Write a summary for a pull request to this file.")
    ] = None,
    latex: Annotated[Path | None, _flag("Write the main table to this file, for LaTeX.")] = None,
    pdf: Annotated[Path | None, _flag("Write the figures to this file, one to a page.")] = None,
    assumptions: Annotated[bool, _flag("Print every assumption.", "--assumptions")] = False,
) -> None:
    """Write the files asked for, print the result, and exit with the status of its gate."""
    from genbound._results.page import Page
    from genbound._results.result import json_text

    gated = ending if isinstance(ending, Gated) else Gated(ending, ())
    result = gated.result
    if isinstance(result, Page) and json is not None:
        raise InputError("--json writes one result. Name only one.")
    page = result if isinstance(result, Page) else result._page()
    text = "" if isinstance(result, Page) or json is None else json_text(result.to_dict())
    try:
        if json not in (None, "-"):
            write_output(str(json), text)
        for suffix, path in {".html": html, ".md": markdown, ".tex": latex, ".pdf": pdf}.items():
            if path is not None:
                from genbound._results.writers import FORMATS

                write_output(path, FORMATS[suffix](page))
    finally:  # A full disk must not cost the user the answer.
        if json == "-":
            sys.stdout.write(text)
        else:
            from genbound._results.terminal import show

            show(page, assumptions=assumptions)
    for line in gated.missed:
        print(f"genbound: {one_line(line)}", file=sys.stderr)
    if gated.missed:
        raise typer.Exit(gated.status)


def missed_limit(value: float | None, require: float | None) -> list[str]:
    """A line that says why the proved error `value`, if any, does not meet `--require`."""
    from genbound._results import numbers

    if require is None or (value is not None and value <= require):
        return []
    proved = "no bound applies" if value is None else f"the bound is {numbers.upper(value, 6)}"
    return [f"--require {require} was missed: {proved}."]


def check_views(views: Mapping[str, PathLike], out: Path | None) -> None:
    """Before long work, refuse a view that would replace an input or a file of a stored result."""
    from genbound._results.result import FOLDER_FILES, companions

    check_outputs(*views.values())
    folder = Path(os.path.realpath(out.expanduser())) if out else None
    for flag, view in views.items():
        target = Path(os.path.realpath(Path(view).expanduser()))
        if target.suffix == ".onnx":
            raise InputError(f"{view} is named like a model. Give each output its own name.")
        if target.name in companions(target.parent):
            raise InputError(f"Cannot write {view}: the result in that folder needs this file.")
        # The JSON that is asked for is the folder's own result, so it may stand there.
        own = target.parent == folder and target.name in FOLDER_FILES and flag != "json"
        if own or (folder and folder.is_relative_to(target)):
            raise InputError(f"Cannot write {view}: --out needs that name. Choose another.")

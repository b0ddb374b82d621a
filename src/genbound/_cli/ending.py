"""How a command ends: it prints its result, writes the files asked for, and sets its exit status.

A CI gate reads the status 1 as "the requirement was missed", so nothing else may end with 1.
"""

import errno
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from genbound._base.errors import InputError, command_line, out_of_memory, summary
from genbound._base.files import PathLike, check_outputs, guarding_inputs, write_output
from genbound._base.text import SPELL_OUT, one_line, printable
from genbound._cli.flags import flag
from genbound._results.page import Page

if TYPE_CHECKING:
    from genbound._results.result import Result

MISSED, BAD_INPUT, INCOMPLETE, OWN_FAULT = 1, 2, 3, 4

_MACHINE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EMFILE}


@dataclass(frozen=True)
class Gated:
    """A result, with a line for each requirement that it missed. Any such line sets the status."""

    result: "Result | Page"
    missed: Sequence[str]
    status: int = MISSED


def finish(
    ending: "Result | Page | Gated",
    *,
    json: Annotated[
        str | None, flag("Output", "Write JSON to this file, or with - print it.")
    ] = None,
    html: Annotated[
        Path | None, flag("Output", "Write a self-contained web page to this file.")
    ] = None,
    markdown: Annotated[
        Path | None, flag("Output", "Write a summary for a pull request to this file.")
    ] = None,
    latex: Annotated[
        Path | None, flag("Output", "Write the main table to this file, for LaTeX.")
    ] = None,
    pdf: Annotated[
        Path | None, flag("Output", "Write the figures to this file, one to a page.")
    ] = None,
    assumptions: Annotated[
        bool, flag("Output", "Print every assumption.", "--assumptions")
    ] = False,
) -> None:
    """Write the files asked for, print the result, and exit with the status of its gate."""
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


def check_views(views: Mapping[str, PathLike], out: Path | None) -> None:
    """Before long work, refuse a view that would replace an input or a file of a stored result."""
    from genbound._results.result import FOLDER_FILES, companions

    check_outputs(*views.values())
    folder = Path(os.path.realpath(out.expanduser())) if out else None
    for name, view in views.items():
        target = Path(os.path.realpath(Path(view).expanduser()))
        if target.suffix == ".onnx":
            raise InputError(f"{view} is named like a model. Give each output its own name.")
        if target.name in companions(target.parent):
            raise InputError(f"Cannot write {view}: the result in that folder needs this file.")
        # The JSON that is asked for is the folder's own result, so it may stand there.
        own = target.parent == folder and target.name in FOLDER_FILES and name != "json"
        if own or (folder and folder.is_relative_to(target)):
            raise InputError(f"Cannot write {view}: --out needs that name. Choose another.")


class _Ended(BaseException):
    """A command's own choice of status, on its way past the argument parser."""

    def __init__(self, status: int) -> None:
        self.status = status


@contextmanager
def own_status() -> Iterator[None]:
    """Around a command: only its own `typer.Exit` sets the status, and not the user's code."""
    try:
        yield
    except typer.Exit as end:
        raise _Ended(end.exit_code) from None
    except SystemExit as end:
        raise InputError(f"Code that genbound ran for you called exit({end.code!r}).") from None


def run(app: Callable[[], None]) -> int:
    """Run the command, and say in one message why it failed, if it did."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors=SPELL_OUT)  # type: ignore[union-attr]
    try:
        with command_line(), guarding_inputs():
            status = _status_of(app)
        sys.stdout.flush()
    except InputError as error:
        return _fail(str(error))
    except Exception as error:
        if out_of_memory(error):
            return _fail(f"There is too little memory: {summary(error)}. Use a smaller model.")
        if isinstance(error, OSError) and error.errno in (*_MACHINE, errno.EPIPE):
            _drop_unwritten_output()
            return _fail(f"Cannot write {error.filename or 'the output'}: {summary(error)}.")
        traceback.print_exc()
        _fail("This is a fault of genbound's own. Please report it, with the lines above.")
        return OWN_FAULT
    return status


def _status_of(app: Callable[[], None]) -> int:
    try:
        app()
    except _Ended as end:
        return end.status
    except SystemExit as end:  # The parser ends with 1 at a closed pipe or an early end of input.
        if end.code == MISSED:
            raise InputError("The command's input or output was closed early.") from None
        return int(end.code or 0)
    return 0


def _fail(message: str) -> int:
    with suppress(OSError):
        print(f"genbound: {printable(message)}", file=sys.stderr)
    return BAD_INPUT


def _drop_unwritten_output() -> None:
    """Python would try to write it again at exit, and then exit with a status of its own."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

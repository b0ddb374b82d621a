"""How the command exits. A CI gate reads 1 as "the requirement was missed", so nothing else may."""

import errno
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import typer

from genbound._base.errors import InputError, command_line, out_of_memory, summary
from genbound._base.files import guarding_inputs
from genbound._base.text import SPELL_OUT, printable

MISSED, BAD_INPUT, INCOMPLETE, OWN_FAULT = 1, 2, 3, 4

_MACHINE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EMFILE}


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

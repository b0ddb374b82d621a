"""The one way to write a file, and the checks made before reading or writing one."""

import os
import uuid
from pathlib import Path

from genbound._base.errors import InputError, summary

PathLike = str | os.PathLike[str]


def existing(path: PathLike) -> Path:
    """Return `path` if something is there."""
    found = Path(path).expanduser()
    if not os.path.exists(found):  # noqa: PTH110 - Path.exists raises on an overlong name
        raise InputError(f"{path}: no such file or folder.")
    return found


def write_file(path: PathLike, content: str | bytes) -> None:
    """Write a file whole or not at all, even on Ctrl-C, creating its folder. Text is UTF-8."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not an ordinary file.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {summary(error)}.") from error

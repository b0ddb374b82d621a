"""`genbound report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from genbound._base.errors import InputError

if TYPE_CHECKING:
    from genbound._results.page import Page
    from genbound._results.result import Result


def command(
    results: Annotated[
        list[Path],
        Argument(metavar="RESULT.json...", help="Saved results, or the folders that hold them."),
    ],
) -> "Result | Page":
    """Show saved results again, or several side by side. It needs no model and no data."""
    from genbound._analyze.comparison import comparison_page
    from genbound._results.result import result_file
    from genbound._verify import read_result

    files = [result_file(path) for path in results]
    stored = [read_result(file) for file in files]
    if len(stored) == 1:
        return stored[0]
    return comparison_page(dict(zip(_names(files), stored, strict=True)))


def _names(files: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the results apart."""
    from genbound._results.result import FOLDER_FILES

    paths = [file.absolute() for file in files]
    parts = [p.parent.parts if p.name in FOLDER_FILES else (*p.parent.parts, p.stem) for p in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(part[-length:]) for part in parts]
        if len(set(names)) == len(names):
            return names
    if len(set(paths)) < len(paths):
        raise InputError("One result is named twice. Give each once.")
    return [str(file) for file in files]

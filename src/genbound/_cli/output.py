"""How a command ends: it prints its result, writes the files asked for, and holds the gate."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from genbound._base.errors import InputError, blame
from genbound._base.files import PathLike, write_file

if TYPE_CHECKING:
    from genbound._records.stored import Stored
    from genbound._views.page import Page


def check_outputs(*outputs: PathLike | None, inputs: Iterable[PathLike | None] = ()) -> None:
    """Before long work, refuse an output file that cannot be written or would replace an input."""
    sources = [Path(path).expanduser() for path in inputs if path is not None]
    targets: set[Path] = set()
    for path in outputs:
        if path is None or path == "-":
            continue
        with blame(f"Cannot write {path}"):
            target = Path(path).expanduser().resolve()
            if target in targets:
                raise InputError(f"Cannot write {path} twice. Give each output its own name.")
            targets.add(target)
            _check_writable(path, target, sources)


def _check_writable(path: PathLike, target: Path, sources: list[Path]) -> None:
    if target.exists():
        if not target.is_file():
            raise InputError(f"Cannot write {path}: it is not an ordinary file. Name a file.")
        if any(source.exists() and source.samefile(target) for source in sources):
            raise InputError(f"Cannot write {path}: it is one of the inputs. Choose another name.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"Cannot write {path}: {folder} is not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: no permission to write in {folder}.")


def check_require(require: float | None) -> None:
    """Before long work, refuse a `--require` that is no error rate."""
    if require is not None and not 0 < require <= 1:
        raise InputError(
            f"--require must be above 0 and at most 1, as in 0.05 for 5 %, not {require:g}."
        )


def gate(value: float | None, require: float | None) -> None:
    """Exit with status 1 unless the proved `value` (`None` if there is none) meets `--require`."""
    from genbound._views import numbers

    check_require(require)
    if require is None or (value is not None and value <= require):
        return
    proved = "no bound applies" if value is None else f"the bound is {numbers.upper(value, 6)}"
    print(f"genbound: --require {require} was missed: {proved}.", file=sys.stderr)
    raise typer.Exit(1)


def emit(
    result: "Stored",
    *,
    json: PathLike | None = None,
    html: PathLike | None = None,
    latex: PathLike | None = None,
) -> None:
    """Write the files asked for and print the result: with `json="-"`, as JSON and nothing else."""
    from genbound._records.stored import json_text
    from genbound._views.pages import page_of
    from genbound._views.terminal import show

    page = page_of(result)
    try:
        if json is not None and json != "-":
            write_file(json, json_text(result.to_dict()))
        write_views(page, html=html, latex=latex)
    finally:  # A full disk must not cost the user the answer.
        if json == "-":
            sys.stdout.write(json_text(result.to_dict()))
        else:
            show(page)


def write_views(
    page: "Page", *, html: PathLike | None, latex: PathLike | None, pdf: PathLike | None = None
) -> None:
    """Write each view that has a path."""
    from genbound._views.formats import FORMATS

    for suffix, path in {".html": html, ".tex": latex, ".pdf": pdf}.items():
        if path is not None:
            write_file(path, FORMATS[suffix](page))

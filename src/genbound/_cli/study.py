"""`genbound study`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genbound._base.files import check_outputs, existing, in_use
from genbound._cli import options


def command(
    file: Annotated[Path, Argument(metavar="STUDY.toml", help="The data, and a grid or a folder.")],
    out: Annotated[Path, Option(help="The folder for the results. A study resumes from it.")],
    workers: Annotated[
        int | None, Option(help="Processes on this machine.", show_default="one for each core")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="The address of a Dask scheduler to run on instead.")
    ] = None,
    delta: options.Delta = 0.05,
    trust: options.Trust = False,
    assume: Annotated[
        list[str] | None,
        Option(help="Go on despite the refusal with this code. The result says that you did."),
    ] = None,
    seed: Annotated[int, Option(help="The seed of runs for which the file names none.")] = 0,
    device: options.Device = "cpu",
) -> object:
    """Train and measure many networks, and find which measures predict overfitting."""
    flags = dict(locals())
    from genbound._study.store import RESULT_FILES, Store
    from genbound._study.study import study
    from genbound._study.tasks import named_files

    folder = out.expanduser()
    results = [folder / name for name in RESULT_FILES]
    inputs = named_files(existing(file))
    check_outputs(*results, inputs=inputs)
    for path in (*inputs, *Store(folder).files(), *results):
        in_use(path)  # So that no page or table is written over it.
    try:
        return study(**flags)
    except KeyboardInterrupt:
        print("genbound: stopped. Finished runs are stored: run this again.", file=sys.stderr)
        raise

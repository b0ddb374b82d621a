"""`genbound study`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genbound._base.files import check_outputs, existing
from genbound._cli import options
from genbound._cli.output import emit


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
    seed: Annotated[int, Option(help="The seed of runs for which the file names none.")] = 0,
    device: options.Device = "cpu",
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
) -> None:
    """Train and measure many networks, and rank the measures by how well they predict the gap."""
    from genbound._study.store import Store
    from genbound._study.study import study
    from genbound._study.tasks import named_files

    inputs = [*named_files(existing(file)), *Store(out.expanduser()).files()]
    tables = out / "results.parquet", out / "results.csv"
    check_outputs(*tables, json, html, latex, inputs=inputs)
    check_outputs(out / "study.json", html, latex)  # As JSON it would only be written twice.

    try:
        result = study(
            file,
            out=out,
            workers=workers,
            scheduler=scheduler,
            delta=delta,
            trust=trust,
            seed=seed,
            device=device,
        )
    except KeyboardInterrupt:
        print("genbound: stopped. Finished runs are stored: run this again.", file=sys.stderr)
        raise
    emit(result, json=json, html=html, latex=latex)

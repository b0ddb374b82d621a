"""The commands that compare networks: `measures` and `study`."""

import sys
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

import genbound
from genbound._base.options import Options, entry_point
from genbound._cli import flags
from genbound._cli.flags import keywords


@entry_point()
def measures(
    model: flags.Model,
    train: Annotated[Path, Option(help="The data that the model was trained on.")],
    init: flags.Init = None,
    only: Annotated[str | None, Option(help="Only these measures: l2,path_norm,…")] = None,
    extra: Annotated[
        list[str] | None, Option(help="A measure of your own, as file.py:function. Repeatable.")
    ] = None,
    radius: Annotated[float, Option(help="How far from the weights sharpness searches.")] = 0.25,
    examples: Annotated[int, Option(help="The most examples for flatness and sharpness.")] = 2000,
    draws: Annotated[
        int, Option(help="Perturbations that flatness tries at each noise level.")
    ] = 10,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    **options: Unpack[Options],
) -> object:
    """Compute complexity measures, which compare networks and bound nothing."""
    extra = extra or []
    return genbound.measures(**keywords(locals()))


def study(
    file: Annotated[Path, Argument(metavar="STUDY.toml", help="The data, and a grid or a folder.")],
    out: Annotated[Path, Option(help="The folder for the results. A study resumes from it.")],
    workers: Annotated[
        int | None, Option(help="Processes on this machine.", show_default="one for each core")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="The address of a Dask scheduler to run on instead.")
    ] = None,
    delta: flags.Delta = 0.05,
    trust: Annotated[bool, Option("--trust", help="Load checkpoints that can run code.")] = False,
    assume: Annotated[
        list[str] | None,
        Option(help="Go on despite the refusal with this code. The result says that you did."),
    ] = None,
    seed: Annotated[int, Option(help="The seed of runs for which the file names none.")] = 0,
    device: flags.Device = "cpu",
) -> object:
    """Train and measure many networks, and find which measures predict overfitting."""
    try:
        return genbound.study(**keywords(locals()))
    except KeyboardInterrupt:
        print("genbound: stopped. Finished runs are stored: run this again.", file=sys.stderr)
        raise

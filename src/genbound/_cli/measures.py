"""`genbound measures`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

from genbound._base.options import Options, entry_point
from genbound._cli import options as shared


@entry_point()
def command(
    model: shared.Model,
    train: Annotated[Path, Option(help="The data that the model was trained on.")],
    init: shared.Init = None,
    only: Annotated[str | None, Option(help="Only these measures: l2,path_norm,…")] = None,
    extra: Annotated[
        list[str] | None, Option(help="A measure of your own, as file.py:function. Repeatable.")
    ] = None,
    radius: Annotated[float, Option(help="How far from the weights sharpness searches.")] = 0.25,
    examples: Annotated[int, Option(help="The most examples for flatness and sharpness.")] = 2000,
    draws: Annotated[
        int, Option(help="Perturbations that flatness tries at each noise level.")
    ] = 10,
    seed: shared.Seed = 0,
    device: shared.Device = "cpu",
    **options: Unpack[Options],
) -> object:
    """Compute complexity measures, which compare networks and bound nothing."""
    flags = {name: value for name, value in locals().items() if name != "options"}
    flags["extra"] = extra or ()
    from genbound._study.measures import measures

    return measures(**flags, **options)

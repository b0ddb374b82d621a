"""Flags that several commands share, beside the data and model options of `_base/options.py`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[
    Path,
    Argument(
        metavar="MODEL", help="The model's file, such as an .onnx file. Bare weights need --arch."
    ),
]
Init = Annotated[
    Path | None, Option(help="The model's weights from before training.", rich_help_panel="Model")
]
Delta = Annotated[
    float, Option(help="The chance that a bound is false. 0.05 means 95 % confidence.")
]
Seed = Annotated[int, Option(help="Seeds every random draw.", min=0, max=2**32 - 1)]
Device = Annotated[str, Option(help="Where to run networks: cpu or cuda.")]
Require = Annotated[
    float | None,
    Option(help="Exit with status 1 unless the error is proved to be at most this, as in 0.05."),
]

Tight = Annotated[
    bool, Option("--tight", help="Spend longer, for tighter norms of convolutions on small images.")
]


def flag(panel: str, text: str, *names: str) -> Any:
    """A flag whose help stands under the heading `panel`."""
    return Option(*names, help=text, rich_help_panel=panel)


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """A command's `locals()`, as keywords for the function of the same name."""
    own = {name: value for name, value in given.items() if name != "options"}
    return {**own, **given.get("options", {})}

"""`genbound vc`."""

from typing import Annotated

from typer import Argument, Option

from genbound._cli import options
from genbound._cli.output import emit


def command(
    widths: Annotated[
        list[int], Argument(help="From the input to the output, as in 784 256 256 10.")
    ],
    samples: Annotated[
        int | None, Option(help="Also bound a network that fits this many examples.")
    ] = None,
    no_bias: options.NoBias = False,
    delta: options.Delta = 0.05,
    json: options.Json = None,
) -> None:
    """Bound the VC dimension of a dense ReLU network from its widths."""
    from genbound._analyze.vc import vc_record

    emit(vc_record(widths, samples, delta, bias=not no_bias), json=json)

"""`genbound vc`."""

from typing import Annotated

from typer import Argument, Option

from genbound._cli import options


def command(
    widths: Annotated[
        list[int], Argument(help="The layers' widths from input to output, as in 784 256 10.")
    ],
    samples: Annotated[
        int | None, Option(help="Also bound a network that fits this many examples.")
    ] = None,
    no_bias: Annotated[bool, Option("--no-bias", help="The layers have no biases.")] = False,
    delta: options.Delta = 0.05,
) -> object:
    """Bound the VC dimension of a dense ReLU network from its widths."""
    from genbound._analyze.vc import vc_record

    return vc_record(widths, samples, delta, bias=not no_bias)

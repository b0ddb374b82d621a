"""`genbound demo`."""

from genbound._cli import options


def command(delta: options.Delta = 0.05, seed: options.Seed = 0) -> object:
    """Train a small network on handwritten digits, offline, and bound its error."""
    from genbound._analyze.demo import demo

    return demo(delta, seed)

"""The Lipschitz constant of a network together with its preprocessing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from genbound._data.shaping import Preprocessing
from genbound._network import lipschitz
from genbound._network.network import Network
from genbound._network.ops import SLACK
from genbound._results.result import Layer


class Lipschitz(NamedTuple):
    """Bounds for the input as it is stored, or else only for what follows the preprocessing."""

    upper: float | None = None
    log10_upper: float | None = None
    lower: float | None = None
    after_preprocessing: float | None = None


def lipschitz_bounds(
    network: Network, records: Sequence[Layer], steps: Preprocessing | None, *, tight: bool
) -> Lipschitz:
    """`steps` is `None` where what stands before the network has no known constant."""
    found = lipschitz.lipschitz_bounds(network, records, tight=tight)
    if steps is None or network.stages:
        return Lipschitz(after_preprocessing=found.upper)
    if steps.is_identity:
        return Lipschitz(*found)
    gain = abs(steps.scale) / min(map(abs, steps.std)) * SLACK
    return Lipschitz(
        found.upper and found.upper * gain,
        None if found.log10_upper is None else found.log10_upper + math.log10(gain),
    )

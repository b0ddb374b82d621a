"""The error of a stochastic network, from a few passes with fresh weights for each example.

Hoeffding's kl inequality needs only independent terms in [0, 1] whose means average to the error,
so r passes over n rows count as r·n draws (Biggs 2022).
"""

import math

import torch
from torch import Tensor

from genbound._base.progress import track
from genbound._certify.counting import evaluating, shortfall
from genbound._certify.posterior import Draws
from genbound.theory import kl_inverse

SHARE = 0.125
"""The share of δ that Monte Carlo takes."""

_WORK = 4.5e11
_MULTIPLICATIONS_PER_DRAW = 250
_BATCH_NOISE = 2**21


def default_passes(draws: Draws, n: int) -> int:
    """As many passes as a fixed amount of work buys, up to where more would barely help."""
    work = 2 * draws.space.anatomy.multiplications + _MULTIPLICATIONS_PER_DRAW * draws.noise
    return math.ceil(min(_WORK / work, 3_000_000, 200 * n) / n)


def shortfalls(draws: Draws, x: Tensor, y: Tensor, passes: int) -> Tensor:
    """The shortfall of each row in each pass."""
    size = max(1, min(512, _BATCH_NOISE // draws.noise))
    total = passes * len(y)
    result = torch.empty(total, device=y.device)
    with evaluating():
        for start in track(range(0, total, size), "Monte Carlo"):
            rows = torch.arange(start, min(start + size, total), device=y.device) % len(y)
            result[start : start + size] = shortfall(draws(x[rows]), y[rows])
    return result


def error_upper(errors: int, draws: int, delta: float) -> float:
    """With probability 1 − δ over the draws, the error on the sample is at most this."""
    return kl_inverse(errors / draws, math.log(1 / delta) / draws)

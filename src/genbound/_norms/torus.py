"""An upper bound from a convolution on a torus, whose norm is a maximum over frequencies."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from genbound._norms.axis import Axis
from genbound._norms.cells import in_low_cells
from genbound._norms.gram import Search, proven_level
from genbound._norms.kernel import Kernel
from genbound._norms.rounding import slack
from genbound._norms.symbol import Frequencies, Symbol, half_grid

SHORT_RING = 32
"""On a ring up to this long, it is worth choosing between the two twists."""


@dataclass(frozen=True)
class Ring:
    """One axis of the torus: the frequencies `2π(j + twist/2) / points` of `axis`'s symbol.

    The convolution's norm is at most `factor` times the largest gain among them, for each of the
    `twists`. A `closed` ring is the input's own, under circular padding.
    """

    axis: Axis
    points: int
    twists: tuple[int, ...]
    factor: float
    closed: bool = False


class Wave(NamedTuple):
    """The output wave of most gain: its group, its channels and its phase step along each axis."""

    group: int
    channels: Tensor
    steps: tuple[float, float]


def ring_around(axis: Axis, density: float) -> Ring:
    """The shortest ring that holds the axis, or one of `density` points per degree if shorter."""
    ring = _open_ring(axis)
    if axis.mode == "circular":
        stride = math.gcd(axis.stride, axis.size)
        length = axis.size // stride
        repeats = -(-axis.outputs // length)
        # Shortening the stride k-fold raises the squared norm k-fold at worst.
        if repeats * axis.stride // stride <= axis.copies():
            axis = replace(axis, stride=stride)
            points = length // math.gcd(length, axis.spacing)
            ring = Ring(axis, points, (0,), math.sqrt(repeats), closed=True)
    if axis.degree == 0:
        return replace(ring, points=1, twists=(0,))
    if ring.points <= density * axis.degree:
        return ring
    points = int(density * axis.degree)
    return Ring(axis, points, (0,), ring.factor / math.cos(math.pi * axis.degree / (2 * points)))


def _open_ring(axis: Axis) -> Ring:
    """A ring on which no tap wraps round to an input. Padding other than zeros counts as input."""
    first, last = axis.start, axis.stop - 1
    if axis.mode == "zeros":
        first, last = max(first, 0), min(last, axis.size - 1)
    length = max(axis.outputs, 1 + max(axis.stop - 1 - first, last - axis.start) // axis.stride)
    points = -(-length // axis.spacing)
    return Ring(axis, points, (1, 0) if points <= SHORT_RING else (1,), math.sqrt(axis.copies()))


def torus_bound(kernel: Kernel, rings: tuple[Ring, Ring], every_twist: bool) -> tuple[float, Wave]:
    """A proven upper bound on the convolution's norm, and the wave that comes closest to it."""
    symbol = Symbol(replace(kernel, axes=(rings[0].axis, rings[1].axis)))
    twists = itertools.product(rings[0].twists, rings[1].twists)
    points = (rings[0].points, rings[1].points)
    grids = [half_grid(points, twist, kernel.taps.device) for twist in twists]
    together = Frequencies(torch.cat([grid.numerators for grid in grids]), grids[0].periods)
    ceilings = symbol.ceilings(together).split([len(grid.numerators) for grid in grids], 1)
    order = sorted(range(len(grids)), key=lambda index: float(ceilings[index].max()))
    tried = order if every_twist else order[:1]
    searches = [(_search(symbol, grids[index], ceilings[index]), grids[index]) for index in tried]

    level = min(search.level for search, _ in searches)
    upper = math.sqrt(proven_level(level, symbol.size, symbol.size, symbol.error))
    upper *= rings[0].factor * rings[1].factor * (1 + slack(0))
    search, grid = max(searches, key=lambda pair: pair[0].level)
    return upper, _wave(symbol, rings, grid, search)


def _search(symbol: Symbol, grid: Frequencies, ceilings: Tensor) -> Search:
    def matrices(group: int, rows: Tensor) -> Tensor:
        return symbol.matrices(group, grid.at(rows))

    search = Search(symbol.size, ceilings.device)
    highest = ceilings.amax(1).tolist()
    for group in sorted(range(symbol.groups), key=highest.__getitem__, reverse=True):
        if highest[group] <= search.level:
            break
        search.begin(group, ceilings[group], partial(matrices, group))
        settled = in_low_cells(symbol, group, grid, search.level)
        search.clear(group, ceilings[group].masked_fill(settled, 0), partial(matrices, group))
    return search


def _wave(symbol: Symbol, rings: tuple[Ring, Ring], grid: Frequencies, search: Search) -> Wave:
    group, row = search.where
    found = grid.at(slice(row, row + 1))
    channels = symbol.output_vector(group, found, search.vector)
    # A twist is chosen to miss the symbol's peak, so look half a step to either side.
    moves = itertools.product(*((0,) if ring.closed else (0, -1, 1) for ring in rings))
    near = Frequencies(found.numerators + found.numerators.new_tensor(list(moves)), grid.periods)
    best = near.numerators[symbol.responses(group, near, channels).argmax()].tolist()
    return Wave(group, channels, (_step(rings[0], best[0]), _step(rings[1], best[1])))


def _step(ring: Ring, numerator: int) -> float:
    """The phase step between neighbouring outputs, of a wave at one of the symbol's frequencies."""
    if not ring.closed:
        return math.pi * numerator / (ring.points * ring.axis.spacing)
    # The wave must close on itself: divide by the spacing modulo the ring's length.
    axis = ring.axis
    length = axis.size // axis.stride
    inverse = pow(axis.spacing // (length // ring.points), -1, ring.points)
    return 2 * math.pi * (numerator // 2 * inverse % ring.points) / length

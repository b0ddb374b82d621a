"""An upper bound from a convolution on a torus, whose norm is a maximum over frequencies."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._network.dense_norm import (
    Search,
    batch_entries,
    factor_below,
    gram,
    proven_level,
    slack,
)

PaddingMode = Literal["zeros", "circular", "reflect", "replicate"]
Indices = NDArray[np.int64]


def most_copies(indices: Indices) -> int:
    """The most times that one input stands among these indices, where −1 stands for a zero."""
    return int(np.bincount(indices[indices >= 0], minlength=1).max())


@dataclass(frozen=True)
class Axis:
    """Tap t of output i reads position `start + i·stride + t·dilation`.

    Positions outside `range(size)` are padding.
    """

    size: int
    outputs: int
    taps: int
    start: int
    stride: int
    dilation: int
    mode: PaddingMode

    @property
    def reach(self) -> int:
        """The distance from an output's first tap to its last."""
        return (self.taps - 1) * self.dilation

    @property
    def stop(self) -> int:
        """One past the last position read."""
        return self.start + (self.outputs - 1) * self.stride + self.reach + 1

    @property
    def phases(self) -> int:
        """Taps this far apart read the same inputs, at different outputs."""
        return min(self.taps, self.stride // math.gcd(self.stride, self.dilation))

    @property
    def spacing(self) -> int:
        """How many outputs apart they do so."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def degree(self) -> int:
        """The degree of the convolution's symbol: 0 if no two outputs read one position."""
        return (self.taps - 1) // self.phases

    def sources(self) -> Indices:
        """The input whose value stands at each position from `start` to `stop`; −1 for zero."""
        positions = np.arange(self.start, self.stop)
        if self.mode == "zeros":
            return np.where((positions >= 0) & (positions < self.size), positions, -1)
        if self.mode == "circular":
            return positions % self.size
        if self.mode == "replicate":
            return positions.clip(0, self.size - 1)
        period = max(1, 2 * self.size - 2)
        return np.minimum(positions % period, -positions % period)

    def reads(self) -> Indices:
        """The input that each output (row) reads with each tap (column); −1 for zero."""
        firsts = self.stride * np.arange(self.outputs)
        return self.sources().take(firsts[:, None] + self.dilation * np.arange(self.taps))

    def copies(self) -> int:
        """The most positions at which one input stands."""
        return 1 if self.mode == "zeros" else most_copies(self.sources())

    def live_taps(self) -> list[int]:
        """The taps that read an input at least once, and not only zeros."""
        return [tap for tap in range(self.taps) if self.mode != "zeros" or self._live_outputs(tap)]

    def undilated(self) -> "Axis":
        """An axis of the same norm without dilation, where there is one.

        The map falls apart into one for each residue of the dilation. If they all start alike,
        the first contains the others.
        """
        step = self.dilation
        if self.mode != "zeros" or self.stride > 1 or self.start % step:
            return self
        size, outputs = -(-self.size // step), -(-self.outputs // step)
        return replace(self, size=size, outputs=outputs, start=self.start // step, dilation=1)

    def trimmed(self) -> "Axis":
        """The same map without the taps and outputs, at either end, that read only zeros."""
        if self.mode != "zeros":
            return self
        taps = self.live_taps()
        first, last = self._live_outputs(taps[-1])[0], self._live_outputs(taps[0])[-1]
        start = self.start + first * self.stride + taps[0] * self.dilation
        return replace(self, outputs=last - first + 1, taps=taps[-1] - taps[0] + 1, start=start)

    def _live_outputs(self, tap: int) -> range:
        offset = self.start + tap * self.dilation
        end = (self.size - 1 - offset) // self.stride + 1
        return range(max(0, -(offset // self.stride)), min(self.outputs, end))


def sliding(
    size: int, taps: int, stride: int, dilation: int, ends: Sequence[int], mode: PaddingMode
) -> Axis:
    """The axis of a window that slides over `size` inputs, padded by `ends` at either end."""
    outputs = (size + sum(ends) - (taps - 1) * dilation - 1) // stride + 1
    axis = Axis(size, outputs, taps, -ends[0], stride, dilation, mode)
    return axis if axis.start or axis.stop > size else replace(axis, mode="zeros")


@dataclass(frozen=True)
class Kernel:
    """Float64 `taps` of shape (height, width, groups, outputs, inputs), and where they read.

    `mass` is the sum of the taps' Frobenius norms, in the group where that is largest. Every
    allowance for rounding is measured in it.
    """

    taps: Tensor
    axes: tuple[Axis, Axis]
    mass: float

    @property
    def unsigned_norm(self) -> float:
        """Bounds the norm of the convolution with the moduli of the taps."""
        return self.mass * math.sqrt(self.axes[0].copies() * self.axes[1].copies())


class Frequencies(NamedTuple):
    """The frequencies `2π·numerators / periods`, one in each row, kept exact as integers."""

    numerators: Tensor
    periods: tuple[int, int]


def half_grid(
    points: tuple[int, int], twists: tuple[int, int], device: torch.device
) -> Frequencies:
    """The frequencies `2π(j + twist/2) / points`, less one of each two opposite ones.

    Opposite frequencies have conjugate symbols.
    """
    down, across = 2 * points[0], 2 * points[1]
    rows = torch.arange(twists[0], down, 2, device=device)[:, None]
    columns = torch.arange(twists[1], across, 2, device=device)
    keys = rows * across + columns
    keys = keys[keys <= -rows % down * across + -columns % across]
    return Frequencies(torch.stack([keys // across, keys % across], 1), (down, across))


def polyphase(taps: Tensor, axes: tuple[Axis, Axis]) -> Tensor:
    """The taps of the same convolution with stride 1, whose inputs are the phases of the stride."""
    down, across = (axis.phases for axis in axes)
    if down == across == 1:
        return taps
    spare = (0, -taps.shape[1] % across, 0, -taps.shape[0] % down)
    split = torch.unflatten(functional.pad(taps, (0,) * 6 + spare), 1, (-1, across))
    split = torch.unflatten(split, 0, (-1, down))
    return split.permute(0, 2, 4, 5, 1, 3, 6).flatten(4)


def angles(frequencies: Frequencies, taps: Tensor) -> Tensor:
    """The phase of each frequency (row) at each tap (column), reduced exactly to [0, 2π)."""
    (first, second), (down, across) = frequencies.numerators.T, frequencies.periods
    rows, columns = (torch.arange(size, device=taps.device) for size in taps.shape[:2])
    turns = torch.outer(first * across, rows)[:, :, None] + (second * down).outer(columns)[:, None]
    period = down * across
    return torch.remainder(turns.flatten(1), period).double() * (2 * math.pi / period)


class Symbol:
    """The smaller Gram matrix of the symbol, as a function of frequency.

    It is a trigonometric polynomial, so a few samples give it everywhere: 13 for a 3 × 3 kernel.
    `error` bounds the rounding error, in norm, of the matrices that it returns.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.taps = polyphase(kernel.taps, kernel.axes).contiguous()
        height, width, self.groups, outputs, inputs = self.taps.shape
        self.size = min(outputs, inputs)
        self.degrees = (height - 1, width - 1)
        self.transposed = outputs > inputs
        self._periods = (2 * height - 1, 2 * width - 1)
        self._real, self._imaginary = self._samples()

        nodes = math.prod(self._periods)
        self.error = 16 * math.sqrt(nodes) * slack(nodes + max(outputs, inputs)) * kernel.mass**2
        self._squares_error = 8 * nodes * slack(self.size**2 + 2 * nodes) * kernel.mass**4

    def matrices(self, group: int, grid: Frequencies, rows: Tensor) -> Tensor:
        """One group's Gram matrices, at some rows of a grid of frequencies."""
        if self._periods == (1, 1):
            return self._real[group].view(1, self.size, self.size)
        even, odd = self._weights(grid.numerators[rows], grid.periods)
        entries = torch.complex(even @ self._real[group], odd @ self._imaginary[group])
        return entries.view(-1, self.size, self.size)

    def ceilings(self, frequencies: Frequencies) -> Tensor:
        """Cheap bounds on the Gram matrices' eigenvalues, for each group and frequency.

        No one of n numbers lies more than √(n − 1) standard deviations above their mean, and the
        trace and the Frobenius norm give both.
        """
        nodes = math.prod(self._periods)
        width = max(nodes, self.groups * min(nodes, self.size**2))
        rows = max(64, batch_entries(self.taps.device) // width)
        traces = self._real[:, :, :: self.size + 1].sum(2)
        parts = []
        for numerators in frequencies.numerators.split(rows):
            even, odd = self._weights(numerators, frequencies.periods)
            mean = traces @ even.T / self.size
            squares = self._squared_norms(even, odd) + self._squares_error
            variance = squares / self.size - mean.square()
            parts.append(mean + (variance * (self.size - 1)).sqrt() + self.error)
        return torch.cat(parts, 1).nan_to_num(math.inf, math.inf)  # A NaN must clear nothing.

    def _samples(self) -> tuple[Tensor, Tensor]:
        """The Gram matrices' real and imaginary parts, flat, at one of each two opposite nodes."""
        centred = (torch.arange(period) - period // 2 for period in self._periods)
        nodes = torch.cartesian_prod(*centred).to(self.taps.device)
        nodes = nodes[len(nodes) // 2 + 1 :]
        real = self.taps.new_empty(1 + len(nodes), self.groups, self.size, self.size)
        imaginary = torch.empty_like(real[1:])
        flat = self.taps.flatten(0, 1).flatten(1)

        def oriented(symbols: Tensor) -> Tensor:
            symbols = symbols.view(-1, *self.taps.shape[3:])
            return symbols.mT if self.transposed else symbols

        gram(oriented(flat.sum(0)), real[0])
        rows = max(1, batch_entries(flat.device) // flat.shape[1])
        for start in range(0, len(nodes), rows):
            phase = angles(Frequencies(nodes[start : start + rows], self._periods), self.taps)
            a, b = (oriented(part) for part in torch.stack([phase.cos(), phase.sin()]) @ flat)
            # (a + ib)(a + ib)* from one and a half real products.
            mixed = b @ a.mT
            mirrored = imaginary[start : start + rows].flatten(0, 1).copy_(mixed.mT)
            part = gram(a.add_(b), real[1 + start : 1 + start + rows].flatten(0, 1))
            part.sub_(mixed).sub_(mirrored)
            torch.sub(mixed, mirrored, out=mirrored)
        return real.flatten(2).transpose(0, 1), imaginary.flatten(2).transpose(0, 1)

    def _squared_norms(self, even: Tensor, odd: Tensor) -> Tensor:
        """The Gram matrices' squared Frobenius norms, without forming them unless they are tiny."""
        if math.prod(self._periods) < self.size**2:
            real, imaginary = self._real @ self._real.mT, self._imaginary @ self._imaginary.mT
            return (even @ real * even).sum(2) + (odd @ imaginary * odd).sum(2)
        real = torch.einsum("fs,gse->gfe", even, self._real)
        imaginary = torch.einsum("fs,gse->gfe", odd, self._imaginary)
        return (real.square() + imaginary.square()).sum(2)

    def _weights(self, numerators: Tensor, periods: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """What each sample's real and imaginary part contributes at each frequency."""
        down, across = map(_dirichlet, numerators.T, periods, self._periods)
        weights = (down[:, :, None] * across[:, None]).flatten(1)
        middle = weights.shape[1] // 2
        ahead, behind = weights[:, middle + 1 :], weights[:, :middle].flip(1)
        return torch.cat([weights[:, middle, None], ahead + behind], 1), ahead - behind


def _dirichlet(numerators: Tensor, period: int, nodes: int) -> Tensor:
    """The weights that interpolate from an odd number of equally spaced nodes, centred on 0."""
    turn = period * nodes
    centred = torch.arange(-(nodes // 2), nodes // 2 + 1, device=numerators.device)
    offsets = (numerators[:, None] * nodes - centred * period + turn // 2) % turn - turn // 2
    return (offsets.double() / period).sinc() / (offsets.double() / turn).sinc()


CELLS_PER_DEGREE = 8
LEAST_POINTS_PER_DEGREE = 14
CORNER_LEVEL = 0.92
"""Below 1 − 2·(2π/8)²/16 / cos⁴(π/28): by Bernstein's inequality, the most a cell can bulge."""
LEAST_SIZE = 32
"""Smaller matrices are tested faster than they are ruled out."""


def in_low_cells(symbol: Symbol, group: int, grid: Frequencies, level: float) -> Tensor:
    """Which frequencies of a torus need no test, provided all its others clear `level`."""
    settled = torch.zeros_like(grid.numerators[:, 0], dtype=torch.bool)
    fine = all(
        period // 2 >= LEAST_POINTS_PER_DEGREE * degree
        for period, degree in zip(grid.periods, symbol.degrees, strict=True)
    )
    if not fine or symbol.size < LEAST_SIZE or len(settled) == 1:
        return settled

    down, across = (max(1, CELLS_PER_DEGREE * degree) for degree in symbol.degrees)
    corners = half_grid((down, across), (0, 0), settled.device)
    low = CORNER_LEVEL * level - symbol.error
    passed = symbol.ceilings(corners)[group] <= low
    batch = max(1, batch_entries(settled.device) // symbol.size**2)
    for rows in (~passed).nonzero()[:, 0].split(batch):
        passed[rows] = factor_below(symbol.matrices(group, corners, rows), low)[1]

    cells = settled.new_zeros(down, across)
    first, second = corners.numerators.T // 2
    cells[first, second] = cells[-first, -second] = passed
    for dim in (0, 1):
        cells = cells & cells.roll(-1, dim)
    first, second = grid.numerators.T
    return cells[first * down // grid.periods[0], second * across // grid.periods[1]]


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
    search = Search(symbol.size, ceilings.device)
    highest = ceilings.amax(1).tolist()
    for group in sorted(range(symbol.groups), key=highest.__getitem__, reverse=True):
        if highest[group] <= search.level:
            break
        matrices = partial(symbol.matrices, group, grid)
        search.begin(group, ceilings[group], matrices)
        settled = in_low_cells(symbol, group, grid, search.level)
        search.clear(group, ceilings[group].masked_fill(settled, 0), matrices)
    return search


def _wave(symbol: Symbol, rings: tuple[Ring, Ring], grid: Frequencies, search: Search) -> Wave:
    group, row = search.where
    found = Frequencies(grid.numerators[row, None], grid.periods)
    taps, channels = symbol.taps[:, :, group].flatten(0, 1), search.vector.to(torch.complex128)
    if symbol.transposed:  # The eigenvector holds the wave's input channels.
        channels = torch.exp(1j * angles(found, symbol.taps))[0] @ _times(taps, channels.conj())
    # A twist is chosen to miss the symbol's peak, so look half a step to either side.
    moves = itertools.product(*((0,) if ring.closed else (0, -1, 1) for ring in rings))
    near = Frequencies(found.numerators + found.numerators.new_tensor(list(moves)), grid.periods)
    images = torch.exp(-1j * angles(near, symbol.taps)) @ _times(taps.mT, channels)
    best = near.numerators[images.abs().square().sum(1).argmax()].tolist()
    return Wave(group, channels, (_step(rings[0], best[0]), _step(rings[1], best[1])))


def _times(taps: Tensor, vector: Tensor) -> Tensor:
    """Each real tap times a complex vector, one in each row."""
    parts = torch.stack([vector.real, vector.imag]).expand(len(taps), -1, -1)
    return torch.complex(*torch.bmm(parts, taps.mT).unbind(1))


def _step(ring: Ring, numerator: int) -> float:
    """The phase step between neighbouring outputs, of a wave at one of the symbol's frequencies."""
    if not ring.closed:
        return math.pi * numerator / (ring.points * ring.axis.spacing)
    # The wave must close on itself: divide by the spacing modulo the ring's length.
    axis = ring.axis
    length = axis.size // axis.stride
    inverse = pow(axis.spacing // (length // ring.points), -1, ring.points)
    return 2 * math.pi * (numerator // 2 * inverse % ring.points) / length

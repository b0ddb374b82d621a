"""The norm of a convolution, and estimates of a layer's singular values for drawing.

`conv_norm` chooses among three tools. The torus gives an upper bound from the Fourier symbol. A
`Witness` gives a lower bound, as the gain of the transpose on an actual vector. Where a gap
remains, `banded_bound` factorises the convolution's own Gram matrix, which is block tridiagonal.
That is as tight as one likes under any padding, but its cost grows with the cube of
width × channels. Proofs: docs/theory/norms.md.
"""

import cmath
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from genbound._network.dense_norm import (
    Interval,
    factor_below,
    gain,
    gram,
    lanczos,
    largest_entry,
    noise,
    normalized,
    proven_level,
    rescaled,
    slack,
)
from genbound._network.torus import (
    Axis,
    Frequencies,
    Indices,
    Kernel,
    PaddingMode,
    Ring,
    Wave,
    angles,
    polyphase,
    ring_around,
    sliding,
    torus_bound,
)


@dataclass(frozen=True)
class ConvGeometry:
    """A convolution on maps of `size` (height, width). A 1-D convolution has height 1.

    `padding` is (top, bottom, left, right).
    """

    size: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    padding_mode: PaddingMode = "zeros"

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve a batch of shape (n, channels, height, width). Gradients flow."""
        top, bottom, left, right = self.padding
        if self.padding_mode == "zeros" and (top, left) == (bottom, right):
            padding = (top, left)
        else:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = functional.pad(x, (left, right, top, bottom), mode), (0, 0)
        return functional.conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def axes(self, kernel: Sequence[int]) -> tuple[Axis, Axis]:
        """The vertical and horizontal axes, for a kernel of this height and width."""
        ends = self.padding[:2], self.padding[2:]
        each = zip(self.size, kernel, self.stride, self.dilation, ends, strict=True)
        down, across = (sliding(*settings, self.padding_mode) for settings in each)
        return down, across


def kernel_of(weight: Tensor, geometry: ConvGeometry) -> tuple[Kernel, float] | None:
    """The convolution divided by a power of two, and that power. None if no tap has any effect."""
    down, across = (axis.undilated() for axis in geometry.axes(weight.shape[2:]))
    if not (largest_entry(weight) and down.live_taps() and across.live_taps()):
        return None
    taps = weight.detach().unflatten(0, (geometry.groups, -1)).permute(3, 4, 0, 1, 2)
    for dim, live in enumerate((down.live_taps(), across.live_taps())):
        if dead := [tap for tap in range(taps.shape[dim]) if tap not in live]:
            taps = taps.index_fill(dim, torch.tensor(dead, device=taps.device), 0)
            taps = taps.narrow(dim, live[0], live[-1] - live[0] + 1)
    taps, unit = normalized(taps)
    mass = float(torch.linalg.vector_norm(taps, dim=(3, 4)).sum((0, 1)).max())
    return (Kernel(taps, (down.trimmed(), across.trimmed()), mass), unit) if mass else None


class Effort(NamedTuple):
    """How hard to try. No setting here can make a bound false."""

    gap: float
    """Stop once the upper end is within this fraction of the lower."""
    density: int
    """The most frequencies to test along an axis, for each degree of the symbol."""
    flops_per_percent: float
    """What it is worth to close one percent of the gap."""
    flops: float
    """The most to spend on any one optional step."""

    def worth(self, lower: float, upper: float) -> float:
        """The floating-point operations that it is worth to close this gap."""
        percent = 100 * (upper / lower - 1) if lower else math.inf
        return min(self.flops, percent * self.flops_per_percent)


DEFAULT = Effort(gap=0.01, density=24, flops_per_percent=2e9, flops=3e10)
TIGHT = Effort(gap=1e-4, density=96, flops_per_percent=1e12, flops=5e11)


@torch.no_grad()
def conv_norm(weight: Tensor, geometry: ConvGeometry, *, tight: bool = False) -> Interval:
    """Enclose the operator norm of a convolution at its real input size, rounding allowed for.

    The upper end comes from a torus (Sedghi, Gupta, Long 2019) or, where that is loose and the
    layer small, from the unrolled matrix itself. The lower end is the gain of an actual vector.
    `tight` spends seconds rather than milliseconds on closing the gap.

    >>> geometry = ConvGeometry(size=(32, 32), padding=(1, 1, 1, 1))
    >>> [round(end, 2) for end in conv_norm(torch.full((1, 1, 3, 3), 1 / 3), geometry)]
    [2.98, 2.98]
    """
    if not (found := kernel_of(weight, geometry)):
        return Interval(0.0, 0.0)
    kernel, unit = found
    effort = TIGHT if tight else DEFAULT

    rings = _rings(kernel, effort)
    upper, wave = torus_bound(kernel, rings, every_twist=tight)
    witness = Witness(kernel, rings, wave, effort.density)
    lower = witness.plain()
    if upper > lower * (1 + effort.gap):
        lower = max(lower, witness.polished())
    if upper > lower * (1 + effort.gap):
        flops = effort.worth(lower, upper) / 4
        lower = max(lower, witness.refined(flops, effort.gap / 5, upper / (1 + effort.gap)))
    if upper > lower * (1 + effort.gap):
        flops = effort.worth(lower * (1 + effort.gap), upper)
        plan = affordable_plan(kernel, flops, enough=1 + effort.gap / 2)
        if plan and lower * (plan.factor + effort.gap / 2) < upper:
            # Lanczos can rest on a plateau, and a low guess wastes factorisations.
            lower = max(lower, witness.refined(flops / 8, effort.gap / 200, upper))
            margin = max(effort.gap / 10, (plan.factor - 1) / 10)
            upper = banded_bound(plan, lower, margin, upper)
    return rescaled(lower, upper, unit)


def _rings(kernel: Kernel, effort: Effort) -> tuple[Ring, Ring]:
    """The torus: under circular padding the input's own, unless it has too many frequencies."""
    height, width, groups, outputs, inputs = kernel.taps.shape
    positions = math.prod(axis.outputs for axis in kernel.axes)
    flops = positions * groups * height * width * (outputs + 8) * (inputs + 8)
    closed = any(ring_around(axis, math.inf).closed for axis in kernel.axes)
    density = math.inf if closed and flops <= effort.flops / 4 else effort.density
    return ring_around(kernel.axes[0], density), ring_around(kernel.axes[1], density)


EXACT_WORK = 2**24
"""The most multiplications for which the eigenvalues are computed and not estimated."""
SPECTRUM_POINTS = 32


def singular_values(weight: Tensor, geometry: ConvGeometry | None = None) -> tuple[float, ...]:
    """Estimate up to 32 singular values, evenly spaced in rank from largest to smallest.

    A stack of matrices stands for their block-diagonal matrix. A convolution is taken on a small
    torus, whatever its padding.

    >>> singular_values(torch.diag(torch.tensor([1.0, 4.0, 2.0])))
    (4.0, 2.0, 1.0)
    """
    if geometry is None:
        matrices, unit = normalized(weight.reshape(-1, *weight.shape[-2:]))
    elif found := kernel_of(weight, geometry):
        matrices, unit = _symbols(found[0]), found[1]
    else:
        return (0.0,) * SPECTRUM_POINTS
    if matrices.shape[1] > matrices.shape[2]:
        matrices = matrices.mT
    size = matrices.shape[1]
    ranks = np.linspace(1, 0, min(SPECTRUM_POINTS, len(matrices) * size))
    if size <= SPECTRUM_POINTS or matrices.numel() * size <= EXACT_WORK:
        values = torch.linalg.eigvalsh(matrices @ matrices.mH).cpu().numpy()
        squares = np.quantile(values, ranks, method="nearest")
    else:  # Gauss quadrature of the spectrum as a random vector sees it.
        start = noise(matrices[:, :, :1])
        ritz = lanczos(lambda x: matrices @ (x.mH @ matrices).mH, start, SPECTRUM_POINTS)
        squares = np.interp(ranks, ritz.shares.cumsum() - ritz.shares / 2, ritz.values)
    return tuple(unit * math.sqrt(max(0, square)) for square in squares)


def _symbols(kernel: Kernel) -> Tensor:
    """Every group's matrices at a few frequencies, and fewer if the matrices are large."""
    taps = polyphase(kernel.taps, kernel.axes)
    side = 2 * min(6, max(1, math.isqrt(2**16 // taps[0, 0].numel())))
    down, across = (side if size > 1 else 1 for size in taps.shape[:2])
    grid = torch.cartesian_prod(torch.arange(down), torch.arange(across)).to(taps.device)
    phase, flat = angles(Frequencies(grid, (down, across)), taps), taps.flatten(0, 1).flatten(1)
    symbols = phase.cos() @ flat
    if max(down, across) > 2:  # At 0 and π they are real.
        symbols = torch.complex(symbols, phase.sin() @ flat)
    return symbols.view(-1, *taps.shape[3:])


FEW_STEPS, MOST_STEPS = 16, 200
MOST_BASIS_ENTRIES = 2**26
FLOPS_PER_TAP = 1e6
"""The overhead of handling one tap, in floating-point operations."""
FLOPS_PER_PASS = 16
"""What reading and writing one number costs, in floating-point operations."""


class Operator:
    """A convolution as a linear map, made of plain matrix products, whose rounding is known.

    It works on one tap at a time, since all patches at once would take many times the memory.
    Its inputs and outputs have shape (groups, channels, height, width).
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._extent = tuple(axis.stop - axis.start for axis in kernel.axes)
        windows = itertools.product(*map(_slices, kernel.axes))
        self._taps = list(zip(kernel.taps.flatten(0, 1), windows, strict=True))
        # Only the inputs that are read take part, so they are numbered afresh.
        ranks = (np.unique(axis.sources(), return_inverse=True)[1] for axis in kernel.axes)
        self._sources = [torch.from_numpy(rank).to(kernel.taps.device) for rank in ranks]

    def square(self, y: Tensor) -> Tensor:
        """W Wᵀy."""
        x = self.transposed(y)
        for dim, axis, sources in zip((2, 3), self._kernel.axes, self._sources, strict=True):
            if axis.mode == "zeros":
                ends = (max(0, -axis.start), max(0, axis.stop - axis.size))
                x = functional.pad(x, (0, 0) * (3 - dim) + ends)
            else:
                x = x.index_select(dim, sources)
        image = y.new_zeros(y.flatten(2).shape)
        for tap, (rows, columns) in self._taps:
            image.baddbmm_(tap, x[:, :, rows, columns].flatten(2))
        return image.view(y.shape)

    def transposed(self, y: Tensor) -> Tensor:
        x = y.new_zeros(len(y), self._kernel.taps.shape[4], *self._extent)
        flat = y.flatten(2)
        for tap, (rows, columns) in self._taps:
            x[:, :, rows, columns].add_(torch.bmm(tap.mT, flat).unflatten(2, y.shape[2:]))
        for dim, axis, sources in zip((2, 3), self._kernel.axes, self._sources, strict=True):
            if axis.mode == "zeros":
                first = max(0, -axis.start)
                x = x.narrow(dim, first, min(axis.stop, axis.size) - axis.start - first)
            else:
                x = x.movedim(dim, 0)
                merged = x.new_zeros(int(sources.max()) + 1, *x.shape[1:])
                x = merged.index_put_((sources,), x, accumulate=True).movedim(0, dim)
        return x

    def witnessed(self, y: Tensor) -> float:
        """The lower bound that an output proves."""
        return gain(y, self.transposed(y), _allowance(self._kernel))


def _allowance(kernel: Kernel) -> float:
    """Bounds the rounding error of the transposed convolution, on an output of norm 1."""
    height, width, _, outputs, _ = kernel.taps.shape
    copies = math.prod(axis.copies() for axis in kernel.axes)
    return slack(outputs + height * width + copies) * kernel.unsigned_norm


class Witness(NamedTuple):
    """Lower bounds from the torus's best `wave`, on `density` outputs for each degree."""

    kernel: Kernel
    rings: tuple[Ring, Ring]
    wave: Wave
    density: int

    def plain(self) -> float:
        """What the wave itself proves, in its own group."""
        part = self._own_group(next(self._corners()))
        channels, planes = self._factors(part)
        # The wave lies in two directions of channel space, so only those need be convolved.
        image = Operator(replace(part, taps=channels.T @ part.taps)).transposed(planes[None])
        output = torch.tensordot(channels, planes, 1)
        spread = float(channels.norm() * planes.norm() / output.norm())
        return gain(output, image, 2 * spread * _allowance(part))

    def polished(self) -> float:
        """What the wave proves after one step of power iteration."""
        part = self._own_group(next(self._corners()))
        operator = Operator(part)
        output = operator.square(self._output(part)[None])
        return operator.witnessed(output) if output.any() else 0.0

    def refined(self, flops: float, tolerance: float, enough: float) -> float:
        """What Lanczos reaches from the wave, stopping once it has `enough`."""
        parts = list(self._corners())
        flops_each = flops / len(parts)
        too_dear = _affordable_steps(parts[0], flops_each) < FEW_STEPS
        if too_dear and len(parts) > 1 and self.density > 1:  # Edge modes fit in small corners.
            return self._replace(density=self.density // 2).refined(flops, tolerance, enough)
        return max(self._refined(part, flops_each, tolerance, enough) for part in parts)

    def _refined(self, part: Kernel, flops: float, tolerance: float, enough: float) -> float:
        group = self.wave.group
        if _affordable_steps(part, flops) < FEW_STEPS:
            part, group = self._own_group(part), 0
        if (steps := _affordable_steps(part, flops)) < 2:
            return 0.0
        # The noise reaches the other groups, and the modes that cling to a padded edge.
        output = self._output(part)
        start = noise(output.expand(part.taps.shape[2], -1, -1, -1))
        direction = functional.normalize(output.flatten(), dim=0).view_as(output)
        start[group] += 4 * start.norm() * direction
        operator = Operator(part)
        ritz = lanczos(operator.square, start, steps, tolerance, enough**2)
        return operator.witnessed(ritz.vector)

    def _own_group(self, part: Kernel) -> Kernel:
        return replace(part, taps=part.taps[:, :, self.wave.group, None])

    def _corners(self) -> Iterator[Kernel]:
        """The convolution with only some of a large map's outputs: their norm is no larger."""
        for down, across in itertools.product(*map(self._ends, self.kernel.axes, self.rings)):
            yield replace(self.kernel, axes=(down, across))

    def _ends(self, axis: Axis, ring: Ring) -> list[Axis]:
        outputs = 3 + self.density * axis.degree * axis.spacing
        if axis.mode != "zeros":
            outputs += self.density + max(-axis.start, axis.stop - axis.size)
        if ring.closed or outputs >= axis.outputs:
            return [axis]
        first = replace(axis, outputs=outputs)
        last = replace(first, start=axis.start + (axis.outputs - outputs) * axis.stride)
        return [first] if axis.mode == "zeros" else [first, last]

    def _output(self, part: Kernel) -> Tensor:
        """The wave as a real output of one group, fading toward any edge."""
        wave: Tensor = torch.tensordot(*self._factors(part), 1)
        return wave

    def _factors(self, part: Kernel) -> tuple[Tensor, Tensor]:
        """That output as the product of channels × 2 and 2 × height × width."""
        profiles = []
        for axis, ring, step in zip(part.axes, self.rings, self.wave.steps, strict=True):
            places = torch.arange(axis.outputs, dtype=torch.float64, device=part.taps.device)
            profile = torch.exp(1j * step * (axis.stride // ring.axis.stride) * places)
            window = torch.sin((places + 1) * (math.pi / (axis.outputs + 1)))
            profiles.append(profile if ring.closed else profile * window)
        # Of all its complex multiples, take the one whose real part is largest.
        square = math.prod(complex(each.square().sum()) for each in (self.wave.channels, *profiles))
        channels = self.wave.channels * cmath.exp(-0.5j * cmath.phase(square))
        plane = torch.outer(*profiles)
        return torch.view_as_real(channels), torch.stack([plane.real, -plane.imag])


def _affordable_steps(kernel: Kernel, flops: float) -> int:
    height, width, groups, outputs, inputs = kernel.taps.shape
    positions = groups * math.prod(axis.outputs for axis in kernel.axes)
    per_tap = 4 * outputs * inputs + 4 * FLOPS_PER_PASS * (outputs + inputs)
    steps = int(flops / (height * width * (positions * per_tap + FLOPS_PER_TAP)))
    return min(steps, MOST_STEPS, MOST_BASIS_ENTRIES // (positions * outputs))


def _slices(axis: Axis) -> list[slice]:
    """The positions that each tap reads, counted from the axis's start."""
    length = (axis.outputs - 1) * axis.stride + 1
    firsts = range(0, axis.reach + 1, axis.dilation)
    return [slice(first, first + length, axis.stride) for first in firsts]


SMALLEST_BLOCK = 64
FLOPS_PER_ENTRY, FLOPS_PER_BLOCK = 150, 4e6
"""The overheads of moving one number about and of handling one block, in multiplications."""
MOST_ENTRIES = 2**25
LONGEST_AXIS = 2**14


@dataclass(frozen=True)
class BandedPlan:
    """Factorise along `kernel`'s first axis. The norm sought is at most `factor` times its norm."""

    kernel: Kernel
    factor: float

    @property
    def rows(self) -> int:
        """How many rows of the input make a block. No output reads from more than two blocks."""
        along, across = self.kernel.axes
        if along.mode == "circular":
            return along.size
        line = across.size * self.kernel.taps.shape[4]
        return min(along.size, max(along.reach, -(-SMALLEST_BLOCK // line)))

    @property
    def flops(self) -> float:
        """Roughly what one test costs. It is infinite if the blocks would fill the memory."""
        along, across = self.kernel.axes
        groups, outputs, inputs = self.kernel.taps.shape[2:]
        blocks, line = -(-along.size // self.rows), across.size * inputs
        side = self.rows * line
        products = groups * (along.taps * across.taps * inputs) ** 2
        lines = groups * (along.taps * line) ** 2
        block = groups * min(blocks, 2) * side**2
        counts = 2 * (along.taps * self.rows) ** 2 + (across.taps * across.size) ** 2
        if max(products, lines, block, counts) > MOST_ENTRIES:
            return math.inf
        kinds = min(blocks, 4)
        building = (
            products * (1.2 * outputs + FLOPS_PER_ENTRY)
            + lines * (2 * across.taps**2 + FLOPS_PER_ENTRY)
            + kinds * block * (2 * along.taps**2 + FLOPS_PER_ENTRY)
            + kinds * counts * 2 * (2 * self.rows + across.outputs)
        )
        factoring = groups * (blocks / 3 + 2.2 * (blocks - 1)) * side**3
        return building + factoring + blocks * (block * FLOPS_PER_ENTRY + FLOPS_PER_BLOCK)


def affordable_plan(kernel: Kernel, flops: float, enough: float) -> BandedPlan | None:
    """The cheapest plan whose factor is at most `enough`, or else the best that `flops` buy."""
    turned = Kernel(kernel.taps.transpose(0, 1), kernel.axes[::-1], kernel.mass)
    best, length = None, 1
    while length < LONGEST_AXIS and (best is None or best.factor > enough):
        length += 1 + length // 10
        # The cost is only linear in the first axis, so that one may stay longer.
        choices = itertools.product((kernel, turned), (1, 2, 4))
        plans = [_shortened_plan(each, stretch * length, length) for each, stretch in choices]
        plans = [plan for plan in plans if plan.factor < math.inf]
        if plans and min(plan.flops for plan in plans) > flops:
            break
        plans = [plan for plan in (*plans, best) if plan and plan.flops <= flops]
        best = min(plans, key=lambda plan: (max(plan.factor, enough), plan.flops), default=None)
    return best


def _shortened_plan(kernel: Kernel, *lengths: int) -> BandedPlan:
    (along, first), (across, second) = map(shortened, kernel.axes, lengths)
    return BandedPlan(Kernel(kernel.taps, (along, across), kernel.mass), first * second)


def shortened(axis: Axis, length: int) -> tuple[Axis, float]:
    """The axis cut to about `length` inputs, and the most by which that can divide the norm.

    Each window of neighbouring inputs meets the same columns on the short axis as on the long
    one, and a banded matrix's norm is nearly reached on some window.
    """
    removed = (axis.size - length) // axis.stride
    if removed <= 0:
        return axis, 1.0
    if axis.mode == "circular" or removed >= axis.outputs:
        return axis, math.inf
    short = replace(axis, size=axis.size - removed * axis.stride, outputs=axis.outputs - removed)
    # Inputs this near an end are copied into the padding, or miss an output.
    edges = sum(
        max(0, overhang + 1, axis.reach - overhang - axis.stride + 1)
        for overhang in (-axis.start, axis.stop - axis.size)
    )
    window = short.size - edges - axis.stride + 1
    if window < max(1, 2 * axis.reach):
        return axis, math.inf
    loss = axis.reach * math.sin(math.pi / (2 * window + 2))
    return short, (1 + slack(8)) / math.sqrt(1 - loss**2)


def banded_bound(plan: BandedPlan, guess: float, margin: float, upper: float) -> float:
    """Prove a bound just above `guess`, widening `margin` until it holds or passes `upper`."""
    kernel = plan.kernel
    along, across = kernel.axes
    blocks = list(_blocks(plan))
    height, width, _, outputs, inputs = kernel.taps.shape
    error = 2 * slack(outputs + height**2 + width**2) * kernel.unsigned_norm**2
    size, side = along.size * across.size * inputs, plan.rows * across.size * inputs
    guess = max(guess, math.sqrt(error))
    while (trial := guess * (1 + margin)) * plan.factor < upper:
        if _is_below(blocks, level := trial**2):
            proven = math.sqrt(proven_level(level, size, 2 * side, error))
            return min(upper, proven * plan.factor * (1 + slack(0)))
        margin *= 10 if margin < 1e-3 else 3
    return upper


def _is_below(blocks: list[tuple[Tensor, Tensor]], level: float) -> bool:
    """Whether the block Cholesky factorisation of `level·I − Gram` runs to its end."""
    carried: Tensor | float = 0.0
    for diagonal, coupling in blocks:
        factor, exists = factor_below(diagonal + carried, level)
        if not exists.all():
            return False
        carried = gram(torch.linalg.solve_triangular(factor, coupling, upper=False).mT)
    return True


def _blocks(plan: BandedPlan) -> Iterator[tuple[Tensor, Tensor]]:
    """Each diagonal block of the Gram matrix, with the block to its right."""
    (along, across), taps, rows = plan.kernel.axes, plan.kernel.taps, plan.rows
    columns = taps.permute(2, 0, 1, 4, 3)
    products = gram(columns.flatten(1, 3)).view(*columns.shape[:4], *columns.shape[1:4])
    # Letters: group g, taps (a, b), channel c, input position (i, j). Capitals index columns.
    meetings = _meetings(across.reads(), across.size, across.size, taps)
    lines = torch.einsum("gabcABC,bBjJ->aAgjcJC", products, meetings).contiguous()

    reads = along.reads()
    lowest, highest = np.where(reads < 0, along.size, reads).min(1), reads.max(1)
    known: dict[tuple[int, bytes], tuple[Tensor, Tensor]] = {}  # Inner blocks are all alike.
    for first in range(0, along.size, rows):
        own, span = min(rows, along.size - first), min(2 * rows, along.size - first)
        local = reads[(highest >= first) & (lowest < first + own)] - first
        local[(local < 0) | (local >= span)] = -1
        key = (span, local.tobytes())
        if key not in known:
            strip = torch.einsum("aAgjcJC,aAiI->gijcIJC", lines, _meetings(local, own, span, taps))
            strip = strip.flatten(4).flatten(1, 3)
            known[key] = strip[:, :, : strip.shape[1]], strip[:, :, strip.shape[1] :]
        yield known[key]


def _meetings(reads: Indices, rows: int, columns: int, like: Tensor) -> Tensor:
    """How many outputs read input i with tap a and input I with tap A, indexed (a, A, i, I)."""
    hits = torch.from_numpy(reads[:, :, None] == np.arange(columns)).to(like)
    return torch.einsum("oai,oAI->aAiI", hits[:, :, :rows], hits)

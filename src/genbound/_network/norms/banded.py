"""An upper bound from the convolution's own Gram matrix, which is block tridiagonal.

It is as tight as one likes under any padding, but its cost grows with the cube of width × channels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from genbound._network.norms.dense import factor_below, gram, proven_level, slack
from genbound._network.norms.kernel import Axis, Indices, Kernel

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
        plans = [
            _shortened_plan(each, stretch * length, length)
            for each in (kernel, turned)
            for stretch in (1, 2, 4)
        ]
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

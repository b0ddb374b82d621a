"""An upper bound from the convolution's own Gram matrix, which is block tridiagonal.

It is as tight as one likes under any padding, but its cost grows with the cube of width × channels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from genbound._norms.axis import Axis, Indices
from genbound._norms.gram import factor_below, gram, proven_level
from genbound._norms.kernel import Kernel
from genbound._norms.rounding import slack

SMALLEST_BLOCK = 64
FLOPS_PER_BLOCK = 4e6
"""The overhead of handling one block, in floating-point operations."""
MOST_ENTRIES = 2**25
LONGEST_AXIS = 2**16


@dataclass(frozen=True)
class Plan:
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
        (along, across), (groups, outputs, inputs) = self.kernel.axes, self.kernel.taps.shape[2:]
        blocks, side = -(-along.size // self.rows), self.rows * across.size * inputs
        readers = along.outputs if blocks < 3 else (self.rows + along.reach) // along.stride + 1
        slab = readers * across.outputs * outputs * side * min(blocks, 2)
        if groups * max(slab, 2 * side**2) > MOST_ENTRIES:
            return math.inf
        products = min(blocks, 3) * slab * (1.5 * side + 100)
        factors = (blocks / 3 + 2.2 * (blocks - 1)) * side**3 + blocks * 100 * side**2
        return groups * (products + factors) + blocks * FLOPS_PER_BLOCK


def affordable_plan(kernel: Kernel, flops: float, worth: float) -> Plan | None:
    """The plan on the largest map that `flops` pay for, if its factor is below `worth`."""
    turned = Kernel(kernel.taps.transpose(0, 1), kernel.axes[::-1], kernel.mass)
    length = min(LONGEST_AXIS, max(axis.size for axis in kernel.axes))
    while length:
        plans = [_shortened_plan(each, length) for each in (kernel, turned)]
        plans = [plan for plan in plans if plan.factor < worth]
        if not plans:
            break
        if plans := [plan for plan in plans if plan.flops <= flops]:
            return min(plans, key=lambda plan: (plan.factor, plan.flops))
        length = length * 9 // 10
    return None


def _shortened_plan(kernel: Kernel, length: int) -> Plan:
    # The cost is only linear in the first axis, so that one may stay longer.
    along, first = shortened(kernel.axes[0], min(3 * length, LONGEST_AXIS))
    across, second = shortened(kernel.axes[1], length)
    return Plan(replace(kernel, axes=(along, across)), first * second)


def shortened(axis: Axis, length: int) -> tuple[Axis, float]:
    """The axis cut to about `length` inputs, and the most by which that can divide the norm.

    Each window of neighbouring inputs meets the same columns on the short axis as on the long
    one, and a banded matrix's norm is nearly reached on some window.
    """
    removed = (axis.size - length) // axis.stride
    if removed <= 0:
        return axis, 1.0
    short = replace(axis, size=axis.size - removed * axis.stride, outputs=axis.outputs - removed)
    # Inputs this near an end are copied into the padding, or miss an output.
    edges = sum(
        max(overhang, axis.reach - overhang - axis.stride) + 1
        for overhang in (-axis.start, axis.stop - axis.size)
    )
    window = short.size - edges - axis.stride + 1
    if axis.mode == "circular" or short.outputs < 1 or window < max(1, 2 * axis.reach):
        return axis, math.inf
    loss = axis.reach * math.sin(math.pi / (2 * window + 2))
    return short, (1 + slack(8)) / math.sqrt(1 - loss**2)


def banded_bound(plan: Plan, guess: float, margin: float, upper: float) -> float:
    """Prove a bound just above `guess`, widening `margin` until it holds or passes `upper`."""
    kernel = plan.kernel
    along, across = kernel.axes
    blocks = list(_blocks(plan))
    height, width, _, outputs, inputs = kernel.taps.shape
    terms = along.outputs * across.outputs * outputs + 2 * height * width
    error = 2 * slack(terms) * kernel.unsigned_norm**2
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


def _blocks(plan: Plan) -> Iterator[tuple[Tensor, Tensor]]:
    """Each diagonal block of the Gram matrix, with the block to its right."""
    (along, across), rows = plan.kernel.axes, plan.rows
    lines = _unrolled(plan.kernel.taps.transpose(0, 1), across.reads(), across.size)
    reads = along.reads()
    lowest, highest = np.where(reads < 0, along.size, reads).min(1), reads.max(1)
    known: dict[tuple[int, bytes], tuple[Tensor, Tensor]] = {}  # Inner blocks are all alike.
    for first in range(0, along.size, rows):
        own, span = min(rows, along.size - first), min(2 * rows, along.size - first)
        local = reads[(highest >= first) & (lowest < first + own)] - first
        local[(local < 0) | (local >= span)] = -1
        key = (span, local.tobytes())
        if key not in known:
            slab = _unrolled(lines, local, span)
            side = own * lines.shape[-1]
            columns = slab[:, :, :side].mT
            known[key] = gram(columns), columns @ slab[:, :, side:]
        yield known[key]


def _unrolled(taps: Tensor, reads: Indices, size: int) -> Tensor:
    """Write out the first axis of `taps` as the matrix that `reads` describes.

    Shape (taps, …, outputs, inputs) becomes (…, len(reads) · outputs, size · inputs).
    """
    matrix = taps.new_zeros(len(reads), size, *taps.shape[1:])
    for tap, column in zip(taps, reads.T, strict=True):
        live = np.flatnonzero(column >= 0)
        matrix[live, column[live]] += tap
    return matrix.movedim((0, 1), (-4, -2)).flatten(-4, -3).flatten(-2)
